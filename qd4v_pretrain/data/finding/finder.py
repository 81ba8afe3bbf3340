"""Finds the images that a list, a table or an annotation file names."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path
from urllib.parse import unquote

from qd4v_pretrain.data.finding.files import IMAGES, same_spelling
from qd4v_pretrain.data.finding.places import File
from qd4v_pretrain.data.finding.tree import Tree


class _Namesakes:
    """The files whose paths end alike, divided by the folder before that when it is asked for."""

    def __init__(self) -> None:
        self.files: list[File] = []
        self.chosen: dict[object, list[Path]] = {}
        self._by_folder: dict[str, _Namesakes] | None = None

    def within(self, folder: str, depth: int, top: int) -> _Namesakes | None:
        """`depth` counts folders up from the file, and the first `top` parts are the root's."""
        if self._by_folder is None:
            self._by_folder = defaultdict(_Namesakes)
            for file in self.files:
                if len(parts := file.path.parts) - 2 - depth >= top:
                    self._by_folder[same_spelling(parts[-2 - depth])].files.append(file)
        return self._by_folder.get(folder)


class Finder:
    """Goes by the end of a path, as labelling tools write those of the machine that they ran on.

    The extension may be left out, and the letters' case may differ, as it may on Windows. A search
    takes no longer where thousands of files have one name.
    """

    def __init__(self, root: Path, files: Iterable[File] | None = None) -> None:
        self.root = root
        self.problems: list[str] = []
        self.files = {x.path: x for x in (Tree(root).files(*IMAGES) if files is None else files)}
        self._by_name: dict[str, _Namesakes] = defaultdict(_Namesakes)
        for file in self.files.values():
            for name in (file.path.name, file.path.stem):
                self._by_name[_key(name)].files.append(file)
        self._folders = {same_spelling(path.parent.name) for path in self.files}
        self._splits = {file.place.split for file in self.files.values()}

    def answer_to(self, aliases: Iterable[tuple[str, File]]) -> None:
        """Further names for its files, which count where no image has that name of its own."""
        keyed = ((_key(name), file) for name, file in aliases)
        for alias, file in [x for x in keyed if x[0] and x[0] not in self._by_name]:
            self._by_name[alias].files.append(file)

    def has_folder(self, name: str) -> bool:
        """Whether images lie in a folder of that name."""
        return same_spelling(name) in self._folders

    def knows(self, name: str) -> bool:
        return self._parts(name)[-1].casefold() in self._by_name

    def __call__(
        self, name: str, split: str | None = None, near: Path | None = None
    ) -> Path | None:
        """A name that fits no image, or several, goes to `problems`.

        Of several, those in the folders of `split` come first, and then the one that lies beside
        the folder `near`, where the file that names it is.
        """
        *folders, last = parts = self._parts(name)
        best = self._best(folders, last, split)
        if len(best) > 1 and near is not None:
            homes = (near, near / "images", near.parent / "images", near.parent)
            paths = (home.joinpath(*parts) for home in homes)
            best = [path for path in paths if path in self.files][:1] or best
        if len(best) == 1:
            return best[0]
        cause = f"could be {best[0]} or {best[1]}" if best else f"is not in {self.root}"
        self.problems.append(f"{name}: {cause}")
        return None

    def _best(self, folders: list[str], last: str, split: str | None) -> list[Path]:
        if (fitting := self._by_name.get(last.casefold())) is None:
            return []
        top, shared = len(self.root.parts), 0
        for folder in folders[::-1]:
            if (fewer := fitting.within(folder, shared, top)) is None:
                break
            fitting, shared = fewer, shared + 1
        # A namesake must not stand in for an image that is missing from its own folder.
        elsewhere = bool(folders) and folders[-1] in self._folders
        if (last, split, elsewhere) not in fitting.chosen:
            fits = {}
            for path, place in fitting.files:
                depth = len(path.parts) - top - 1
                other_split = split in self._splits and place.split not in (None, split)
                if shared or not ((elsewhere and depth) or (other_split and split is not None)):
                    exact = last in (same_spelling(path.name), same_spelling(path.stem))
                    kind = (place.role != "labels", place.role == "images")
                    own_split = split is not None and place.split == split
                    fits[path] = (own_split, *kind, exact, shared == depth)
            most = max(fits.values(), default=None)
            fitting.chosen[last, split, elsewhere] = [x for x, fit in fits.items() if fit == most]
        return fitting.chosen[last, split, elsewhere]

    def _parts(self, name: str) -> list[str]:
        parts = same_spelling(name.strip()).replace("\\", "/").split("/")
        if parts[-1].casefold() not in self._by_name and "%" in name:
            return [same_spelling(unquote(part)) for part in parts]
        return parts


def _key(name: str) -> str:
    return same_spelling(name).casefold()
