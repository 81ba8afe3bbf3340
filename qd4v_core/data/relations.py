"""Which images are related, so that a score on one says little if another was learnt from.

They are those of a given group, Roboflow's versions of one photo, and near-duplicates.
"""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from itertools import combinations, pairwise
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from qd4v_core.data.carving import key_of
from qd4v_core.data.decoding.survey import Seen
from qd4v_core.data.fingerprints import find_copies
from qd4v_core.data.groups import Groups

# SciPy, and what needs it, is imported where it is used, since the device tests run without it.
if TYPE_CHECKING:
    from qd4v_core.data.likeness import Likeness

MOST_COMPARED = 200_000  # images. Of more, only names and bytes are compared
STRETCHES = 6  # into which a video that is the whole data set is cut
_SHORTEST_CUT = 6  # images
_ALL_ALIKE = 0.8  # of a chain. If so many are like its first stretch, no cut can part them
_ROBOFLOW = re.compile(r"([^/]+?)(?:_(?:jpe?g|png|bmp|tiff?|webp))+\.rf\.\w{16,}\.\w+$", re.I)

Link = tuple[str, str]


class Relations:
    """Among the images that `files` has by their names. One that is no file has None.

    Unless it may `look` at them, only the given `groups` and byte copies count.
    """

    def __init__(
        self, files: Mapping[str, Path | None], groups: Groups | None = None, look: bool = True
    ) -> None:
        self.files, self.groups = files, groups or Groups()
        self._by_content = look
        self._by_pixels = look and len(files) <= MOST_COMPARED
        self._names = sorted(files)
        self._numbers = {name: number for number, name in enumerate(self._names)}

    @cached_property
    def _likeness(self) -> Likeness:
        from qd4v_core.data.likeness import Likeness
        from qd4v_core.data.sketches import sketch_all

        return Likeness(sketch_all([self.files[name] for name in self._names]))

    def twins(self, names: Sequence[str], among: Sequence[str]) -> dict[str, str]:
        """For each of the `names` that has one, a related image `among` the others."""
        if not (names and among):
            return {}
        found = {}
        if self._by_content:
            theirs = {tag: name for name in among for tag in self._tags(name)}
            found = {x: theirs[tag] for x in names for tag in self._tags(x) if tag in theirs}
        if self._by_pixels:
            rest = [self._numbers[x] for x in names if x not in found]
            pairs = self._likeness.twins(rest, [self._numbers[x] for x in among])
            return found | {self._names[a]: self._names[b] for a, b in pairs.items()}
        own = {file: name for name in names if (file := self.files[name])}
        others = {file: name for name in among if (file := self.files[name])}
        return found | {own[a]: others[b] for a, b in find_copies(own, others).items()}

    def keys(self, names: Sequence[str], stretches: int = STRETCHES) -> dict[str, str]:
        """What each image's side follows from. Those with one key are a group.

        A group's key is that of its first image, so that it stays where it is as copies are added.
        """
        from scipy.cluster.hierarchy import DisjointSet

        if not self._by_content:
            return {name: self._own_key(name) for name in names}
        names = sorted(set(names), key=_natural)
        sets = DisjointSet(names)
        for link in self._fixed_links(names):
            sets.merge(*link)
        units = {name: sets[name] for name in names}  # which no cut divides
        links = self._loose_links(names)
        for link in links:
            sets.merge(*link)
        members = defaultdict(list)
        for name in names:
            members[sets[name]].append(name)
        keys = {}
        for chain in members.values():
            count = round(stretches * len(chain) / len(names))
            for group in self._cut(chain, count, links, units):
                own = [self._own_key(name) for name in group]
                given = [key for key in own if key.startswith("group ")]
                keys.update(dict.fromkeys(group, min(given or own, key=_natural)))
        return keys

    def _own_key(self, name: str) -> str:
        if not self._by_content:
            return f"group {self.groups.of[name]}" if name in self.groups.of else key_of(name)
        return next(iter(self._tags(name)), key_of(name))

    def _tags(self, name: str) -> list[str]:
        """Images that share one are related, whatever they show."""
        tags = []
        if name in self.groups.of and self.groups.of[name] not in self.groups.videos:
            tags.append(f"group {self.groups.of[name]}")
        if exported := _ROBOFLOW.search(name):
            tags.append(key_of(f"{name[: exported.start()]}{exported[1]}.jpg"))
        return tags

    def _fixed_links(self, names: Sequence[str]) -> Iterable[Link]:
        first: dict[str, str] = {}
        for name in names:
            for tag in (*self._tags(name), f"name {key_of(name)}"):
                yield first.setdefault(tag, name), name

    def _loose_links(self, names: Sequence[str]) -> list[Link]:
        videos = defaultdict(list)
        for name in names:
            if self.groups.of.get(name) in self.groups.videos:
                videos[self.groups.of[name]].append(name)
        links = [link for frames in videos.values() for link in pairwise(frames)]
        if not self._by_pixels:
            return links + list(self.twins(names, names).items())
        pairs = self._likeness.links([self._numbers[name] for name in names])
        return links + [(self._names[a], self._names[b]) for a, b in pairs]

    def _cut(
        self, chain: list[str], count: int, links: Sequence[Link], units: Mapping[str, str]
    ) -> list[list[str]]:
        """Into `count` stretches, if it is like a video, whose ends have nothing in common."""
        if count < 2 or len(chain) < _SHORTEST_CUT:
            return [chain]
        stretches = defaultdict(list)
        places: dict[str, int] = {}
        for place, name in enumerate(_in_sequence(chain, links)):
            stretches[places.setdefault(units[name], place) * count // len(chain)].append(name)
        first, *later = stretches.values()
        rest = [name for stretch in later for name in stretch]
        if len(self.twins(rest, first)) >= _ALL_ALIKE * len(rest):
            return [chain]
        return [first, *later]


def related_files(paths: Sequence[Path], among: Sequence[Path]) -> dict[Path, Path]:
    """`Relations.twins`, for files from any folders."""
    files = {path.as_posix(): path for path in (*paths, *among)}
    twins = Relations(files).twins([x.as_posix() for x in paths], [x.as_posix() for x in among])
    return {files[a]: files[b] for a, b in twins.items()}


def look_alikes(splits: Mapping[str, Sequence[Seen]]) -> list[str]:
    """For ``qd4v check``: the images of two splits that are related, but not the same."""
    found = []
    for (a, earlier), (b, later) in combinations(splits.items(), 2):
        digests = {seen.digest for seen in earlier}
        own = [seen.path for seen in later if seen.digest not in digests]
        twins = related_files(own, [seen.path for seen in earlier])
        found += [f"{x} ({b}) looks like {twins[x]} ({a})" for x in own if x in twins]
    return found


def _in_sequence(chain: list[str], links: Sequence[Link]) -> list[str]:
    """As they are named, unless the `links` give an order that keeps neighbours much closer."""
    from scipy.sparse import csgraph, csr_matrix

    places = {name: place for place, name in enumerate(chain)}
    ends = np.array([(places[a], places[b]) for a, b in links if a in places], int).reshape(-1, 2)
    graph = csr_matrix((np.ones(len(ends)), tuple(ends.T)), shape=(len(chain),) * 2)
    order = csgraph.reverse_cuthill_mckee(graph)
    if 2 * np.ptp(order.argsort()[ends], axis=1).sum() < np.ptp(ends, axis=1).sum():
        return [chain[place] for place in order]
    return chain


def _natural(name: str) -> tuple[list[str | int], str]:
    """So that frame 9 comes before frame 10."""
    pieces = re.split(r"([0-9]{1,18})", name)
    return [int(x) if place % 2 else x for place, x in enumerate(pieces)], name
