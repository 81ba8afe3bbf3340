"""ImageNet (ILSVRC 2012), in the three forms in which people have it.

The images and the devkit follow ``readme.txt`` of ``ILSVRC2012_devkit_t12`` and a published
listing of that folder. Kaggle's form follows published listings of the unpacked
``imagenet-object-localization-challenge.zip``.
"""

from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from PIL import Image
from samples import write_image

from published.files import structs, write_lines, write_mat, write_unread, write_xml

WORDS = {
    "n01440764": "tench, Tinca tinca",
    "n01443537": "goldfish, Carassius auratus",
    "n01484850": "great white shark, white shark, man-eater",
    "n01491361": "tiger shark, Galeocerdo cuvieri",
}
FORMS = ("archives", "sorted", "kaggle")
SIZE = (48, 40)
_EVALUATION = (
    *("compute_overlap", "demo_eval", "eval_flat", "eval_localization_flat", "get_class2node"),
    *("make_hash", "VOCreadrecxml", "VOCreadxml", "VOCxml2struct"),
)
_BOX = {"xmin": 5, "ymin": 4, "xmax": 40, "ymax": 30}


@dataclass
class ImageNet:
    """`data` is the folder that holds train/, val/ and test/, which is `root` but in Kaggle's form.
    `images` is by split, and `classes` gives the wnid of each image of train and val.
    """

    root: Path
    data: Path
    wnids: list[str]
    images: dict[str, list[Path]] = field(default_factory=dict)
    classes: dict[Path, str] = field(default_factory=dict)


def write_imagenet(parent, form="archives", counts=(4, 2, 1), devkit=True, wnids=tuple(WORDS)):
    """Writes ``parent/imagenet``, with `counts` images for each class in train, val and test.

    In the form ``archives`` val/ is flat, and only the devkit has its labels. In ``sorted`` val/
    has been moved into class folders. ``kaggle`` has a flat val/ too, and never the devkit.
    """
    assert form in FORMS
    root = parent / "imagenet"
    truth = ImageNet(root, root / "ILSVRC/Data/CLS-LOC" if form == "kaggle" else root, list(wnids))
    for split, count in zip(("train", "val", "test"), counts, strict=True):
        for index in range(count * len(wnids)):
            wnid = wnids[(index + 1) % len(wnids)]
            name = (
                f"{wnid}_{10026 + index}"
                if split == "train"
                else f"ILSVRC2012_{split}_{index + 1:08}"
            )
            inside = wnid if split == "train" or (split, form) == ("val", "sorted") else ""
            path = truth.data / split / inside / f"{name}.JPEG"
            write_image(path, SIZE, seed=sum(map(len, truth.images.values())))
            truth.images.setdefault(split, []).append(path)
            if split != "test":
                truth.classes[path] = wnid
    # The real train split has grey and CMYK images, and a PNG that is named as a JPEG.
    oddities = (("L", "JPEG"), ("CMYK", "JPEG"), ("RGBA", "PNG"))
    for path, (mode, kind) in zip(truth.images["train"], oddities, strict=False):
        with Image.open(path) as image:
            changed = image.convert(mode)
        changed.save(path, kind)
    if form == "kaggle":
        _write_kaggle(truth)
    elif devkit:
        _write_devkit(truth)
    return truth


def _write_devkit(truth):
    """The devkit numbers the classes from 1, in an order of its own, and then their ancestors."""
    folder, order = truth.root / "ILSVRC2012_devkit_t12", truth.wnids[::-1]
    write_unread(folder, ["COPYING", "readme.txt", *(f"evaluation/{x}.m" for x in _EVALUATION)])
    synsets = [
        {
            "ILSVRC2012_ID": number,
            "WNID": wnid,
            "words": WORDS.get(wnid, "entity"),
            "gloss": "generated",
            "num_children": 0 if wnid in order else len(order),
            "children": np.arange(1, 1 if wnid in order else len(order) + 1),
            "wordnet_height": int(wnid not in order),
            "num_train_images": 1300 * (wnid in order),
        }
        for number, wnid in enumerate([*order, "n00001740"], 1)
    ]
    write_mat(folder / "data/meta.mat", {"synsets": structs(synsets)[:, None]})
    numbers = [order.index(truth.classes[path]) + 1 for path in truth.images["val"]]
    write_lines(folder / "data/ILSVRC2012_validation_ground_truth.txt", numbers)
    write_lines(folder / "evaluation/demo.val.pred.txt", ["1 2 3 4 1"] * len(numbers))
    write_lines(folder / "evaluation/demo.val.pred.det.txt", ["1 5 4 40 30"] * len(numbers))


def _write_kaggle(truth):
    """Every val image has a box, but only some of train's do."""
    root, (train, val, test) = truth.root, truth.images.values()
    boxed = {"train": train[::3], "val": val}
    for split, images in boxed.items():
        rows = ["ImageId,PredictionString"]
        for path in images[::-1]:  # the real tables are not in the files' order
            wnid, inside = truth.classes[path], path.relative_to(truth.data)
            rows.append(f"{path.stem},{wnid} {' '.join(map(str, _BOX.values()))} ")
            entry = {"name": wnid, "pose": "Unspecified", "truncated": 0, "difficult": 0}
            fields = {"folder": path.parent.name, "filename": path.stem}
            fields["source"] = {"database": "ILSVRC_2012"}
            fields["size"] = {"width": SIZE[0], "height": SIZE[1], "depth": 3}
            fields |= {"segmented": 0, "object": {**entry, "bndbox": _BOX}}
            write_xml(root / "ILSVRC/Annotations/CLS-LOC" / inside.with_suffix(".xml"), fields)
        write_lines(root / f"LOC_{split}_solution.csv", rows)
    guesses = (f"{path.stem},{truth.wnids[0]} 1 1 2 2" for path in test)
    write_lines(root / "LOC_sample_submission.csv", ["ImageId,PredictionString", *guesses])
    write_lines(root / "LOC_synset_mapping.txt", (f"{x} {WORDS.get(x, x)}" for x in truth.wnids))
    lists = {"train_cls": train, "train_loc": boxed["train"], "val": val, "test": test}
    for name, images in lists.items():
        inside = truth.data / name.partition("_")[0]
        stems = (path.relative_to(inside).with_suffix("").as_posix() for path in sorted(images))
        lines = (f"{stem} {number}" for number, stem in enumerate(stems, 1))
        write_lines(root / f"ILSVRC/ImageSets/CLS-LOC/{name}.txt", lines)
