import copy
import shutil

import pytest
import torch
from samples import (
    DENSE,
    DEVICES,
    assert_same_state,
    assert_same_update,
    tiny_ensemble,
    tiny_trainer,
    trained,
)

from qd4v_core.errors import InputError
from qd4v_pretrain.augment.transforms import read_transforms
from qd4v_pretrain.measure.gauge import Gauge
from qd4v_pretrain.train.batches import run_branch

SGD = {"optimiser": "sgd", "updates": "plain", "rank": 0, "lr": 0.003, "warmup": 0}


def first_weight(branch):
    return next(branch.stages.parameters())


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", ["test_resnet", "test_convnext", "test_vit"])
@pytest.mark.parametrize("objective", ["distill", "supervised", "moco"])
@pytest.mark.parametrize("batch_norm", ["frozen", "batch"])
def test_no_frozen_weight_or_statistic_moves(images, objective, name, batch_norm, device):
    changes = {"objective": objective, "batch_norm": batch_norm, "nudge": 0}
    changes["rank"] = 4 * (batch_norm == "frozen")
    trainer = tiny_trainer(images, device=device, name=name, **changes)
    start = copy.deepcopy(trainer.ensemble)
    list(trainer.run())
    assert_same_state(trainer.ensemble.trunk.state_dict(), start.trunk.state_dict())
    assert_same_state(trainer.ensemble.baseline.state_dict(), start.baseline.state_dict())
    for member in trainer.ensemble.members:
        moved = map(torch.ne, member.buffers(), start.baseline.buffers())
        assert all(x.any() == (batch_norm == "batch") for x in moved)
        assert not torch.equal(first_weight(member), first_weight(start.baseline))


@pytest.mark.parametrize(("batch_size", "follows"), [(8, False), (16, True)])
def test_automatic_batch_norm_is_frozen_at_small_batches(images, batch_size, follows):
    ensemble, _ = trained(images, batch_norm="auto", batch_size=batch_size, steps=1)
    before, after = (next(branch.buffers()) for branch in ensemble.branches[-2:])
    assert torch.equal(before, after) != follows


def test_a_seed_fixes_the_result_whatever_the_workers(images):
    first, again, other = (
        trained(images, **changes)[0].state_dict() for changes in ({}, {"workers": 1}, {"seed": 1})
    )
    assert_same_state(first, again)
    assert any(not torch.equal(first[name], other[name]) for name in first)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    "changes", [{}, {"diversity": "pairwise"}, {"diversity": "predictions"}, {"objective": "moco"}]
)
def test_accumulating_gives_the_whole_batchs_update(images, changes, device):
    start = copy.deepcopy(tiny_trainer(images, nudge=0.05, **changes).members.state_dict())
    (whole, records), (parts, again) = (
        trained(images, device=device, accumulate=n, nudge=0.05, **SGD, **changes) for n in (1, 4)
    )
    tolerance = 1e-3 if device == "cpu" else 0.05  # a GPU's convolutions round to 10 bits
    assert_same_update(whole.members.state_dict(), parts.members.state_dict(), start, tolerance)
    assert again[-1] == pytest.approx(records[-1], rel=tolerance, abs=1e-5)


def test_pulling_back_undoes_its_share_of_each_members_change(images):
    free, pulled = (trained(images, pull_back=share)[0] for share in (0, 0.25))
    for before, after in zip(free.members, pulled.members, strict=True):
        for name, start in free.baseline.named_parameters():
            expected = 0.75 * before.get_parameter(name) + 0.25 * start
            torch.testing.assert_close(after.get_parameter(name), expected)


def test_the_extra_pass_of_accumulation_leaves_the_statistics_alone(images):
    ensemble, _ = trained(images, accumulate=2, batch_norm="batch", steps=1)
    assert ensemble.members[0].stages[0][0].bn1.num_batches_tracked == 2


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("precision", ["bfloat16", "float16"])
@pytest.mark.parametrize("objective", ["distill", "moco"])
def test_half_precision_follows_float32(images, precision, objective, device):
    if (precision, device) == ("float16", "cpu") and torch.__version__ < "2.3":
        pytest.skip("this torch has float16 on GPUs only")
    changes = {**SGD, "objective": objective, "steps": 2, "diversity": "pairwise", "nudge": 0.1}
    start = copy.deepcopy(tiny_trainer(images, **changes).members.state_dict())
    full, half = (
        trained(images, device=device, precision=name, **changes)[0].members.state_dict()
        for name in ("float32", precision)
    )
    assert_same_update(full, half, start, 0.5)
    assert any(not torch.equal(full[name], half[name]) for name in full)


@pytest.mark.skipif(not shutil.which("g++"), reason="torch.compile needs a C++ compiler")
@pytest.mark.skipif(torch.__version__ < "2.4", reason="needs a recent torch.compile")
@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.slow
def test_a_compiled_step_is_the_eager_one(images, device):
    changes = {**SGD, "steps": 2, "members": 1, "name": "test_resnet", "device": device}
    start = copy.deepcopy(tiny_trainer(images, **changes).members.cpu().state_dict())
    eager, compiled = (trained(images, compile=on, **changes)[0].members for on in (False, True))
    assert_same_update(eager.state_dict(), compiled.state_dict(), start, 0.05)


@pytest.mark.parametrize(("nudge", "identical"), [(0, True), (0.002, False)])
def test_without_targets_only_the_nudge_parts_the_members(images, nudge, identical):
    members = trained(images, diversity="pairwise", nudge=nudge, rank=0)[0].members
    assert torch.equal(*map(first_weight, members)) == identical


def test_the_dense_recipes_targets_make_members_differ_in_opposite_ways(images):
    changes = {"steps": 24, "batch_size": 8, "size": 96, "lr": 0.03, "precision": "float32"}
    trainer = tiny_trainer(images, DENSE, **changes)
    list(trainer.run())
    (unseen,) = trainer.batches.read([[(index, 1000 + index) for index in range(24)]])
    part = trainer.batches.prepare(unseen, [trainer.recipe.transforms.index("crop")])
    *members, baseline = (
        run_branch(output, part.shared, len(part), part.moves).features.mean().item()
        for output in trainer.ensemble.branches
    )
    assert members[1] < baseline - 0.15
    assert min(members[0], members[2]) > baseline + 0.04


def test_targets_on_the_pooled_phenotype_make_members_differ_in_opposite_ways(images):
    def gaps(**changes):
        ensemble, _ = trained(images, steps=40, lr=0.03, transforms=names, **changes)
        gauge = Gauge(ensemble, 32, torch.device("cpu"))
        first, second, _ = gauge.invariance(images, read_transforms(names), 24)["centred"]
        return [a - b for a, b in zip(first, second, strict=True)]

    names = ["flip", "grey"]
    targets = [
        {"flip": "sensitive", "grey": "invariant"},
        {"grey": "sensitive", "flip": "invariant"},
    ]
    flip, grey = gaps(targets=targets)
    assert flip < -0.15
    assert grey > 0.15
    assert max(map(abs, gaps(diversity="none"))) < 0.05


def test_weight_decay_pulls_relative_updates_back_to_the_baseline(images):
    def moved(decay):
        member = trained(images, steps=12, lr=0.02, weight_decay=decay)[0].members[0]
        return (first_weight(member) - first_weight(tiny_ensemble().baseline)).norm()

    assert moved(40) < 0.6 * moved(0)


def test_a_diverging_loss_says_what_to_lower(images):
    with pytest.raises(InputError, match="Lower the setting lr"):
        trained(images, lr=1e30)


def test_the_dense_phenotype_moves_members_alike_however_the_batch_is_divided(images):
    options = {"phenotype": "dense", "transforms": ["crop", "context"], "size": 64}
    options.update(optimiser="sgd", updates="plain", lr=1e-4)
    start = trained(images, **{**options, "lr": 1e-20})[0].members.state_dict()
    whole, parts, pooled = (
        trained(images, **{**options, **changes})[0].members.state_dict()
        for changes in ({}, {"accumulate": 2}, {"phenotype": "pooled"})
    )
    assert_same_update(whole, parts, start, tolerance=0.01)
    with pytest.raises(AssertionError):
        assert_same_update(whole, pooled, start, tolerance=0.1)


def test_a_member_with_less_closeness_strays_further_and_the_others_are_unmoved(images):
    usual, loose = (trained(images, steps=8, closeness=x)[0] for x in ([], [1, 0]))
    assert_same_state(*(x.members[0].state_dict() for x in (usual, loose)))

    def strayed(ensemble):
        pairs = zip(ensemble.members[1].parameters(), ensemble.baseline.parameters(), strict=True)
        return sum((a - b).square().sum() for a, b in pairs)

    assert strayed(loose) > 1.2 * strayed(usual)


@pytest.mark.skipif(torch.__version__ < "2.4", reason="needs the fused optimisers")
@pytest.mark.parametrize("optimiser", ["sgd", "adamw"])
def test_after_a_first_step_that_overflows_a_fused_optimiser_goes_on_as_an_unfused_one(
    images, optimiser, monkeypatch
):
    def train(fused):
        trainer = tiny_trainer(images, precision="float16", **{**SGD, "optimiser": optimiser})
        start = copy.deepcopy(trainer.members.state_dict())
        if not fused:
            settings = {**trainer.optimiser.defaults, "fused": None}
            settings.pop("decoupled_weight_decay", None)
            trainer.optimiser = type(trainer.optimiser)(trainer.parameters, **settings)
        scale = {"scale": 2.0**40, "backoff_factor": 2.0**-34}
        trainer.scaler.load_state_dict({**trainer.scaler.state_dict(), **scale})
        steps = trainer.run()
        with monkeypatch.context() as patch:  # fresh memory is often zero, by luck
            patch.setattr(torch, "empty_like", lambda x, **_: torch.full_like(x, 7.0))
            next(steps)
        assert_same_state(trainer.members.state_dict(), start)
        next(steps)
        return trainer.members.state_dict(), start

    (unfused, start), (fused, _) = train(False), train(True)
    assert_same_update(unfused, fused, start, 0.01)


@pytest.mark.parametrize("phenotype", ["pooled", "dense"])
@pytest.mark.parametrize("branch_stage", [3, 4])
def test_a_vits_members_follow_float32_in_bfloat16(images, phenotype, branch_stage):
    changes = {"name": "test_vit", "size": 64, "rank": 4, "nudge": 0.1, "feature_weight": 4}
    changes |= {"phenotype": phenotype, "branch_stage": branch_stage}
    (ensemble, full), (_, half) = (
        trained(images, precision=name, **changes) for name in ("float32", "bfloat16")
    )
    assert len(ensemble.members[0].stages) == 5 - branch_stage
    assert half[0]["loss"] == pytest.approx(full[0]["loss"], rel=0.1)
    assert full[-1]["features"] != full[0]["features"]
