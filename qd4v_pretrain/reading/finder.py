"""Finds the pictures that a list, a table or an annotation file names."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path
from urllib.parse import unquote

from qd4v_pretrain.reading.files import PICTURES, same_spelling
from qd4v_pretrain.reading.tree import File, Tree


class Finder:
    """Goes by the end of a path, as labelling tools write those of the machine that they ran on.

    The extension may be left out, and the letters' case may differ, as it may on Windows.
    """

    def __init__(self, root: Path, files: Iterable[File] | None = None) -> None:
        self.root = root
        self.problems: list[str] = []
        self._by_name: dict[str, list[File]] = defaultdict(list)
        folders = set()
        for file in Tree(root).files(*PICTURES) if files is None else files:
            folders.add((file.path.parent.name, file.place.split))
            for name in (file.path.name, file.path.stem):
                self._by_name[same_spelling(name).casefold()].append(file)
        self._folders = {same_spelling(name) for name, _ in folders}
        self._splits = {split for _, split in folders}

    def knows(self, name: str) -> bool:
        return self._parts(name)[-1].casefold() in self._by_name

    def __call__(self, name: str, split: str | None = None) -> Path | None:
        """A name that fits no picture, or several, goes to `problems`."""
        *folders, last = self._parts(name)
        fits = {}
        for path, place in self._by_name.get(last.casefold(), []):
            own = [same_spelling(x) for x in path.parts[len(self.root.parts) : -1]]
            pairs = list(zip(own[::-1], folders[::-1], strict=False))
            shared = next((i for i, (a, b) in enumerate(pairs) if a != b), len(pairs))
            # A namesake must not stand in for a picture that is missing from its own folder.
            elsewhere = bool(own and folders) and folders[-1] in self._folders
            other_split = split in self._splits and place.split not in (None, split)
            if shared or not (elsewhere or (other_split and split is not None)):
                exact = last in (same_spelling(path.name), same_spelling(path.stem))
                kind = (place.role != "labels", place.role == "pictures")
                fits[path] = (shared, place.split == split, *kind, exact, shared == len(own))
        top = max(fits.values(), default=None)
        best = [path for path, fit in fits.items() if fit == top]
        if len(best) == 1:
            return best[0]
        cause = f"could be {best[0]} or {best[1]}" if best else f"is not in {self.root}"
        self.problems.append(f"{name}: {cause}")
        return None

    def _parts(self, name: str) -> list[str]:
        parts = same_spelling(name.strip()).replace("\\", "/").split("/")
        if parts[-1].casefold() not in self._by_name and "%" in name:
            return [same_spelling(unquote(part)) for part in parts]
        return parts
