"""Reads text, JSON, XML and YAML in the encodings that people's tools write, within limits."""

from __future__ import annotations

import codecs
import json
import re
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import numpy as np
import yaml

from qd4v_pretrain.errors import InputError
from qd4v_pretrain.progress import log
from qd4v_pretrain.reading import limits
from qd4v_pretrain.reading.files import read_bytes

_DECLARED = re.compile(rb"""\s*<\?xml[^>]{0,80}encoding=["']([\w.-]+)""")
_NOT_STRUCTURE = bytes(set(range(256)) - set(b'"[]{}'))


def read_lines(path: Path, most_mb: int = limits.DATA_SET_MB) -> list[str]:
    """The stripped, non-empty lines."""
    lines = (line.strip() for line in re.split("[\r\n]", read_text(path, most_mb)))
    return [line for line in lines if line]


def read_text(path: Path, most_mb: int = limits.DATA_SET_MB) -> str:
    return _decode(path, read_bytes(path, most_mb))


def _decode(path: Path, raw: bytes) -> str:
    wide = raw.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    for encoding in ["utf-16"] if wide else ["utf-8-sig", "cp1252"]:
        try:
            text = raw.decode(encoding)
        except UnicodeDecodeError:
            continue
        if encoding == "cp1252":
            # Western words have few accents in a row. In another script's code page, all are.
            if re.search(r"[^\x00-\x7f]{4}", text):
                break
            log.warning(f"{path} is not UTF-8, so it is read as Windows-1252.")
        if "\0" not in text:
            return text
    raise InputError(f"{path}: is not text in a known encoding. Save it again as UTF-8.")


def mentions(path: Path, pattern: str) -> bool:
    """Tells what kind of file it is, without parsing it."""
    raw = read_bytes(path, limits.DATA_SET_MB).replace(b"\0", b"")
    return bool(re.search(pattern.encode(), raw))


def read_json(path: Path) -> Any:
    text = read_text(path)
    structure = text.encode().replace(b"\\\\", b"").replace(b'\\"', b"")
    signs = np.frombuffer(structure.translate(None, _NOT_STRUCTURE), np.uint8)
    quotes = signs == ord('"')
    brackets = signs[~(np.logical_xor.accumulate(quotes) | quotes)]
    steps = np.where((brackets == ord("[")) | (brackets == ord("{")), np.int8(1), np.int8(-1))
    _require_shallow(path, int(steps.cumsum(dtype=np.int32).max(initial=0)))
    try:
        return json.loads(text)
    except ValueError as error:
        raise InputError(f"{path}: is cut off, or not JSON ({error}). Export it again.") from None


def read_xml(path: Path) -> ElementTree.Element:
    """With no entities but XML's own five, so nothing is expanded and no other file is read."""
    raw = read_bytes(path, limits.SMALL_FILE_MB)
    try:
        declared = _DECLARED.match(raw)
        text = raw.decode(declared[1].decode() if declared else "utf-8-sig")
    except (LookupError, ValueError):
        text = _decode(path, raw)
    text = re.sub(r"\A\s*<\?xml[^>]*>", "", text)
    if re.search("<!(ENTITY|ATTLIST)", text):
        raise InputError(f"{path}: defines entities, which are not expanded. Write them out.")
    parser: Any = ElementTree.XMLPullParser(("start", "end"))
    depth, root = 0, None
    try:
        for start in range(0, len(text), 1 << 16):
            parser.feed(text[start : start + (1 << 16)])
            for event, node in parser.read_events():
                depth, root = depth + (1 if event == "start" else -1), node
                _require_shallow(path, depth)
        parser.close()
    except (ElementTree.ParseError, ValueError) as error:
        raise InputError(f"{path}: is cut off, or not XML ({error}). Correct it.") from None
    # Newer versions of Expat hold back the last events until the parser is closed.
    for _, root in parser.read_events():  # noqa: B007
        pass
    assert root is not None
    return root


def read_yaml(path: Path) -> Any:
    """Every value is text, so that a class called ``no`` or ``007`` keeps its name."""
    text, depth = read_text(path, 1), 0
    try:
        for event in yaml.parse(text, yaml.BaseLoader):
            depth += isinstance(event, yaml.CollectionStartEvent)
            depth -= isinstance(event, yaml.CollectionEndEvent)
            _require_shallow(path, depth)
            if isinstance(event, yaml.AliasEvent):
                raise InputError(f"{path}: has the alias *{event.anchor}. Write its value out.")
        return yaml.load(text, yaml.BaseLoader)
    except (yaml.YAMLError, ValueError, OverflowError) as error:
        cause = " ".join(str(error).split())
        raise InputError(f"{path}: is not YAML ({cause}). Correct it.") from None


def _require_shallow(path: Path, depth: int) -> None:
    if depth > limits.NESTING:
        raise InputError(
            f"{path}: is nested more than {limits.NESTING} deep. Check that it is the right file."
        )
