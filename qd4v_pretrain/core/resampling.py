"""Says how far a score could move on other images, by resampling those that were scored."""

import json
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from qd4v_pretrain.core import runs

FORMAT = 1


def draws(images: int) -> np.ndarray:
    """(draws, images): how often each counts. Always the same, so two runs' scores are paired."""
    generator = np.random.default_rng(0)
    return np.array(
        [
            np.bincount(generator.integers(images, size=images), minlength=images)
            for _ in range(1000 if images <= 1000 else 200)
        ]
    )


def with_gain(scores: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    gain = {"gain": scores["fused"] - scores["baseline"]} if "baseline" in scores else {}
    return {**scores, **gain}


def central(scores: np.ndarray) -> list[float]:
    """The middle 95% over the first axis, of the draws that have a score."""
    return np.nanpercentile(scores, [2.5, 97.5], axis=0).T.tolist()


def write_resampled(folder: Path, scores: Mapping[str, np.ndarray]) -> dict[str, list[float]]:
    """`scores` has each draw's, for ``fused`` and perhaps ``baseline``. Gives the intervals."""
    rounded = {
        k: [round(x, 3) if x == x else None for x in own.tolist()] for k, own in scores.items()
    }
    runs.write_text(folder / runs.RESAMPLED, json.dumps({"format": FORMAT, **rounded}) + "\n")
    return {k: central(own) for k, own in with_gain(scores).items() if not np.isnan(own).all()}
