"""Reads Label Studio's exports JSON and JSON-MIN. Its coordinates are percentages."""

import re
from pathlib import Path
from typing import Any
from urllib.parse import parse_qs, unquote, urlsplit

import numpy as np

from qd4v_dense.data.boxes import shapes
from qd4v_dense.data.boxes.records import UNNAMED, Box, class_name, parsing, stated_size
from qd4v_dense.data.boxes.run_lengths import from_label_studio
from qd4v_dense.data.formats.documents import Entry
from qd4v_pretrain.core.progress import log
from qd4v_pretrain.data.decoding.frames import Size
from qd4v_pretrain.data.decoding.texts import read_json
from qd4v_pretrain.data.finding.files import IMAGES, same_spelling
from qd4v_pretrain.data.finding.finder import Finder
from qd4v_pretrain.data.finding.words import split_named

_UPLOADED = re.compile(r"^[0-9a-f]{8}-")  # what Label Studio puts before an uploaded file's name
_CHOICES = ("choice", "choices", "label", "class", "category")


def parse(path: Path, finder: Finder) -> list[Entry]:
    document = read_json(path)
    # It also drops or replaces some letters of that name.
    finder.answer_to(
        (re.sub(r"[^-\w.]", "", same_spelling(file.path.name).replace(" ", "_")), file)
        for file in finder.files.values()
    )
    versions: dict[str, list[Entry]] = {}
    with parsing(path, "Export it again from Label Studio, as JSON"):
        for task in [document] if isinstance(document, dict) else document:
            if isinstance(task.get("task"), dict):  # one annotation, as a storage holds them
                task = {**task["task"], "annotations": [task]}
            data = task["data"] if isinstance(task.get("data"), dict) else task
            name, split = _image(data, finder), split_named(str(data.get("split", "")))
            own = _of_task(task) if data is not task else [_of_row(task)]
            versions.setdefault(name, []).extend(_entry(name, split, *x) for x in own)
    if waiting := [name for name, own in versions.items() if not own]:
        log.info(f"{path}: {len(waiting)} tasks were skipped or not yet done, as {waiting[0]}.")
    if several := [name for name, own in versions.items() if len(own) > 1]:
        log.warning(
            f"{path}: {len(several)} images were annotated more than once, such as {several[0]}. "
            "The annotation marked as ground truth is read, or else the last."
        )
    return [own[-1] for own in versions.values() if own]


def _image(data: Any, finder: Finder) -> str:
    """The value that is an image's address, as the path that is found here."""
    addresses = []
    for value in (x for x in data.values() if isinstance(x, str)):
        url = urlsplit(value)
        addresses += parse_qs(url.query).get("d") or [value, unquote(url.path)]
    images = [x for x in addresses if x.lower().endswith(IMAGES)]
    if not images:
        raise ValueError("a task names no image file")
    originals = [_UPLOADED.sub("", x.rpartition("/")[2]) for x in images]
    return next((x for x in images + originals if finder.knows(x)), images[0])


_Annotation = tuple[list[Any], list[Any]]  # its regions, and the choices for the whole image


def _of_task(task: Any) -> list[_Annotation]:
    """Predictions and drafts are not labels. The one to read comes last."""
    done = [x for x in task.get("annotations", task.get("completions")) or [] if _is_done(x)]
    done.sort(key=lambda x: (bool(x.get("ground_truth")), str(x.get("updated_at") or "")))
    found = []
    for annotation in done:
        regions: dict[object, dict[str, Any]] = {}
        for index, result in enumerate(annotation["result"]):
            # A shape and its label, or its further attributes, are results that share an id.
            sizes = {key: x for key, x in result.items() if key.startswith("original_")}
            own = regions.setdefault(result.get("id", index), {})
            own.update({**sizes, **result.get("value", {})})
        choices = [x for own in regions.values() if not _kind(own) for x in own.get("choices", [])]
        found.append(([own for own in regions.values() if _kind(own)], choices))
    return found


def _is_done(annotation: Any) -> bool:
    return not (annotation.get("was_cancelled") or annotation.get("skipped"))


def _of_row(row: Any) -> _Annotation:
    """In JSON-MIN each control's results lie under the name that the project gave it."""
    lists = (value for value in row.values() if isinstance(value, list))
    regions = [x for own in lists for x in own if isinstance(x, dict) and _kind(x)]
    choice = next((row[key] for key in _CHOICES if isinstance(row.get(key), str | dict)), None)
    several = choice.get("choices", []) if isinstance(choice, dict) else [choice]
    # A separate control for labels repeats each shape, with its label.
    return [x for x in regions if _classes(x)] or regions, [x for x in several if x]


def _kind(region: Any) -> str | None:
    signs = {"rle": "brush", "points": "polygon", "radiusX": "ellipse", "height": "rectangle"}
    signs |= {"x": "keypoint", "imageDataURL": "bitmask", "vertices": "vector"}
    return next((kind for key, kind in signs.items() if key in region), None)


def _classes(region: Any) -> list[str]:
    return [class_name(x) for key, own in region.items() if key.endswith("labels") for x in own]


def _entry(name: str, split: str | None, regions: list[Any], choices: list[Any]) -> Entry:
    sizes = (stated_size(x.get("original_width"), x.get("original_height")) for x in regions)
    size = next((own for own in sizes if own and own != (1, 1)), None)
    named, boxes, unused = any(map(_classes, regions)), [], []
    for region in regions:
        if (kind := _kind(region)) not in ("brush", "polygon", "ellipse", "rectangle"):
            unused.append(str(kind))
            continue
        classes = _classes(region) if named else [UNNAMED]
        if len(classes) != 1:
            raise ValueError(f"a region of {name} has {len(classes)} labels, not one")
        boxes.append(_shape(classes[0], kind, region, size))
    tags = [class_name(choice) for choice in choices]
    return Entry(name, size, boxes, split, size is None, tags, unused)


def _shape(name: str, kind: str, region: Any, size: Size | None) -> Box:
    degrees, scale = float(region.get("rotation") or 0), np.divide(size or (1, 1), 100)
    if size is None and (kind == "brush" or degrees % 360):
        raise ValueError("a brushed or rotated region has no original_width")

    def pixels(*pairs: Any) -> np.ndarray:
        return (shapes.as_points(pairs) * scale).round(6)

    if kind == "brush":
        assert size is not None
        return shapes.brushed(name, from_label_studio([int(x) for x in region["rle"]], size))
    if kind == "polygon":
        return shapes.polygon(name, pixels(*region["points"]))
    if kind == "ellipse":
        centre, radii = pixels((region["x"], region["y"]), (region["radiusX"], region["radiusY"]))
        return shapes.ellipse(name, centre, radii, degrees)
    start, extent = pixels((region["x"], region["y"]), (region["width"], region["height"]))
    return shapes.rectangle(name, (*start, *(start + extent)), degrees, about=start)
