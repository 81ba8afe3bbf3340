"""The convolutional decoder, its crops, and how it is fitted beside the pixel head."""

import copy
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn import functional as F

from qd4v_core.errors import InputError
from qd4v_core.models.features import Level
from qd4v_dense.pixels import conv_fitting
from qd4v_dense.pixels.backbone import IMAGE, BackboneSettings
from qd4v_dense.pixels.conv_fitting import ConvFit, ConvLearner
from qd4v_dense.pixels.crops import SIDE, Crops
from qd4v_dense.pixels.decoders import Conv, Detail, Linear
from qd4v_dense.pixels.fitting import SolverSettings
from qd4v_dense.pixels.passes import LabelledViews
from qd4v_dense.pixels.samples import Sample
from qd4v_dense.pixels.segmenter import Segmenter, SegmenterSettings
from qd4v_dense.pixels.solving import bytes_left, capacities_of, solve_heads
from qd4v_dense.pixels.views import View, every_mask, view_of
from qd4v_tools.scenes import CLASSES, draw_scene

VIT = [*(Level(f"block {i}", 5, 15.5) for i in range(4)), Level("early", 4, 4), IMAGE]
QUICK = SolverSettings(steps=20, decoder_steps=30, lr=0.01, max_locations=4000, max_crops=60)


def cropped(levels, maps, mask, stride, classes=3):
    decoder = Conv(stride).decoder(levels, classes).eval()
    crops = Crops({0: decoder}, [levels])
    counts, read = crops.offer({0: maps}, mask, 30, torch.Generator().manual_seed(0))
    return decoder, crops, torch.cat(read(torch.arange(len(counts))), dim=1)


def test_of_a_vits_maps_it_reads_the_last_two():
    assert Conv().decoder(VIT, 3).in_index == [2, 3, 4, 5]
    pyramid = [*(Level(str(x), 4, x) for x in (4, 8, 16, 32)), VIT[3], IMAGE]
    assert Conv().decoder(pyramid, 3).in_index == [0, 1, 2, 3, 4, 5]


@settings(max_examples=25, deadline=None, derandomize=True)
@given(st.integers(1, 70), st.integers(1, 70), st.integers(1, 3))
def test_its_logits_have_the_grid_of_its_stride(height, width, stride):
    maps = [torch.randn(2, x.channels, 3, 2) for x in VIT[:-1]] + [torch.randn(2, 3, height, width)]
    logits = Conv(stride).decoder(VIT, 3).eval().coarse_logits(maps)
    assert logits.shape == (2, 3, -(-height // stride), -(-width // stride))


@pytest.mark.parametrize("stride", [1, 2])
@torch.no_grad()
def test_the_middle_of_a_crop_gets_the_logits_of_the_whole_image(stride, monkeypatch):
    monkeypatch.setattr(conv_fitting, "_DROPOUT", 0)
    torch.manual_seed(0)
    levels = [Level("coarse", 5, 7.3 * stride), Level("fine", 4, 2 * stride), IMAGE]
    size = (101 * stride, 143 * stride)
    maps = [torch.randn(1, 5, 14, 20), torch.randn(1, 4, 51, 72), torch.randn(1, 3, *size)]
    maps[2][0, 0] = (torch.arange(size[0]) // stride)[:, None] / 64  # exact in bfloat16
    maps[2][0, 1] = torch.arange(size[1]) // stride / 64
    decoder, crops, rows = cropped(levels, maps, torch.zeros(size, dtype=torch.long), stride)
    learner = ConvLearner(decoder.layers, 0, crops, torch.Generator().manual_seed(0))
    learner.start_anew(rows)
    whole = decoder.coarse_logits(maps)[0]
    corners = (64 * crops.image(rows)[:, :2, 0, 0]).long().tolist()
    assert len({*map(tuple, corners)}) > 5
    for (top, left), found in zip(corners, learner._logits(rows), strict=True):
        wanted = whole[:, top + 24 : top + 40, left + 24 : left + 40]
        torch.testing.assert_close(found[:, 24:40, 24:40], wanted, atol=0.02, rtol=0)


@pytest.mark.parametrize("stride", [1, 2])
@pytest.mark.parametrize("size", [(20, 30), (150, 200)])
def test_a_crops_labels_lie_on_its_image_and_are_ignored_outside(size, stride):
    torch.manual_seed(0)
    blocks = torch.randint(3, (size[0] // 2, size[1] // 2))
    mask = blocks.repeat_interleave(2, dim=0).repeat_interleave(2, dim=1)
    maps = [*(torch.zeros(1, x.channels, 2, 2) for x in VIT[:-1]), mask.expand(1, 3, *size).float()]
    _, crops, rows = cropped(VIT, maps, mask, stride)
    labels = crops.labels(rows)
    inside = labels != 255
    assert torch.equal(labels[inside], crops.image(rows)[:, 0][inside].long())
    most = min(SIDE, size[0] // stride) * min(SIDE, size[1] // stride)
    assert int(inside.sum(dim=(1, 2)).max()) == most


@torch.no_grad()
def test_it_learns_as_much_in_bfloat16_also_inside_another_autocast():
    torch.manual_seed(0)
    levels = [Level("coarse", 40, 8), IMAGE]
    maps = [torch.randn(1, 40, 12, 12), torch.randn(1, 3, 96, 96)]
    mask = F.interpolate(maps[0][:, :3], 96, mode="bilinear")[0].argmax(dim=0)
    decoder, crops, rows = cropped(levels, maps, mask, 1)
    sample, right = SimpleNamespace(features=rows, counts=torch.ones(len(rows), 3)), []
    for dtype in (torch.float32, torch.bfloat16):
        learner = ConvLearner(decoder.layers, 0, crops, torch.Generator().manual_seed(0))
        learner.start_anew(rows)
        with torch.autocast("cpu", enabled=False):
            list(learner.run([sample], 25, dtype))
        right.append(float((decoder.coarse_logits(maps)[0].argmax(dim=0) == mask).float().mean()))
    assert right[0] > 0.6
    assert right[1] == pytest.approx(right[0], abs=0.02)
    assert right[1] != right[0]


def test_an_image_with_any_label_offers_a_crop():
    mask = torch.full((8, 8), 255)
    maps = [torch.zeros(1, x.channels, 8, 8) for x in VIT]
    crops = Crops({0: Conv().decoder(VIT, 3)}, [VIT])
    assert not len(crops.offer({0: maps}, mask, 1, torch.Generator())[0])
    mask[:, 3] = 1
    seeded = (torch.Generator().manual_seed(seed) for seed in range(30))
    assert all(len(crops.offer({0: maps}, mask, 1, own)[0]) for own in seeded)


def build(backbone, head=None, **more):
    torch.manual_seed(0)
    source = BackboneSettings(str(backbone), twice="baseline", **more)
    return Segmenter(SegmenterSettings(len(CLASSES), source, head or Detail(16, 2))).eval()


def scene(seed, size=(64, 48), scribbled=False):
    image, mask, _ = draw_scene(size, seed)
    labels = torch.tensor(np.array(mask))
    if scribbled:
        labels[torch.arange(size[1]) % 8 > 0] = 255
    return view_of(image).pixels, labels


def views(seeds, **how):
    return LabelledViews(len(seeds), lambda: (scene(seed, **how) for seed in seeds))


@torch.no_grad()
def accuracies(model):
    pixels, mask = scene(20)
    each = model.all_logits(model.normalise(pixels[None]))
    return [float((x[0].argmax(dim=0) == mask).float().mean()) for x in each]


@pytest.mark.parametrize("scribbled", [False, True])
def test_it_learns_beside_the_pixel_heads_and_the_same_each_time(backbone, scribbled):
    model = build(backbone)
    parts = (views(range(8), scribbled=scribbled), views([8, 9], scribbled=scribbled))
    solve_heads(model, *parts, QUICK, seed=0)
    (decoder,) = model.convolutional
    assert model.backbone.sources[decoder].endswith("(decoder)")
    assert model.fuser.names[decoder + 1 :] == ["baseline"]
    commonest = scene(20)[1].flatten().bincount().max() / (64 * 48)
    assert accuracies(model)[decoder] > commonest + 0.2
    first = copy.deepcopy(model.state_dict())
    solve_heads(model, *parts, QUICK, seed=0)
    torch.testing.assert_close(model.state_dict(), first, rtol=0, atol=0)


@pytest.mark.parametrize("tile", [None, 288])
@pytest.mark.parametrize("flip", [False, True])
def test_the_fusion_is_given_the_decoders_logits_at_the_held_out_pixels(backbone, tile, flip):
    """Its held-out score is then about that of its masks."""
    model = build(backbone, branches=[len(build(backbone).decoders) - 2])
    model.tiling = replace(model.tiling, forced=tile)
    size = (330, 60)
    parts = (views(range(4), size=size), views([8], size=size))
    record = solve_heads(
        model, *parts, replace(QUICK, refit=False, flip=flip, max_locations=100_000), seed=0
    )
    pixels, mask = scene(8, size)
    with torch.no_grad():
        found = every_mask(model, View(pixels, size[::-1]))[-1]
    ious = [
        ((found == i) & (mask == i)).sum() / ((found == i) | (mask == i)).sum()
        for i in mask.unique()
    ]
    assert 100 * np.mean(ious) > 30
    assert record["subsets"][0]["mIoU"] == pytest.approx(100 * np.mean(ious), abs=1)


def test_held_out_images_that_change_between_two_passes_are_refused(backbone):
    seeds = iter(range(8, 20))
    changing = LabelledViews(1, lambda: [scene(next(seeds))])
    with pytest.raises(InputError, match="other images the second time"):
        solve_heads(build(backbone), views([0]), changing, replace(QUICK, decoder_steps=1), seed=0)


@pytest.mark.parametrize("images", [3, 40])
def test_the_crops_stay_within_their_number_however_many_images_there_are(
    backbone, images, monkeypatch
):
    kept = []
    monkeypatch.setattr(ConvFit, "rounds", lambda fit, *_: kept.extend(fit.parts[-1]) or 1 / 0)
    with pytest.raises(ZeroDivisionError):
        solve_heads(build(backbone), views(range(images)), views([50]), QUICK, seed=0)
    assert 0 < sum(map(len, kept)) <= QUICK.max_crops


def test_both_samples_share_the_memory_budget(backbone):
    model = build(backbone)
    with pytest.raises(InputError, match="Raise it to") as refusal:
        capacities_of(model, SolverSettings(memory_gb=1.5))
    tight = SolverSettings(memory_gb=float(str(refusal.value).split()[-3]))
    locations, crops = map(sum, capacities_of(model, tight))
    assert 10_000 <= locations < tight.max_locations
    assert 200 <= crops < tight.max_crops
    assert bytes_left(model, tight) >= 0


def test_what_cannot_have_a_decoder_is_refused(backbone):
    with pytest.raises(InputError, match=r"model\.backbone\.twice"):
        build(backbone, Linear())
    with pytest.raises(InputError, match="pixels alone"):
        build(backbone).fit(Sample(10, 4, 3, torch.device("cpu")), None)
