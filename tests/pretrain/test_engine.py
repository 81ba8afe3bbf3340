from dataclasses import replace

import pytest
import torch
from samples import DEVICES, assert_same_state, tiny_ensemble, write_picture

from qd4v_pretrain.engine import rate_factor, train_members
from qd4v_pretrain.errors import InputError
from qd4v_pretrain.folders import Pictures
from qd4v_pretrain.measures import measure_invariance
from qd4v_pretrain.recipe import Recipe

QUICK = Recipe(members=2, steps=3, batch_size=8, size=32)


@pytest.fixture(scope="module")
def pictures(tmp_path_factory):
    root = tmp_path_factory.mktemp("pictures")
    paths = [write_picture(root / f"{i}.png", seed=i) for i in range(24)]
    return Pictures(paths, [i % 4 for i in range(24)])


def train(pictures, device="cpu", **changes):
    ensemble = tiny_ensemble(0)
    steps = list(train_members(ensemble, pictures, replace(QUICK, **changes), torch.device(device)))
    return ensemble, steps


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("objective", ["distill", "supervised"])
def test_no_frozen_weight_or_statistic_moves(pictures, objective, device):
    trained, _ = train(pictures, device, objective=objective, nudge=0)
    start = tiny_ensemble(0)
    assert_same_state(trained.trunk.state_dict(), start.trunk.state_dict())
    assert_same_state(trained.baseline.state_dict(), start.baseline.state_dict())
    for member in trained.cpu().members:
        assert_same_state(dict(member.named_buffers()), dict(start.baseline.named_buffers()))
        assert not torch.equal(member.stage[0].conv1.weight, start.baseline.stage[0].conv1.weight)


def test_a_seed_fixes_the_result_whatever_the_workers(pictures):
    first, again, other = (
        train(pictures, **changes)[0].state_dict() for changes in ({}, {"workers": 1}, {"seed": 1})
    )
    assert_same_state(first, again)
    assert any(not torch.equal(first[name], other[name]) for name in first)


@pytest.mark.parametrize(("nudge", "identical"), [(0, True), (0.002, False)])
def test_without_targets_only_the_nudge_parts_the_members(pictures, nudge, identical):
    members = train(pictures, diversity="pairwise", nudge=nudge)[0].members
    assert torch.equal(*(member.stage[0].conv1.weight for member in members)) == identical


def test_targets_make_members_differ_in_opposite_ways(pictures):
    def gaps(**changes):
        ensemble, _ = train(pictures, steps=40, rate=0.03, **changes)
        found = measure_invariance(ensemble, pictures, 32)
        pairs = zip(found["transforms"], *found["centred"][:2], strict=True)
        return {name: first - second for name, first, second in pairs}

    with_targets = gaps()
    assert with_targets["flip"] < -0.15
    assert with_targets["grey"] > 0.15
    assert max(map(abs, gaps(diversity="none").values())) < 0.05


def test_the_supervised_objective_learns_the_labels(pictures):
    alone = {"diversity": "none", "map_weight": 0, "logit_weight": 0, "min_crop": 1}
    _, steps = train(pictures, objective="supervised", steps=40, rate=0.1, **alone)
    assert sum(s["labels"] for s in steps[-6:]) < 0.9 * sum(s["labels"] for s in steps[:6])


def test_a_diverging_loss_says_what_to_lower(pictures):
    with pytest.raises(InputError, match="Lower the setting rate"):
        train(pictures, rate=1e30)


def test_the_rate_warms_up_and_then_decays():
    factors = [rate_factor(step, Recipe(steps=100, warmup=0.2)) for step in (0, 10, 20, 60, 100)]
    assert factors == pytest.approx([0.01, 0.505, 1, 0.5, 0])
