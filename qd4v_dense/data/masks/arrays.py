"""Lays images and masks that a program holds out as a data set, with no loss.

They are then read, checked, grouped and divided by the same code as any other data.
"""

import json
import os
import re
import shutil
from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np
import tifffile
from PIL import Image

from qd4v_core.data.unlabelled import MOST_OPENED, evenly_spaced
from qd4v_core.errors import InputError
from qd4v_core.progress import progress
from qd4v_core.reporting.reports import as_csv
from qd4v_core.storage.ownership import writing

IMAGES = "images"
MASKS = "masks"
_UNLABELLED = "unlabelled"
_PNG_MODES = ("1", "L", "LA", "P", "RGB", "RGBA", "I;16")
_FILE = re.compile(rf"\b({IMAGES}|{MASKS}|{_UNLABELLED})[/\\](\d+)\.\w+")


def write_data_set(
    root: Path,
    images: Iterable[object],
    masks: Iterable[object],
    classes: Sequence[str] | None,
    groups: Iterable[object] | None,
) -> None:
    """Each file is named by its position in the lists. Splits follow from names, so every caller
    gets the same draw: bare numbers give one that is close to the fractions that are asked for.
    """
    given = {IMAGES: _listed(IMAGES, images), MASKS: _listed(MASKS, masks)}
    count = len(given[IMAGES])
    _require_one_each(MASKS, len(given[MASKS]), count)
    group_names = None if groups is None else _listed("groups", groups)
    if group_names is not None:
        _require_one_each("groups", len(group_names), count)
    if classes is not None:
        _require_names(classes)

    for folder in given:
        (root / folder).mkdir(parents=True)
    image_names = []
    for number in progress(range(count), "Copying images"):
        for folder, own in given.items():
            stem = root / folder / str(number)
            with writing(stem):
                path = _write(own[number], stem, f"{folder}[{number}]", is_mask=folder == MASKS)
            if folder == IMAGES:
                image_names.append(f"{IMAGES}/{path.name}")
    if classes is not None:
        (root / "classes.json").write_text(json.dumps(list(classes)), encoding="utf-8")
    if group_names is not None:
        rows = [("image", "group"), *zip(image_names, map(str, group_names), strict=True)]
        (root / "groups.csv").write_text(as_csv(rows), encoding="utf-8")


def write_unlabelled(root: Path, images: object) -> None:
    """Only those that a run would open."""
    listed = _listed(_UNLABELLED, images)
    (root / _UNLABELLED).mkdir()
    for number in progress(evenly_spaced(range(len(listed)), MOST_OPENED), "Copying images"):
        with writing(stem := root / _UNLABELLED / str(number)):
            _write(listed[number], stem, f"{_UNLABELLED}[{number}]", is_mask=False)


def in_callers_words(message: str, root: Path) -> str:
    """With ``masks[3]`` in place of that mask's file."""
    message = message.replace(f"{root}{os.sep}", "").replace(str(root), "the data")
    return _FILE.sub(lambda found: f"{found[1]}[{int(found[2])}]", message)


def _listed(name: str, values: object) -> list[object]:
    if isinstance(values, str | os.PathLike) or not isinstance(values, Iterable):
        raise InputError(
            f"`{name}` is a {type(values).__name__}. Pass a list with an entry for each image. "
            "For a folder of data, use qd4v.train_seg."
        )
    return list(values)


def _require_one_each(name: str, count: int, images: int) -> None:
    if not images:
        raise InputError("`images` is empty. Pass a list of images, and one of their masks.")
    if count != images:
        raise InputError(f"There are {images} images and {count} {name}. Pass one for each image.")


def _require_names(classes: Sequence[str]) -> None:
    is_ordered = isinstance(classes, list | tuple | np.ndarray)
    if not is_ordered or not all(isinstance(x, str) for x in classes):
        raise InputError("`classes` must be a list of names, in the order of the masks' values.")


def _write(content: object, stem: Path, name: str, is_mask: bool) -> Path:
    if isinstance(content, str | os.PathLike):
        source = Path(content)
        if not source.is_file():
            raise InputError(f"{name} is {source}, which is not a file. Check the path.")
        return Path(shutil.copyfile(source, stem.with_suffix(source.suffix)))
    if isinstance(content, Image.Image):
        path = stem.with_suffix(".png" if content.mode in _PNG_MODES else ".tif")
        content.save(path, exif=content.getexif())
        return path
    values = _as_array(content, name, is_mask)
    is_plain = values.ndim == 2 or values.shape[2] == 3
    if values.dtype == np.uint8 and is_plain:
        Image.fromarray(values).save(path := stem.with_suffix(".png"), compress_level=1)
        return path
    colours = "rgb" if values.shape[2:] == (3,) else "minisblack"
    tifffile.imwrite(
        path := stem.with_suffix(".tif"), values, photometric=colours, planarconfig="contig"
    )
    return path


def _as_array(content: object, name: str, is_mask: bool) -> np.ndarray:
    """(height, width), or with several channels last."""
    values = np.asarray(content)
    if values.dtype.kind not in "buif":
        raise InputError(
            f"{name} is a {type(content).__name__}. Pass an array, a PIL image or a path."
        )
    if values.ndim not in (2, 3) or not values.size:
        raise InputError(
            f"{name} has the shape {values.shape}. Pass a list of arrays, each (height, width) "
            "or (height, width, channels)."
        )
    if values.ndim == 3 and values.shape[0] <= 4 < min(values.shape[1:]):
        raise InputError(
            f"{name} has the shape {values.shape}. The channels come last: pass "
            "array.transpose(1, 2, 0)."
        )
    if values.shape[2:] == (1,):
        values = values[..., 0]
    if values.dtype == bool:
        return values.astype(np.uint8) if is_mask else 255 * values.astype(np.uint8)
    is_whole = values.dtype.kind in "ui"
    if is_mask and is_whole:
        return values.astype(np.uint8 if 0 <= values.min() <= values.max() <= 255 else np.int32)
    return values
