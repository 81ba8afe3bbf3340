"""The training pictures as the first release chose them, so that its stopped runs can go on."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path

from qd4v_pretrain.core.progress import quietly
from qd4v_pretrain.data.finding.files import PICTURES
from qd4v_pretrain.data.finding.sides import by_name
from qd4v_pretrain.data.finding.tree import Tree, unwrap
from qd4v_pretrain.data.folders import PictureFolder, Pictures, class_names
from qd4v_pretrain.data.lists import find_lists
from qd4v_pretrain.data.pairing import pair_files
from qd4v_pretrain.data.splits import assign_splits


def earlier_choices(root: Path, num_classes: int, now: PictureFolder) -> Iterator[Pictures]:
    """That release set nothing aside, and knew only of folders and lists. The stored digest tells
    which of these it trained on.
    """
    yield Pictures(now.train.paths)  # it dropped train's labels if val had none
    tree = Tree(unwrap(root))
    images = tree.files(*PICTURES)
    pictures, masks = by_name(images)
    labels = (pairing := pair_files(pictures, masks)).labels
    homes = pairing.labelled_homes()
    if labels:
        kept = (x for x in pictures if x.place.home in homes or x.place.role or x.place.split)
        images = [x.in_split(x.place.split or labels.get(x.path, x).place.split) for x in kept]
    with quietly():
        listed = assign_splits(tree.root, images, find_lists(tree, bool(masks)))
    in_folders = [file for file in images if file.place.split == "train"]
    for files in (in_folders, [x for x in images if listed.get(x.path) == "train"], images):
        owners = {path: place.rest.partition("/")[0] for path, place in files}
        if now.classes:  # which may be a subset
            yield from _labelled(
                {x: own for x, own in owners.items() if own in now.classes}, now.classes
            )
        yield from _labelled(owners, class_names(root, set(owners.values()), num_classes))


def _labelled(owners: dict[Path, str], names: list[str]) -> Iterator[Pictures]:
    yield Pictures(list(owners))
    index = {name: position for position, name in enumerate(names)}
    if set(owners.values()) <= set(index):
        yield Pictures(list(owners), [index[owner] for owner in owners.values()])
