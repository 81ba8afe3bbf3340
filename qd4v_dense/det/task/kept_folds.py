"""Keeps what each fold learnt in the run, so that ``--resume`` trains no fold twice."""

from collections.abc import Sequence
from typing import Any

from qd4v_core import runs
from qd4v_core.pipeline.task import Resources
from qd4v_core.storage.checkpoints import FORMAT, encode_checkpoint
from qd4v_dense.data.boxes.data import fingerprint_boxes
from qd4v_dense.data.boxes.records import GroundTruth
from qd4v_dense.det.rcnn import QDRCNN
from qd4v_dense.det.task.checkpoints import load_weights, read_checkpoint


class KeptFold:
    """It serves again only with the same images to `fit`, and the same identity of its run."""

    def __init__(self, resources: Resources[Any], fit: Sequence[GroundTruth]) -> None:
        self.folder = resources.checkpoints.folder(runs.FOLDS)
        self.name = f"fold_{resources.fold}.pth"
        self.identity = {**resources.identity, "the fold's digest": fingerprint_boxes(fit)}

    def save(self, model: QDRCNN) -> None:
        """All but the backbone's frozen tensors, which are most of the model."""
        trained = {name for name, x in model.named_parameters() if x.requires_grad}
        tensors = {
            name: tensor
            for name, tensor in model.state_dict().items()
            if name in trained or not name.startswith("backbone.")
        }
        header = {"format": FORMAT, "identity": self.identity}
        self.folder.write(self.name, encode_checkpoint({"model": tensors, "qd4v": header}))

    def load(self, model: QDRCNN) -> bool:
        """Into `model`, if the run has this fold."""
        path = self.folder.path / self.name
        if not path.is_file():
            return False
        checkpoint = read_checkpoint(path)
        if checkpoint["qd4v"].get("identity") != self.identity:
            return False
        load_weights(model, {"model": {**model.state_dict(), **checkpoint["model"]}}, path)
        return True
