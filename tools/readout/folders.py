"""Class folders, and finding the pictures that a list of labels names."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

from qd4v_pretrain.errors import InputError
from qd4v_pretrain.images import find_pictures, same_spelling
from qd4v_pretrain.progress import log
from qd4v_tools.readout.data import Data, Picture

_SPLIT_WORDS = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validation"), "val"),
    **dict.fromkeys(("test", "testing"), "test"),
}


def split_named(text: str) -> str | None:
    return _SPLIT_WORDS.get(text.strip().lower())


def split_in(text: str) -> str | None:
    """The last split that a path such as ``annotations/person_keypoints_val2017`` mentions."""
    return next(filter(None, map(split_named, re.findall("[A-Za-z]+", text)[::-1])), None)


def read_class_folders(root: Path) -> Data:
    """``<class>/...``, with or without a level of split folders above."""
    splits = [
        (x, split) for x in sorted(root.iterdir()) if x.is_dir() and (split := split_named(x.name))
    ]
    rows = [
        row for folder, split in splits or [(root, "train")] for row in in_classes(folder, split)
    ]
    if not rows:
        raise InputError(
            f"{root} holds no labelled pictures. Expected a folder for each class, a CSV file of "
            "file names and labels, COCO keypoints, or joints.mat."
        )
    return Data.of_classes(rows)


def in_classes(folder: Path, split: str) -> Iterator[tuple[Picture, str, str]]:
    loose = 0
    for path in find_pictures(folder):
        parts = path.relative_to(folder).parts
        if len(parts) > 1:
            yield Picture("/".join(parts), path), parts[0], split
        else:
            loose += 1
    if loose:
        log.warning(f"Left out {loose} pictures in {folder} that are in no class's folder.")


class Finder:
    """Finds a picture below `root` by the end of its path, with or without its extension."""

    def __init__(self, root: Path) -> None:
        self.root = root
        self.problems: list[str] = []
        self._by_name: dict[str, list[Path]] = defaultdict(list)
        for path in find_pictures(root):
            for name in (path.name, path.stem):
                self._by_name[same_spelling(name)].append(path)

    def knows(self, name: str) -> bool:
        return PurePosixPath(same_spelling(name).replace("\\", "/")).name in self._by_name

    def __call__(self, name: str, split: str) -> Picture | None:
        """A name that fits no picture, or several, goes to `problems`."""
        parts = PurePosixPath(same_spelling(name).replace("\\", "/")).parts
        found = self._by_name.get(parts[-1] if parts else "", [])

        def fit(path: Path) -> tuple[int, bool, bool]:
            folders = [same_spelling(x) for x in path.relative_to(self.root).parts[:-1]]
            pairs = list(zip(folders[::-1], parts[-2::-1], strict=False))
            shared = next((i for i, (a, b) in enumerate(pairs) if a != b), len(pairs))
            return shared, split_in("/".join(folders)) == split, shared == len(folders)

        best = max(map(fit, found), default=None) if len(found) > 1 else None
        found = [path for path in found if best is None or fit(path) == best]
        if len(found) == 1:
            return Picture(name, found[0])
        cause = f"could be {found[0]} or {found[1]}" if found else f"is not in {self.root}"
        self.problems.append(f"{name}: {cause}")
        return None
