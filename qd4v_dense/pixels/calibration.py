"""What trained heads learn from held-out images: the fusion, the class balance and the
probabilities.
"""

from collections.abc import Callable, Sequence
from itertools import combinations, groupby
from typing import Any

import torch
from torch import Tensor

from qd4v_core.fitting.stacking import Stacker
from qd4v_dense.pixels.fusion import Fuser
from qd4v_dense.pixels.probabilities import fit_calibrator
from qd4v_dense.pixels.scores import summarise

Cost = Callable[[Sequence[int]], float]  # of computing these branches

# In mIoU, what one held-out image must show before a choice leaves the usual one. With n, 1 / n.
DOUBT = 2.0
_BALANCES = (0.0, 0.1, 0.2, 0.3, 0.4, 0.5)
_MOST_FOR_ALL_SUBSETS = 7
_FOLDS = 5
_FEWEST_FOLDS = 3
_STANDARD_ERRORS = 2


class Calibration:
    """Adjusts a `Fuser` on held-out locations: `counts` (locations, classes) are their pixels, and
    `images` (locations,) say where each came from.

    The most probable class maximises pixel accuracy, but mIoU counts a rare class as much as a
    common one. So each logit is lowered by `balance` times the log of its class's fraction of the
    training pixels. ``'auto'`` takes the balance with the best mean held-out mIoU of the heads.

    Where a `usual` balance is given, few held-out images are not trusted far: the balance stays
    near that one, and the weights near equal.
    """

    def __init__(
        self, fuser: Fuser, counts: Tensor, images: Tensor, usual: float | None = None
    ) -> None:
        self.usual, self.doubt = usual, DOUBT / len(images.cpu().unique())
        self.fuser, self.settings = fuser, fuser.settings
        self.counts, self.images = counts, images
        self._true = counts.sum(dim=0, dtype=torch.float64)
        self._sizes = counts.sum(dim=1, dtype=torch.float64)
        balance = self.settings.balance
        self.balances = _BALANCES if balance == "auto" else (float(balance),)

    def score(self, logits: Tensor) -> float:
        """The mIoU of one head's logits (locations, classes), at its best balance."""
        return max(self._miou(logits + self.offsets(balance)) for balance in self.balances)

    @torch.no_grad()
    def apply(self, logits: Sequence[Tensor], cost: Cost | None = None) -> dict[str, Any]:
        """Set the weights and offsets from each head's logits. Gives a record of the choices."""
        fuser, settings = self.fuser, self.settings

        def merit(balance: float) -> float:
            total = sum(self._miou(own + self.offsets(balance)) for own in logits)
            if self.usual is None:
                return total
            return total / len(logits) - self.doubt * (balance / self.usual - 1) ** 2

        balance = max(self.balances, key=merit)
        fuser.offsets.copy_(self.offsets(balance))
        record: dict[str, Any] = {"balance": balance, "own_weights": [], "subsets": []}
        balanced = [(own + fuser.offsets).softmax(dim=1) for own in logits]
        if settings.joint:
            return {**record, "calibration": self._calibrate(balanced, fuser.weights)}

        moments = class_moments(logits, self.counts, self.images)
        stacker = Stacker.from_moments(moments.sum(dim=(0, 1)))
        subsets, kept = self._subsets(stacker, balanced), fuser.used
        if cost is not None and settings.price:
            kept = self._worth_their_time(subsets, stacker, cost)
        fuser.weights.copy_(self._solve(stacker, kept)[:, None])
        if settings.per_class and settings.method != "equal" and len(kept) > 1:
            for label, own in class_weights(moments, lambda x: self._solve(x, kept)).items():
                fuser.weights[:, label] = own.to(fuser.weights.device)
                record["own_weights"].append(label)
        record["calibration"] = self._calibrate(balanced, fuser.weights)
        for _, rows in groupby(subsets[:-1], key=lambda row: len(row["branches"])):
            best = next(rows)  # which `prune` would keep
            own_heads = [balanced[fuser.names.index(name)] for name in best["branches"]]
            best["calibration"] = self._calibrate(own_heads, best["weights"])
        return {**record, "subsets": subsets}

    def _calibrate(self, probabilities: Sequence[Tensor], weights: Any) -> dict[str, Any]:
        """For the fusion of these heads. Each has one weight, or one for each class."""
        total = torch.zeros_like(probabilities[0])
        for own, weight in zip(probabilities, weights, strict=True):
            total += own * weight
        images = len(self.images.cpu().unique())
        logits = Fuser.finish(total)
        return fit_calibrator(logits, self.counts, self.fuser.offsets, images)._asdict()

    def _worth_their_time(
        self, subsets: Sequence[dict[str, Any]], stacker: Stacker, cost: Cost
    ) -> list[int]:
        """The subset that loses least, with `price` charged for its fraction of the cost.

        A rare class makes held-out mIoU noisy, so a loss is also estimated from the squared error.
        """
        used, best = self.fuser.used, subsets[-1]["mIoU"]
        least = max(stacker.error(self._solve(stacker, used)), 1e-30)

        def demerit(row: dict[str, Any]) -> tuple[float, list[int]]:
            own = [self.fuser.names.index(name) for name in row["branches"]]
            worse = stacker.error(self._solve(stacker, own)) / least - 1
            loss = max(best - row["mIoU"], (100 - best) * worse)
            price = self.settings.price * cost(own) / cost(used)
            return loss + price - self.doubt * len(own) / len(used), own

        return min(map(demerit, subsets))[1]

    def _solve(self, stacker: Stacker, branches: Sequence[int]) -> Tensor:
        method = self.settings.method if len(branches) > 1 else "equal"
        more = 0 if self.usual is None else 0.1 * self.doubt
        return stacker.solve(method, self.settings.shrinkage + more, branches)

    def _subsets(self, stacker: Stacker, probabilities: Sequence[Tensor]) -> list[dict[str, Any]]:
        """Each subset of the fused branches, with weights of its own: by size, and the best first.

        Where there are too many, those that grow from the best subset of the size before.
        """
        used, rows = self.fuser.used, []
        best: tuple[int, ...] = ()
        for size in range(1, len(used) + 1):
            if len(used) <= _MOST_FOR_ALL_SUBSETS:
                subsets = list(combinations(used, size))
            else:
                subsets = [tuple(sorted((*best, other))) for other in used if other not in best]
            scored = []
            for subset in subsets:
                weights = self._solve(stacker, subset)[list(subset)].tolist()
                fused = torch.zeros_like(probabilities[0])
                for branch, weight in zip(subset, weights, strict=True):
                    fused.add_(probabilities[branch], alpha=weight)
                scored.append((self._miou(fused), subset, weights))
            scored.sort(key=lambda entry: -entry[0])
            best = scored[0][1]
            rows += [
                {"branches": [self.fuser.names[i] for i in subset], "weights": w, "mIoU": score}
                for score, subset, w in scored
            ]
        return rows

    def _miou(self, scores: Tensor) -> float:
        guess = scores.max(dim=1).indices
        hits = self.counts.gather(1, guess[:, None])[:, 0].double()
        tp, predicted = (
            torch.zeros_like(self._true).index_add_(0, guess, x) for x in (hits, self._sizes)
        )
        return summarise(torch.stack([tp, self._true, predicted]))["mIoU"]

    def offsets(self, balance: float) -> Tensor:
        pixels = self.fuser.class_pixels.float()
        rarity = (pixels.max() / pixels).log()
        return balance * torch.where(pixels > 0, rarity, 0)  # never favour a class never seen


def class_moments(logits: Sequence[Tensor], counts: Tensor, images: Tensor) -> Tensor:
    """A `Stacker`'s moments for each fold and class: (folds, classes, heads + 1, heads + 1).

    A fold is a run of neighbouring images, since frames of one video look alike.
    """
    folds = images * _FOLDS // (images.max() + 1)
    side = len(logits) + 1
    moments = counts.new_zeros(_FOLDS, counts.shape[1], side, side, dtype=torch.float64)
    for fold in range(_FOLDS):
        for rows in (folds == fold).nonzero()[:, 0].split(4096):
            pixels = counts[rows].double().sum(dim=1, keepdim=True)
            probabilities = [own[rows].softmax(dim=1).double() for own in logits]
            values = (
                torch.stack([*probabilities, counts[rows] / pixels.clamp(min=1e-12)])
                * pixels.sqrt()
            )
            moments[fold] += torch.einsum("inc,jnc->cij", values, values)
    return moments.cpu()


def class_weights(moments: Tensor, solve: Callable[[Stacker], Tensor]) -> dict[int, Tensor]:
    """The weights of each class that gains, fold after fold, over the weights that all share."""
    total = moments.sum(dim=0)
    shared = [solve(Stacker.from_moments((total - fold).sum(dim=0))) for fold in moments]
    found = {}
    for label in range(moments.shape[1]):
        gains = [
            _error(fold[label], weights) - _error(fold[label], _own(total - fold, label, solve))
            for fold, weights in zip(moments, shared, strict=True)
            if fold[label, -1, -1] > 0
        ]
        if len(gains) >= _FEWEST_FOLDS:
            spread, mean = torch.std_mean(torch.stack(gains))
            if mean > _STANDARD_ERRORS * spread / len(gains) ** 0.5 + 1e-6 * total[label, -1, -1]:
                found[label] = _own(total, label, solve)
    return found


def _own(moments: Tensor, label: int, solve: Callable[[Stacker], Tensor]) -> Tensor:
    """Half of the evidence is the class's own, and half that of all classes together."""
    pooled = moments.sum(dim=0)
    equal = torch.full((len(pooled) - 1,), 1 / (len(pooled) - 1))
    weight = _error(moments[label], equal) / _error(pooled, equal).clamp(min=1e-30)
    return solve(Stacker.from_moments(moments[label] + weight * pooled))


def _error(moments: Tensor, weights: Tensor) -> Tensor:
    residual = torch.cat([weights.double(), -torch.ones(1, dtype=torch.float64)])
    return residual @ moments @ residual
