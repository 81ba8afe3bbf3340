"""Tells which files look like labels, and in which format, without parsing any.

So a file that is cut off still goes to its reader, which reports it.
"""

import os
import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Sequence
from itertools import islice
from pathlib import Path

from qd4v_core.data.finding.files import IMAGES, open_file, same_spelling
from qd4v_core.data.finding.places import File
from qd4v_core.data.finding.words import (
    CLASS_LISTS,
    SPLIT_FILES,
    Meaning,
    bare,
    meaning,
    split_in,
)
from qd4v_core.data.labels.box_columns import holds_boxes
from qd4v_core.data.labels.formats import ARRAYS, FORMATS, SHEETS
from qd4v_core.errors import InputError

_WINDOW = 1 << 18
_SAMPLES = 8
_YOLO_ROW = re.compile(r"\A\s*\S+([ \t,]+[-+\d.][-+\d.e]*){4}")
_IMAGE_NAME = re.compile(f"(?i)[^\\s*]({'|'.join(map(re.escape, IMAGES))})\\b")
_LABEL_WORD = re.compile("label|annot|anno|mask|truth|target|(^|[-_])gt", re.I)
# Notes, settings, splits, what map software puts beside an image, and QD4V's own results.
_NEVER = re.compile(
    r"(readme|licen[cs]e|changelog|citation|notes|requirements|predictions)\b.*|.*\.aux\.xml"
    rf"|.*\.(ya?ml|names|labels)|(check|detections|image_info\w*)\.json|{SPLIT_FILES}"
    r"|groups(_\d+)?\.csv",
    re.I,
)


def identify_all(documents: Sequence[File], images: Sequence[File]) -> dict[File, str]:
    """Files that are named after images are judged by a few of those in their folder."""
    if not (documents := [x for x in documents if not _NEVER.fullmatch(x.path.name)]):
        return {}
    stems = {same_spelling(file.path.stem).casefold() for file in images}
    names = stems | {bare(stem) for stem in stems} - {""}
    with_xml = any(file.path.suffix == ".xml" for file in documents)
    found: dict[File, str | None] = {}
    groups: dict[object, list[File]] = defaultdict(list)
    for file in documents:
        stem = same_spelling(file.path.stem).casefold()
        if (stem in names or bare(stem) in names) and not meaning(stem).split:
            groups[file.path.parent, file.path.suffix.lower()].append(file)
        else:
            found[file] = _on_its_own(file, stems, with_xml)
    for group in groups.values():
        texts = ((file.path, _excerpt(file.path)) for file in group)
        written = islice(((path, text) for path, text in texts if text.strip()), _SAMPLES)
        votes = Counter(filter(None, (_by_signs(*sample) for sample in written)))
        found.update(dict.fromkeys(group, votes.most_common(1)[0][0] if votes else "unknown"))
    return {file: key for file in documents if (key := found[file])}


def identify(path: Path) -> str | None:
    """Of a file that the user has named."""
    return _by_signs(path, _excerpt(path))


def _by_signs(path: Path, text: str) -> str | None:
    name = path.name.lower()
    for key, own in FORMATS.items():
        if name.endswith(own.suffixes) and all(re.search(sign, text) for sign in own.signs):
            return key
    if name.endswith((".csv", ".tsv")) and holds_boxes(text):
        return "csv"
    if name.endswith(".txt") and _YOLO_ROW.match(text):
        return "yolo"
    return "arrays" if name.endswith(ARRAYS) else None


def _on_its_own(file: File, stems: Collection[str], with_xml: bool) -> str | None:
    path, name = file.path, file.path.name.lower()
    among_labels = file.place.role == "labels"
    if name == "joints.mat":
        return "leeds"
    if name.endswith(ARRAYS + SHEETS):
        named = among_labels or _LABEL_WORD.search(name)
        return ("arrays" if name.endswith(ARRAYS) else "sheet") if named else None
    text = _excerpt(path)
    if re.fullmatch(CLASS_LISTS, name) and not _IMAGE_NAME.search(text):
        return None
    key = _by_signs(path, text)
    if key == "yolo":
        is_list = meaning(path.stem) != Meaning() or _names_images(text, stems)
        key = None if is_list or not (among_labels or file.place.role or file.place.split) else key
    if key:
        return key
    if name.endswith(".json") and split_in(path.stem) and re.search(r'\A\s*\Z|"images"', text):
        return "coco"
    if name.endswith((".csv", ".tsv")):
        return "table" if _IMAGE_NAME.search(text) or _names_images(text, stems) else None
    if name.endswith(".txt"):
        # VOC's lists for each class only repeat its XML.
        repeats = with_xml and any(part.lower() == "imagesets" for part in path.parts[-3:-1])
        return "listed" if not repeats and _labels_images(text, stems) else None
    mentioned = _IMAGE_NAME.search(text) or (_LABEL_WORD.search(name) and text.strip())
    return "unknown" if mentioned or among_labels else None


def _stem_of(word: str) -> str:
    # The excerpt is not decoded, as all that it is searched for is ASCII, or a file's own name.
    name = same_spelling(os.fsdecode(word.strip(" \"'").encode("latin-1"))).casefold()
    name = re.split(r"[\\/]", name)[-1]
    return name.rpartition(".")[0] if name.endswith(IMAGES) else name


def _most(lines: Iterable[bool]) -> bool:
    votes = list(lines)
    return 2 * sum(votes) >= len(votes) > 0


def _first_lines(text: str) -> list[str]:
    return [line.strip() for line in re.split("[\r\n]", text[:8192]) if line.strip(" ,;\t")][:40]


def _names_images(text: str, stems: Collection[str]) -> bool:
    cells = (re.split("[,;\t]", line) for line in _first_lines(text))
    return _most(any(_stem_of(cell) in stems for cell in row) for row in cells)


def _labels_images(text: str, stems: Collection[str]) -> bool:
    """Whether its lines are an image's name and then more, which is not its mask's name."""

    def labels_one(line: str) -> bool:
        name, *more = re.split(r"[\s,;]+", line)
        whole_line_is_a_name = _stem_of(line) in stems
        return (
            bool(more and more[0])
            and _stem_of(name) in stems
            and not (whole_line_is_a_name or _IMAGE_NAME.search(" ".join(more)))
        )

    return _most(map(labels_one, _first_lines(text)))


def _excerpt(path: Path) -> str:
    """The start, middle and end, byte for byte. Without zeros, UTF-16 shows its ASCII too."""
    if path.name.lower().endswith(ARRAYS):
        return "binary"
    try:
        with open_file(path) as file:
            size = os.fstat(file.fileno()).st_size
            if size <= 3 * _WINDOW:
                raw = file.read()
            else:
                raw = b""
                for start in (0, size // 2, size - _WINDOW):
                    file.seek(start)
                    raw += file.read(_WINDOW)
    except (InputError, OSError):  # its reader says why
        return ""
    return raw.replace(b"\0", b"").lstrip(b"\xef\xbb\xbf\xff\xfe").decode("latin-1")
