"""Keeps a run's last good checkpoint, and removes the earlier ones that the run wrote."""

from __future__ import annotations

from qd4v_dense import checkpoints
from qd4v_pretrain import runs

_POINTER = "last_checkpoint"


class Keeper(checkpoints.Keeper):
    def accept(self) -> None:
        if self.untried is not None:
            runs.write_text(self.run / runs.CHECKPOINTS / _POINTER, self.untried)
            runs.remove_checkpoints(self.run, but=(_POINTER, self.untried))
        self.untried = None
