"""Cityscapes: what ``leftImg8bit_trainvaltest.zip`` and ``gtFine_trainvaltest.zip`` unpack into.

The layout follows "Dataset Structure" in the README of mcordts/cityscapesScripts, and the ids and
colours are those of its ``helpers/labels.py``.
"""

import json
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from published.files import save_image, write_lines, write_unread
from qd4v_tools.scenes import draw_scene

# By id: the name, the train id and the colour. The last three have no train id, so are ignored.
LABELS = {
    7: ("road", 0, (128, 64, 128)),
    11: ("building", 2, (70, 70, 70)),
    21: ("vegetation", 8, (107, 142, 35)),
    22: ("terrain", 9, (152, 251, 152)),
    23: ("sky", 10, (70, 130, 180)),
    26: ("car", 13, (0, 0, 142)),
    0: ("unlabeled", 255, (0, 0, 0)),
    1: ("ego vehicle", 255, (0, 0, 0)),
    2: ("rectification border", 255, (0, 0, 0)),
}
SIZE = (128, 64)
_OF_SCENE = np.array([23, 22, 7, 11, 21, 26], np.uint8)  # sky, grass, road, house, tree, ball
_CITIES = {
    "train": ("aachen", "bochum"),
    "val": ("frankfurt", "lindau"),
    "test": ("berlin", "bonn"),
    "train_extra": ("augsburg", "bad-honnef"),
}


@dataclass
class Cityscapes:
    """`images` is by split. `masks` gives an image's fine ``labelIds`` file; those of test hold no
    class. `shown` names the classes that every train and val mask holds, in their usual order.
    """

    root: Path
    images: dict[str, list[Path]] = field(default_factory=dict)
    masks: dict[Path, Path] = field(default_factory=dict)
    shown: tuple[str, ...] = ("road", "building", "vegetation", "terrain", "sky", "car")


def write_cityscapes(parent, counts=(6, 2, 2), train_ids=False, coarse=False):
    """Writes ``parent/cityscapes``, with `counts` images in train, val and test.

    `train_ids` adds the ``labelTrainIds`` files that the set's scripts make. `coarse` adds
    ``gtCoarse.zip`` and ``leftImg8bit_trainextra.zip``, with two images in train_extra.
    """
    truth = Cityscapes(parent / "cityscapes")
    write_unread(truth.root, ["README", "license.txt"])
    sizes = dict(zip(_CITIES, (*counts, 2 * coarse), strict=True))
    for seed, (split, index) in enumerate((x, i) for x in sizes for i in range(sizes[x])):
        city = _CITIES[split][2 * index // sizes[split]]
        stem = f"{split}/{city}/{city}_{index:06}_000019"
        image, scene, _ = draw_scene(SIZE, seed)
        path = save_image(truth.root / f"leftImg8bit/{stem}_leftImg8bit.png", image)
        truth.images.setdefault(split, []).append(path)
        ids = _OF_SCENE[np.asarray(scene)]
        ids[:2, :24] = _OF_SCENE.repeat(4)
        if split == "test":
            ids[:] = 0
        ids[-4:], ids[:, -2:] = 1, 2
        if split != "train_extra":
            truth.masks[path] = _write_labels(truth.root, "gtFine", stem, ids, train_ids)
        if coarse and split != "test":
            ids[::8] = 0
            _write_labels(truth.root, "gtCoarse", stem, ids, train_ids)
    return truth


def _write_labels(root, kind, stem, ids, train_ids):
    def named(ending):
        return root / kind / f"{stem}_{kind}_{ending}"

    colours, trained = np.full((256, 4), 255, np.uint8), np.zeros(256, np.uint8)
    objects = []
    for value, (name, train_id, colour) in LABELS.items():
        colours[value, :3], trained[value] = colour, train_id
        ys, xs = np.nonzero(ids == value)
        if value and len(xs):
            left, top, right, bottom = map(int, (xs.min(), ys.min(), xs.max(), ys.max()))
            polygon = [[left, top], [right, top], [right, bottom], [left, bottom]]
            objects.append({"label": name, "polygon": polygon})
    document = {"imgHeight": SIZE[1], "imgWidth": SIZE[0], "objects": objects}
    write_lines(named("polygons.json"), [json.dumps(document, indent=4)])
    save_image(named("color.png"), colours[ids])
    # An instance is 1000 times its class's id, plus its number.
    save_image(named("instanceIds.png"), np.where(ids == 26, 26000, ids.astype(np.uint16)))
    if train_ids:
        save_image(named("labelTrainIds.png"), trained[ids])
    return save_image(named("labelIds.png"), ids)
