import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torchvision.transforms import InterpolationMode
from torchvision.transforms.v2 import functional as tv

from qd4v_pretrain.augment import pixels

seeds = st.integers(0, 1000)
COLOURS = (tv.adjust_brightness, tv.adjust_contrast, tv.adjust_saturation, tv.adjust_hue)


def sample(seed):
    """Some pixels are grey, and some have two equal channels."""
    torch.manual_seed(seed)
    return (torch.rand(3, 3, 16, 16) * 6).round() / 6


def each(change, images, *columns):
    rows = zip(images, *(column.tolist() for column in columns), strict=True)
    return torch.stack([change(*row) for row in rows])


def affine(image, angle=0.0, translate=(0, 0), scale=1.0):
    return tv.affine(image, angle, list(translate), scale, [0.0], InterpolationMode.BILINEAR)


@pytest.mark.parametrize(
    ("ours", "theirs", "low", "high"),
    [
        (pixels.brightness, tv.adjust_brightness, 0, 2),
        (pixels.contrast, tv.adjust_contrast, 0, 2),
        (pixels.saturation, tv.adjust_saturation, 0, 2),
        (pixels.hue, tv.adjust_hue, -0.5, 0.5),
        (lambda x, _: pixels.grey(x), lambda x, _: tv.rgb_to_grayscale(x, 3), 0, 1),
        (lambda x, s: pixels.blur(x, s, 6), lambda x, s: tv.gaussian_blur(x, 13, s), 0.1, 2),
        (pixels.rotate, lambda x, a: affine(x, angle=-a), -180, 180),
        (pixels.zoom, lambda x, s: affine(x, scale=s), 0.5, 2),
        (
            lambda x, d: pixels.shift(x, d, -d),
            lambda x, d: affine(x, translate=(16 * d, -16 * d)),
            -0.3,
            0.3,
        ),
    ],
)
@given(seed=seeds)
def test_each_image_of_a_batch_gets_what_torchvision_gives_it(ours, theirs, low, high, seed):
    images, amounts = sample(seed), torch.empty(3).uniform_(low, high)
    expected = each(theirs, images, amounts)
    torch.testing.assert_close(ours(images, amounts), expected, atol=1e-4, rtol=0)


@given(seeds)
def test_jitter_applies_the_four_changes_in_each_images_own_order(seed):
    def literal(image, amounts, order):
        for kind in order:
            image = COLOURS[kind](image, amounts[kind])
        return image

    images, order = sample(seed), torch.rand(3, 4).argsort(dim=1)
    amounts = torch.rand(3, 4) + torch.tensor([0.5, 0.5, 0.5, -0.5])
    expected = each(literal, images, amounts, order)
    torch.testing.assert_close(pixels.jitter(images, amounts, order), expected, atol=1e-4, rtol=0)


@given(seeds)
def test_a_crop_is_torchvisions_but_for_the_rim_where_it_reads_past_the_box(seed):
    def literal(image, left, top, width, height):
        return tv.resized_crop(image, top, left, height, width, [16, 16], antialias=False)

    images, box = sample(seed), [*torch.randint(5, (2, 3)), *torch.randint(6, 13, (2, 3))]
    found, expected = pixels.crop(images, *(x / 16 for x in box)), each(literal, images, *box)
    torch.testing.assert_close(*(x[..., 1:-1, 1:-1] for x in (found, expected)), atol=1e-4, rtol=0)
