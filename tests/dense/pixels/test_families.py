"""The families of views, and how a task's labels choose among them."""

from dataclasses import replace
from itertools import combinations

import pytest
import torch

from qd4v_core.models.defaults import FAMILIES
from qd4v_dense.pixels.backbone import BackboneSettings
from qd4v_dense.pixels.decoders import Detail
from qd4v_dense.pixels.families import view_of, views_of
from qd4v_dense.pixels.fitting import SolverSettings
from qd4v_dense.pixels.passes import LabelledViews
from qd4v_dense.pixels.preferences import with_preferences
from qd4v_dense.pixels.segmenter import Segmenter, SegmenterSettings
from qd4v_dense.pixels.solving import solve_heads

QUICK = SolverSettings(steps=150, max_locations=12_000)
RED, GREEN, BLUE = (200, 60, 60), (60, 200, 60), (60, 60, 200)


def patches(seed, colours=(RED, GREEN)):
    """Generated: two squares on grey, whose colours alone tell their classes."""
    generator = torch.Generator().manual_seed(seed)
    image, mask = torch.full((3, 40, 56), 110), torch.zeros(40, 56, dtype=torch.uint8)
    for place, label in enumerate(torch.randperm(2, generator=generator).tolist()):
        top, left = torch.randint(8, (2,), generator=generator).tolist()
        window = (slice(2 * top, 2 * top + 20), slice(28 * place + left, 28 * place + left + 20))
        image[:, window[0], window[1]] = torch.tensor(colours[label])[:, None, None]
        mask[window] = label + 1
    return (image + torch.randint(20, image.shape, generator=generator)).byte(), mask


def stripes(seed):
    """Generated: the same squares, whose stripes' direction alone tells their classes."""
    image, mask = patches(seed, [(110,) * 3] * 2)
    rows, columns = torch.meshgrid(torch.arange(40), torch.arange(56), indexing="ij")
    return image + (100 * (mask > 0) * (torch.where(mask == 1, rows, columns) % 4 < 2)).byte(), mask


def images_of(draw, seeds):
    return LabelledViews(len(seeds), lambda: map(draw, seeds))


def build(backbone):
    source = BackboneSettings(str(backbone), branches="baseline")
    return Segmenter(SegmenterSettings(3, source, Detail(32, 1))).eval()


@pytest.mark.parametrize("number", range(1, 5))
@pytest.mark.parametrize("families", [*combinations(FAMILIES, 1), ("flip", "turns", "scale")])
def test_a_mask_follows_its_image(families, number):
    mask = patches(number)[1].clamp(max=1)
    pixels, found = view_of((40 + 150 * mask).expand(3, -1, -1), mask, families, number)
    grey = pixels.float().mean(dim=0)
    assert pixels.dtype == torch.uint8
    assert ((grey > (grey.min() + grey.max()) / 2) == found).float().mean() > 0.96


def test_a_mask_of_another_size_gives_the_same_view():
    pixels, mask = patches(0)
    large = mask.repeat_interleave(2, 0).repeat_interleave(2, 1)
    torch.testing.assert_close(*(view_of(pixels, x, FAMILIES, 1) for x in (mask, large)))


@pytest.mark.parametrize(
    ("families", "count"),
    [([], 0), (["flip"], 1), (["turns"], 3), (["turns", "flip"], 7), (["light"], 9), (FAMILIES, 9)],
)
def test_no_view_repeats_another_or_its_image(families, count):
    plain = images_of(patches, [0])
    each = [next(iter(x.own()))[0] for x in (plain, *views_of(plain, families, 9))]
    assert len(each) == count + 1
    assert not any(torch.equal(*pair) for pair in combinations(each, 2))


@pytest.mark.parametrize(
    ("draw", "harmful", "harmless"), [(patches, "colour", "turns"), (stripes, "turns", "colour")]
)
def test_a_family_that_hides_the_class_is_left_out(backbone, draw, harmful, harmless):
    asked = replace(QUICK, turns="auto", colour="auto", blur=True)
    parts = [images_of(draw, range(6)), images_of(draw, [6, 7])]
    settled, record = with_preferences(build(backbone), parts, asked, seed=0)
    assert (getattr(settled, harmful), getattr(settled, harmless)) == (False, True)
    assert settled.blur is True
    changes = {name: own["change"] for name, own in record["families"].items()}
    assert changes.keys() == {harmful, harmless}
    assert changes[harmful] < changes[harmless] - 10


def test_a_named_family_serves_images_that_no_label_shows(backbone):
    def red(seed, colour=RED):
        image, mask = patches(seed, (colour, colour))
        return image, mask.clamp(max=1)

    def accuracy(**families):
        model, (pixels, mask) = build(backbone), red(20, (60, 130, 130))
        parts = (images_of(red, range(6)), images_of(red, [6, 7]))
        solve_heads(model, *parts, replace(QUICK, **families), seed=0)
        with torch.no_grad():
            return float((model(pixels[None])[0].argmax(dim=0) == mask).float().mean())

    assert accuracy(colour=True) > accuracy() + 0.1


def test_the_held_out_images_choose_before_their_views_are_learnt(backbone):
    """They alone have the third class, so no head can know it until the refit."""

    def two_classes(seed):
        image, mask = patches(seed, (RED, RED))
        return image, mask.clamp(max=1)

    model = build(backbone)
    held_out = images_of(lambda seed: patches(seed, (RED, BLUE)), [6, 7])
    settings = replace(QUICK, flip=True, turns=True)
    record = solve_heads(model, images_of(two_classes, range(4)), held_out, settings, seed=0)
    assert record["subsets"][-1]["mIoU"] < 200 / 3
    assert model.fuser.class_pixels[2] == pytest.approx(4 * 2 * 400, rel=0.15)
