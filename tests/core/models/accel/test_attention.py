from unittest import mock

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from samples import TINY_VITS, random_vit
from torch.nn import functional as F

from qd4v_core.models.accel import attention
from qd4v_core.models.accel.attention import attend_by_bands, bands_pay, fastest_attention
from qd4v_core.models.branched import BranchedExtractor
from qd4v_core.models.loading import from_timm

TOKENS = torch.empty(1, 500, 8, dtype=torch.bfloat16)


@pytest.fixture
def banded(monkeypatch):
    """As on a processor where bands pay. It counts their calls."""
    monkeypatch.setattr(attention, "onednn_is_faster", lambda: True)
    monkeypatch.setattr(attention, "attend_by_bands", spy := mock.Mock(wraps=attend_by_bands))
    with torch.no_grad():
        yield spy


def literal(queries, keys, values):
    return (queries @ keys.mT / queries.shape[3] ** 0.5).softmax(dim=3) @ values


def error(found, expected):
    return (found - expected).norm() / expected.norm()


@given(st.integers(0, 999), st.integers(1, 3), st.integers(1, 3), st.integers(1, 40))
def test_bands_give_plain_attention_however_many_there_are(seed, batch, heads, count):
    torch.manual_seed(seed)
    joined = torch.randn(batch, count, 3, heads, 6, dtype=torch.float64)  # as timm lays them out
    parts, before = joined.permute(2, 0, 3, 1, 4), joined.clone()
    with mock.patch.object(attention, "_SCORES_AT_ONCE", 1 + seed):
        torch.testing.assert_close(attend_by_bands(*parts), literal(*parts))
    assert torch.equal(joined, before)


def test_keys_far_from_zero_lose_no_accuracy_in_bfloat16():
    torch.manual_seed(0)
    queries, keys, values = torch.randn(3, 1, 2, 100, 16).bfloat16()
    parts = (queries, keys + 30, values)
    expected = literal(*(x.double() for x in parts))
    assert error(attend_by_bands(*parts), expected) < 0.01 < error(literal(*parts), expected) / 3


@pytest.mark.parametrize("kind", TINY_VITS)
def test_each_kind_of_vit_is_as_near_to_float32_as_with_fused_attention(banded, monkeypatch, kind):
    torch.manual_seed(0)
    extractor = BranchedExtractor(from_timm(random_vit(kind)))
    images = torch.rand(2, 3, 336, 336)
    exact, fast = (extractor(images, dtype=x)[0][-1] for x in (torch.float32, torch.bfloat16))
    monkeypatch.setattr(attention, "onednn_is_faster", lambda: False)
    fused = extractor(images, dtype=torch.bfloat16)[0][-1]
    assert banded.call_count == 4  # once for each block, and in neither of the other passes
    assert error(fast, exact) < 1.2 * error(fused, exact)


def test_only_long_frozen_sequences_in_bfloat16_on_a_cpu_are_banded(banded):
    assert bands_pay(TOKENS)
    assert not any(map(bands_pay, (TOKENS[:, :257], TOKENS.float(), TOKENS.to("meta"))))
    with torch.enable_grad():
        assert not bands_pay(TOKENS)


@pytest.mark.parametrize(
    "more", [{"attn_mask": torch.eye(5) > 0}, {"is_causal": True}, {"scale": 2.0}]
)
def test_other_kinds_of_attention_are_left_to_torch(banded, more):
    parts = torch.randn(3, 1, 2, 5, 4)
    with fastest_attention(TOKENS):
        found = F.scaled_dot_product_attention(*parts, **more)
    assert torch.equal(found, F.scaled_dot_product_attention(*parts, **more))
    assert not banded.called
