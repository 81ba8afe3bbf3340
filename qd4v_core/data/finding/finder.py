"""Finds the images that a list, a table or an annotation file names."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path
from urllib.parse import unquote

from qd4v_core.data.finding.files import IMAGES, same_spelling
from qd4v_core.data.finding.places import File
from qd4v_core.data.finding.tree import Tree

# What Label Studio puts before the name of a file that it was given or has fetched. Not a date.
_UPLOADED = re.compile(r"^(?!(19|20)\d\d[01]\d[0-3]\d)([0-9a-f]{8}|[0-9a-f]{32})(-|__)(?=.)")


def before_upload(name: str) -> str:
    return _UPLOADED.sub("", name)


class _Namesakes:
    """The files whose paths end alike, divided by the folder before that when it is asked for."""

    def __init__(self) -> None:
        self.files: list[File] = []
        self.chosen: dict[object, list[Path]] = {}
        self._by_parent: dict[Path, list[Path]] = {}
        self._by_folder: dict[str, _Namesakes] | None = None

    def inside(self, folder: Path) -> list[Path]:
        if not self._by_parent:
            for file in self.files:
                self._by_parent.setdefault(file.path.parent, []).append(file.path)
        return self._by_parent.get(folder, [])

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
        # Lists and tables drop the spaces that a name starts with.
        self.answer_to(
            (name.strip(), file)
            for file in self.files.values()
            for name in (file.path.name, file.path.stem)
            if name != name.strip()
        )
        self._folders = {same_spelling(path.parent.name) for path in self.files}
        self._knows_uploads = False
        self._splits = {file.place.split for file in self.files.values()}

    def answer_to(self, aliases: Iterable[tuple[str, File]]) -> None:
        """Further names for its files, which count where no image has that name of its own."""
        keyed = ((_key(name), file) for name, file in aliases)
        for alias, file in [(key, x) for key, x in keyed if key and key not in self._by_name]:
            self._by_name[alias].files.append(file)

    def has_folder(self, name: str) -> bool:
        """Whether images lie in a folder of that name."""
        return same_spelling(name) in self._folders

    def knows(self, name: str) -> bool:
        return self._parts(name)[-1].casefold() in self._by_name

    def identity(self, name: str) -> object:
        """The same for two names of one image."""
        *folders, last = self._parts(name)
        return tuple(self._best(folders, last, None))

    def __call__(
        self, name: str, split: str | None = None, near: Path | None = None
    ) -> Path | None:
        """A name that fits no image, or several, goes to `problems`.

        Of several, those in the folders of `split` come first, and then the one that lies beside
        the folder `near`, where the file that names it is.
        """
        *folders, last = self._parts(name)
        best = self._best(folders, last, split)
        if len(best) > 1 and near is not None:
            best = self._beside(near, folders, last) or best
        if len(best) == 1:
            return best[0]
        cause = f"could be {best[0]} or {best[1]}" if best else f"is not in {self.root}"
        self.problems.append(f"{name}: {cause}")
        return None

    def _beside(self, near: Path, folders: list[str], last: str) -> list[Path]:
        """Without a search through all of a name's files, which may be thousands."""
        homes = (near, near / "images", near.parent / "images", near.parent)
        namesakes = self._by_name[last.casefold()]
        # CVAT's name for the images of no subset is `default`.
        for home in (*homes, *(x / "default" for x in homes)):
            if own := namesakes.inside(home.joinpath(*folders)):
                return own
        return []

    def _best(self, folders: list[str], last: str, split: str | None) -> list[Path]:
        if (fitting := self._by_name.get(last.casefold())) is None:
            return []
        top = len(self.root.parts)
        shared = 0  # the number of folders, up from the file, that agree with the name
        for folder in reversed(folders):
            if (fewer := fitting.within(folder, shared, top)) is None:
                break
            fitting = fewer
            shared = shared + 1
        # A namesake must not stand in for an image that is missing from its own folder.
        elsewhere = bool(folders) and folders[-1] in self._folders
        if (last, split, elsewhere) not in fitting.chosen:
            fits = {}
            for path, place in fitting.files:
                depth = len(path.parts) - top - 1
                has_split = split is not None and split in self._splits
                other_split = has_split and place.split not in (None, split)
                if shared or not ((elsewhere and depth) or other_split):
                    exact = last in (same_spelling(path.name), same_spelling(path.stem))
                    kind = (place.role != "labels", place.role == "images")
                    own_split = split is not None and place.split == split
                    fits[path] = (own_split, *kind, exact, shared == depth)
            most = max(fits.values(), default=None)
            fitting.chosen[last, split, elsewhere] = [x for x, fit in fits.items() if fit == most]
        return fitting.chosen[last, split, elsewhere]

    def _parts(self, name: str) -> list[str]:
        parts = same_spelling(name).replace("\\", "/").split("/")
        if parts[-1].casefold() not in self._by_name:
            parts = same_spelling(name.strip()).replace("\\", "/").split("/")
        if parts[-1].casefold() not in self._by_name and "%" in name:
            parts = [same_spelling(unquote(part)) for part in parts]
        if parts[-1].casefold() not in self._by_name and _UPLOADED.match(parts[-1]):
            self._answer_to_uploads()
            return [before_upload(parts[-1])]  # its folders are those of Label Studio's own store
        return parts

    def _answer_to_uploads(self) -> None:
        """Label Studio also drops or replaces some letters of a name."""
        if not self._knows_uploads:
            self._knows_uploads = True
            self.answer_to(
                (re.sub(r"[^-\w.]", "", same_spelling(name).replace(" ", "_")), file)
                for file in self.files.values()
                for name in (file.path.name, file.path.stem)
            )


def _key(name: str) -> str:
    return same_spelling(name).casefold()
