from dataclasses import asdict, replace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from samples import random_vit, tiny_ensemble
from torch import nn

from qd4v_core.devices import uses_openvino
from qd4v_core.models import features
from qd4v_core.models.accel import converting, int8
from qd4v_core.models.accel.generated import generated_images
from qd4v_core.models.accel.int8 import Int8Conv, Int8Linear, OnTokens, calibrating
from qd4v_core.models.accel.runtime import Converted, convert
from qd4v_core.models.branched import extractor_of
from qd4v_core.models.defaults import DINOV2
from qd4v_core.models.named import from_timm
from qd4v_dense.pixels.backbone import Backbone, BackboneSettings

CPU = torch.device("cpu")
needs_openvino = pytest.mark.skipif(not uses_openvino(CPU, torch.int8), reason="It has none.")


@torch.no_grad()
def quantised(layer, rows, kind=Int8Linear):
    with calibrating(layer) as seen:
        layer(rows)
    return kind(layer, seen[""])


def error_of(found, expected):
    return (found - expected).norm() / (expected - expected.mean(dim=0)).norm()


@given(st.integers(0, 1000), st.floats(1, 300), st.booleans())
@torch.no_grad()
def test_huge_and_dead_channels_do_not_round_the_others_away(seed, huge, after_gelu):
    torch.manual_seed(seed)
    layer, rows = nn.Linear(64, 24), torch.randn(2, 500, 64)
    rows = nn.functional.gelu(rows) if after_gelu else rows + 3 * torch.randn(64)
    rows[..., :2] *= torch.where(rows[..., :2] > 0, huge, 1) if after_gelu else huge
    rows[..., 2] = 0
    layer.weight[:, :2] /= huge
    assert error_of(quantised(layer, rows[0])(rows[1]), layer(rows[1])) < 0.06


@needs_openvino
@pytest.mark.parametrize("kind", [Int8Linear, Int8Conv])
@pytest.mark.parametrize("extreme", [False, True])
@torch.no_grad()
def test_openvino_multiplies_integers_and_gives_what_torch_imitates(kind, extreme):
    """Large weights of one sign, on the highest level, overflow on a processor without VNNI."""
    torch.manual_seed(0)
    rows, layer = torch.randn(1, 300, 64), nn.Linear(64, 32)
    if extreme:
        layer.weight.uniform_(0.9, 1)
    own = quantised(layer, rows, kind)
    network = nn.Sequential(nn.LayerNorm(64), own if kind is Int8Linear else OnTokens(own))
    network[0].bias += 9 * extreme * (torch.arange(64) < 32)
    converted = Converted(convert(network, [[rows[:, :5]], [rows]]), torch.float32)
    assert error_of(converted(rows)[0], network(rows)[0]) < 5e-3
    nodes = converted._for_this_thread().get_runtime_model().get_ops()
    layers = (node.get_rt_info() for node in nodes)
    products = [x for x in layers if x["layerType"].astype(str).startswith(("Fully", "Convol"))]
    assert [x["runtimePrecision"].astype(str) for x in products] == ["u8"]


@pytest.fixture
def vit(monkeypatch, tmp_path):
    monkeypatch.setattr(features, "_FEWEST_WEIGHTS", 0)
    monkeypatch.setenv("QD4V_CACHE", str(tmp_path))

    def build(origin=DINOV2):
        ensemble = from_timm(random_vit("dinov2"))
        ensemble.spec = replace(ensemble.spec, origin=origin)
        return extractor_of(ensemble)

    return build


def last_map(extractor, int8, dtype=torch.float32):
    extractor.int8 = int8
    return extractor(generated_images(1, 70, 98), dtype=dtype)[0][-1]


@needs_openvino
@pytest.mark.lengthy
@pytest.mark.parametrize("avx512", [False, True])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_it_is_used_only_where_it_is_asked_for_and_was_measured(vit, monkeypatch, avx512, dtype):
    monkeypatch.setattr(int8, "has_avx512", lambda: avx512)
    measured, other = vit(), vit("another")
    name = measured.feature_info[0].last
    plain, key = last_map(measured, False, dtype), measured.path_to(name)
    rounded = last_map(measured, True, dtype)
    assert measured.path_to(name) != key
    assert 1e-4 < converting.relative_error(rounded, plain) < 0.1
    assert torch.equal(last_map(other, True, dtype), plain)


@needs_openvino
@pytest.mark.lengthy
def test_a_network_that_it_would_spoil_keeps_its_precision(vit, monkeypatch):
    monkeypatch.setitem(converting._TOLERANCES, torch.int8, 1e-6)
    extractor = vit()
    assert converting.relative_error(last_map(extractor, True), last_map(extractor, False)) < 1e-4


@pytest.mark.parametrize(
    ("amp", "forced", "taken"),
    [("auto", "", True), (True, "bfloat16", True), (False, "", False), ("auto", "float32", False)],
)
def test_a_user_who_asks_for_float32_gets_no_int8(monkeypatch, amp, forced, taken):
    monkeypatch.setenv("QD4V_PRECISION", forced)
    spec = asdict(tiny_ensemble(0).spec)
    assert Backbone(BackboneSettings(spec=spec, amp=amp, int8=True)).extractor.int8 == taken


def test_generated_images_are_always_the_same_and_draw_no_global_number():
    state = torch.get_rng_state()
    images = generated_images(4, 40, 56)
    assert torch.equal(torch.get_rng_state(), state)
    assert torch.equal(images, generated_images(4, 40, 56))
    assert images.min() >= 0
    assert images.max() <= 1
    assert images.flatten(2).std(dim=2).min() > 0.02
