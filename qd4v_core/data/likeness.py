"""Finds near-duplicates: copies that were resized, saved again, shifted, mirrored, turned or
recoloured, and a video's neighbouring frames.

Similar patches give each image a few candidates, and aligning each such pair verifies it.
"""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from functools import cached_property, lru_cache

import numpy as np
from scipy.cluster.hierarchy import DisjointSet

from qd4v_core.data.aligning import View, compare
from qd4v_core.data.sketches import Sketch

ALIKE = 0.75
_COPY = 0.99
_LEAF = 1024
_TREES = 3
_PARTNERS = 3
_SAMPLED = 64
_FEWEST_FOR_A_VIEW = 12  # images


class Likeness:
    """An image is given as its index in `sketches`."""

    def __init__(self, sketches: Sequence[Sketch | None]) -> None:
        self._sketches = {index: x for index, x in enumerate(sketches) if x is not None}
        self._view = lru_cache(maxsize=2048)(lambda index: View(self._sketches[index]))
        self._verdicts: dict[tuple[int, int], bool] = {}

    def links(self, images: Sequence[int]) -> list[tuple[int, int]]:
        """Pairs of near-duplicates: enough of them to connect all that are connected."""
        first: dict[bytes, int] = {}
        sketched = (x for x in images if x in self._sketches)
        links = [(first.setdefault(self._sketches[x].digest, x), x) for x in sketched]
        links = [(a, b) for a, b in links if a != b]
        distinct = list(first.values())
        sets = DisjointSet(distinct)
        asking = set(distinct)
        while asking and sets.n_subsets > 1:  # an image's closest partners may hide others
            before = len(links)
            for a, b in self._nominated(distinct, [sets[x] for x in distinct], asking):
                if not sets.connected(a, b) and self._are_alike(a, b):
                    sets.merge(a, b)
                    links.append((a, b))
            grown = {sets[a] for a, _ in links[before:]}
            asking = {x for x in distinct if sets[x] in grown}
        return links

    def twins(self, images: Sequence[int], among: Sequence[int]) -> dict[int, int]:
        """For each of the `images` that has one, a near-duplicate `among` the others."""
        theirs = {self._sketches[x].digest: x for x in among if x in self._sketches}
        digests = {x: self._sketches[x].digest for x in images if x in self._sketches}
        found = {x: theirs[digest] for x, digest in digests.items() if digest in theirs}
        others = list(theirs.values())
        while others and (asking := [x for x in digests if x not in found]):
            before = len(found)
            sides = [0] * len(asking) + [1] * len(others)
            for a, b in self._nominated([*asking, *others], sides, set(asking)):
                if a not in found and self._are_alike(a, b):
                    found[a] = b
            if len(found) == before:
                break
        return found

    def _are_alike(self, a: int, b: int) -> bool:
        if (pair := (min(a, b), max(a, b))) not in self._verdicts:
            likeness, moved = compare(*map(self._view, pair))
            self._verdicts[pair] = likeness >= (ALIKE if moved else self._alike_in_place)
        return self._verdicts[pair]

    @cached_property
    def _alike_in_place(self) -> float:
        """A fixed camera gives all its images one background, which makes them no copies."""
        images = list({x.digest: index for index, x in self._sketches.items()}.values())
        if len(images) < _FEWEST_FOR_A_VIEW:
            return ALIKE
        sample = images[:: math.ceil(len(images) / _SAMPLED)]
        rows = np.stack([self._view(x).samples for x in sample])
        rows /= np.linalg.norm(rows, axis=1, keepdims=True) + 1e-6
        usual = float(np.quantile((rows @ rows.T)[np.triu_indices(len(rows), 1)], 0.7))
        return float(np.clip(1 - (1 - usual) / 4, ALIKE, _COPY))

    def _nominated(
        self, images: Sequence[int], sides: Sequence[int], asking: set[int]
    ) -> Iterator[tuple[int, int]]:
        """Candidate pairs: each image of `asking`, with its nearest neighbours on other `sides`."""
        sketches = [self._sketches[x] for x in images]
        side_of = np.array(sides)
        asks = np.array([x in asking for x in images])
        layouts = np.stack([x.layout for x in sketches])
        for a, b, _ in zip(*_nearest(layouts, side_of, asks), strict=True):
            yield images[a], images[b]
        owners = np.repeat(np.arange(len(images)), [len(x.patches) for x in sketches])
        patches = np.concatenate([x.patches for x in sketches])
        rows, partners, cosines = _nearest(patches, side_of[owners], asks[owners])
        pairs, which = np.unique(owners[rows] * len(images) + owners[partners], return_inverse=True)
        votes = np.bincount(which, 1 / (1.02 - cosines) ** 2)
        taken: Counter[int] = Counter()
        for pair in pairs[np.argsort(-votes, kind="stable")].tolist():
            a, b = divmod(pair, len(images))
            taken[a] += 1
            if taken[a] <= _PARTNERS:
                yield images[a], images[b]


def _nearest(
    rows: np.ndarray, sides: np.ndarray, asks: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The query rows (`asks`), the most similar row on another side for each, and their cosines.

    Only rows in one leaf of a random projection tree are compared, so the time is n log n.
    """
    partners, cosines = np.zeros(len(rows), int), np.zeros(len(rows))
    for seed in range(1 if len(rows) <= _LEAF else _TREES):
        for leaf in _leaves(rows, np.arange(len(rows)), np.random.default_rng(seed)):
            if not len(own := leaf[asks[leaf]]):
                continue
            products = rows[own].astype(np.float32) @ rows[leaf].T.astype(np.float32)
            products[sides[own, None] == sides[leaf]] = 0
            best = products.argmax(axis=1)
            found = products[np.arange(len(own)), best] / 127**2
            better = found > cosines[own]
            partners[own[better]] = leaf[best[better]]
            cosines[own[better]] = found[better]
    answered = np.flatnonzero(cosines)
    return answered, partners[answered], cosines[answered].clip(max=1)


def _leaves(rows: np.ndarray, own: np.ndarray, rng: np.random.Generator) -> Iterator[np.ndarray]:
    if len(own) <= _LEAF:
        yield own
        return
    a, b = rows[rng.choice(own, 2)].astype(np.float32)
    order = np.argsort(rows[own] @ (a - b), kind="stable")
    for half in np.array_split(own[order], 2):
        yield from _leaves(rows, half, rng)
