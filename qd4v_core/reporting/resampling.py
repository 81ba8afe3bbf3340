"""Says how far a score could move on other images, by resampling those that were scored."""

import json
import math
from collections.abc import Hashable, Mapping, Sequence

import numpy as np
from scipy import special

FORMAT = 1
FEWEST_UNITS = 8  # of independent images or groups. With fewer, no interval can be trusted
_MANY_UNITS = 100  # a class that so many lack is taken to be absent from other images too

Interval = list[float] | None


def draws(images: int) -> np.ndarray:
    """(draws, images): how often each counts. Always the same, so two runs' scores are paired."""
    generator = np.random.default_rng(0)
    return np.array(
        [
            np.bincount(generator.integers(images, size=images), minlength=images)
            for _ in range(_number_of_draws(images))
        ]
    )


def _number_of_draws(images: int) -> int:
    return 1000 if images <= 1000 else 200


class Resampler:
    """95% intervals for the score on other images. `groups` has each scored image's, and `folds`
    says that they were scored out of so many folds. docs/reports.md gives the method.

    `times` (1 + draws, images) is how often each image counts. The methods take the score for
    each of those rows, of which the first counts every image once and so gives the score itself.
    """

    def __init__(self, groups: Sequence[Hashable], folds: int = 0) -> None:
        numbers: dict[Hashable, int] = {}
        places = [numbers.setdefault(group, len(numbers)) for group in groups]
        drawn = draws(len(numbers))[: _number_of_draws(len(places)), places]
        self.times = np.vstack([np.ones(len(places), int), drawn])
        # Kish's effective number: a few large groups among small ones count as few.
        self.units = len(places) ** 2 / float(np.square(np.bincount(places)).sum())
        # Nadeau and Bengio's correction, as the folds' models learnt from each other's images.
        self._inflation = 1 + folds / (folds - 1) if folds else 1.0

    def margin(self, scores: np.ndarray) -> float | None:
        """Half the width of a symmetric interval. The draws' distances are taken from the score
        and not from their own mean, so that the bias of a small sample widens it.
        """
        errors = scores[1:] - scores[0]
        errors = errors[np.isfinite(errors)]
        if self.units < FEWEST_UNITS or not len(errors):
            return None
        variance = self._inflation * np.square(errors).mean() * self.units / (self.units - 1)
        return float(special.stdtrit(self.units - 1, 0.975) * math.sqrt(variance))

    def of_percentage(self, scores: np.ndarray, classes_shown: float = 1) -> Interval:
        """Korn and Graubard's: the exact binomial interval of as many trials as have this margin.

        For a mean over classes, `classes_shown` is the fraction of them that the images show.
        Other images may show the rest, so the lower end counts those as 0.
        """
        if (margin := self.margin(scores)) is None:
            return None
        fraction = float(scores[0]) / 100
        trials = self.units / self._inflation  # where all score alike, as with no mistake at all
        if margin > 1e-6 and 0 < fraction < 1:
            trials = fraction * (1 - fraction) * (196 / margin) ** 2
        hits = fraction * trials
        misses = trials - hits
        low = special.betaincinv(hits, misses + 1, 0.025) if hits > 0 else 0
        high = special.betaincinv(hits + 1, misses, 0.975) if misses > 0 else 1
        if self.units < _MANY_UNITS:
            low *= classes_shown
        return [100 * float(low), 100 * float(high)]

    def of_r2(self, scores: np.ndarray) -> Interval:
        """R² has no floor, so this is symmetric in the logarithm of what it leaves unexplained."""
        unexplained = np.maximum(100 - scores, 1e-9)
        if not (margin := self.margin(np.log(unexplained))):
            return None
        return [100 - float(unexplained[0]) * math.exp(x) for x in (margin, -margin)]

    def of_difference(self, scores: np.ndarray) -> Interval:
        if not (margin := self.margin(scores)):
            return None
        return [float(scores[0]) - margin, float(scores[0]) + margin]


def resampled_as_json(scores: Mapping[str, np.ndarray]) -> str:
    """`scores` has each draw's, for ``fused`` and perhaps ``baseline``."""
    rounded = {
        name: [None if math.isnan(x) else round(x, 3) for x in own.tolist()]
        for name, own in scores.items()
    }
    return json.dumps({"format": FORMAT, **rounded}) + "\n"
