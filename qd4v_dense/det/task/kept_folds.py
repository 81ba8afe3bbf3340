"""Keeps what each fold learnt in the run, so that ``--resume`` trains no fold twice."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from qd4v_core import runs
from qd4v_core.storage.checkpoints import FORMAT, write_checkpoint
from qd4v_dense.data.boxes.data import fingerprint_boxes
from qd4v_dense.data.boxes.records import GroundTruth
from qd4v_dense.det.rcnn import QDRCNN
from qd4v_dense.det.task.checkpoints import load_weights, read_checkpoint


@dataclass(frozen=True)
class KeptFolds:
    """A fold serves again only with the same images, and the same `identity` of its run."""

    run: Path
    identity: Mapping[str, Any]

    def save(self, number: int, fit: Sequence[GroundTruth], model: QDRCNN) -> None:
        """All but the backbone's frozen tensors, which are most of the model."""
        trained = {name for name, x in model.named_parameters() if x.requires_grad}
        tensors = {
            name: tensor
            for name, tensor in model.state_dict().items()
            if name in trained or not name.startswith("backbone.")
        }
        header = {"format": FORMAT, "identity": self._identity(fit)}
        runs.make_folder(self.run / runs.FOLDS)
        write_checkpoint(self._path(number), {"model": tensors, "qd4v": header})

    def load(self, number: int, fit: Sequence[GroundTruth], model: QDRCNN) -> bool:
        """Into `model`, if the run has this fold."""
        if not (path := self._path(number)).is_file():
            return False
        checkpoint = read_checkpoint(path)
        if checkpoint["qd4v"].get("identity") != self._identity(fit):
            return False
        load_weights(model, {"model": {**model.state_dict(), **checkpoint["model"]}}, path)
        return True

    def _path(self, number: int) -> Path:
        return self.run / runs.FOLDS / f"fold_{number}.pth"

    def _identity(self, fit: Sequence[GroundTruth]) -> dict[str, Any]:
        return {**self.identity, "the fold's digest": fingerprint_boxes(fit)}
