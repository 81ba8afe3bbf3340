import numpy as np
import pytest
from PIL import Image, ImageColor

from qd4v_dense.data.masks.drawing import CONFUSED, FALSE, MISSED, default_palette
from qd4v_dense.data.masks.overlays import mistakes, overlay, overlay_legend


@pytest.mark.parametrize(
    ("classes", "unpainted"),
    [
        (["road", "crack"], [0]),
        (["cell", "Background"], [1]),
        (["0", "1", "2"], [0]),
        (["sky", "road", "car"], []),
    ],
)
def test_the_background_is_not_painted_and_the_photo_shows_through_the_rest(classes, unpainted):
    grey = np.random.default_rng(0).integers(0, 200, (30, 30 * len(classes), 1), dtype=np.uint8)
    pixels = grey + np.uint8([50, 20, 0])
    mask = np.arange(len(classes), dtype=np.uint8).repeat(30)[None].repeat(30, axis=0)
    palette = default_palette(len(classes))
    drawn = np.asarray(overlay(Image.fromarray(pixels), mask, palette, classes))
    same = [x for x in range(len(classes)) if (drawn == pixels)[mask == x].all()]
    assert same == unpainted
    legend = overlay_legend(classes, palette)
    assert [classes.index(name) for name, colour in legend.items() if not colour] == unpainted
    for number in range(len(classes)):
        assert drawn[mask == number].std(axis=0).min() > 0.55 * grey.std()


def test_missed_and_false_pixels_of_the_worst_class_have_a_colour_each():
    truth = np.array([[2, 2, 0, 1, 2, 255, 0, 0]], np.uint8)
    found = np.array([[0, 1, 2, 0, 2, 2, 0, 0]], np.uint8)
    drawn, name = mistakes(Image.new("RGB", (8, 1)), truth, found, ["background", "a", "b"])
    expected = [MISSED, MISSED, FALSE, CONFUSED, *["black"] * 4]
    assert name == "b"
    colours = np.array(list(map(ImageColor.getrgb, expected)))
    np.testing.assert_allclose(np.asarray(drawn)[0], 0.78 * colours, atol=2)
