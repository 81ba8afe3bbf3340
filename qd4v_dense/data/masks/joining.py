"""Settles the classes of a data set in which some rounds go by value and others by name."""

from collections.abc import Mapping
from dataclasses import replace
from itertools import count
from typing import Any

from qd4v_core.data.limits import require_classes
from qd4v_core.errors import InputError
from qd4v_dense.data.masks.census import Census
from qd4v_dense.data.masks.class_lists import ClassList
from qd4v_dense.data.masks.conventions import decide_labels
from qd4v_dense.data.masks.drawing import default_palette
from qd4v_dense.data.masks.known_sets import Known
from qd4v_dense.data.masks.labels import UNKNOWN, Labels, ignored_codes
from qd4v_dense.data.masks.values import code_of, value_of


def decide_joined_labels(
    census: Census, listed: ClassList | None, known: Known | None, given: Mapping[str, Any]
) -> Labels:
    """The masks settle the classes as they would alone, and the other rounds may add some."""
    by_value = census.of_plain_masks() if census.painted else census
    if by_value is census or not by_value.passed:
        return decide_labels(census, listed, known, given)
    labels = decide_labels(by_value, listed, known, given)
    found = census.numbers
    names = sorted(x for x in found.masks if isinstance(x, str) and labels.position(x) == UNKNOWN)
    if not names or given.get("classes") is not None:
        return labels
    example = by_value.first_mask()
    if listed is None and known is None and not all(name.isdecimal() for name in names):
        name = next(name for name in names if not name.isdecimal())
        raise InputError(
            f"{found.examples[name][0]} has the class '{name}', and nothing says which value that "
            f"is in masks such as {example}. Name their classes in classes.txt."
        )
    require_classes(len(labels.classes) + len(names), "segmentation", example.parent)
    taken = {*map(code_of, labels.mask_values), *ignored_codes(labels.ignore_index), 255}
    taken.update(census.tally(labels.by_colour).masks)
    values = []
    for name in names:
        start = int(name) if name.isdecimal() and len(name) < 5 else len(labels.classes)
        code = next(code for code in count(start) if code not in taken)
        taken.add(code)
        values.append(value_of(code, labels.by_colour))
    classes = [*labels.classes, *names]
    palette = [*labels.palette, *default_palette(len(classes))[len(labels.classes) :]]
    return replace(
        labels, classes=classes, palette=palette, mask_values=[*labels.mask_values, *values]
    )
