import numpy as np
import pytest
from exports import brush_bytes
from hypothesis import given
from hypothesis import strategies as st
from pycocotools import mask as coco_masks

from qd4v_dense.data.boxes import shapes
from qd4v_dense.data.boxes.run_lengths import Bitmap, coco_bitmap, from_label_studio, to_coco

SIDES = st.integers(1, 12)


def random_mask(seed, width, height, fraction=0.5):
    return np.random.default_rng(seed).random((height, width)) < fraction


@given(st.integers(0, 999), SIDES, SIDES, st.floats(0, 1), st.integers(-9, 9), st.integers(-9, 9))
def test_a_bitmap_is_its_patch_cut_to_the_image(seed, width, height, fraction, left, top):
    patch, larger = random_mask(seed, width, height, fraction), np.zeros((40, 40), bool)
    larger[10 + top : 10 + top + height, 10 + left : 10 + left + width] = patch
    assert np.array_equal(Bitmap.of(patch, left, top).on((8, 6)), larger[10:16, 10:18])


@given(st.integers(0, 999), SIDES, SIDES)
def test_a_brush_comes_back_without_its_faint_edge(seed, width, height):
    mask = random_mask(seed, width, height)
    mask[0, 0] = True
    packed = brush_bytes(np.where(mask, 255, 60 * random_mask(seed + 1, width, height)))
    assert np.array_equal(from_label_studio(packed, (width, height)), mask)
    with pytest.raises(ValueError, match="cut off"):
        from_label_studio(packed[:-2], (width, height))


def test_a_brushs_run_may_list_its_values_one_by_one():
    head = f"{8:032b}{7:05b}" + "".join(f"{width - 1:04b}" for width in (3, 4, 8, 16))
    bits = (
        head
        + f"0{0:02b}{7:03b}"
        + "".join(f"{x:08b}" for x in (9, 9, 9, 0, 9, 9, 9, 255))
        + "00000"
    )
    packed = int(bits, 2).to_bytes(len(bits) // 8, "big")
    assert from_label_studio(packed, (2, 1)).tolist() == [[False, True]]


@given(st.floats(1, 50), st.floats(1, 50), st.floats(-360, 360))
def test_an_ellipses_box_is_that_of_its_points(across, down, degrees):
    angles, turn = np.linspace(0, 2 * np.pi, 4000), np.exp(1j * np.radians(degrees))
    points = (across * np.cos(angles) + 1j * down * np.sin(angles)) * turn + (70 + 60j)
    around = (points.real.min(), points.imag.min(), points.real.max(), points.imag.max())
    box = shapes.ellipse("a", (70, 60), (across, down), degrees)
    assert box.corners == pytest.approx(around, abs=1e-3)


@given(st.integers(0, 999), SIDES, SIDES, st.floats(0, 1))
def test_cocos_run_lengths_are_read_and_written_as_pycocotools_does(seed, width, height, fraction):
    mask, size = random_mask(seed, width, height, fraction), (width, height)
    packed = coco_masks.encode(np.asfortranarray(mask, np.uint8))
    assert np.array_equal(coco_bitmap(packed, size).on(size), mask)
    assert to_coco(Bitmap.of(mask), size) == {**packed, "counts": packed["counts"].decode()}
