"""Tells strokes that only say what lies under them from lines that are the objects themselves."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from qd4v_core.progress import log
from qd4v_dense.data.boxes.records import NO_OBJECT, RECTANGLES, Box, Labelled

CVAT_STROKES = ("polyline", "points")
_BACKGROUNDS = ("background", NO_OBJECT)


def stroke_width(size: tuple[int, int] | None) -> float:
    """Thin, so as not to cross an edge, but wide enough to outlast the image's shrinking."""
    return max(3, max(size or (0,)) / 300)


def read_scribbles(
    splits: Mapping[str, Sequence[Labelled]], setting: bool | str
) -> dict[str, list[Labelled]] | None:
    """With the strokes among the shapes, or None if they are no scribbles.

    Left to ``'auto'``, they are if they name two classes or more and most training images have no
    other shape. An image with areas alone is then fully labelled, if background is a class.
    """
    items = [item for own in splits.values() for item in own]
    names = {box.name for item in items for box in item.strokes}
    if setting == "auto":
        drawn = [x for x in splits.get("train", items) if x.boxes or x.strokes]
        bare = sum(not _areas(item) for item in drawn)
        boxed = any(box.drawn in RECTANGLES for item in items for box in item.boxes)
        if len(names) < 2 or 2 * bare <= len(drawn) or (boxed and bare < 0.9 * len(drawn)):
            return None
        log.info(
            "The strokes and points are read as scribbles, so pixels that no shape covers have no "
            "label. If those pixels are background, set dataset.scribbles=False."
        )
    elif not setting:
        return None
    filled = setting == "auto" and not names.isdisjoint(_BACKGROUNDS)

    def convert(item: Labelled) -> Labelled:
        whole = filled and bool(item.boxes) and not item.strokes
        unused = [x for x in item.unused if not (item.strokes and x in CVAT_STROKES)]
        return replace(item, boxes=[*_areas(item), *item.strokes], unused=unused, sparse=not whole)

    return {name: list(map(convert, own)) for name, own in splits.items()}


def _areas(item: Labelled) -> list[Box]:
    return [box for box in item.boxes if box.drawn != "stroke"]
