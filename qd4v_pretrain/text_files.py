"""Reads the small text files that come with a data set, and writes CSV."""

from __future__ import annotations

import codecs
import csv
import io
from collections.abc import Iterable, Sequence
from pathlib import Path

from qd4v_pretrain.errors import InputError

_FORMULA = ("=", "+", "-", "@", "\t", "\r")


def read_lines(path: Path) -> list[str]:
    """The stripped, non-empty lines."""
    return [line.strip() for line in read_text(path).splitlines() if line.strip()]


def read_text(path: Path) -> str:
    """A file in UTF-8, or in UTF-16 as Windows writes it."""
    try:
        raw = path.read_bytes()
        wide = raw.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
        return raw.decode("utf-16" if wide else "utf-8-sig")
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error.strerror}.") from None
    except UnicodeDecodeError:
        raise InputError(f"{path} is not UTF-8 text. Save it again as UTF-8.") from None


def as_csv(rows: Iterable[Sequence[object]]) -> str:
    """Text that a spreadsheet would run as a formula gets an apostrophe before it."""
    file = io.StringIO()
    for row in rows:
        cells = (f"'{x}" if isinstance(x, str) and x.startswith(_FORMULA) else x for x in row)
        csv.writer(file).writerow(cells)
    return file.getvalue().replace("\r\n", "\n")
