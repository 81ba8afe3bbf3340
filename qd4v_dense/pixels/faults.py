"""Finds masks that look wrong, from predictions that were made without them.

A mask is doubted if it fits its prediction much worse than the others do, if a large part of one
class is surely another, or if it would fit much better once it was moved, mirrored or renamed. The
last tells a wrong mask from a hard image, on which no such change helps.
"""

from collections.abc import Callable, Iterator, Sequence
from itertools import combinations
from typing import NamedTuple

import numpy as np
from scipy import ndimage

from qd4v_core.pipeline.ranking import Finding, combined
from qd4v_core.progress import progress
from qd4v_dense.data.masks.files import IGNORE

_SIDE = 192
_REACH = 0.15  # of a side: the longest shift that is tried
_MOST_CLASSES = 6  # the commonest of an image, among which swaps are tried
_LEAST_SPREADS = (0.05, 0.03, 0.02, 0.03)
_SMALL = 0.3  # of a class's usual area: a smaller patch of it counts for less
_FLIPS: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "mirrored left to right": np.fliplr,
    "upside down": np.flipud,
    "turned by 180 degrees": np.flip,
}


class Compared(NamedTuple):
    """An image's labels, its prediction, and that one's confidence from 0 to 255."""

    truth: np.ndarray
    found: np.ndarray
    confidence: np.ndarray


def shrunk(truth: np.ndarray, found: np.ndarray, confidence: np.ndarray) -> Compared:
    step = max(1, round(max(truth.shape) / _SIDE))
    own = (truth[::step, ::step], found[::step, ::step], 255 * confidence[::step, ::step])
    return Compared(*(x.astype(np.uint8) for x in own))


def find_faults(each: Sequence[Compared], names: Sequence[str]) -> list[Finding]:
    judge = _Judge(each, names)
    signs = [judge.signs(own) for own in progress(each, "Comparing")]
    return combined(signs, _LEAST_SPREADS, (0, 3, 30, 9))


class _Judge:
    """It weighs a pixel by how seldom predictions of its class and confidence are wrong."""

    def __init__(self, each: Sequence[Compared], names: Sequence[str]) -> None:
        self.names, self.count = names, len(names)
        pixels, right = np.zeros((2, self.count, 16))
        for truth, found, confidence in each:
            known = truth != IGNORE
            cells = (found[known], confidence[known] // 16)
            np.add.at(pixels, cells, 1)
            np.add.at(right, cells, (truth == found)[known])
        self.trust = ((right + 10) / (pixels + 20)) ** 2
        totals = sum(self._confusion(*own[:2]) for own in each)
        self.usual = _ious(np.asarray(totals))
        self.typical = np.asarray(totals).sum(axis=0) / max(1, np.sum(totals))

    def signs(self, own: Compared) -> list[tuple[float, str]]:
        """Each is a figure that grows with the doubt, and its words."""
        truth, found, confidence = own
        confusion = self._confusion(truth, found)
        fit, weights = self._fit(confusion), self._weights(confusion)
        usual = max(0.05, float(weights @ self.usual))
        misfit = f"The mask fits the prediction badly: IoU {fit:.0%}, where {usual:.0%} is usual."
        trust = self.trust[found, confidence // 16]
        changes = (self._moves(truth, found), self._swaps(confusion))
        mended = [max([(fit, ""), *tried]) for tried in changes]
        return [
            (1 - fit / usual if confusion.any() else 0, misfit),
            self._mistaken(own, trust),
            *(
                (best - fit, f"{words}: mending that takes its IoU from {fit:.0%} to {best:.0%}.")
                for best, words in mended
            ),
        ]

    def _confusion(
        self, truth: np.ndarray, found: np.ndarray, weights: np.ndarray | None = None
    ) -> np.ndarray:
        pairs = truth.clip(max=self.count).astype(int).ravel() * self.count + found.ravel()
        flat = None if weights is None else weights.ravel()
        counts = np.bincount(pairs, flat, (self.count + 1) * self.count)
        return counts.reshape(-1, self.count)[:-1]

    @staticmethod
    def _weights(confusion: np.ndarray) -> np.ndarray:
        """Of each class. A small one counts for less, but a thin one still counts."""
        roots = np.sqrt(confusion.sum(axis=0) + confusion.sum(axis=1))
        return roots / max(roots.sum(), 1e-9)

    def _fit(self, confusion: np.ndarray) -> float:
        return float(self._weights(confusion) @ _ious(confusion))

    def _mistaken(self, own: Compared, trust: np.ndarray) -> tuple[float, str]:
        """The predicted class of which most lies, with good cause, well inside another's label."""
        truth, found, _ = own
        near = np.zeros(truth.shape, bool)
        for number in np.unique(found):
            near |= (found == number) & ndimage.maximum_filter(truth == number, 5)
        wrong = self._confusion(truth, found, trust * ~near)
        predicted = self._confusion(truth, found).sum(axis=0)
        small = _SMALL * predicted.sum() * self.typical + 1
        number = int((wrong.sum(axis=0) / (predicted + small)).argmax())
        name, label = self.names[number], self.names[int(wrong[:, number].argmax())]
        part = wrong[:, number].sum() / (predicted + small)[number]
        words = f"What looks like {name} is labelled {label}. It may be missing, or misnamed."
        return float(part), words

    def _moves(self, truth: np.ndarray, found: np.ndarray) -> Iterator[tuple[float, str]]:
        for words, flip in _FLIPS.items():
            yield self._fit(self._confusion(flip(truth), found)), f"The mask looks {words}"
        down, across = _best_shift(truth, found, self.count)
        moved = ndimage.shift(truth, (down, across), order=0, cval=IGNORE)
        # Pixels that leave the image must not count as mended.
        kept = self._confusion(np.where(moved == IGNORE, IGNORE, truth), found)
        gain = self._fit(self._confusion(moved, found)) - self._fit(kept)
        steps = (
            f"{abs(step) / side:.0%} too far {ways[step > 0]}"
            for step, side, ways in zip(
                (down, across), truth.shape, (("down", "up"), ("right", "left")), strict=True
            )
            if step
        )
        words = f"The mask looks shifted, {' and '.join(steps)}"
        yield self._fit(self._confusion(truth, found)) + gain, words

    def _swaps(self, confusion: np.ndarray) -> Iterator[tuple[float, str]]:
        commonest = np.argsort(-self._weights(confusion))[:_MOST_CLASSES]
        for a, b in combinations(sorted(commonest), 2):
            swapped = confusion.copy()
            swapped[[a, b]] = confusion[[b, a]]
            words = f"The classes {self.names[a]} and {self.names[b]} look swapped"
            yield self._fit(swapped), words


def _ious(confusion: np.ndarray) -> np.ndarray:
    tp = confusion.diagonal()
    return tp / np.maximum(confusion.sum(axis=0) + confusion.sum(axis=1) - tp, 1)


def _best_shift(truth: np.ndarray, found: np.ndarray, count: int) -> tuple[int, int]:
    """That of the mask, by the peak of its classes' cross-correlation with the prediction's."""
    shape, total = [side + round(_REACH * side) for side in truth.shape], np.zeros(())
    known = truth != IGNORE
    for number in np.argsort(-np.bincount(found.ravel(), minlength=count))[:_MOST_CLASSES]:
        ours, theirs = (
            x - x[known].sum() / max(1, known.sum()) for x in (truth == number, found == number)
        )
        spread = np.sqrt(np.square(ours * known).sum() * np.square(theirs).sum())
        spectra = np.fft.rfft2(theirs, shape) * np.fft.rfft2(ours * known, shape).conj()
        total = total + spectra / (spread + 0.01 * truth.size)
    scores = np.fft.irfft2(total, shape)
    reach = [
        np.r_[0 : n - side + 1, side - n : 0] for n, side in zip(shape, truth.shape, strict=True)
    ]
    row, column = np.unravel_index(scores[np.ix_(*reach)].argmax(), [len(x) for x in reach])
    return int(reach[0][row]), int(reach[1][column])
