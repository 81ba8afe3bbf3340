"""Where each head's features lie among the columns of a sample of locations."""

from collections.abc import Sequence
from itertools import pairwise

from torch import Tensor

from qd4v_dense.pixels.fusion import Fuser, Levels, Pyramids

# The columns of one level of one head. Where there are several slices, it reads their mean.
LevelColumns = list[slice]


class Columns:
    """The stages that are read, in order, each with every branch's map. A shared map comes once.

    `stages` may go beyond a branch's maps, as their number may differ. `by_branch` puts each
    branch's own maps side by side instead.
    """

    def __init__(
        self, levels: Levels, stages: Sequence[int], fuser: Fuser, by_branch: bool = False
    ) -> None:
        blocks: dict[str, slice] = {}
        self._maps: list[tuple[int, int]] = []
        self.width = 0
        self.by_branch = by_branch
        pairs = [(own, [stage for stage in stages if stage < len(own)]) for own in levels]
        order = [(stage, branch) for branch, (_, read) in enumerate(pairs) for stage in read]
        for stage, branch in order if by_branch else sorted(order):
            if (level := levels[branch][stage]).name not in blocks:
                blocks[level.name] = slice(self.width, self.width + level.channels)
                self.width += level.channels
                self._maps.append((branch, stage))

        self.blocks = list(blocks.values())
        self.heads = [[[blocks[own[s].name]] for s in read] for own, read in pairs]
        if not fuser.settings.joint:
            return
        used = [[blocks[levels[i][s].name] for i in fuser.distinct(levels, s)] for s in stages]
        if fuser.settings.method == "averaged_features":
            self.heads.append(used)
        else:  # only the baseline, which is last, can be left out
            self.heads.append([[slice(x[0].start, x[-1].stop)] for x in used])

    @property
    def widest(self) -> int:
        return max(sum(level[0].stop - level[0].start for level in head) for head in self.heads)

    def select(self, pyramids: Pyramids) -> list[Tensor]:
        """The maps whose channels make the columns."""
        return [pyramids[branch][stage] for branch, stage in self._maps]


def as_one(head: Sequence[LevelColumns]) -> slice | None:
    """All of a head's columns, if they lie side by side."""
    slices = [columns for level in head for columns in level]
    adjacent = len(slices) == len(head) and all(a.stop == b.start for a, b in pairwise(slices))
    return slice(slices[0].start, slices[-1].stop) if adjacent else None
