"""Resolves a readout's backbone and its view of the images, for `linear-eval` and `few-shot`."""

from dataclasses import replace

from qd4v_core.data.sides import has_sides
from qd4v_core.models.defaults import CONVNEXT, DINOV2
from qd4v_core.models.loading import absolute_sources, load_extractor
from qd4v_core.progress import log
from qd4v_tools.readout.data.sources import Source
from qd4v_tools.readout.data.views import View
from qd4v_tools.readout.examples import Examples
from qd4v_tools.readout.features import POOLED, Pooling
from qd4v_tools.readout.heads import StackedHeads
from qd4v_tools.readout.settings import Settings
from qd4v_tools.readout.store import Readout

_DEFAULT = (DINOV2, CONVNEXT)
_PUBLISHED_SIZE = 224


def backbone_of(settings: Settings) -> str | list[str]:
    return list(_DEFAULT) if settings.backbone is None else settings.backbone


def unfitted_readout(data: Examples) -> Readout:
    """Its heads are zero, and read the pooled features."""
    settings, whole = data.settings, data.whole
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
        data=str(data.source),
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
        metric=data.metric,
        settings=resolved,
        record={},
    )
