"""Reads the small text files that come with a data set."""

from __future__ import annotations

import codecs
from pathlib import Path

from qd4v_pretrain.errors import InputError


def read_lines(path: Path) -> list[str]:
    """The stripped, non-empty lines of a file in UTF-8, or in UTF-16 as Windows writes it."""
    try:
        raw = path.read_bytes()
        wide = raw.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
        text = raw.decode("utf-16" if wide else "utf-8-sig")
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error.strerror}.") from None
    except UnicodeDecodeError:
        raise InputError(f"{path} is not UTF-8 text. Save it again as UTF-8.") from None
    return [line.strip() for line in text.splitlines() if line.strip()]
