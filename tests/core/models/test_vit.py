"""A ViT, taken apart, computes what timm's whole one does."""

import pytest
import timm
import torch
from hypothesis import given
from hypothesis import strategies as st
from samples import TINY_VITS, random_vit
from timm.models import eva, vision_transformer
from torch.nn import functional as F

from qd4v_core.models import windows
from qd4v_core.models.branched import BranchedExtractor
from qd4v_core.models.ensemble import Preprocessing
from qd4v_core.models.loading import load_extractor
from qd4v_core.models.named import from_timm
from qd4v_core.models.namings import from_dino

CLOSE = {"atol": 2e-4, "rtol": 1e-3}


def maps_of(extractor, images):
    return extractor(images, given=extractor.normalisation)[0]


def timms(model, images):
    ends = [len(model.blocks) * part // 4 - 1 for part in range(1, 5)]
    return model.forward_intermediates(images, ends, norm=True, intermediates_only=True)


@pytest.mark.parametrize("kind", TINY_VITS)
@torch.no_grad()
def test_maps_and_pooled_features_are_timms_at_any_size(kind):
    model = random_vit(kind)
    ensemble, patch = from_timm(model), model.patch_embed.patch_size[0]
    extractor = BranchedExtractor(ensemble)
    for size in ((5 * patch, 3 * patch), (61, 107), (37 * patch, 4 * patch), (45 * patch, 50)):
        images = torch.randn(2, 3, *size)
        fitting = F.interpolate(images, [-(-x // patch) * patch for x in size], mode="bilinear")
        torch.testing.assert_close(maps_of(extractor, images), timms(model, fitting), **CLOSE)
        pooled = model.forward_head(model.forward_features(fitting), pre_logits=True)
        torch.testing.assert_close(ensemble.embed(images)[0], pooled, **CLOSE)


@torch.no_grad()
def test_the_real_dinov2_gives_timms_maps_at_an_odd_size():
    name, images = "vit_small_patch14_dinov2.lvd142m", torch.randn(1, 3, 75, 131)
    model = timm.create_model(name, pretrained=True, dynamic_img_size=True).eval()
    expected = timms(model, F.interpolate(images, (84, 140), mode="bilinear"))
    extractor = load_extractor(name)
    torch.testing.assert_close(maps_of(extractor, images), expected, atol=2e-3, rtol=1e-3)
    assert extractor.spec.preprocessing.size == 224


def test_a_classifier_keeps_the_size_that_it_trained_at():
    known = timm.get_pretrained_cfg("vit_small_patch16_384.augreg_in21k_ft_in1k").to_dict()
    assert Preprocessing.from_timm(known).size == 384


@given(st.integers(1, 2000))
def test_windows_cover_a_side_with_little_to_spare_and_work_grows_with_it(tokens):
    count, side = windows.layout(tokens)
    assert side <= windows.SIDE
    assert tokens <= windows.length(count, side) < tokens + count
    assert windows.layout(windows.length(count, side)) == (count, side)
    assert count * side <= 1.2 * tokens + windows.OVERLAP


@torch.no_grad()
def test_a_large_image_is_timm_on_each_window_and_shows_no_seam(monkeypatch):
    monkeypatch.setattr(windows, "SIDE", 12)
    monkeypatch.setattr(windows, "OVERLAP", 4)
    model, images = random_vit("registers"), torch.randn(2, 3, 20 * 14, 28 * 14)
    total, weights = torch.zeros(2, 32, 20, 28), torch.zeros(20, 28)
    ramp = torch.tensor([1, 2, 3, 4, 5, 6, 6, 5, 4, 3, 2, 1])
    for top in (0, 8):
        for left in (0, 8, 16):
            crop = images[..., 14 * top : 14 * (top + 12), 14 * left : 14 * (left + 12)]
            total[..., top : top + 12, left : left + 12] += timms(model, crop)[-1] * ramp.outer(
                ramp
            )
            weights[top : top + 12, left : left + 12] += ramp.outer(ramp)
    found = maps_of(BranchedExtractor(from_timm(model)), images)[-1]
    torch.testing.assert_close(found, total / weights, **CLOSE)

    # Windows that disagree wholly are joined by even steps.
    apart = torch.arange(2.0).view(1, 1, 2, 1, 1, 1).expand(1, 1, 2, 1, 12, 1)
    assert windows.blend(apart).flatten().diff().max() == pytest.approx(0.2)


def as_its_authors_save(kind, model):
    state = {name: x.clone() for name, x in model.state_dict().items()}
    state["mask_token"] = torch.zeros(1, 32)
    if kind == "registers":
        first = torch.randn(1, 1, 32)
        state["pos_embed"] = torch.cat([first, state["pos_embed"]], dim=1)
        state.update(register_tokens=state.pop("reg_token"), cls_token=state["cls_token"] - first)
    elif kind == "dinov3":
        state.update(
            {"storage_tokens": state.pop("reg_token"), "rope_embed.periods": torch.ones(4)}
        )
        for block in (f"blocks.{i}." for i in range(len(model.blocks))):
            query, value = (state.pop(f"{block}attn.{x}_bias") for x in "qv")
            state[f"{block}attn.qkv.bias"] = torch.cat([query, 0 * query, value])
            state[f"{block}attn.qkv.bias_mask"] = torch.ones(96)
            state.update({f"{block}ls{i}.gamma": state.pop(f"{block}gamma_{i}") for i in (1, 2)})
    return state


@pytest.mark.parametrize("kind", ["dinov2", "registers", "dinov3"])
def test_dinos_own_checkpoints_are_renamed_as_timm_renames_them(kind):
    model = random_vit(kind)
    library = eva if kind == "dinov3" else vision_transformer
    expected = library.checkpoint_filter_fn(as_its_authors_save(kind, model), model)
    assert expected.keys() == model.state_dict().keys()
    torch.testing.assert_close(from_dino(as_its_authors_save(kind, model)), dict(expected))


@pytest.mark.parametrize("name", ["test_vit", "vit_tiny_patch16_dinov3_qkvb"])
@torch.no_grad()
def test_a_file_of_a_vits_weights_is_recognised(name, tmp_path, monkeypatch):
    if not timm.is_model(name):
        pytest.skip(f"this timm has no {name}")
    listed = timm.list_models
    few = lambda *args, **kw: [x for x in listed(*args, **kw) if "t_vit" in x or "tiny" in x]  # noqa: E731
    monkeypatch.setattr(timm, "list_models", few)
    model, images = timm.create_model(name, dynamic_img_size=True).eval(), torch.randn(1, 3, 48, 80)
    torch.save(model.state_dict(), tmp_path / "weights.pth")
    extractor = load_extractor(tmp_path / "weights.pth")
    assert extractor.spec.architecture == name
    torch.testing.assert_close(maps_of(extractor, images), timms(model, images), **CLOSE)
