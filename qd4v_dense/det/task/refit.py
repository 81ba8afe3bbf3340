"""Lets a detector learn from its held-out images too, once its fusion has been fitted on them."""

from __future__ import annotations

import json
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from detectron2.config import CfgNode
from detectron2.engine import HookBase

from qd4v_core.pipeline.task import Record
from qd4v_core.progress import log
from qd4v_dense.data.boxes.records import GroundTruth
from qd4v_dense.det.data.schedule import NONE_LATE, Late

_KEY = "refit"  # in a checkpoint


class Refit(HookBase):
    """Before the step numbered `iteration`, if there is one, it calls `fuse` and keeps its record
    as `fit`. Later checkpoints hold both, since those images can never fit a fusion again.
    """

    def __init__(
        self,
        iteration: int | None,
        fuse: Callable[[], Record] = dict,
        fit: Record | None = None,
    ) -> None:
        self.iteration, self.fuse, self.fit = iteration, fuse, fit

    @classmethod
    def of(
        cls, cfg: CfgNode, fuse: Callable[[], Record], checkpoint: Mapping[str, Any] | None
    ) -> Refit:
        """For a training that starts, or goes on from a `checkpoint`."""
        if checkpoint is not None and _KEY in checkpoint:
            stored = json.loads(checkpoint[_KEY])
            return cls(stored["iteration"], fuse, stored["fit"])
        done = 0 if checkpoint is None else checkpoint["iteration"] + 1
        iteration = max(1, done, round((1 - cfg.QD4V.REFIT) * cfg.SOLVER.MAX_ITER))
        return cls(iteration if iteration < cfg.SOLVER.MAX_ITER else None, fuse)

    def late(self, held_out: Sequence[GroundTruth]) -> Late:
        return NONE_LATE if self.iteration is None else Late(held_out, self.iteration)

    def before_step(self) -> None:
        if self.fit is None and self.trainer.iter == self.iteration:
            self.fit = {**self.fuse(), "refit": True}
            log.info("The fusion is fitted, so training goes on with the held-out images too.")

    def stored(self) -> dict[str, str]:
        if self.fit is None:
            return {}
        return {_KEY: json.dumps({"iteration": self.iteration, "fit": self.fit})}
