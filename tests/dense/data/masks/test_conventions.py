"""Which values are taken for classes, and which are ignored."""

import numpy as np
import pytest
from forms import ITEMS, put, read_segmentation

from qd4v_core.errors import InputError


def read(root, values, names=None, masks="masks", stem="a", **settings):
    """The classes, and the position that each value gets."""
    stripes = np.array(values, np.int32 if min(values) < 0 else np.uint16).repeat(4)
    put(
        root / ("train" if masks == "trainannot" else "images") / f"{stem}.png",
        ITEMS[0].pixels[:4, : len(stripes)],
    )
    put(root / masks / f"{stem}.tif", np.tile(stripes, (4, 1)))
    if names:
        put(root / "classes.txt", "\n".join(names))
    labels, [(_, _, mask)] = read_segmentation(root, **settings)
    return list(labels.classes), mask[0][::4]


BINARY = ["background", "foreground"]


@pytest.mark.parametrize(
    ("values", "names", "settings", "classes", "positions"),
    [
        ([0, 255], None, {}, BINARY, [0, 1]),
        ([0, 65535], None, {}, BINARY, [0, 1]),
        ([0, 255], "ab", {}, "ab", [0, 1]),
        ([0, 255], ["crack"], {}, ["background", "crack"], [0, 1]),
        ([0, 255], ["0 a", "1 b"], {}, "ab", [0, 1]),
        ([0, 1, 255], None, {}, BINARY, [0, 1, 255]),
        ([0, 128, 255], None, {}, ["0", "128", "255"], [0, 1, 2]),
        ([0, 128, 255], "ab", {"ignore_index": 255}, "ab", [0, 1, 255]),
        ([3, 7, 26, 255], None, {}, ["3", "7", "26"], [0, 1, 2, 255]),
        ([-1, 0, 1, 2], None, {}, "012", [255, 0, 1, 2]),
        ([0, 2, 255], "abc", {}, "abc", [0, 2, 255]),
        ([0, 1, 2, 99], "abc", {"ignore_index": 99}, "abc", [0, 1, 2, 255]),
        ([0, 1, 2], ["background", "b"], {"ignore_index": 2}, ["background", "b"], [0, 1, 255]),
        ([0, 1, 2], ["a", "b", "ignore"], {}, "ab", [0, 1, 255]),
        ([0, 1, 2], ["void", "b", "c"], {}, ["void", "b", "c"], [0, 1, 2]),
        ([0, 1], ["__ignore__", "_background_", "b"], {}, ["_background_", "b"], [0, 1]),
        (
            [0, 1, 2],
            ["1 euro", "2 euro", "class 1"],
            {},
            ["1 euro", "2 euro", "class 1"],
            [0, 1, 2],
        ),
        ([0, 1, 2], "ab", {"ignore_index": 0}, "ab", [255, 0, 1]),
        ([0, 1, 3], "abc", {"ignore_index": 0}, "abc", [255, 0, 2]),
        ([0, 1, 2], "abc", {"ignore_index": 0}, "bc", [255, 0, 1]),
        ([0, 2, 11], "abc", {"ignore_index": 11}, "abc", [0, 2, 255]),
        ([0, 1, 255], None, {"ignore_index": "none"}, ["0", "1", "255"], [0, 1, 2]),
        (
            [7, 255, 0, 33],
            "abc",
            {"mask_values": [33, 7, 255], "ignore_index": "others"},
            "abc",
            [1, 2, 255, 0],
        ),
    ],
)
def test_values_become_classes(tmp_path, caplog, values, names, settings, classes, positions):
    assert read(tmp_path, values, names, **settings) == (list(classes), positions)
    assert "The classes are the mask values" in caplog.text


def test_published_sets_are_known_by_their_layouts_and_copies_of_those_are_not(tmp_path):
    classes, positions = read(tmp_path / "a", [0, 10, 11], masks="trainannot")
    assert (classes[10], positions) == ("bicyclist", [0, 10, 255])
    assert read(tmp_path / "b", [0, 1, 2], masks="trainannot")[0] == list("012")
    assert read(tmp_path / "VOC2012", [0, 20, 255], masks="SegmentationClass")[0][15] == "person"
    classes, positions = read(tmp_path / "c", [0, 1, 150], stem="ADE_train_00000001")
    assert (len(classes), positions) == (150, [255, 0, 149])


@pytest.mark.parametrize(
    "settings",
    [
        {"classes": ["a", "a"]},
        {"classes": 5},
        {"mask_values": [1, 1, 2]},
        {"ignore_index": "white"},
        {"palette": [[0, 0]]},
        {"drawn_on": "left"},
        {"layout": "voc"},
    ],
)
def test_wrong_settings_are_named(tmp_path, settings):
    with pytest.raises(InputError, match=f"dataset.{next(iter(settings))}"):
        read(tmp_path, [0, 1], **settings)


def test_a_value_that_the_settings_leave_out_is_not_ignored_in_silence(tmp_path):
    with pytest.raises(InputError, match=r"a\.tif: 5, but the classes are 0, 7.*--ignore-index"):
        read(tmp_path, [0, 7, 5], mask_values=[0, 7])
