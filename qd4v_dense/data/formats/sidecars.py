"""What the formats share that give each image a file of its own."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from qd4v_dense.data.boxes.records import Labelled, Reading
from qd4v_pretrain.data.decoding.survey import check_each
from qd4v_pretrain.data.finding.tree import Tree
from qd4v_pretrain.data.pairing import Paired, Pairing, pair_files


class Sidecars(NamedTuple):
    """Paired and split, but not yet parsed. `read` takes a file and its image."""

    splits: Mapping[str, Sequence[Paired]]
    pairing: Pairing
    read: Callable[[Path, Path], Labelled]

    def unparsed(self) -> Reading:
        """As if no image had a box, for those who need only the splits."""
        splits = {
            split: [Labelled(image, file or image, None, []) for image, file in pairs]
            for split, pairs in self.splits.items()
        }
        return Reading(splits, self.pairing.accounted_for())

    def parsed(self) -> Reading:
        """An image with no file has no boxes."""

        def one(item: tuple[str, Paired]) -> Labelled:
            image, file = item[1]
            return Labelled(image, image, None, []) if file is None else self.read(file, image)

        found: dict[str, list[Labelled]] = {}
        items = [(split, pair) for split, pairs in self.splits.items() for pair in pairs]
        for (split, _), labelled in check_each(items, one, "Reading labels"):
            found.setdefault(split, []).append(labelled)
        return Reading(found, self.pairing.accounted_for())


def pair_format(tree: Tree, key: str, suffix: str) -> Pairing:
    """With the files in that format, and those that may be such files, damaged or empty."""
    if not tree.in_format(key):
        return pair_files(tree.images(), [])
    files = [
        file for file in tree.files(suffix) if tree.label_files.get(file, key) in (key, "unknown")
    ]
    return pair_files(tree.images(), files)
