"""Tells from their pixels which files are masks, by decoding a few files of each kind."""

import math
from collections import Counter, defaultdict
from collections.abc import Sequence
from contextlib import suppress
from enum import Enum, auto
from functools import lru_cache
from pathlib import Path

import numpy as np

from qd4v_core.data.decoding.images import decode_upright, open_image
from qd4v_core.data.finding.places import File
from qd4v_core.data.finding.words import LETTER, SEPARATOR
from qd4v_core.errors import InputError

_COMMON_WORDS = 12  # of each place in a path, that tell kinds apart
_WEIGHED = 16  # files of a kind whose sizes are compared
_DECODED = 3  # the largest of those
_ROWS, _COLUMNS = 256, 2048
HANDFUL = 31  # of values
_SAME = 0.7  # of a mask's pixels equal their neighbours, at the least


class Look(Enum):
    BLANK = auto()  # one value
    FLAT = auto()  # patches of one value each, as in a mask
    GREY = auto()  # shades, as in a scan or a depth map
    COLOUR = auto()  # shades of colours, as in a photo
    UNREADABLE = auto()


def kinds_of(files: Sequence[File]) -> list[list[File]]:
    """Files of a kind have the same extension, and the same common words in their folders and at
    each end of their names. Only a few words count, so the kinds are few however many the files.
    """
    stems = [file.path.stem for file in files]
    beside = Counter((x.path.parts[:-1], stem) for x, stem in zip(files, stems, strict=True))
    words = [_words_of(file.place.rest, stem) for file, stem in zip(files, stems, strict=True)]
    common = [
        {word for word, count in Counter(own).most_common(_COMMON_WORDS) if count > 1}
        for own in zip(*words, strict=True)
    ]
    kinds: dict[object, list[File]] = defaultdict(list)
    for file, stem, own in zip(files, stems, words, strict=True):
        kept = tuple(word if word in x else "" for word, x in zip(own, common, strict=True))
        has_namesake = beside[file.path.parts[:-1], stem] > 1
        kinds[file.place.role, file.path.suffix.lower(), has_namesake, kept].append(file)
    return list(kinds.values())


def _words_of(folders: str, stem: str) -> tuple[str, ...]:
    """The first and last folder, the name's first word, its last that is no number, and how many
    words it has.
    """
    words = SEPARATOR.split(stem)
    last = next(filter(LETTER.search, reversed(words)), "")
    return folders.partition("/")[0], folders.rpartition("/")[2], words[0], last, str(len(words))


def look_of(files: Sequence[File]) -> Look:
    """By the largest of a few files, as many masks are blank and small."""
    weighed = []
    for file in files[:: math.ceil(len(files) / _WEIGHED)]:
        with suppress(OSError):
            status = file.path.stat()
            weighed.append((status.st_size, status.st_mtime_ns, file.path))
    votes: Counter[Look] = Counter()
    for size, time, path in sorted(weighed, reverse=True)[:_DECODED]:
        look = _look_at(path, size, time)
        votes[look] += 1
        if votes[look] == 2 and look not in (Look.BLANK, Look.UNREADABLE):
            return look
    order = (Look.COLOUR, Look.GREY, Look.FLAT, Look.BLANK)
    return next((look for look in order if votes[look]), Look.UNREADABLE)


@lru_cache(maxsize=1024)
def _look_at(path: Path, size: int, time: int) -> Look:
    """A command lists its data more than once. `size` and `time` tell a file that has changed."""
    try:
        with open_image(path) as stored:
            lossy = stored.format in ("JPEG", "MPO")
            image = decode_upright(stored)
            pixels = np.atleast_3d(np.asarray(image.convert("L") if image.mode == "1" else image))
            indexed = image.mode == "P"
    except InputError:  # which is reported when the files are checked
        return Look.UNREADABLE
    left = max(0, (pixels.shape[1] - _COLUMNS) // 2)
    pixels = np.nan_to_num(pixels[:: math.ceil(len(pixels) / _ROWS), left : left + _COLUMNS])
    values = pixels[..., 0]
    for channel in range(1, pixels.shape[2]):
        values = values.astype(np.int64) << 8 | pixels[..., channel]
    if values.min() == values.max():
        return Look.BLANK
    if (not lossy and _is_flat(values)) or (not indexed and _is_black_and_white(pixels[..., :3])):
        return Look.FLAT
    coloured = pixels.shape[2] >= 3 and (pixels[..., :3] != pixels[..., :1]).any()
    return Look.COLOUR if coloured else Look.GREY


def _is_flat(values: np.ndarray) -> bool:
    if values.shape[1] < 2:
        return False
    found, counts = np.unique(values, return_counts=True)
    same = values[:, 1:] == values[:, :-1]
    if len(found) <= HANDFUL:
        return bool(same.mean() > _SAME)
    # A number for each object is flat too, and a scan on a wide black ground is not.
    painted = same[values[:, 1:] != found[counts.argmax()]]
    return painted.size > 0 and painted.mean() > _SAME and not is_smooth(values)


def _is_black_and_white(pixels: np.ndarray) -> bool:
    """As a mask of two classes still is, after JPEG or smooth resizing has blurred its edges."""
    if pixels.dtype != np.uint8:
        return False
    black, white = (pixels < 16).all(axis=2).mean(), (pixels > 239).all(axis=2).mean()
    return bool(1 - black - white < min(0.05, black, white))


def is_smooth(values: np.ndarray) -> bool:
    """Whether there are many values, and neighbours that differ are mostly close in their order."""
    found, ranks = np.unique(values, return_inverse=True)
    if len(found) <= HANDFUL:
        return False
    ranks = ranks.reshape(values.shape)
    steps = np.concatenate([np.abs(np.diff(ranks, axis=axis)).ravel() for axis in (0, 1)])
    return bool((steps[steps > 0] <= len(found) // 16).mean() > 0.7)


def have_one_size(first: Path, second: Path) -> bool:
    """Either way up, by their headers."""
    try:
        with open_image(first) as one, open_image(second) as other:
            return sorted((one.width, one.height)) == sorted((other.width, other.height))
    except InputError:
        return False
