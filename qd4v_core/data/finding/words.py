"""What the names of folders and files say: which split, and whether images or labels."""

import os
import re
from collections.abc import Sequence
from typing import NamedTuple

SPLITS = ("train", "val", "test")
CLASS_LISTS = (
    r"(_?classes|class_?(names|dict|map|list)\w*|label_?(map|names)|(label_?|class_?)?colou?rs"
    r"|id2label)\.(txt|csv|tsv|json)|labels\.txt"
)
GROUPS_FILE = "groups.csv"
SPLIT_FILES = r"(data(set)?_?|train_?(val_?)?test_?)?splits?\.(json|ya?ml|csv|tsv)"

_SPLITS = {
    **dict.fromkeys(("train", "training", "trainval"), "train"),
    **dict.fromkeys(("val", "valid", "validation"), "val"),
    **dict.fromkeys(("test", "testing"), "test"),
}
_IMAGES = re.compile("images?|imgs?|pictures?|photos?|frames?|originals?|rgb|stills|leftimg8bit")
_LABELS = re.compile(
    "masks?|labell?ed|labels?|annotations?|annots?|anns?|groundtruths?|ground|truths?|gtfine"
    "|gtcoarse|gts?|segmentationclass|segmentations?|segs?|trimaps?|xmls?"
)
_OTHER = "dir|data|set|full|raw|approved|obj|jpe?g|png|list|ids|files|split"
_ANY = re.compile(
    "|".join([*sorted(_SPLITS, key=len, reverse=True), _IMAGES.pattern, _LABELS.pattern, _OTHER])
)
LETTER = re.compile(r"[^\W\d_]")
SEPARATOR = re.compile(r"[-_. ]")
_AFFIXES = "masks?|labels?|gt|seg|segmentation|annot|annotation|image|img"
_AFFIX = re.compile(
    rf"(^|[-_. ])({_AFFIXES}|sat|l|m|jpe?g|png|bmp|tiff?|webp)$|^({_AFFIXES})[-_ ]?"
)


class Meaning(NamedTuple):
    """`role` is ``images`` or ``labels``."""

    split: str | None = None
    role: str | None = None


def meaning(name: str) -> Meaning:
    """Of a name made only of the usual words, as ``img_dir``, ``val2017`` or ``trainannot``."""
    if LETTER.search(_ANY.sub("", name.lower())):
        return Meaning()
    words = _ANY.findall(name.lower())
    splits = {_SPLITS[word] for word in words if word in _SPLITS}
    roles = {"labels": _LABELS, "images": _IMAGES}
    role = next((name for name, own in roles.items() if any(map(own.fullmatch, words))), None)
    return Meaning(splits.pop() if len(splits) == 1 else None, role)


def split_named(text: str) -> str | None:
    return _SPLITS.get(text.strip().lower())


def split_in(text: str) -> str | None:
    """The last split that a path such as ``annotations/person_keypoints_val2017`` mentions."""
    words = re.findall("[A-Z]?[a-z]+|[A-Z]+", text)
    return next(filter(None, map(split_named, words[::-1])), None)


def without_splits(text: str) -> str:
    """What ``trainannot`` and ``valannot`` have in common."""
    return re.sub("|".join(sorted(_SPLITS, key=len, reverse=True)), "", text.lower())


def shared_ends(names: Sequence[str]) -> tuple[str, str]:
    """The letters that all of them start with, and those that all end in."""
    start = os.path.commonprefix(names)  # noqa: RUF071
    end = os.path.commonprefix([name[::-1] for name in names])  # noqa: RUF071
    return start, end[::-1]


def is_unlabelled(folder: str) -> bool:
    """Whether a folder's name says that it is no class."""
    return folder.lower() in ("unlabelled", "unlabeled")


def bare(stem: str) -> str:
    """What ``a_img`` and ``a_mask`` have in common."""
    return _AFFIX.sub("", stem.casefold())
