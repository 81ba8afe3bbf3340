import copy
import itertools

import pytest
import torch
from literal_pretraining import LiteralEnsemble, LiteralTrainer
from samples import (
    DENSE,
    ROOT,
    assert_same_update,
    random_model,
    tiny_ensemble,
    tiny_trainer,
    trained,
)
from torch.nn import functional as F

from qd4v_core.setting_files import read_settings
from qd4v_pretrain.train.recipe import Recipe

SMALL = {"members": 3, "steps": 4, "batch_size": 8, "size": 32}


def published(name, **options):
    return read_settings(
        Recipe, ROOT / "configs" / "pretrain" / f"{name}.yaml", {**SMALL, **options}
    )


def batch_of(trainer, step):
    """Normalised views (B, views, 3, S, S), and the crops that they were made from."""
    batches = trainer.batches
    (crops,) = batches.read([batches.order.keys(step)])
    views = crops.views(batches.transforms, batches.order.transforms(step))
    return trainer.ensemble.normalise(views).transpose(0, 1), crops


@pytest.mark.parametrize("batch_norm", ["frozen", "batch"])
def test_the_published_recipe_trains_as_its_literal_implementation_does(images, batch_norm):
    recipe = published("resnet50", batch_norm=batch_norm, lr=0.02, warmup=0.5, average=0.75)
    trainer = tiny_trainer(images, recipe, size=64, nudge=0.05)
    twin = LiteralEnsemble(random_model(), 3, batch_statistics=batch_norm == "batch")

    def as_twins(members):
        return dict(zip(twin.members.state_dict(), members.state_dict().values(), strict=True))

    start = copy.deepcopy(as_twins(trainer.members))
    twin.members.load_state_dict(start)
    literal = LiteralTrainer(twin, decay=1 - 1 / 3)
    for record, factor in zip(list(trainer.run()), (0.01, 0.505, 1, 0.5), strict=True):
        views, crops = batch_of(trainer, record["step"] - 1)
        expected = literal.step(views, crops.labels, 0.02 * factor)
        assert record["loss"] == pytest.approx(expected, rel=1e-3)
    assert_same_update(twin.members.state_dict(), as_twins(trainer.members), start, 0.01)
    assert_same_update(literal.average, as_twins(trainer.ensemble.members), start, 0.01)


def first_step(images, recipe=None, **changes):
    """The ensemble as it starts, the first batch, and that step's record."""
    trainer = tiny_trainer(images, recipe, nudge=0.2, **changes)
    ensemble = copy.deepcopy(trainer.ensemble)
    ensemble.members.load_state_dict(trainer.members.state_dict())
    return ensemble, *batch_of(trainer, 0), next(trainer.run())


def kl(p, q, temperature):
    p, q = ((x / temperature).softmax(dim=1) for x in (p, q))
    return (p * (p / q).log()).sum(dim=1).mean().item()


def test_the_rivals_losses_are_quality_alone_and_quality_less_disagreement(images):
    ensemble, views, crops, multihead = first_step(images, published("multihead_resnet50"))
    *_, diverse = first_step(images, published("diverse_resnet50"))
    assert views.shape[1] == 1  # neither pays for transformed views
    logits = ensemble.classify(views[:, 0])[:-1]
    error = sum(F.cross_entropy(x, crops.labels, label_smoothing=0.1).item() for x in logits) / 3
    apart = sum(kl(p, q, 6) for p, q in itertools.permutations(logits, 2)) / 6
    assert multihead["loss"] == diverse["quality"] == pytest.approx(error, rel=1e-4)
    assert diverse["diversity"] == pytest.approx(-0.5 * apart, rel=0.01)


def test_the_pooled_loss_is_distillation_and_the_distance_to_the_targets(images):
    targets = [{"flip": "sensitive", "grey": "invariant"}, {"grey": 0.25}]
    weights = {"logit_weight": 0.3, "map_weight": 4, "diversity_weight": 30, "spread": 0.3}
    weights["feature_weight"] = 2
    ensemble, views, _, record = first_step(
        images, transforms=["flip", "grey"], transforms_per_step=0, targets=targets, **weights
    )
    clean, flipped, grey = (ensemble.embed(view) for view in views.unbind(dim=1))
    flip, grey = (
        F.cosine_similarity(*(x - x.mean(1, keepdim=True) for x in (clean, other)), dim=2).mean(1)
        for other in (flipped, grey)
    )
    misses = [flip[0] - (flip[2] - 0.3), grey[0] - (1 + grey[2]) / 2, grey[1] - 0.25]
    assert record["diversity"] == pytest.approx(30 * sum(map(abs, misses)).item() / 2, rel=1e-3)
    *logits, teacher = ensemble.classify(views[:, 0])
    assert record["logits"] == pytest.approx(0.3 * sum(kl(teacher, x, 1) for x in logits), rel=0.01)
    *maps, baseline = (x.flatten(1) for x in ensemble(views[:, 0])[1])
    drift = sum((((x - baseline) ** 2).sum(1) / (baseline**2).sum(1)).mean() for x in maps)
    assert record["maps"] == pytest.approx(4 * drift.item(), rel=1e-3)
    drift = sum((((x - clean[2]) ** 2).sum(1) / (clean[2] ** 2).sum(1)).mean() for x in clean[:2])
    assert record["features"] == pytest.approx(2 * drift.item(), rel=1e-3)


def literal_dense_phenotype(clean, seen, transform, draws):
    """One output's maps (B, D, h, w) of the two views, image by image."""
    means = []
    for before, after, own in zip(clean.split(1), seen.split(1), draws.split(1), strict=True):
        kept = torch.ones_like(before[:, :1])
        if transform.name != "jitter":  # which moves nothing
            before, kept = transform.apply(before, own), transform.apply(kept, own)
        a, b = (x[0][:, kept[0, 0] > 0.5].T for x in (before, after))  # (locations, D)
        means.append(F.cosine_similarity(a - a.mean(0), b - b.mean(0), dim=1).mean())
    return torch.stack(means).mean().item()


def test_the_dense_loss_is_distillation_and_the_dense_phenotypes_distance_to_the_targets(
    images,
):
    trainer = tiny_trainer(images, DENSE, batch_size=4, nudge=0.2, lr=1e-12, precision="float32")
    ensemble = copy.deepcopy(trainer.ensemble).requires_grad_(False)
    ensemble.members.load_state_dict(trainer.members.state_dict())
    noticed, closeness, tried = ["jitter", "crop", None], [1, 0.125, 1], set()
    for step, record in zip(range(2), trainer.run(), strict=False):
        views, crops = batch_of(trainer, step)
        clean, *others = (ensemble(view)[1] for view in views.unbind(dim=1))
        misses = []
        for index, seen in zip(trainer.batches.order.transforms(step), others, strict=True):
            transform, draws = trainer.batches.transforms[index], crops.draws[:, index]
            *members, baseline = (
                literal_dense_phenotype(*maps, transform, draws)
                for maps in zip(clean, seen, strict=True)
            )
            for phenotype, name in zip(members, noticed, strict=True):
                target = baseline - 0.27 if name == transform.name else (baseline + 1) / 2
                misses.append(abs(phenotype - target))
            tried.add(transform.name)

        *logits, teacher = ensemble.classify(views[:, 0])
        *maps, baseline = (x.flatten(1) for x in clean)
        drifts = [(((x - baseline) ** 2).sum(1) / (baseline**2).sum(1)).mean().item() for x in maps]
        expected = {
            "diversity": 50 * sum(misses) / 2,
            "logits": sum(c * kl(teacher, x, 1) for c, x in zip(closeness, logits, strict=True)),
            "maps": 8 * sum(c * drift for c, drift in zip(closeness, drifts, strict=True)),
        }
        expected["loss"] = sum(expected.values())
        assert {name: record[name] for name in expected} == pytest.approx(expected, rel=2e-3)
    assert tried == {"crop", "context", "jitter", "scale"}


def test_mocos_loss_is_infonce_against_each_members_own_encoder_and_queue(images):
    trainer = tiny_trainer(images, published("moco_resnet50", lr=0.001, moco_momentum=0.5))
    steps = trainer.run()
    next(steps)
    queries, keys = copy.deepcopy(trainer.ensemble), copy.deepcopy(trainer.ensemble)
    queries.members.load_state_dict(trainer.members.state_dict())
    keys.members.load_state_dict(trainer.contrast.encoders.state_dict())
    queue, owners = trainer.contrast.queue.clone(), trainer.contrast.owners.clone()
    record, (views, crops) = next(steps), batch_of(trainer, 1)

    q = F.normalize(queries.classify(views[:, 0]), dim=2)
    k = F.normalize(keys.classify(keys.normalise(crops.clean(1))), dim=2)
    error = divergence = 0
    for member, (image, index) in itertools.product(range(3), enumerate(crops.indices)):
        logits = [
            torch.cat([k[i, [image]], queue[i, owners != index]]) @ q[i, image] / 0.2
            for i in (member, 3)
        ]
        error -= logits[0].log_softmax(0)[0].item() / 24
        divergence += kl(logits[1][None], logits[0][None], 6) / 8
    assert record["quality"] == pytest.approx(0.9 * error, rel=1e-3)
    assert record["logits"] == pytest.approx(3.6 * divergence, rel=0.05, abs=1e-5)

    # The step's keys took the place of the oldest, and the encoders moved half way.
    torch.testing.assert_close(trainer.contrast.queue[:, 8:16], k, atol=1e-4, rtol=0)
    assert torch.equal(trainer.contrast.owners[8:16], crops.indices)
    modules = (trainer.contrast.encoders, keys.members, trainer.members)
    for now, before, member in zip(*(module.parameters() for module in modules), strict=True):
        torch.testing.assert_close(now, (before + member) / 2)


def test_mocos_keys_do_not_depend_on_the_rest_of_the_batch(images):
    trainer = tiny_trainer(images, published("moco_resnet50", batch_norm="batch"))
    keys = trainer.batches.order.keys(0)
    whole, part = (trainer.batches.prepare(c, []) for c in trainer.batches.read([keys, keys[:2]]))
    torch.testing.assert_close(trainer.contrast.keys(whole)[:, :2], trainer.contrast.keys(part))


def test_the_supervised_objective_learns_the_labels(images):
    alone = {"diversity": "none", "map_weight": 0, "logit_weight": 0, "min_crop": 1}
    ensemble, steps = trained(images, objective="supervised", steps=40, lr=0.1, **alone)
    assert sum(s["quality"] for s in steps[-6:]) < 0.9 * sum(s["quality"] for s in steps[:6])
    assert torch.equal(
        ensemble.members[0].classifier.bias, tiny_ensemble().baseline.classifier.bias
    )
