"""Finds files, passing over what operating systems and other programs leave among them."""

import os
import stat
import unicodedata
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import BinaryIO

from qd4v_core.data.decoding.kinds import ANY_ENDING, IMAGES, sift
from qd4v_core.data.finding.results import holds_only_results, not_data_at_root, not_data_in
from qd4v_core.errors import InputError
from qd4v_core.runs import MARKER
from qd4v_core.storage.ownership import OUTPUTS

_HIDDEN = (".", "~$", "__MACOSX", "@eaDir", "$RECYCLE.BIN", "System Volume Info", "lost+found")


def require_folder(folder: Path) -> None:
    if not folder.is_dir():
        cause = "is a file, not a folder" if folder.exists() else "does not exist"
        raise InputError(f"{folder} {cause}. Pass the folder that holds the data.")


def is_hidden(name: str) -> bool:
    return name.startswith(_HIDDEN)


def same_spelling(name: str) -> str:
    return unicodedata.normalize("NFC", name)  # macOS spells accents another way


def tidy_name(name: str) -> str:
    """Of a class. Names that look the same, as with a no-break space, are the same."""
    return (
        " ".join(same_spelling(name).replace("\0", " ").split()).encode(errors="replace").decode()
    )


def find_images(folder: Path) -> list[Path]:
    """Those in a format that cannot be read are named in a warning."""
    listing = sift(walk(folder, ANY_ENDING), IMAGES)
    return sorted(here / name for here, names in listing.items() for name in names)


def find_files(folder: Path, extensions: tuple[str, ...]) -> list[Path]:
    return sorted(here / name for here, names in walk(folder, extensions) for name in names)


def walk(
    folder: Path, extensions: tuple[str, ...], only: Collection[str] | None = None
) -> Iterator[tuple[Path, list[str]]]:
    """Each folder, with such files' names in it. Hidden ones, runs and overlays are skipped.

    With `only`, so are the subfolders of `folder` that have other names.
    """

    def refuse(error: OSError) -> None:
        if not isinstance(error, FileNotFoundError | NotADirectoryError):
            raise InputError(f"{error.filename} cannot be listed: {error.strerror}. Allow that.")

    results = not_data_at_root(folder, is_hidden)
    for parent, folders, names in os.walk(folder, onerror=refuse, followlinks=True):
        here = Path(parent)
        if MARKER in names and here != folder:
            folders.clear()
            continue
        if OUTPUTS in names and here != folder:
            results |= not_data_in(here)
        if results:
            names = [name for name in names if here / name not in results]
        if only is not None and here == folder:
            folders[:] = [name for name in folders if name in only]
        above = {path.resolve() for path in (here, *here.parents)}  # a link to these would loop
        folders[:] = sorted(
            name for name in folders if not is_hidden(name) and (here / name).resolve() not in above
        )
        yield here, sorted(x for x in names if not is_hidden(x) and x.lower().endswith(extensions))


def subfolders(folder: Path) -> list[Path]:
    results = not_data_at_root(folder, is_hidden)
    visible = (x for x in sorted(folder.iterdir()) if x.is_dir() and not is_hidden(x.name))
    return [path for path in visible if not holds_only_results(path, results, is_hidden)]


def open_file(path: Path | str) -> BinaryIO:
    try:
        status = Path(path).stat()
        if not stat.S_ISREG(status.st_mode):  # reading a pipe would never end
            raise InputError(f"{path}: is not an ordinary file. Replace or remove it.")
        return Path(path).open("rb")
    except OSError as error:
        cause = "its link leads nowhere" if os.path.islink(path) else error.strerror  # noqa: PTH114
        raise InputError(f"{path}: cannot be read ({cause}). Replace or remove it.") from None


def read_bytes(path: Path, most_mb: int) -> bytes:
    with open_file(path) as file:
        if (size := os.fstat(file.fileno()).st_size / 1e6) > most_mb:
            raise InputError(
                f"{path}: is {size:,.0f} MB, and the limit for such a file is {most_mb:,} MB. "
                "Check that it is the right file, or divide the data."
            )
        return file.read()
