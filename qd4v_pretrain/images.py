"""The one way to find and open pictures."""

from __future__ import annotations

import os
import unicodedata
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import TypeVar

import numpy as np
from PIL import ExifTags, Image, ImageOps

from qd4v_pretrain.errors import InputError, raise_problems
from qd4v_pretrain.progress import progress

T = TypeVar("T")

EXTENSIONS = (".jpg", ".jpeg", ".png", ".bmp", ".tif", ".tiff", ".webp")


def require_folder(folder: Path) -> None:
    if not folder.is_dir():
        cause = "is a file, not a folder" if folder.exists() else "does not exist"
        raise InputError(f"{folder} {cause}. Pass the folder that holds the data as --data.")


def find_pictures(folder: Path) -> list[Path]:
    return find_files(folder, EXTENSIONS)


def find_files(folder: Path, extensions: tuple[str, ...]) -> list[Path]:
    """Every such file below a folder, sorted. Hidden files and folders are skipped."""
    found: list[Path] = []
    for parent, folders, names in os.walk(folder, followlinks=True):
        here = Path(parent)
        above = {path.resolve() for path in (here, *here.parents)}  # a link to these would loop
        folders[:] = [
            name
            for name in folders
            if not name.startswith((".", "__MACOSX")) and (here / name).resolve() not in above
        ]
        found += [
            here / name
            for name in names
            if not name.startswith(".") and name.lower().endswith(extensions)
        ]
    return sorted(found)


def by_name(
    folder: Path, problems: list[str], suffix: str = "", extensions: tuple[str, ...] = EXTENSIONS
) -> dict[str, Path]:
    """Files by their paths in `folder`, less suffix and extension. Clashes go to `problems`."""
    named: dict[str, Path] = {}
    for path in find_files(folder, extensions):
        if path.stem.endswith(suffix):
            stem = path.relative_to(folder).with_suffix("").as_posix().removesuffix(suffix)
            name = same_spelling(stem)
            if named.setdefault(name, path) != path:
                problems.append(f"{path}: has the same name as {named[name]}")
    return named


def same_spelling(name: str) -> str:
    return unicodedata.normalize("NFC", name)  # macOS spells accents another way


@contextmanager
def open_image(path: Path | str) -> Iterator[Image.Image]:
    """Open a picture or a mask as stored. A failure to decode it becomes an InputError."""
    try:
        with Image.open(path) as image:
            yield image
    except Image.DecompressionBombError:
        raise InputError(f"{path}: more than 178 megapixels. Cut it into tiles.") from None
    except (OSError, SyntaxError, ValueError) as error:
        raise InputError(f"{path}: cannot be read ({error}). Replace or remove it.") from None


def orientation(image: Image.Image) -> int:
    """The EXIF orientation: 1 is upright, and 5 to 8 exchange width and height."""
    value = image.getexif().get(ExifTags.Base.Orientation, 1)
    return value if value in range(1, 9) else 1


def read_picture(path: Path | str) -> Image.Image:
    """A picture as upright, 8-bit RGB. Alpha is dropped."""
    with open_image(path) as stored:
        image = ImageOps.exif_transpose(stored)
        if image.mode == "F" or image.mode.startswith("I"):
            image = _to_eight_bits(image)
        if image.mode == "P":
            image = image.convert("RGBA")
        return image.convert("RGB")


def _to_eight_bits(image: Image.Image) -> Image.Image:
    # Pillow's own conversion clips at 255, which would turn a 16-bit picture white.
    values = np.asarray(image, dtype=np.float32)
    white = 1 if image.mode == "F" else 65535
    if not (values.min() >= 0 and values.max() <= white):
        raise ValueError(f"its values are not between 0 and {white}, so white is unknown")
    return Image.fromarray(np.rint(values * (255 / white)).astype(np.uint8))


def check_each(items: Sequence[T], check: Callable[[T], object], label: str) -> None:
    """Run a check on every item, and report together all the InputErrors that it raises."""

    def problem_of(item: T) -> str | None:
        try:
            check(item)
        except InputError as error:
            return str(error)
        return None

    def outcomes(pool: ThreadPoolExecutor) -> Iterator[str | None]:
        for start in range(0, len(items), 256):  # map() would queue a whole data set at once
            yield from pool.map(problem_of, items[start : start + 256])

    with ThreadPoolExecutor(min(8, os.cpu_count() or 1)) as pool:
        problems = [text for text in progress(outcomes(pool), label, len(items)) if text]
    raise_problems(f"{len(problems)} of {len(items)} pictures cannot be used:", problems)
