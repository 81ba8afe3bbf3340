import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageDraw
from pycocotools import mask as coco_masks
from scipy import ndimage

from qd4v_dense.data.boxes.run_lengths import EMPTY, Bitmap
from qd4v_dense.data.prelabels.tracing import joined, trace_classes, trace_object

SEEDS, SIDES = st.integers(0, 10**6), st.integers(1, 90)


def painted(ring, size):
    return coco_masks.decode(coco_masks.frPyObjects([ring.ravel().tolist()], *size[::-1]))[..., 0]


def regions(seed, size, classes, blur):
    noise = np.random.default_rng(seed).normal(size=(classes, *size[::-1]))
    return ndimage.gaussian_filter(noise, (0, blur, blur)).argmax(axis=0).astype(np.uint8)


@given(SEEDS, st.tuples(SIDES, SIDES), st.integers(1, 5), st.sampled_from([0.7, 2, 6]))
def test_regions_tile_the_image_and_change_few_pixels(seed, size, classes, blur):
    mask = regions(seed, size, classes, blur)
    each = [(label, painted(ring, size)) for label, ring in trace_classes(mask)]
    assert (sum(own for _, own in each) != 1).mean() <= 0.001
    assert (sum(label * own for label, own in each) != mask).mean() < 0.02
    assert {label for label, _ in each} == set(np.unique(mask))


@given(SEEDS, st.tuples(SIDES, SIDES), st.sampled_from([0.7, 2, 6]))
def test_an_object_keeps_its_holes_its_parts_and_its_box(seed, size, blur):
    mask = regions(seed, size, 2, blur) == 1
    if not (rings := trace_object(bitmap := Bitmap.of(mask), size)):
        assert not mask.any()
        return
    ring = joined(rings)
    assert (painted(ring, size) != mask).sum() <= 0.04 * mask.sum()
    assert np.abs(np.r_[ring.min(axis=0), ring.max(axis=0)] - bitmap.corners).max() < 1


def test_a_ring_has_few_corners_and_an_empty_middle():
    pen = ImageDraw.Draw(image := Image.new("L", (300, 240)))
    pen.ellipse((40, 20, 260, 220), 1)
    pen.rectangle((120, 90, 180, 150), 0)
    (ring,) = (own for label, own in trace_classes(np.array(image)) if label == 1)
    assert len(ring) < 60  # of 900 pixels along its edges
    assert not painted(ring, image.size)[93:148, 123:178].any()


def test_a_thin_line_is_not_given_up_for_being_few_pixels():
    ImageDraw.Draw(image := Image.new("L", (400, 300))).arc((20, 20, 380, 500), 190, 350, 1, 3)
    mask = np.array(image)
    found = sum(label * painted(ring, image.size) for label, ring in trace_classes(mask))
    assert (found & mask).sum() / (found | mask).sum() > 0.89
    assert trace_object(EMPTY, image.size) == []
