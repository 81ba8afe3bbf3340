"""Opens a segmentation data set from a config's ``dataset`` section, and checks it."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from qd4v_core.data.decoding.bands import bands_in
from qd4v_core.data.fingerprints import Content, fingerprint
from qd4v_core.errors import InputError, report_problems, require, some
from qd4v_core.settings import keys_of, validated
from qd4v_dense.data.boxes.records import Box, Labelled
from qd4v_dense.data.masks.census import BLURRED, Census, take_census
from qd4v_dense.data.masks.class_lists import ClassList, Legend, find_class_list, read_class_list
from qd4v_dense.data.masks.conventions import decide_joined_labels, one_class
from qd4v_dense.data.masks.files import IGNORE
from qd4v_dense.data.masks.labels import UNKNOWN, Labels, ignored_codes
from qd4v_dense.data.masks.layouts import Found, Layout, Pair
from qd4v_dense.data.masks.values import code_of, value_of

SETTINGS = list(dict.fromkeys([*keys_of(Layout), *keys_of(Labels), "value_range"]))


def layout_of(settings: Mapping[str, Any]) -> Layout:
    if settings.get("root") is None:
        raise InputError("No data set is named. Pass --data, or set dataset.root.")
    return validated(Layout, _among(settings, Layout), "dataset.")


def settled_labels(settings: Mapping[str, Any]) -> Labels | None:
    """If the settings leave nothing to be found in the masks, as those of a run do."""
    given = _among(settings, Labels)
    lists = all(
        isinstance(given.get(x), list | tuple) for x in ("classes", "palette", "mask_values")
    )
    return Labels(**given) if lists and "ignore_index" in given else None


def examine(
    found: Found, parts: Mapping[str, Sequence[Pair]], settings: Mapping[str, Any], images: bool
) -> tuple[Labels, Census]:
    """Decodes every mask, and with `images` those too. Call it inside `all_at_once`."""
    given = _among(settings, Labels)
    for key in ("palette", "mask_values"):
        value = given.get(key, [])
        require(isinstance(value, list | tuple), f"dataset.{key}", value, "a list")
    labels = settled_labels(settings)
    listed = None if labels else _class_list(found, given)
    census = take_census(parts, found.layout, images, bands_in(settings))
    if not census.passed:
        raise InputError(f"No image of {found.layout.root} can be used.")
    labels = labels or decide_joined_labels(census, listed, found.known, given)
    _report_strays(labels, census)
    return labels, census


def class_pixels(labels: Labels, census: Census, part: str) -> np.ndarray:
    """Of each class, and last those that are ignored."""
    pixels = np.zeros(len(labels.classes) + 1, np.int64)
    for key, count in census.tally(labels.by_colour).pixels[part].items():
        position = labels.position(key)
        pixels[-1 if position in (IGNORE, UNKNOWN) else position] += count
    return pixels


def require_labelled(labels: Labels, census: Census) -> None:
    for part, pairs in census.passed.items():
        if not class_pixels(labels, census, part)[:-1].any():
            raise _nothing_labelled(labels, census, part, pairs)


def _nothing_labelled(
    labels: Labels, census: Census, part: str, pairs: Sequence[Pair]
) -> InputError:
    """Where other masks have labels, these are blank. Only otherwise are the settings at fault."""
    if all(labels.position(key) == IGNORE for key in census.tally(labels.by_colour).masks):
        return InputError(
            f"Every pixel of the {part} images is ignored, as in {pairs[0].mask}. "
            "Check --ignore-index and the classes."
        )
    blank = [pair.mask if pair.shapes is None else pair.image for pair in pairs]
    return InputError(
        f"The {part} images have no labelled pixel, since these are blank: "
        f"{some([str(path) for path in blank], 5)}. Label them, or remove each image with its mask."
    )


def require_trainable(labels: Labels, census: Census) -> None:
    """All that training asks of a census by `Parts.by_role`, so `qd4v check` asks it too."""
    require_labelled(labels, census)
    pairs = census.passed.get("training")
    if pairs and np.count_nonzero(class_pixels(labels, census, "training")[:-1]) < 2:
        raise one_class(pairs[0].mask.parent, ignored_codes(labels.ignore_index))


def _among(settings: Mapping[str, Any], kind: type) -> dict[str, Any]:
    return {key: x for key, x in settings.items() if key in keys_of(kind) and x is not None}


def _class_list(found: Found, given: Mapping[str, Any]) -> ClassList | None:
    classes, values = given.get("classes"), given.get("mask_values")
    if isinstance(classes, str):
        listed: ClassList | None = read_class_list(Path(classes))
    elif classes is not None:
        names = isinstance(classes, list | tuple) and all(isinstance(x, str) for x in classes)
        valid = names and 0 < len(set(classes)) == len(classes)
        require(valid, "dataset.classes", classes, "a list of different names, or a file")
        listed = ClassList("dataset.classes", list(classes))
    else:
        listed = _found_list(found)
    if values is None:
        return listed
    codes = [code_of(value) for value in values]
    count = len(values if listed is None else listed.names)
    valid = None not in codes and len(set(codes)) == len(codes) == count
    require(valid, "dataset.mask_values", values, f"{count} different numbers or colours")
    written = [value_of(c or 0, not isinstance(x, int)) for c, x in zip(codes, values, strict=True)]
    named = [str(value) for value in written] if listed is None else listed.names
    return ClassList("dataset.mask_values", named, written)


def _found_list(found: Found) -> ClassList | None:
    """Not one that names only its own folder's masks."""
    pairs = [pair for own in found.splits.values() for pair in own]
    plain = {pair.mask.parent for pair in pairs if pair.shapes is None}
    if not plain and any(isinstance(pair.shapes, Legend) for pair in pairs):
        return None
    return find_class_list(found.tree, plain or [found.tree.root])


def _report_strays(labels: Labels, census: Census) -> None:
    tally = census.tally(labels.by_colour)
    strays = [key for key in tally.masks if labels.position(key) == UNKNOWN]
    groups = [[key] for key in strays] if census.painted or len(strays) < 5 else [strays]
    problems = []
    for keys in groups:
        paths = list(dict.fromkeys(str(path) for key in keys for path in tally.examples[key]))
        more = max(tally.masks[key] for key in keys) > len(tally.examples[keys[0]])
        where = some(paths, 5)
        if more and len(paths) <= 5:
            where += " and others"
        hint = f" {BLURRED}" if len(keys) > 1 and not set(keys) <= tally.solid else ""
        problems.append(f"{where}: {labels.describe_strays(keys)}{hint}")
    report_problems("These hold values that are neither a class nor ignored:", problems)


def fingerprint_masks(pairs: Sequence[Pair]) -> str:
    """One file may hold every image's polygons, so those stand in for it."""
    contents: list[Content] = []
    for image, mask, shapes in pairs:
        if isinstance(shapes, Labelled):
            contents += [image, _as_stored(shapes.boxes)]
        else:
            contents += [image, mask, "" if shapes is None else str(shapes.names)]
    return fingerprint(contents)


def _as_stored(boxes: Sequence[Box]) -> str:
    """Stored runs hold the digest of this text, so it must not change as `Box` gains fields."""
    keys = ("name", "corners", "difficult", "crowd", "outline")
    each = (", ".join(f"{key}={getattr(box, key)!r}" for key in keys) for box in boxes)
    return f"[{', '.join(f'Box({fields})' for fields in each)}]"
