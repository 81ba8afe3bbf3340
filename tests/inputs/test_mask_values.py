"""No value in a mask becomes a class, or no label, by a guess."""

import re
import shlex

import numpy as np
import pytest
import tifffile
from forms import COLOURS, ITEMS, NAMES, place, put, read_segmentation, write_images, write_masks
from pasting import checked, flags_in

import qd4v
from qd4v_core.errors import InputError

MASK = "masks/{s}/{n}.png"


@pytest.fixture
def data(tmp_path):
    return tmp_path / "data"


def squares(values, dtype=np.uint16):
    """A square of 4x4 pixels for each."""
    values = np.asarray(values)
    mask = np.zeros((32, 48, *values.shape[1:]), dtype)
    for index, value in enumerate(values):
        top, left = 5 * (index // 9), 5 * (index % 9)
        mask[top : top + 4, left : left + 4] = value
    return mask


def with_gaps(index):
    return [k for k in range(1, 15 + 2 * index) if k != index + 2 or index % 2]


def running_on(index):
    return range(100 * index + 7, 100 * index + 12)


def in_colours(index):
    return np.random.default_rng(index).integers(1, 256, (6, 3))


@pytest.mark.parametrize("listed", [False, True])
@pytest.mark.parametrize(
    "objects", [with_gaps, lambda index: range(1, 2 + index // 2), running_on, in_colours]
)
def test_a_number_for_each_object_is_not_a_class_for_each(data, refused, objects, listed):
    write_images(data, "images/{s}/{n}.png")
    for index, item in enumerate(ITEMS):
        dtype = np.uint8 if objects is in_colours else np.uint16
        put(place(data, MASK, item), squares(objects(index), dtype))
    if listed:
        put(data / "classes.txt", "cell")
    message = refused("check", data, "--out", data.with_name("out"))
    assert "a number for each object" in message
    as_objects, as_classes = flags_in(message)
    found, painted = checked(data, *as_objects), 16 * sum(len(objects(i)) for i in range(4))
    assert found["classes"] == ["background", "cell" if listed else "foreground"]
    assert found["counts"]["train"] == [4 * 32 * 48 - painted, painted]
    if not listed:
        assert len(checked(data, *as_classes)["classes"]) > 4


def test_classes_that_some_masks_lack_are_not_taken_for_objects(data):
    write_images(data, "images/{s}/{n}.png")
    chance = np.random.default_rng(0)
    for item in ITEMS:
        put(place(data, MASK, item), squares(1 + chance.permutation(8)[:6]))
    assert len(read_segmentation(data)[0].classes) == 9


@pytest.mark.parametrize(
    ("dtype", "nodata"),
    [
        *(("u1", 127), ("u1", 255), ("i1", -128), ("i1", 127), ("i2", 9999), ("i2", -9999)),
        *(
            ("u4", 2**32 - 1),
            ("f4", np.nan),
            ("f4", -3.4028235e38),
            ("f8", -1.7976931348623157e308),
        ),
    ],
)
@pytest.mark.parametrize("ignore_index", [None, "none"])
def test_a_geotiffs_nodata_is_no_label(data, dtype, nodata, ignore_index):
    write_images(data, "images/{s}/{n}.png")
    for item in ITEMS:
        values, path = item.mask.astype(dtype), place(data, "masks/{s}/{n}.tif", item)
        values[:, -4:] = nodata
        path.parent.mkdir(parents=True, exist_ok=True)
        tifffile.imwrite(path, values, extratags=[(42113, "s", 0, str(nodata), True)])
    labels, found = read_segmentation(data, ignore_index=ignore_index)
    assert list(labels.classes) == ["0", "1", "2", "3"]
    for item, (_, _, mask) in zip(ITEMS, found, strict=True):
        assert np.array_equal(mask, np.where(np.arange(48) < 44, item.mask, 255))


@pytest.mark.parametrize(("nodata", "classes"), [(0, 4), (3, 3)])
def test_a_palettes_nodata_is_no_label_unless_it_is_the_background(data, nodata, classes):
    write_images(data, "images/{s}/{n}.png")
    table = np.zeros((3, 256), np.uint16)
    table[:, :4] = 257 * np.array(COLOURS).T
    for item in ITEMS:
        path, tags = place(data, "masks/{n}.tif", item), [(42113, "s", 0, str(nodata), True)]
        path.parent.mkdir(parents=True, exist_ok=True)
        tifffile.imwrite(path, item.mask, photometric="palette", colormap=table, extratags=tags)
    rows = (f"{name},{r},{g},{b}" for name, (r, g, b) in zip(NAMES, COLOURS, strict=True))
    put(data / "classes.txt", "\n".join(list(rows)[:classes]))
    expected = np.where(ITEMS[0].mask < classes, ITEMS[0].mask, 255)
    assert np.array_equal(read_segmentation(data)[1][0][2], expected)


@pytest.mark.parametrize(
    ("values", "lines"),
    [
        ([0, 1, 2, 3], ["background", "a", "b"]),
        ([0, 1, 2, 9], ["sky", "a", "b"]),
        ([0, 85, 170, 255], ["sky", "a", "b"]),
        ([0, 85, 170, 255], ["0 sky", "85 a", "170 b"]),
        ([*COLOURS[:3], (255, 255, 255)], ["sky #000000", "a #c81e1e", "b #808080"]),
    ],
)
def test_a_value_that_the_list_lacks_does_not_vanish(data, refused, values, lines):
    write_masks(data, change=lambda mask: np.array(values, np.uint8)[mask])
    put(data / "classes.txt", "\n".join(lines))
    message = refused("check", data, "--out", data.with_name("out"))
    flag = re.search(r"--ignore-index \S+", message)[0]
    counts = np.bincount(np.ravel([item.mask for item in ITEMS[:4]])).tolist()
    assert checked(data, *shlex.split(flag))["counts"]["train"] == counts[:3]


def test_a_blank_mask_that_is_all_of_a_split_is_named_as_the_cause(data):
    write_masks(data)
    for item in ITEMS[4:6]:
        put(place(data, MASK, item), np.full((32, 48), 255, np.uint8))
    with pytest.raises(InputError, match=r"held-out .* blank: .*n4 é\.v2\.png.*Label") as refusal:
        qd4v.check(data, out=data.with_name("out"))
    assert "--ignore-index" not in str(refusal.value)
