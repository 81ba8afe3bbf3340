"""Seeded parts of a set of samples, in which each class is in proportion."""

import numpy as np


def carve(labels: np.ndarray, count: int, seed: int | None) -> np.ndarray:
    """A mask of `count` samples, or of fewer where a class would be left with none."""
    chance = np.random.default_rng(seed)
    _, classes, sizes = np.unique(labels, return_inverse=True, return_counts=True)
    order = np.lexsort((chance.random(len(labels)), classes))
    classes = classes[order]
    place = np.arange(len(labels)) - (sizes.cumsum() - sizes)[classes]
    turn = (place + chance.random(len(labels))) / sizes[classes]
    spare = place < sizes[classes] - 1
    chosen = np.zeros(len(labels), dtype=bool)
    chosen[order[spare][np.argsort(turn[spare])[:count]]] = True
    return chosen
