"""The training images as the first release chose them, so that its stopped runs can go on."""

from collections.abc import Iterator
from pathlib import Path

from qd4v_core.data.finding.files import IMAGES
from qd4v_core.data.finding.sides import by_name
from qd4v_core.data.finding.tree import Tree, unwrap
from qd4v_core.data.lists import find_lists
from qd4v_core.data.pairing import pair_files
from qd4v_core.data.splits import assign_splits
from qd4v_core.progress import quietly
from qd4v_pretrain.data.folders import ImageFiles, ImageFolder, class_names


def earlier_choices(root: Path, num_classes: int, now: ImageFolder) -> Iterator[ImageFiles]:
    """That release set nothing aside, and knew only of folders and lists. The stored digest tells
    which of these it trained on.
    """
    yield ImageFiles(now.train.paths)  # it dropped train's labels if val had none
    tree = Tree(unwrap(root))
    every = tree.files(*IMAGES)
    images, masks = by_name(every)
    pairing = pair_files(images, masks)
    labels = pairing.labels
    homes = pairing.labelled_homes()
    if labels:
        kept = (x for x in images if x.place.home in homes or x.place.role or x.place.split)
        every = [x.in_split(x.place.split or labels.get(x.path, x).place.split) for x in kept]
    with quietly():
        listed = assign_splits(tree.root, every, find_lists(tree, bool(masks)))
    in_folders = [file for file in every if file.place.split == "train"]
    for files in (in_folders, [x for x in every if listed.get(x.path) == "train"], every):
        owners = {path: place.rest.partition("/")[0] for path, place in files}
        if now.classes:  # which may be a subset
            yield from _labelled(
                {x: own for x, own in owners.items() if own in now.classes}, now.classes
            )
        yield from _labelled(owners, class_names(root, set(owners.values()), num_classes))


def _labelled(owners: dict[Path, str], names: list[str]) -> Iterator[ImageFiles]:
    yield ImageFiles(list(owners))
    index = {name: position for position, name in enumerate(names)}
    if set(owners.values()) <= set(index):
        yield ImageFiles(list(owners), [index[owner] for owner in owners.values()])
