"""Where each head's features lie among the columns of a sample of cells."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate, pairwise

import torch
from torch import Tensor

from qd4v_dense.probe.fusion import Fuser, Pyramids
from qd4v_dense.probe.samples import Cells

# The columns of one level of one head. Where there are several slices, it reads their mean.
Level = list[slice]


class Columns:
    """The stages that are read, in order: a shared one once, and any other once for each output.

    `channels` are those of all the backbone's stages, of which the first `shared` are the trunk's.
    """

    def __init__(
        self, channels: Sequence[int], stages: Sequence[int], shared: int, fuser: Fuser
    ) -> None:
        outputs = range(len(fuser.names))
        self._blocks: dict[tuple[int, int], slice] = {}
        self.width = 0
        for stage in stages:
            for output in outputs[:1] if stage < shared else outputs:
                self._blocks[stage, output] = slice(self.width, self.width + channels[stage])
                self.width += channels[stage]

        def levels(read: Sequence[int]) -> list[Level]:
            return [[self._blocks[s, i] for i in ([0] if s < shared else read)] for s in stages]

        self.heads = [levels([output]) for output in outputs]
        if fuser.settings.method == "averaged_features":
            self.heads.append(levels(fuser.used))
        elif fuser.settings.joint:  # only the baseline, which is last, can be left out
            self.heads.append([[slice(x[0].start, x[-1].stop)] for x in levels(fuser.used)])

    @property
    def widest(self) -> int:
        return max(sum(level[0].stop - level[0].start for level in head) for head in self.heads)

    def select(self, pyramids: Pyramids) -> list[Tensor]:
        """The maps whose channels make the columns."""
        return [pyramids[output][stage] for stage, output in self._blocks]


def as_one(head: Sequence[Level]) -> slice | None:
    """All of a head's columns, if they lie side by side."""
    slices = [columns for level in head for columns in level]
    adjacent = len(slices) == len(head) and all(a.stop == b.start for a, b in pairwise(slices))
    return slice(slices[0].start, slices[-1].stop) if adjacent else None


def gathered(
    head: list[Level], samples: Sequence[Cells], spare_bytes: float
) -> tuple[list[Level], Sequence[Cells]]:
    """The head's columns in samples of their own, where that pays and there is room.

    A CPU reads whole rows twice as fast as pieces of them, and the solver reads them many times.
    """
    slices, features = [level[0] for level in head], samples[0].features
    edges = [0, *accumulate(columns.stop - columns.start for columns in slices)]
    size = edges[-1] * sum(map(len, samples)) * features.element_size()
    pays = edges[-1] < features.shape[1] and all(len(level) == 1 for level in head)
    if not pays or size > spare_bytes or features.device.type != "cpu":
        return head, samples
    return [[slice(*ends)] for ends in pairwise(edges)], [
        replace(cells, features=torch.cat([cells.features[:, x] for x in slices], dim=1))
        for cells in samples
    ]
