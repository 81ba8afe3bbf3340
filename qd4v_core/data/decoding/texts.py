"""Reads text, JSON, XML and YAML in the encodings that people's tools write, within limits.

The decoders are imported on first use, since the device tests run where they are not installed.
"""

import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from xml.etree.ElementTree import Element, ParseError

import yaml

from qd4v_core.data import limits
from qd4v_core.data.finding.files import read_bytes
from qd4v_core.errors import InputError
from qd4v_core.progress import log

# A few words cannot tell Windows-1252 from Greek or other Latin code pages, so those are left out.
_ENCODINGS = (
    *("utf-8", "utf-8-sig", "utf-16", "utf-32", "cp1252", "cp1251"),
    *("gb18030", "big5", "shift_jis", "cp932", "euc-kr", "cp949"),
)
# What chardet is shown, since the keys and numbers of a file of labels would drown its few names.
_EVIDENCE = re.compile(
    rb"""
    \A((?:\xff\xfe|\xfe\xff|\0\0\xfe\xff).*)  # all of a file with the mark of UTF-16 or UTF-32
    | \A\s*(<\?xml[^>]*>)  # XML's declaration
    | [\0-\x7f]*  # or, after any ASCII, the end or the next word that is not ASCII
      (?:\Z | (?<![A-Za-z])([A-Za-z]*[\x80-\xff][@-~\x80-\xff]*))
    """,
    re.DOTALL | re.VERBOSE,
)
# A Cyrillic letter beside a Latin one, or an East Asian character inside a Latin word.
_MIXES_SCRIPTS = re.compile(
    r"[A-Za-z][\u0400-\u04ff]|[\u0400-\u04ff][A-Za-z]|[a-z][\u2e80-\uffff][a-z]"
)
_DECLARES_A_CODE_PAGE = re.compile(rb"""\s*<\?xml[^>]*encoding\s*=\s*["'](?!utf)""", re.IGNORECASE)


def read_lines(path: Path, most_mb: int = limits.DATA_SET_MB) -> list[str]:
    """The stripped, non-empty lines."""
    lines = (line.strip() for line in re.split("[\r\n]", read_text(path, most_mb)))
    return [line for line in lines if line]


def read_text(path: Path, most_mb: int = limits.DATA_SET_MB) -> str:
    import chardet

    raw = read_bytes(path, most_mb)
    pieces = (piece for groups in _EVIDENCE.findall(raw) for piece in groups if piece)
    evidence = b" ".join(dict.fromkeys(pieces))
    possible = None if _DECLARES_A_CODE_PAGE.match(raw) else _ENCODINGS
    found = chardet.detect(evidence, max_bytes=len(evidence) + 1, include_encodings=possible)
    encoding = (found["encoding"] or "utf-8").lower()
    not_text = InputError(f"{path}: is not text in a known encoding. Save it again as UTF-8.")
    try:
        text = raw.decode(encoding)
    except UnicodeDecodeError:
        raise not_text from None
    if "\0" in text:
        raise not_text
    is_declared = found["mime_type"] == "text/xml"
    if not (raw.isascii() or is_declared or encoding.startswith("utf")):
        if _MIXES_SCRIPTS.search(text):
            raise InputError(
                f"{path}: is not UTF-8, and its encoding cannot be told. Save it again as UTF-8."
            )
        sample = re.search(r"\w{0,20}[^\x00-\x7f]+\w{0,20}|$", text)
        log.warning(
            f"{path} is not UTF-8. Its encoding is guessed to be {encoding}, which gives "
            f"{sample and sample[0][:40]!r}. If that is wrong, save it again as UTF-8."
        )
    return text


def mentions(path: Path, pattern: str) -> bool:
    """Tells what kind of file it is, without parsing it."""
    raw = read_bytes(path, limits.DATA_SET_MB).replace(b"\0", b"")
    return bool(re.search(pattern.encode(), raw))


def read_json(path: Path) -> Any:
    with _parsing(path, (ValueError,), "is cut off, or not JSON", "Export it again"):
        return json.loads(read_text(path))


def read_xml(path: Path, most_mb: int = limits.SMALL_FILE_MB) -> Element:
    """With no entities but XML's own five, so nothing is expanded and no other file is read."""
    from defusedxml import DefusedXmlException, ElementTree

    with _parsing(path, (ParseError, ValueError), "is cut off, or not XML", "Correct it"):
        try:
            return ElementTree.fromstring(read_text(path, most_mb).lstrip())
        except DefusedXmlException:
            raise InputError(
                f"{path}: defines entities, which are not expanded. Write them out."
            ) from None


def read_yaml(path: Path) -> Any:
    """Every value is text, so that a class called ``no`` or ``007`` keeps its name."""
    with _parsing(path, (yaml.YAMLError, ValueError, OverflowError), "is not YAML", "Correct it"):
        text = read_text(path, 1)
        document = yaml.load(text, yaml.BaseLoader)
        for event in yaml.parse(text, yaml.BaseLoader):
            if isinstance(event, yaml.AliasEvent):  # a few can stand for more than memory holds
                raise InputError(f"{path}: has the alias *{event.anchor}. Write its value out.")
        return document


@contextmanager
def _parsing(
    path: Path, errors: tuple[type[Exception], ...], cause: str, remedy: str
) -> Iterator[None]:
    try:
        yield
    except RecursionError:
        raise InputError(f"{path}: is nested too deep. Check that it is the right file.") from None
    except errors as error:
        raise InputError(f"{path}: {cause} ({' '.join(str(error).split())}). {remedy}.") from None
