"""Settles the one range in which a run reads its images of more than 8 bits."""

import ast
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import yaml

from qd4v_core.data.decoding.bands import Bands, range_of
from qd4v_core.data.decoding.images import is_deep, open_image, samples_of
from qd4v_core.data.decoding.ranges import Levels, choose_range, levels_of, suits_type
from qd4v_core.errors import InputError
from qd4v_core.progress import log, progress
from qd4v_core.settings import flatten
from qd4v_core.storage.upgrades import upgraded_config

_NEVER_DEEP = (".jpg", ".jpeg", ".jpe", ".jfif", ".bmp", ".webp", ".gif")
_MOST_OPENED, _MOST_DECODED = 10_000, 128  # images
_UNLIKE = 8  # the ratio of two sample types' ranges
_STORED_AS = ("value_range", "dataset.value_range", "QD4V.DATA.VALUE_RANGE")


def settle_range(
    training: Iterable[Path], bands: Bands | None, resumed: Mapping[str, Any] | None = None
) -> list[float] | None:
    """The user's own if `bands` has one, that in the `resumed` settings, or else that of the
    `training` images. It is None if they have 8 bits, or are integers that fill their type.
    """
    if given := range_of(bands):
        return [float(end) for end in given]
    if resumed is not None:
        return next((list(resumed[key]) for key in _STORED_AS if resumed.get(key)), None)

    by_type = _measure(training, bands)
    only_floats = by_type.keys() == {1}
    if not only_floats and all(suits_type(list(own.values())) for own in by_type.values()):
        return None
    _require_alike(list(by_type.values()))
    black, white = choose_range([levels for own in by_type.values() for levels in own.values()])
    log.info(
        f"In images of more than 8 bits, {black:g} is read as black and {white:g} as white, "
        "as the training images suggest. The setting value_range overrides this."
    )
    return [float(black), float(white)]


def deep_among(paths: Iterable[Path]) -> list[Path]:
    """By their headers, of which at most some thousands are read."""
    deep = []
    possible = sorted({path for path in paths if path.suffix.lower() not in _NEVER_DEEP})
    for path in _spread(possible, _MOST_OPENED):
        with suppress(InputError), open_image(path) as stored:
            if is_deep(stored):
                deep.append(path)
    return deep


def _measure(paths: Iterable[Path], bands: Bands | None) -> dict[int, dict[Path, Levels]]:
    """Some, by the white of their type. A broken file is named later, when all are checked."""
    if not (deep := deep_among(paths)):
        return {}
    by_type: dict[int, dict[Path, Levels]] = defaultdict(dict)
    for path in progress(_spread(deep, _MOST_DECODED), "Measuring the images' range"):
        with suppress(InputError), open_image(path) as stored:
            levels = levels_of(samples_of(stored, path, bands))
            by_type[levels.white][path] = levels
    return by_type


def _spread(paths: Sequence[Path], most: int) -> Sequence[Path]:
    if len(paths) <= most:
        return paths
    return [paths[place] for place in np.linspace(0, len(paths) - 1, most, dtype=int)]


def _require_alike(by_type: Sequence[dict[Path, Levels]]) -> None:
    """One range would leave the images on the smaller scale black."""
    if len(by_type) < 2:
        return
    spans = sorted((np.ptp(choose_range(list(own.values()))), min(own)) for own in by_type)
    (narrow, first), (wide, second) = spans[0], spans[-1]
    if wide > _UNLIKE * narrow:
        raise InputError(
            f"The values of images like {first} span {narrow:g}, and those of images like "
            f"{second} span {wide:g}, so no one range fits both. Scale all the images alike."
        )


def settings_of(run: Path) -> dict[str, Any] | None:
    """By dotted keys, or None if it has not begun. A run with no range goes on with none."""
    try:
        if (path := run / "config.yaml").is_file():
            return flatten(upgraded_config(yaml.safe_load(path.read_bytes())))
        if (path := run / "config.py").is_file():
            for line in ast.parse(path.read_bytes()).body:
                if isinstance(line, ast.Assign) and ast.unparse(line.targets[0]) == "dataset":
                    return flatten(upgraded_config({"dataset": ast.literal_eval(line.value)}))
    except (OSError, SyntaxError, TypeError, ValueError, yaml.YAMLError):
        raise InputError(f"{path} is damaged. Restore it, or pass --overwrite.") from None
    return None
