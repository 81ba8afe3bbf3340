"""Reads Label Studio's exports JSON and JSON-MIN. Its coordinates are percentages."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import parse_qs, unquote, urlsplit

import numpy as np

from qd4v_core.data.decoding.frames import Size
from qd4v_core.data.decoding.texts import read_json
from qd4v_core.data.finding.files import IMAGES
from qd4v_core.data.finding.finder import Finder
from qd4v_core.data.finding.words import split_named
from qd4v_core.errors import InputError, some
from qd4v_core.progress import log
from qd4v_dense.data.boxes import shapes
from qd4v_dense.data.boxes.records import UNNAMED, Box, class_name, parsing, stated_size
from qd4v_dense.data.boxes.run_lengths import from_label_studio
from qd4v_dense.data.formats.documents import Entry

_CHOICES = ("choice", "choices", "label", "class", "category")
# A region's kind, by the first of these keys that it has.
_KINDS = {
    "rle": "brush",
    "points": "polygon",
    "radiusX": "ellipse",
    "height": "rectangle",
    "x": "keypoint",
    "imageDataURL": "bitmask",
    "vertices": "vector",
}
# What JSON-MIN adds to a task's own data, after the controls' results.
_ADDED = ("annotator", "annotation_id", "created_at", "updated_at", "lead_time", "agreement")


class _Annotation(NamedTuple):
    """Of one image. `choices` are for the whole of it, and the highest `rank` is read."""

    regions: list[Any]
    choices: list[Any]
    rank: tuple[bool, str, str]


def parse(path: Path, finder: Finder) -> list[Entry]:
    document = read_json(path)
    versions: dict[str, list[_Annotation]] = {}
    splits: dict[str, str | None] = {}
    with parsing(path, "Export it again from Label Studio, as JSON"):
        tasks = [_as_task(x) for x in ([document] if isinstance(document, dict) else document)]
        results = (x for task in tasks for own in _done(task) for x in own["result"])
        shown = sorted({str(result.get("to_name")) for result in results})
        control = _control_of_choices(path, [task for task in tasks if not _is_full(task)])
        for task in tasks:
            data = task["data"] if _is_full(task) else task
            if _is_full(task):
                found = _of_task(path, task, shown, finder)
            else:
                found = _of_row(path, task, control, finder)
            for name, annotations in found.items():
                versions.setdefault(name, []).extend(annotations)
                splits[name] = split_named(str(data.get("split", "")))
        entries = [
            _entry(name, splits[name], max(reversed(own), key=lambda x: x.rank))
            for name, own in versions.items()
            if own
        ]
    if waiting := [name for name, own in versions.items() if not own]:
        log.info(f"{path}: {len(waiting)} tasks were skipped or not yet done, as {waiting[0]}.")
    if several := [name for name, own in versions.items() if len(own) > 1]:
        log.warning(
            f"{path}: {len(several)} images were annotated more than once, such as {several[0]}. "
            "The annotation marked as ground truth is read, or else the newest."
        )
    return entries


def _as_task(item: dict[str, Any]) -> Any:
    """A storage holds one annotation in a file, with its task inside."""
    return {**item["task"], "annotations": [item]} if isinstance(item.get("task"), dict) else item


def _is_full(task: dict[str, Any]) -> bool:
    """Whether it is of the export JSON, and not a row of JSON-MIN."""
    return isinstance(task.get("data"), dict)


def _done(task: dict[str, Any]) -> list[Any]:
    """Predictions and drafts are not labels."""
    listed = task.get("annotations", task.get("completions")) if _is_full(task) else None
    return [x for x in listed or [] if not (x.get("was_cancelled") or x.get("skipped"))]


def _rank(annotation: dict[str, Any]) -> tuple[bool, str, str]:
    time = annotation.get("updated_at") or annotation.get("created_at") or ""
    number = annotation.get("annotation_id") or annotation.get("id") or ""
    return bool(annotation.get("ground_truth")), str(time), str(number).zfill(20)


def _image_in(value: Any) -> list[str]:
    """The paths that a value could be an image's address for."""
    if not isinstance(value, str):
        return []
    url = urlsplit(value)
    paths = parse_qs(url.query).get("d") or [value, unquote(url.path)]
    return [path for path in paths if path.lower().endswith(IMAGES)]


def _images(data: dict[str, Any], finder: Finder) -> dict[str, dict[int, str]]:
    """By the key of the task's data, and then by the position in its list, if it has one."""
    found: dict[str, dict[int, str]] = {}
    for key, value in data.items():
        for index, own in enumerate(value if isinstance(value, list) else [value]):
            if paths := _image_in(own):
                found.setdefault(key, {})[index] = next(filter(finder.knows, paths), paths[0])
    if not found:
        raise ValueError("a task names no image file")
    return found


def _only_key(images: dict[str, dict[int, str]], finder: Finder) -> str | None:
    """That of the one image which is here. Other keys may repeat its name, or name previews."""
    here: dict[object, str] = {}
    for key, names in images.items():
        if any(map(finder.knows, names.values())):
            here.setdefault(tuple(finder.identity(name) for name in names.values()), key)
    return None if len(here) > 1 else next(iter(here.values() or images))


def _of_task(
    path: Path, task: dict[str, Any], shown: list[str], finder: Finder
) -> dict[str, list[_Annotation]]:
    """By image. `shown` has every result's ``to_name``, which is that of an <Image> tag."""
    images = _images(task["data"], finder)
    if shown and set(shown) <= set(images):
        keys = {name: name for name in shown}
    elif len(images) == 1 or (len(shown) < 2 and _only_key(images, finder)):
        keys = dict.fromkeys(shown or [""], str(_only_key(images, finder)))
    else:
        raise InputError(
            f"{path}: a task has more than one image ({some(list(images))}), and its results' "
            f"to_name ({some(shown)}) does not say which each was drawn on. Rename those keys of "
            "each task's data to the names of their <Image> tags."
        )
    found: dict[str, list[_Annotation]] = {
        name: [] for key in keys.values() for name in images[key].values()
    }
    for annotation in _done(task):
        results: dict[str, list[Any]] = {name: [] for name in found}
        for result in annotation["result"]:
            names = images[keys[str(result.get("to_name"))]]
            index = result.get("item_index")
            for name in names.values() if index is None else [names[index]]:
                results[name].append(result)
        for name, own in results.items():
            found[name].append(_annotation(own, _rank(annotation)))
    return found


def _annotation(results: list[Any], rank: tuple[bool, str, str]) -> _Annotation:
    parts: dict[object, dict[str, Any]] = {}
    for index, result in enumerate(results):
        # A shape and its label, or its further attributes, are results that share an id.
        sizes = {key: x for key, x in result.items() if key.startswith("original_")}
        parts.setdefault(result.get("id", index), {}).update({**sizes, **result.get("value", {})})
    choices = [x for own in parts.values() if not _kind(own) for x in _choices(own)]
    return _Annotation([own for own in parts.values() if _kind(own)], choices, rank)


def _choices(value: Any) -> list[Any]:
    """Of a result's value. A taxonomy's choice is a path, which ends in its class."""
    return [*value.get("choices", []), *(path[-1] for path in value.get("taxonomy", []))]


def _of_row(
    path: Path, row: dict[str, Any], control: str | None, finder: Finder
) -> dict[str, list[_Annotation]]:
    """In JSON-MIN each control's results lie under the name that the project gave it."""
    images = _images(row, finder)
    key = _only_key(images, finder)
    if key is None or len(images[key]) > 1:
        raise InputError(
            f"{path}: a task has more than one image ({some(list(images))}), and JSON-MIN does "
            "not say which a shape was drawn on. Export it as JSON."
        )
    [name] = images[key].values()
    regions = list(_regions(row))
    choices = [] if control is None else _chosen(row.get(control))
    signed = [row[key] for key in ("annotation_id", "annotator") if key in row]
    done = any(x not in (None, "") for x in signed) if signed else bool(choices)
    if not (done or regions):
        return {name: []}
    # A separate control for labels repeats each shape, with its label.
    return {
        name: [_Annotation([x for x in regions if _classes(x)] or regions, choices, _rank(row))]
    }


def _regions(row: dict[str, Any]) -> Iterator[Any]:
    lists = (value for value in row.values() if isinstance(value, list))
    return (x for own in lists for x in own if isinstance(x, dict) and _kind(x))


def _chosen(value: Any) -> list[Any]:
    """What a control of JSON-MIN holds, if it may be one for choices."""
    if isinstance(value, list):
        return [
            x for own in value if isinstance(own, dict) and not _kind(own) for x in _choices(own)
        ]
    if isinstance(value, dict):
        return _choices(value)
    return [value] if isinstance(value, str) and value and not _image_in(value) else []


def _control_of_choices(path: Path, rows: list[Any]) -> str | None:
    """A row has the task's data, then its ``id``, and then each control's results."""
    with_shapes = any(any(_regions(row)) for row in rows)
    anywhere: dict[str, None] = {}
    after_id: dict[str, None] = {}
    for row in rows:
        keys = list(row)
        fitting = [key for key in keys if key not in (*_ADDED, "id", "split") and _chosen(row[key])]
        anywhere.update(dict.fromkeys(fitting))
        if "id" in keys and set(keys[: keys.index("id")]).isdisjoint(_ADDED):
            after_id.update((key, None) for key in keys[keys.index("id") :] if key in fitting)
    candidates = after_id or anywhere
    keys = [key for key in _CHOICES if key in candidates][:1]
    if not keys and (after_id or not with_shapes):
        keys = list(candidates)
    if len(keys) > 1 and not with_shapes:
        raise InputError(
            f"{path}: any of {some(keys)} could be the images' class. Export it as JSON, or call "
            "one of them `choice`."
        )
    return keys[0] if len(keys) == 1 else None


def _kind(region: dict[str, Any]) -> str | None:
    return next((kind for key, kind in _KINDS.items() if key in region), None)


def _classes(region: dict[str, Any]) -> list[str]:
    return [class_name(x) for key, own in region.items() if key.endswith("labels") for x in own]


def _entry(name: str, split: str | None, annotation: _Annotation) -> Entry:
    regions = annotation.regions
    sizes = (stated_size(x.get("original_width"), x.get("original_height")) for x in regions)
    size = next((own for own in sizes if own and own != (1, 1)), None)
    boxes, unused = [], []
    named = any(map(_classes, regions))
    for region in regions:
        if (kind := _kind(region)) not in ("brush", "polygon", "ellipse", "rectangle"):
            unused.append(str(kind))
            continue
        classes = _classes(region)
        if not named:  # its class may be a choice that is made for each region
            classes = list(map(class_name, _choices(region))) or [UNNAMED]
        if len(classes) != 1:
            raise ValueError(f"a region of {name} has {len(classes)} labels, not one")
        boxes.append(_shape(classes[0], kind, region, size))
    tags = [class_name(choice) for choice in annotation.choices]
    return Entry(name, size, boxes, split, size is None, tags, unused, finished=True)


def _shape(name: str, kind: str, region: dict[str, Any], size: Size | None) -> Box:
    degrees = float(region.get("rotation") or 0)
    scale = np.divide(size or (1, 1), 100)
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
    return shapes.rectangle(name, shapes.spanning(*start, *extent), degrees, about=start)
