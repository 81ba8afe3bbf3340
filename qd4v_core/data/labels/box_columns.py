"""Tells from a table's header whether it holds boxes, and in which columns."""

import re
from collections.abc import Sequence
from typing import NamedTuple

# Of the columns that could be a box's class, the likeliest first.
CLASS_TITLES = (
    "(class|label|category)name",
    "class(es)?|labels?|category",
    "name|tag|type|kind|species|object",
    "(class|label|category)id",
)
_LEFT_TOP = ("xmin|minx|xtl|left", "ymin|miny|ytl|top")
_CENTRE = ("cx|xc|xcent(er|re)|cent(er|re)x", "cy|yc|ycent(er|re)|cent(er|re)y")
_WIDTH_HEIGHT = ("w|width", "h|height")
# Each form's four columns, in lower case, without separators and without `bbox` or `box` in front.
_FORMS = (
    ("corners", (*_LEFT_TOP, "xmax|maxx|xbr|right", "ymax|maxy|ybr|bottom")),
    ("corners", ("x0", "y0", "x1", "y1")),
    ("corners", ("x1", "y1", "x2", "y2")),
    ("centre", (*_CENTRE, *_WIDTH_HEIGHT)),
    ("size", (*_LEFT_TOP, *_WIDTH_HEIGHT)),
    ("size", ("x0|x1", "y0|y1", *_WIDTH_HEIGHT)),
    ("unstated", ("x", "y", *_WIDTH_HEIGHT)),
)
_NUMBER = r"\s*-?\d+(?:\.\d+)?\s*"
_NO_HEADER = re.compile(rf"[^,]+\.\w{{3,4}}\"?,(?:{_NUMBER},){{4}}[^,]*[^\W\d][^,]*")


class BoxColumns(NamedTuple):
    """`form` is ``corners``, ``size`` (left, top, width, height), ``centre`` (x, y, width,
    height) or ``unstated``, which is one of the last two. Where `at` has one column, each of its
    cells holds all four numbers.
    """

    form: str
    at: tuple[int, ...]


def plain(title: str) -> str:
    return re.sub(r"[\W_]", "", title.lower())


def find_box_columns(header: Sequence[str]) -> BoxColumns | None:
    titles = [plain(title) for title in header]
    # Beside ``bbox_width``, a plain ``width`` is the image's.
    order = sorted(range(len(titles)), key=lambda index: "box" not in titles[index])
    names = {index: re.sub("^b?box(?=.)", "", titles[index]) for index in order}
    if "x3" in titles or {"x0", "x2"} <= set(titles):  # keypoints
        return None
    for form, patterns in _FORMS:
        at = [next((i for i, x in names.items() if re.fullmatch(own, x)), -1) for own in patterns]
        if min(at) >= 0:
            return BoxColumns(form, tuple(at))
    return BoxColumns("unstated", (titles.index("bbox"),)) if "bbox" in titles else None


def holds_boxes(text: str) -> bool:
    """By a header, perhaps below a title, or by rows such as ``a.jpg,8,8,24,24,cat``."""
    lines = [line for line in re.split("[\r\n]", text[:8192]) if line.strip(" ,;\t")][:8]
    return any(
        find_box_columns(re.split("[,;\t]", line)) or _NO_HEADER.fullmatch(line) for line in lines
    )
