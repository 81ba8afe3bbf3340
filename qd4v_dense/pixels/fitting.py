"""The fast path's arithmetic: from samples of locations to solved, calibrated heads."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

import torch
from torch import Tensor

from qd4v_core.errors import InputError
from qd4v_core.models.defaults import FAMILIES
from qd4v_core.progress import progress
from qd4v_core.settings import setting, validated
from qd4v_dense.pixels.calibration import Calibration, Cost
from qd4v_dense.pixels.columns import Columns
from qd4v_dense.pixels.curve import curve_of
from qd4v_dense.pixels.fusion import Fuser
from qd4v_dense.pixels.heads import LinearHead
from qd4v_dense.pixels.samples import FeatureSamples, Training, bytes_per_location
from qd4v_dense.pixels.solver import Solution, Solver

_L2_PATH = (1e-1, 3e-2, 1e-2, 3e-3, 1e-3, 3e-4, 1e-4, 3e-5, 1e-5, 3e-6, 1e-6)
_L2_FIRST = _L2_PATH.index(1e-3)
_HELD_OUT_FRACTION = 0.2
_CURVE_ITERATIONS = 15
_FEWEST_LOCATIONS, _FEWEST_CROPS = 10_000, 200
# Python, torch, any framework, and the activations of one image of up to a megapixel.
_ALLOWANCE_GB = 1.5
_CROPPING_GB = 0.5  # for crops on their way into the sample, and a decoder's steps

Wanted = bool | Literal["auto"]


@dataclass(frozen=True)
class SolverSettings:
    """docs/segmentation.md explains each."""

    memory_gb: float = setting(4.0, ge=0)
    max_locations: int = setting(200_000, ge=100)
    l2: float | Literal["auto"] = setting("auto", gt=0)
    iterations: int = setting(40, ge=1)
    refit: bool = True
    steps: int = setting(500, ge=1)
    decoder_steps: int = setting(600, ge=1)
    max_crops: int = setting(4000, ge=50)
    lr: float = setting(0.002, gt=0)
    views: int = setting(3, ge=0, le=15)
    flip: Wanted = False
    turns: Wanted = False
    scale: Wanted = False
    light: Wanted = False
    colour: Wanted = False
    blur: Wanted = False
    learning_curve: bool = False

    @classmethod
    def of(cls, section: Mapping[str, Any]) -> SolverSettings:
        return validated(cls, {k: x for k, x in section.items() if k != "type"}, "train_cfg.")

    def families(self, wanted: Wanted) -> list[str]:
        return [name for name in FAMILIES if getattr(self, name) == wanted]

    def without_held_out(self) -> SolverSettings:
        """Training pixels would always choose the weakest penalty."""
        l2 = _L2_PATH[_L2_FIRST] if self.l2 == "auto" else self.l2
        return replace(self, l2=l2, refit=False, learning_curve=False)

    def spare_bytes(self, weight_bytes: int, cropping: bool = False) -> float:
        """What the backbone leaves of the budget. It is held as stored, converted and compiled."""
        allowance = _ALLOWANCE_GB + _CROPPING_GB * cropping
        return (self.memory_gb - allowance) * 1e9 - 3 * weight_bytes

    def capacities(
        self, columns: Columns, num_classes: int, weight_bytes: int, crop_width: int = 0
    ) -> list[tuple[int, int]]:
        """How many training and held-out rows fit the budget, whatever the data set's size: of
        locations, and then of any crops, which get up to half of it.
        """
        spare = self.spare_bytes(weight_bytes, cropping=bool(crop_width))
        least = solving_bytes(columns, num_classes, min(self.max_locations, _FEWEST_LOCATIONS))
        each = bytes_per_location(crop_width, num_classes)
        if crop_width:
            least = 2 * max(least, each * min(self.max_crops, _FEWEST_CROPS))
        if spare < least:
            raise InputError(
                f"train_cfg.memory_gb is {self.memory_gb}, too little for this backbone. "
                f"Raise it to {self.memory_gb + (least - spare) / 1e9 + 0.05:.1f} or more."
            )
        crops = min(self.max_crops, int(spare / 2 // each)) if crop_width else 0
        room = spare - crops * each - solving_bytes(columns, num_classes, 0)
        total = min(self.max_locations, int(room // bytes_per_location(columns.width, num_classes)))
        if not crops:
            return [_parted(total)]
        return [_parted(total), _parted(crops) if self.refit else (crops, 0)]


def _parted(total: int) -> tuple[int, int]:
    held_out = int(_HELD_OUT_FRACTION * total)
    return total - held_out, held_out


def solving_bytes(columns: Columns, num_classes: int, locations: int) -> int:
    """The sample, and the few square matrices that a linear head's solver holds."""
    matrices = 0 if columns.by_branch else 48 * columns.widest**2
    return locations * bytes_per_location(columns.width, num_classes) + matrices


@torch.no_grad()
@torch.autocast("cpu", enabled=False)
@torch.autocast("cuda", enabled=False)
def fit_heads(
    heads: Sequence[LinearHead],
    fuser: Fuser,
    columns: Columns,
    training: Training,
    held_out: FeatureSamples,
    settings: SolverSettings,
    half: bool = False,
    cost: Cost | None = None,
    warm: bool = False,
) -> dict[str, Any]:
    """Solve every head on `training`, and make every choice on `held_out`. Gives what was chosen.

    The last branch, which is the baseline if there is one, goes first. Each other one of its
    width takes its L2 weight, starts from its solution, and starts its refit from the same change,
    since their channels correspond. A head of another width, or a joint one, chooses for itself.
    In a `warm` fit, every head starts from what it is.
    """
    train = training.first
    fuser.class_pixels.copy_(train.counts.sum(dim=0, dtype=torch.float64).round())
    calibration = Calibration(fuser, held_out.counts, held_out.images)
    last = len(fuser.names) - 1
    record: dict[str, Any] = {"method": "solver", "refit": settings.refit, "passes": 0}
    solved, refitted, logits = dict[int, Solution](), dict[int, Solution](), {}
    for head in progress([*range(last, -1, -1), *range(last + 1, len(heads))], "Solving heads"):
        solver = Solver(train, columns.heads[head], half)
        start = None
        if warm:
            weight, bias = heads[head].on_standardised(solver.mean, solver.std)
            start = Solution(weight, bias, solver.mean, solver.std)
        follows = head < last and len(solver.mean) == len(solved[last].mean)
        if follows:
            l2 = record["l2"]
            start = start or Solution(
                solved[last].weight, solved[last].bias, solver.mean, solver.std
            )
            solution = solver.solve([train], l2, start, settings.iterations)
        else:
            l2, solution = _choose_l2(solver, train, held_out, settings, calibration, start)
            if head >= last:
                record["joint_l2" if head > last else "l2"] = l2
        solved[head], logits[head] = solution, solver.logits(held_out, solution)
        if head == last and settings.learning_curve:
            record["learning_curve"] = _curve(
                solver, train, held_out, l2, calibration, logits[head]
            )
        if settings.refit:
            start = solution.shifted(solved[last], refitted[last]) if follows else solution
            solution = refitted[head] = solver.solve(
                [training.rows, held_out], l2, start, settings.iterations
            )
        heads[head].assign(solution.weight, solution.bias, solution.mean, solution.std)
        record["passes"] += round(solver.rows_read / len(train))

    if settings.refit:
        learnt = torch.cat([training.rows.counts, held_out.counts])
        fuser.class_pixels.copy_(learnt.sum(dim=0, dtype=torch.float64).round())
    return {**record, **calibration.apply([logits[head] for head in range(len(heads))], cost)}


def _curve(
    solver: Solver,
    train: FeatureSamples,
    held_out: FeatureSamples,
    l2: float,
    calibration: Calibration,
    whole: Tensor,
) -> dict[str, Any] | None:
    """`whole` is the held-out logits of the head that was solved on all of `train`."""
    *parts, (everything, _) = train.growing()
    points, solution, read = {everything: whole}, None, solver.rows_read
    for count, part in parts:
        solution = solver.solve([part], l2, solution, _CURVE_ITERATIONS, 1e-3)
        points[count] = solver.logits(held_out, solution)
    solver.rows_read = read
    return curve_of(points, calibration, "one branch's linear head")


def _choose_l2(
    solver: Solver,
    train: FeatureSamples,
    held_out: FeatureSamples,
    settings: SolverSettings,
    calibration: Calibration,
    first: Solution | None,
) -> tuple[float, Solution]:
    """Walk the path from its middle, with warm starts, for as long as the held-out mIoU rises."""
    if not isinstance(settings.l2, str):
        return settings.l2, solver.solve([train], settings.l2, first, settings.iterations)

    def attempt(index: int, start: Solution | None) -> tuple[float, int, Solution]:
        solution = solver.solve([train], _L2_PATH[index], start, settings.iterations)
        score = calibration.score(solver.logits(held_out, solution))
        return score, index, solution

    best = attempt(_L2_FIRST, first)
    for direction in (1, -1):
        while 0 <= best[1] + direction < len(_L2_PATH):
            tried = attempt(best[1] + direction, best[2])
            if tried[0] <= best[0]:
                break
            best = tried
        if best[1] != _L2_FIRST:
            break
    return _L2_PATH[best[1]], best[2]
