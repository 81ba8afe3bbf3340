"""The values in mask files. Each is held as one integer, its code, and written as a number or as
``#rrggbb``. A grey has the code of its number, so it reads alike from a grey or an RGB file.
"""

import re
from collections.abc import Iterable

import numpy as np

from qd4v_core.errors import some

NUMBERS = range(-32768, 65536)
NO_DATA = NUMBERS[0]  # the code of pixels that a file itself says have no value
_COLOUR = 1 << 24
VOC_VOID = _COLOUR | 0xE0E0C0  # Pascal VOC's colour for no label

Value = int | str


def code_of(value: object) -> int | None:
    """Of a number, ``#rrggbb`` or ``[r, g, b]``. Anything else has none."""
    if isinstance(value, str) and re.fullmatch("#[0-9a-fA-F]{6}", value):
        value = list(bytes.fromhex(value[1:]))
    if isinstance(value, list | tuple):
        valid = len(value) == 3 and all(type(x) is int and 0 <= x < 256 for x in value)
        return int(codes_of_colours(np.array([value]))[0]) if valid else None
    return value if type(value) is int and value in NUMBERS else None


def codes_of_colours(rgb: np.ndarray) -> np.ndarray:
    """(..., 3) to (...)."""
    red, green, blue = (rgb[..., channel].astype(np.int32) for channel in range(3))
    return np.where((red == green) & (red == blue), red, _COLOUR | red << 16 | green << 8 | blue)


def is_colour(code: int) -> bool:
    return code >= _COLOUR


def rgb_of(code: int) -> list[int]:
    return list((code - _COLOUR).to_bytes(3, "big")) if is_colour(code) else [code] * 3


def value_of(code: int, as_colour: bool = False) -> Value:
    coloured = is_colour(code) or (as_colour and code in range(256))
    return "#" + bytes(rgb_of(code)).hex() if coloured else code


def in_words(codes: Iterable[int], as_colour: bool = False) -> str:
    ordered = sorted(codes)
    if len(ordered) > 2 and ordered[-1] - ordered[0] == len(ordered) - 1 and not as_colour:
        return f"{value_of(ordered[0])} to {value_of(ordered[-1])}"
    return some([str(value_of(code, as_colour)) for code in ordered])
