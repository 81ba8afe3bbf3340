"""How a peer spends its time: a schedule that follows the clock, and a search for its rate."""

import time
from collections.abc import Callable, Iterator

_FACTOR = 3  # between neighbouring learning rates
_MOST_TRIED = 5


def fractions_of(seconds: float) -> Iterator[float]:
    """Before each step, the part of the time that has gone. The last step may run over."""
    start = time.perf_counter()
    while (gone := (time.perf_counter() - start) / seconds) < 1:
        yield gone


def choose_lr(score: Callable[[float], float], usual: float) -> float:
    """The best of the usual rate and its two neighbours, going further while an end is the best."""

    def lr_at(step: int) -> float:
        return float(f"{usual * _FACTOR**step:.1g}")

    scores = {step: score(lr_at(step)) for step in (0, 1, -1)}
    while True:
        best = max(scores, key=scores.__getitem__)
        if min(scores) < best < max(scores) or len(scores) == _MOST_TRIED:
            return lr_at(best)
        further = best + (1 if best > 0 else -1)
        scores[further] = score(lr_at(further))
