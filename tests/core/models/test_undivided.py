"""Networks that are not split give timm's own maps, at their own size and at others."""

import pytest
import timm
import torch
from families import FAMILIES, tiny_of_family
from hypothesis import given
from hypothesis import strategies as st
from samples import assert_same_state, random_model
from torch import nn
from torch.nn import functional as F

from qd4v_core.errors import InputError
from qd4v_core.models.branched import extractor_of
from qd4v_core.models.convert import import_ensemble
from qd4v_core.models.families import OTHERS, family_of
from qd4v_core.models.loading import load_ensemble, load_extractor, save_branch, save_ensemble
from qd4v_core.models.named import from_timm
from qd4v_core.models.undivided import Windowed

CLOSE = {"atol": 1e-4, "rtol": 1e-4}


@pytest.mark.parametrize("family", FAMILIES)
@torch.no_grad()
def test_the_maps_and_pooled_features_are_timms(family):
    ensemble, plain = tiny_of_family(family)
    extractor, (name, arguments) = extractor_of(ensemble), FAMILIES[family]
    side = {"EVA": 48, "Hiera of one size": 64}.get(family, 224)
    images = torch.randn(2, 3, side, side)
    if family == "EVA":
        expected = plain.forward_intermediates(images, [1, 3, 5, 7], norm=True)[1]
    else:
        stock = timm.create_model(name, features_only=True, **arguments).eval()
        theirs = stock.state_dict()
        ours = (x for k, x in plain.state_dict().items() if not k.startswith("head."))
        stock.load_state_dict(dict(zip(theirs, ours, strict=False)), strict=False)
        expected = [x.movedim(-1, 1) if family == "Swin" else x for x in stock(images)[-4:]]
    found = extractor(images, given=extractor.normalisation)[0]
    torch.testing.assert_close(found, expected, **CLOSE)
    pooled = extractor.compute({"image": images}, ["baseline/pooled"])["baseline/pooled"]
    torch.testing.assert_close(pooled, plain(images), **CLOSE)


def test_swin_reads_a_large_image_whole():
    ensemble, plain = tiny_of_family("Swin")
    name, arguments = FAMILIES["Swin"]
    stock = timm.create_model(name, num_classes=0, strict_img_size=False, **arguments).eval()
    stock.load_state_dict(plain.state_dict())
    images, extractor = torch.randn(1, 3, 320, 448), extractor_of(ensemble)
    found = extractor(images, given=extractor.normalisation)[0]
    torch.testing.assert_close(found, stock.forward_intermediates(images)[1], **CLOSE)


class Pooling(nn.Module):
    """Its maps say where they came from, and the last says which window gave it."""

    def forward(self, images):
        assert images.shape[2:] == (32, 48)
        mean = images.mean(dim=(2, 3))
        whole = mean[:, :, None, None].expand(-1, -1, 4, 6)
        return F.avg_pool2d(images, 4), F.avg_pool2d(images, 8), whole, mean


@given(st.integers(1, 30), st.integers(1, 30))
def test_windows_cover_the_image_in_place_and_fade_into_each_other(rows, columns):
    images = torch.rand(2, 3, 8 * rows, 8 * columns, generator=torch.Generator().manual_seed(0))
    fine, coarse, whole, pooled = Windowed(Pooling(), (32, 48), 8)(images)
    images = F.interpolate(images, (max(32, 8 * rows), max(48, 8 * columns)), mode="bilinear")
    torch.testing.assert_close([fine, coarse], [F.avg_pool2d(images, x) for x in (4, 8)])

    def corners(length, side, move):
        count = -(-(length - side) // move)
        return [(length - side) // 8 * i // max(count, 1) for i in range(count + 1)]

    total, weights, means = torch.zeros_like(coarse), torch.zeros(coarse.shape[2:]), []
    fading = torch.tensor([1.0, 2, 2, 1])[:, None] * torch.tensor([1.0, 2, 3, 3, 2, 1])
    for top in corners(images.shape[2], 32, 24):
        for left in corners(images.shape[3], 48, 40):
            means.append(coarse[:, :, top : top + 4, left : left + 6].mean(dim=(2, 3)))
            total[:, :, top : top + 4, left : left + 6] += means[-1][:, :, None, None] * fading
            weights[top : top + 4, left : left + 6] += fading
    torch.testing.assert_close(whole, total / weights)
    torch.testing.assert_close(pooled, torch.stack(means).mean(dim=0))


@pytest.mark.parametrize(("family", "last"), [("EfficientNet", 16), ("Swin", 32)])
def test_a_network_is_dilated_if_it_can_be(tmp_path, family, last):
    save_ensemble(tiny_of_family(family)[0], tmp_path / "own.safetensors")
    extractor = load_extractor(tmp_path / "own.safetensors", output_stride=16)
    assert extractor.feature_info[0].levels[-1].stride == last
    assert extractor(torch.rand(1, 3, 64, 96))[0][-1].shape[2:] == (64 // last, 96 // last)


def test_a_state_dict_is_read_by_its_architecture_and_written_back(tmp_path):
    model, path = random_model("test_efficientnet"), tmp_path / "trained.pth"
    torch.save({"state_dict": {f"module.{k}": x for k, x in model.state_dict().items()}}, path)
    with pytest.raises(InputError, match="--architecture NAME"):
        load_ensemble(path)
    with pytest.raises(InputError, match="not of this architecture"):
        import_ensemble(path, architecture="regnetx_002")
    ensemble = import_ensemble(path, architecture="test_efficientnet.r160_in1k")
    assert ensemble.spec.licence == "apache-2.0"
    save_branch(ensemble, 0, tmp_path / "back.pth")
    model.reset_classifier(0)
    assert_same_state(torch.load(tmp_path / "back.pth"), model.state_dict())

    tensors = model.state_dict()
    del tensors["conv_head.weight"]
    torch.save(tensors, path)
    with pytest.raises(InputError, match=r"conv_head\.weight"):
        import_ensemble(path, architecture="test_efficientnet.r160_in1k")


@pytest.mark.slow
@pytest.mark.parametrize("module", sorted(set(timm.list_modules()) - {"gemma4_vit"}))
def test_each_of_timms_modules_gives_maps_at_an_odd_size(module):
    """On shapes alone, for the model with the shortest name."""
    names = timm.list_models(module=module, pretrained=True) or timm.list_models(module=module)
    name = min(names, key=len)
    if family_of(name) is not OTHERS:
        pytest.skip("It is split.")
    with torch.device("meta"):
        model = OTHERS.create(name, 32, num_classes=0)
    extractor = extractor_of(from_timm(model))
    maps = extractor(torch.empty(1, 3, 300, 421, device="meta"))[0]
    assert [x.shape[1] for x in maps] == [x.channels for x in extractor.feature_info[0].levels]
    assert all(x.shape[2:].numel() for x in maps)
