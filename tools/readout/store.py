"""A readout's ``model.safetensors``: the ensemble, the heads, and how images reach them."""

from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from torch import Tensor

from qd4v_core.models.features import FeatureExtractor
from qd4v_core.models.loading import load_extractor
from qd4v_core.pipeline.task import Stored
from qd4v_core.storage.tensor_files import load_strictly
from qd4v_tools.readout.data.dataset import Rows
from qd4v_tools.readout.data.views import View
from qd4v_tools.readout.features import Features, Pooling
from qd4v_tools.readout.heads import StackedHeads
from qd4v_tools.readout.settings import Settings, stored_settings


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

    def predict(self, features: Features, rows: Rows | None = None) -> Tensor:
        """Each branch's predictions and then the fusion's, (branches + 1, rows, K)."""
        return self.heads(self.pooling.blocks(features, rows))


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
