import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from samples import assert_same_state

from qd4v_core.models.low_rank import factored, merged


@given(st.integers(0, 2**31), st.integers(1, 6), st.sampled_from([(16, 20), (16, 4, 3, 3)]))
def test_a_change_is_factored_only_if_its_factors_give_it_back(seed, true_rank, shape):
    torch.manual_seed(seed)
    start = torch.randn(shape)
    change = torch.randn(16, true_rank) @ torch.randn(true_rank, start[0].numel())
    whole = {"baseline.w": start, "members.0.w": start + change.view(shape), "trunk.w": start}
    stored = factored(whole, 3)
    assert ("members.0.w" in stored) == (true_rank > 3)
    torch.testing.assert_close(merged(stored, 1), whole, atol=1e-4, rtol=0)


def test_what_a_member_has_not_changed_is_stored_once():
    count, bias = torch.tensor(7), torch.ones(3)
    whole = {"baseline.count": count, "baseline.bias": bias, "members.0.count": count}
    whole |= {"members.0.bias": 2 * bias, "members.1.count": count, "members.1.bias": bias}
    stored = factored(whole, 2)
    assert set(stored) == {"baseline.count", "baseline.bias", "members.0.bias"}
    assert_same_state(merged(stored, 2), whole)


def test_half_a_pair_of_factors_is_not_merged_in_silence():
    stored = {"baseline.w": torch.ones(8, 8), "members.0.w.down": torch.ones(2, 8)}
    assert "members.0.w.down" in merged(stored, 1)
    with pytest.raises(KeyError):
        merged({"baseline.w": torch.ones(8, 8), "members.0.w.up": torch.ones(8, 2)}, 1)
