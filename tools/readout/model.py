"""A readout: the ensemble, the heads, and how images reach them. It is built and stored here."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from qd4v_core.data.sides import has_sides
from qd4v_core.models.defaults import CONVNEXT, DINOV2
from qd4v_core.models.features import FeatureExtractor
from qd4v_core.models.loading import absolute_sources, load_extractor
from qd4v_core.pipeline.task import Stored
from qd4v_core.progress import log
from qd4v_core.storage.tensor_files import load_strictly
from qd4v_tools.readout.data.dataset import Data, Rows
from qd4v_tools.readout.data.sources import Source
from qd4v_tools.readout.data.views import View
from qd4v_tools.readout.features import POOLED, Features, Part, Pooling, features_of
from qd4v_tools.readout.heads import StackedHeads
from qd4v_tools.readout.settings import Settings, stored_settings

_DEFAULT = (DINOV2, CONVNEXT)
_PUBLISHED_SIZE = 224


@dataclass(frozen=True)
class Readout:
    """`kind` and `names` are its data set's, and `record` says how, and on what, it was fitted."""

    ensemble: FeatureExtractor
    view: View
    pooling: Pooling
    heads: StackedHeads
    kind: str
    names: list[str]
    metric: str
    settings: Settings
    record: dict[str, Any]

    @property
    def crops(self) -> bool | None:
        """Whether it learnt from a crop around each object. None if that is not known."""
        return self.record["fit"]["crops"]

    @torch.no_grad()
    def features_of(self, views: Tensor, parts: Sequence[Part]) -> Features:
        """On the CPU, from the ensemble wherever it is."""
        device = next(self.ensemble.parameters()).device
        found = features_of(self.ensemble, views.to(device), parts, self.settings.dtype_on(device))
        return {part: values.cpu() for part, values in found.items()}

    def predict(self, features: Features, rows: Rows | None = None) -> Tensor:
        """Each branch's predictions and then the fusion's, (branches + 1, rows, K)."""
        return self.heads(self.pooling.blocks(features, rows))


def backbone_of(settings: Settings) -> str | list[str]:
    return list(_DEFAULT) if settings.backbone is None else settings.backbone


def unfitted_readout(settings: Settings, source: Source, whole: Data, metric: str) -> Readout:
    """Its heads are zero, and read the pooled features."""
    ensemble = load_extractor(backbone_of(settings))
    if settings.backbone is None:
        log.info("No backbone is named, so the default members are used.")
    for member in ensemble.feature_info:
        if member.source:
            log.info(f"  {member.source}")
    frame = settings.view
    if frame == "auto":
        frame = "centre" if settings.published else "whole"
    usual_size = _PUBLISHED_SIZE if settings.published else ensemble.spec.preprocessing.size
    mirrors = settings.published or not has_sides(whole.names)
    resolved = replace(
        settings,
        data=str(source),
        view=frame,
        shift=[str(Source.parse(text)) for text in settings.shift],
        backbone=absolute_sources(backbone_of(settings)),
    )
    shape = (len(ensemble.names), len(whole.names), POOLED.width(ensemble))
    return Readout(
        ensemble=ensemble,
        view=View(settings.size or usual_size, frame, settings.views, mirrors),
        pooling=Pooling("last", 1),
        heads=StackedHeads.zeros(*shape, classifies=whole.kind == "classes"),
        kind=whole.kind,
        names=whole.names,
        metric=metric,
        settings=resolved,
        record={},
    )


def store_readout(readout: Readout) -> Stored:
    tensors = {f"ensemble.{name}": x for name, x in readout.ensemble.state_dict().items()}
    tensors.update({f"heads.{name}": x for name, x in readout.heads.tensors().items()})
    header = {
        "spec": asdict(readout.ensemble.spec),
        "view": asdict(readout.view),
        "pooling": readout.pooling._asdict(),
        "targets": {"kind": readout.kind, "names": readout.names, "metric": readout.metric},
        "config": asdict(readout.settings),
    }
    return Stored(tensors, header)


def restore_readout(stored: Stored, path: Path) -> Readout:
    def under(prefix: str) -> dict[str, Tensor]:
        tensors = stored.tensors.items()
        return {name.removeprefix(prefix): x for name, x in tensors if name.startswith(prefix)}

    header = stored.header
    readout = Readout(
        ensemble=load_extractor(None, header["spec"]),
        view=View(**header["view"]),
        pooling=Pooling(**header["pooling"]),
        heads=StackedHeads.from_tensors(under("heads."), header["targets"]["kind"] == "classes"),
        **header["targets"],
        settings=stored_settings(header["config"]),
        record=header["record"],
    )
    load_strictly(readout.ensemble, under("ensemble."), path)
    return readout
