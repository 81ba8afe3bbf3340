from dataclasses import replace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from samples import random_vit
from torch import nn

from qd4v_core.devices import uses_openvino
from qd4v_core.models import features
from qd4v_core.models.accel import converting
from qd4v_core.models.accel.generated import generated_images
from qd4v_core.models.accel.int8 import Int8Linear, calibrating
from qd4v_core.models.accel.runtime import Converted, convert
from qd4v_core.models.branched import extractor_of
from qd4v_core.models.defaults import DINOV2
from qd4v_core.models.named import from_timm

CPU = torch.device("cpu")
needs_openvino = pytest.mark.skipif(not uses_openvino(CPU), reason="OpenVINO is not used here.")


@torch.no_grad()
def quantised(layer, rows):
    with calibrating(layer) as seen:
        layer(rows)
    return Int8Linear(layer, seen[""])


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
@torch.no_grad()
def test_openvino_multiplies_integers_and_gives_what_torch_imitates():
    torch.manual_seed(0)
    rows = torch.randn(1, 300, 64)
    network = nn.Sequential(nn.LayerNorm(64), quantised(nn.Linear(64, 32), rows))
    converted = Converted(convert(network, [[rows[:, :5]], [rows]]), torch.float32)
    assert error_of(converted(rows)[0], network(rows)[0]) < 0.5  # older processors saturate
    nodes = converted._for_this_thread().get_runtime_model().get_ops()
    layers = (node.get_rt_info() for node in nodes)
    products = [x for x in layers if "Fully" in x["layerType"].astype(str)]
    assert [x["runtimePrecision"].astype(str) for x in products] == ["u8"]
    if converting.multiplies_int8():
        assert error_of(converted(rows)[0], network(rows)[0]) < 2e-3


@pytest.fixture
def vit(monkeypatch, tmp_path):
    monkeypatch.setattr(features, "_FEWEST_WEIGHTS", 0)
    monkeypatch.setenv("QD4V_CACHE", str(tmp_path))

    def build(origin=DINOV2):
        ensemble = from_timm(random_vit("dinov2"))
        ensemble.spec = replace(ensemble.spec, origin=origin)
        return extractor_of(ensemble)

    return build


def last_map(extractor, int8, dtype=torch.bfloat16):
    extractor.int8 = int8
    return extractor(generated_images(1, 70, 98), dtype=dtype)[0][-1]


@needs_openvino
@pytest.mark.lengthy
def test_it_is_used_only_where_it_is_asked_for_and_was_measured(vit):
    if not converting.multiplies_int8():
        pytest.skip("This processor has no instructions for int8.")
    measured, other = vit(), vit("another")
    exact, name = last_map(measured, False, torch.float32), measured.feature_info[0].last
    assert torch.equal(last_map(measured, True, torch.float32), exact)
    half, key = last_map(measured, False), measured.path_to(name)
    rounded = last_map(measured, True)
    assert measured.path_to(name) != key
    assert not torch.equal(rounded, half)
    assert converting.relative_error(rounded, exact) < 0.1
    assert torch.equal(last_map(other, True), half)


@needs_openvino
@pytest.mark.lengthy
def test_a_network_that_it_would_spoil_stays_in_bfloat16(vit, monkeypatch):
    monkeypatch.setitem(converting._TOLERANCES, torch.int8, 1e-6)
    extractor = vit()
    assert torch.equal(last_map(extractor, True), last_map(extractor, False))


def test_generated_images_are_always_the_same_and_draw_no_global_number():
    state = torch.get_rng_state()
    images = generated_images(4, 40, 56)
    assert torch.equal(torch.get_rng_state(), state)
    assert torch.equal(images, generated_images(4, 40, 56))
    assert images.min() >= 0
    assert images.max() <= 1
    assert images.flatten(2).std(dim=2).min() > 0.02
