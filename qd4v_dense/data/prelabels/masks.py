"""Writes a segmenter's masks: as indices, or among a data set's labels in its own values."""

import json
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import Image
from PIL.PngImagePlugin import PngInfo

from qd4v_core.data.decoding.images import open_image
from qd4v_core.data.finding.nearest import Nearest
from qd4v_core.data.finding.parts import MASKS
from qd4v_core.data.finding.results import CLASS_LIST, MAPPED_BACK
from qd4v_core.errors import InputError, some
from qd4v_core.prediction.results import Legend
from qd4v_core.prediction.writer import Encoded, Named, Writer, renamed
from qd4v_core.progress import quietly
from qd4v_core.storage.ownership import encode_image
from qd4v_dense.data.masks.census import Census, take_census
from qd4v_dense.data.masks.class_lists import ClassList, list_files, read_class_list
from qd4v_dense.data.masks.conventions import decide_labels, is_background
from qd4v_dense.data.masks.known_sets import recognise
from qd4v_dense.data.masks.labels import UNKNOWN, Labels
from qd4v_dense.data.masks.layouts import Layout, Pair
from qd4v_dense.data.prelabels.destination import Destination
from qd4v_dense.inference.results import SegmentationResult


class MaskValues(NamedTuple):
    """How a folder stores each of a run's classes: as `labels` say, and perhaps with a palette."""

    labels: Labels
    palette: Sequence[int] | None = None

    def encode(self, mask: np.ndarray) -> bytes:
        image: Image.Image = self.labels.as_stored(mask)
        if self.palette is not None and image.mode == "L":
            image.putpalette(self.palette)
        tags = PngInfo()
        tags.add_text("Software", "qd4v")
        return encode_image(image, "PNG", pnginfo=tags)


class Masks(Writer):
    """They hold positions in the classes, unless they are `as_labels`. Then they have the folder's
    own values, and a list of classes if none is there. With `map_back`, copies hold the values of
    the run's data set.
    """

    overlays = True

    def __init__(self, legend: Legend, labels: Labels, map_back: bool, as_labels: bool) -> None:
        self.legend = legend
        self.labels = labels
        self.map_back = map_back
        self.kind = MASKS if as_labels else None
        positions = list(range(len(labels.classes)))
        self.lists_classes = list(labels.mask_values) != positions
        colours = [value for colour in labels.palette for value in colour]
        self.values = MaskValues(_with_values(labels, positions), _padded(colours))

    def files(self, name: str) -> list[str]:
        folders = ["", MAPPED_BACK] if self.map_back else [""]
        return [renamed(name, ".png", folder) for folder in folders]

    def encode(self, named: Named, result: SegmentationResult) -> Encoded:
        files = [self.values.encode(result.mask)]
        if self.map_back:
            files.append(MaskValues(self.labels).encode(result.mask))
        return Encoded(files)

    def class_lists(self) -> dict[str, str]:
        """So that positions are never read as the data set's values."""
        if not self.lists_classes:
            return {}
        return _class_list({name: position for position, name in enumerate(self.labels.classes)})

    def fit_into(self, place: Destination) -> dict[str, str]:
        own, listed = self.labels, class_list_of(place, place.out)
        is_ours = listed is not None and listed.source == place.out / CLASS_LIST
        if (
            listed
            and is_ours
            and place.record.is_free(CLASS_LIST)
            and (more := _extended(listed, own))
        ):
            return self._with_list(own, more)
        self.values = values_in(place, own, listed)
        if listed is None and not place.label_files() and _are_named(own):
            return self._with_list(own, dict(zip(own.classes, own.mask_values, strict=True)))
        return {}

    def _with_list(self, own: Labels, values: dict[str, Any]) -> dict[str, str]:
        self.values = MaskValues(_with_values(own, [values[name] for name in own.classes]))
        return _class_list(values)


def _class_list(values: dict[str, Any]) -> dict[str, str]:
    return {CLASS_LIST: json.dumps(values, indent=2, ensure_ascii=False) + "\n"}


def _extended(listed: ClassList, own: Labels) -> dict[str, Any] | None:
    """With the classes that it lacks. They keep their own values where those are free."""
    values: dict[str, Any] = dict(zip(listed.names, listed.values or (), strict=False))
    for name, value in zip(own.classes, own.mask_values, strict=True):
        if name in values:
            continue
        if type(value) is not type(next(iter(values.values()))):
            return None
        if value in values.values():
            if not isinstance(value, int) or max(values.values()) >= 254:
                return None
            value = max(values.values()) + 1
        values[name] = value
    return values


def class_list_of(place: Destination, folder: Path) -> ClassList | None:
    """The one that training would read with masks in that folder."""
    for tree in place.trees_with_class_lists(bool(place.label_files())):
        if paths := Nearest(list_files(tree)).to(folder):
            return read_class_list(paths[0])
    return None


def values_in(place: Destination, own: Labels, listed: ClassList | None) -> MaskValues:
    """Classes go by their names. If the folder gives none, its masks must be like the run's."""
    masks = place.label_files()
    if not masks:
        return MaskValues(own if listed is None else _by_list(place, own, listed))
    census = take_census({"train": [Pair(x, x) for x in masks]}, Layout(str(place.home)), False)
    palette = next(filter(None, map(_palette_of, masks)), None) if census.has_palettes else None
    try:
        theirs = _decide(place, census, listed, own)
    except InputError:
        if listed is None and _is_alike(place, census, own):
            return MaskValues(own, palette)
        raise
    values = dict(zip(map(_spelling, theirs.classes), theirs.mask_values, strict=True))
    if lacking := [name for name in own.classes if _spelling(name) not in values]:
        if listed is None and _is_alike(place, census, own):
            return MaskValues(own, palette)
        raise _lacks(listed.source if listed else masks[0].parent, theirs.classes, lacking)
    return MaskValues(_with_values(own, [values[_spelling(x)] for x in own.classes]), palette)


def _decide(place: Destination, census: Census, listed: ClassList | None, own: Labels) -> Labels:
    assert place.tree is not None
    given = {"ignore_index": own.ignore_index} if place.is_training_data(place.out) else {}
    with quietly():
        return decide_labels(census, listed, recognise(place.tree), given)


def _is_alike(place: Destination, census: Census, own: Labels) -> bool:
    """Whether masks whose classes have no names mean by each value what the run does."""
    found = {own.position(code) for code in census.tally(own.by_colour).masks}
    if place.is_training_data(place.out):
        return True
    return UNKNOWN not in found and found >= set(range(len(own.classes)))


def _by_list(place: Destination, own: Labels, listed: ClassList) -> Labels:
    names = list(map(_spelling, listed.names))
    wanted = list(map(_spelling, own.classes))
    if place.is_training_data(place.out):
        known = [name for name in names if name in wanted]
        if known == [name for name in wanted if name in known or not is_background(name)]:
            return own
    if lacking := [name for name in own.classes if _spelling(name) not in names]:
        raise _lacks(listed.source, listed.names, lacking)
    values = dict(zip(names, listed.values or range(len(names)), strict=True))
    return _with_values(own, [values[name] for name in wanted])


def _lacks(source: object, theirs: Sequence[str], lacking: Sequence[str]) -> InputError:
    return InputError(
        f"{source} has the classes {some(theirs)}, and no value for the run's {some(lacking)}. "
        "Name every class in the folder's list of classes first, or choose another --out."
    )


def _with_values(own: Labels, values: Sequence[Any]) -> Labels:
    return replace(own, mask_values=list(values), ignore_index="none")


def _spelling(name: str) -> str:
    return "background" if is_background(name) else name


def _are_named(own: Labels) -> bool:
    by_value = [str(value) for value in own.mask_values]
    return list(own.classes) not in (by_value, ["background", "foreground"])


def _palette_of(path: Path) -> list[int] | None:
    with open_image(path) as image:
        if not (isinstance(image, Image.Image) and image.mode == "P"):
            return None
        return _padded(image.getpalette() or [])


def _padded(palette: list[int]) -> list[int]:
    return [*palette, *[0] * (768 - len(palette))]
