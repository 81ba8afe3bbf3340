"""Decides from a census which mask values are classes and which are ignored."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import count
from typing import Any

import numpy as np

from qd4v_core.data.limits import require_classes
from qd4v_core.errors import InputError
from qd4v_core.progress import log
from qd4v_dense.data.boxes.records import NO_LABEL, log_remarks
from qd4v_dense.data.masks.census import BLURRED, Census, Tally
from qd4v_dense.data.masks.class_lists import ClassList
from qd4v_dense.data.masks.drawing import default_palette
from qd4v_dense.data.masks.known_sets import Known
from qd4v_dense.data.masks.labels import BACKGROUNDS, UNKNOWN, Labels, ignored_codes
from qd4v_dense.data.masks.objects import OBJECTS, require_classes_not_objects
from qd4v_dense.data.masks.polygons import BACKGROUND, HIDDEN, NO_PIXEL
from qd4v_dense.data.masks.values import (
    NO_DATA,
    VOC_VOID,
    code_of,
    in_words,
    is_colour,
    rgb_of,
    value_of,
)

_IGNORED_NAMES = ("ignore", "ignored", "__ignore__", "_ignore_")


@dataclass(frozen=True)
class Choice:
    """`classes` is by code, and `why` says where they come from."""

    classes: dict[int, str]
    ignored: set[int]
    why: str
    by_colour: bool = False
    palette: Sequence[Sequence[int]] | None = None


def decide_labels(
    census: Census, listed: ClassList | None, known: Known | None, given: Mapping[str, Any]
) -> Labels:
    """`given` is a config's ``dataset`` section, whose keys override each decision."""
    ignore = given.get("ignore_index")
    asked = None if ignore is None else ignored_codes(ignore)
    tally = census.numbers
    if not tally.masks:
        raise InputError(
            f"Masks such as {census.first_mask()} hold only nodata. Label some pixels."
        )
    if census.painted:
        choice = _of_polygons(tally, listed)
        log_remarks(census.remarks, (HIDDEN, NO_PIXEL))
    elif listed is None and known is not None and known.fits(set(tally.masks)):
        ignore = known.ignore_index if ignore is None else ignore
        choice = Choice(dict(known.classes), ignored_codes(ignore), f"as in {known.name}")
    else:
        if given.get("numbers", "auto") == "auto":
            _require_classes(census, listed, given.get("drawn_on", "auto"))
        choice = _of_masks(census, listed, asked)
    ignored = set(choice.ignored)
    if asked is None and not census.painted:
        ignored |= {code for code, name in choice.classes.items() if name.lower() in _IGNORED_NAMES}
    kept = {code: name for code, name in choice.classes.items() if code not in ignored}
    example = next(iter(tally.examples.values()))[0]
    require_classes(len(kept), "segmentation", example.parent)
    if len(kept) < 2:
        raise one_class(example.parent, ignored)
    palette = default_palette(len(kept))
    if choice.palette is not None:
        palette = [[*x] for c, x in zip(choice.classes, choice.palette, strict=True) if c in kept]
    elif choice.by_colour and any(map(is_colour, kept)):
        palette = [rgb_of(code) for code in kept]
    if not census.painted:
        what = in_words(ignored, choice.by_colour) or "nothing"
        log.info(
            f"The classes are the mask values {in_words(kept, choice.by_colour)}, {choice.why}. "
            f"Ignored: {'every other value' if ignore == 'others' else what}. "
            "--ignore-index and --classes override this."
        )
    values = [value_of(code, choice.by_colour) for code in sorted(ignored)]
    return Labels(
        list(kept.values()),
        given.get("palette", palette),
        [value_of(code, choice.by_colour) for code in kept],
        ignore if ignore == "others" else values,
        given.get("drawn_on", "auto"),
        given.get("numbers", "auto"),
    )


def one_class(folder: object, ignored: set[int]) -> InputError:
    return InputError(
        f"The training masks in {folder} hold one class only, and "
        f"{in_words(ignored) or 'nothing'} is ignored. Label another, or change --ignore-index."
    )


def _of_polygons(tally: Tally, listed: ClassList | None) -> Choice:
    names = sorted(set(tally.masks) - {BACKGROUND}) if listed is None else listed.names
    names = [BACKGROUND if is_background(x) and x not in tally.masks else x for x in names]
    names = [name for name in names if name not in _IGNORED_NAMES or name in tally.masks]
    names = [name for name in names if name != NO_LABEL]
    if NO_LABEL in tally.masks and BACKGROUND not in tally.masks:  # scribbles never drew it
        names = [name for name in names if name != BACKGROUND]
    if BACKGROUND in tally.masks and BACKGROUND not in names:
        names.insert(0, BACKGROUND)
    more = ", and background" if BACKGROUND in names else ""
    log.info(f"The classes are the labels' names{more}.")
    return Choice(dict(enumerate(names)), {255}, "")


def _of_masks(census: Census, listed: ClassList | None, asked: set[int] | None) -> Choice:
    by_colour = any(map(is_colour, census.numbers.masks)) or _palettes_show(census, listed)
    if listed is not None and listed.values is not None:
        return _of_table(census, listed, asked, by_colour)
    tally = census.tally(by_colour)
    by_colour = by_colour and (census.has_palettes or any(map(is_colour, tally.masks)))
    found = set(tally.masks)
    if asked is None and {1, 255} <= found <= {0, 1, 255} and not tally.one_beside_255:
        raise InputError(
            f"{tally.examples[1][0]} holds 1 and {tally.examples[255][0]} holds 255, and no mask "
            "holds both. If they are one class, save all alike. Otherwise pass --ignore-index 255."
        )
    if listed is not None and any(map(is_colour, found)):
        log.warning(
            f"{listed.source} does not say which colour is which class, so it is not used. "
            f"Write its lines like `{listed.names[0]},255,0,0`."
        )
    elif listed is not None:
        return _of_names(tally, listed, asked, by_colour)
    return _of_values_alone(tally, asked, by_colour)


def _palettes_show(census: Census, listed: ClassList | None) -> bool:
    """Whether files with palettes are read by their colours.

    An optimiser gives each file a palette of its own, whose indices then mean nothing. But a tool
    that shows a class in another colour from one day to the next keeps the indices.
    """
    if census.recoloured is None or census.renumbered:
        return census.recoloured is not None
    if listed is None:
        raise InputError(
            f"{census.recoloured} has another palette than earlier masks, so the classes could be "
            "its indices or its colours. List them in classes.txt: a name on each line for the "
            "indices, or lines like `road,255,0,0` for the colours."
        )
    if listed.values is not None:
        return not all(isinstance(value, int) for value in listed.values)
    return len(census.numbers.masks) < len(census.colours.masks) == len(listed.names)


def _require_classes(census: Census, listed: ClassList | None, drawn_on: str) -> None:
    """Not depths, nor a number for each object. A list that is long enough settles it."""
    each = census.numbers.each
    if listed is not None and len(census.numbers.masks) <= len(listed.names) + 2:
        return
    if listed is None and 2 * len(census.smooth) > len(each):
        raise InputError(
            f"Masks such as {census.smooth[0]} have many values that change smoothly, as depth "
            "maps and photos do. Pass masks with one number for each class. If all those values "
            f"are classes, list them in classes.txt. {OBJECTS}"
        )
    if 3 * len(census.numbers.solid) >= 2 * len(census.numbers.masks):  # else they are blurred
        masks = {pair.image: pair.mask for pairs in census.passed.values() for pair in pairs}
        require_classes_not_objects(each, masks, drawn_on)


def _usually_ignored(found: set[int]) -> set[int]:
    """Not 255 in masks that were stretched to be seen, as 0 and 255, or 0, 128 and 255."""
    if any(map(is_colour, found)):
        return {code for code in found if code == VOC_VOID}
    steps = np.diff(sorted(found | {0}))
    stretched = max(found) in (255, 65535) and min(found) >= 0 and np.ptp(steps) <= 2 < steps.min()
    top = {255} if max(found) <= 255 else {65535}
    return {code for code in found if code < 0} | (set() if stretched else top)


def _of_table(census: Census, listed: ClassList, asked: set[int] | None, shown: bool) -> Choice:
    assert listed.values is not None
    codes = [code_of(value) or 0 for value in listed.values]
    coloured = not all(isinstance(value, int) for value in listed.values)
    spare = {*codes, 255, VOC_VOID, *(asked or ())}
    if coloured and not shown and not set(census.colours.masks) <= spare:
        # The masks hold class numbers, and the table's colours are only for drawing them.
        choice = _of_names(census.numbers, listed, asked, False)
        palette = [rgb_of(code) for code in codes] if len(choice.classes) == len(codes) else None
        return Choice(choice.classes, choice.ignored, choice.why, False, palette)
    by_colour = coloured or shown
    found = set(census.tally(by_colour).masks)
    if not coloured and sorted(codes) == [0, 1] and found == {0, 255} and asked is None:
        codes = [255 * code for code in codes]
    usual = _usually_ignored(found | set(codes)) - set(codes)
    classes = dict(zip(codes, listed.names, strict=True))
    return Choice(classes, usual if asked is None else asked, f"by {listed.source}", by_colour)


def _of_names(tally: Tally, listed: ClassList, asked: set[int] | None, by_colour: bool) -> Choice:
    found = set(tally.masks)
    names = listed.names
    has_spare_name = 0 in found and len(names) > len(found - {255})
    if asked is None and has_spare_name and names[0].lower() in _IGNORED_NAMES:
        names = names[1:]  # LabelMe's list starts at -1
    if asked is None:  # or the last of 256 would be taken for no label
        named = [name for name in names if name.lower() not in _IGNORED_NAMES]
        require_classes(len(named), "segmentation", listed.source)
    ignored = _usually_ignored(found) if asked is None else asked
    rest = sorted(found - ignored)
    if len(names) == 1 and len(rest) == 2:
        names = [BACKGROUND, *names]
    count = len(names)
    beyond = [code for code in rest if code not in range(count)]
    codes: Sequence[int] = range(count)
    if beyond and len(rest) == count:
        codes = rest
    elif beyond and ignored == {0} and beyond == [count]:
        codes = range(1, count + 1)
    elif asked is None and len(rest) == count + 1:
        stretched = rest[-1] == 255
        if stretched or (beyond == [count] and not is_background(names[0])):
            raise _one_name_short(tally, listed, rest)
    why = f"named in order by {listed.source}"
    return Choice(dict(zip(codes, names, strict=True)), ignored, why, by_colour)


def _one_name_short(tally: Tally, listed: ClassList, codes: Sequence[int]) -> InputError:
    """The list may lack its first line or its last, or either value may mean no label."""
    first, last = codes[0], codes[-1]
    return InputError(
        f"{listed.source} names {len(codes) - 1} classes, but the masks go from {first} to {last} "
        f"in {len(codes)} values, as in {tally.examples[last][0]}. Pass --ignore-index {last} or "
        f"{first}, whichever means no label, or add the missing name, such as a first line "
        "`background`."
    )


def _of_values_alone(tally: Tally, asked: set[int] | None, by_colour: bool) -> Choice:
    found = set(tally.masks)
    ignored = _usually_ignored(found) if asked is None else asked
    codes = sorted(found - ignored)
    thin = [code for code in codes if code not in tally.solid]
    pixels = sum(tally.pixels.values(), Counter[Any]())
    scribbled = 2 * sum(pixels[code] for code in {*ignored, NO_DATA}) > pixels.total()
    if 1 < len(thin) < len(codes) <= 3 * len(thin) and not scribbled:
        raise InputError(
            f"Masks such as {tally.examples[thin[0]][0]} have {len(codes)} values or colours, of "
            f"which {len(thin)} are only specks and lines. {BLURRED} If all are classes, list "
            "them in classes.txt."
        )
    names = [str(value_of(code, any(map(is_colour, found)))) for code in codes]
    if len(codes) == 2 and codes[0] == 0:
        names = [BACKGROUND, "foreground"]
    why = "as found in the masks, with no classes.txt to name them"
    return Choice(dict(zip(codes, names, strict=True)), ignored, why, by_colour)


def is_background(name: str) -> bool:
    return name.lower() in BACKGROUNDS


def decide_joined_labels(
    census: Census, listed: ClassList | None, known: Known | None, given: Mapping[str, Any]
) -> Labels:
    """The masks settle the classes as they would alone, and the other rounds may add some."""
    plain = {part: [x for x in own if x.shapes is None] for part, own in census.passed.items()}
    if not (census.painted and any(plain.values())):
        return decide_labels(census, listed, known, given)
    by_value = census.regrouped(plain)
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
