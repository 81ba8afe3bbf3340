"""A readout's ``model.safetensors``: the ensemble, the heads, and how images reach them."""

from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from torch import Tensor

from qd4v_core import runs
from qd4v_core.data.roles import SHUFFLED
from qd4v_core.models.features import FeatureExtractor
from qd4v_core.models.loading import load_extractor
from qd4v_core.progress import log
from qd4v_core.settings import as_stored, keys_of, validated
from qd4v_core.storage.tensor_files import (
    load_strictly,
    read_tensors,
    rebuilding,
    write_tensors,
)
from qd4v_tools.readout.data.views import View
from qd4v_tools.readout.features import Features, Pooling
from qd4v_tools.readout.heads import StackedHeads
from qd4v_tools.readout.settings import Settings

CROPS = "a close crop around one object"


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
        """Whether it learnt from a crop around each object. The first release did not record it."""
        return self.record["fit"].get("crops")

    def predict(self, features: Features, rows: object = slice(None)) -> Tensor:
        """Each branch's predictions and then the fusion's, (branches + 1, rows, K)."""
        return self.heads(self.pooling.blocks(features, rows))


def warn_about_crops(readout: Readout) -> None:
    if readout.crops:
        log.warning(
            f"This model takes {CROPS}, since it learnt from such crops. On a whole scene its "
            "keypoints are wrong. Crop each object first, or use `qd4v train-det`, which finds "
            "the objects too."
        )


def save_readout(readout: Readout, run: Path) -> None:
    tensors = {f"ensemble.{name}": x for name, x in readout.ensemble.state_dict().items()}
    tensors.update({f"heads.{name}": x for name, x in readout.heads.tensors().items()})
    header = {
        "spec": asdict(readout.ensemble.spec),
        "view": asdict(readout.view),
        "pooling": readout.pooling._asdict(),
        "targets": {"kind": readout.kind, "names": readout.names, "metric": readout.metric},
        "config": as_stored(readout.settings),
        "record": readout.record,
    }
    write_tensors(run / runs.MODEL, "readout", tensors, header)


def load_readout(run: Path) -> Readout:
    path = runs.model_file(run)
    tensors, header = read_tensors(path, "readout")

    def under(prefix: str) -> dict[str, Tensor]:
        return {k.removeprefix(prefix): x for k, x in tensors.items() if k.startswith(prefix)}

    with rebuilding(path, "readout"):
        ensemble, targets = load_extractor(None, header["spec"]), header["targets"]
        heads = StackedHeads.from_tensors(under("heads."), targets["kind"] == "classes")
        # Where to cache is the business of this machine, not of the one that wrote the run.
        known = set(keys_of(Settings)) - {"cache"}
        given = {"split_by": SHUFFLED, **header["config"]}  # as the first release split
        settings = validated(Settings, {k: x for k, x in given.items() if k in known})
        settings.cache = None if header["config"]["cache"] is None else "auto"
        described = (View(**header["view"]), Pooling(**header["pooling"]), heads)
        readout = Readout(
            ensemble, *described, **targets, settings=settings, record=header["record"]
        )
    load_strictly(ensemble, under("ensemble."), path)
    return readout
