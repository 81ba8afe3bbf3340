import pytest
from samples import assert_same_state, tiny_trainer, trained

from qd4v_pretrain.augment import views


@pytest.mark.parametrize("changes", [{}, {"accumulate": 2, "workers": 1}, {"objective": "moco"}])
def test_keeping_all_some_or_none_of_the_trunks_outputs_gives_the_same_weights(images, changes):
    changes = {"steps": 9, "reuse": 3, **changes}
    everything = tiny_trainer(images, **changes)
    list(everything.run())
    size = sum(part.bytes for part in everything.batches.kept[0])
    for room in (0, 2):
        trainer = tiny_trainer(images, keep_gb=(room + 0.5) * size / 1e9, **changes)
        list(trainer.run())
        assert (len(trainer.batches.kept), len(everything.batches.kept)) == (room, 3)
        assert_same_state(trainer.ensemble.state_dict(), everything.ensemble.state_dict())


def test_a_kept_batchs_images_are_read_once(images, monkeypatch):
    reads, read = [], views.read_image
    monkeypatch.setattr(views, "read_image", lambda *given: reads.append(given) or read(*given))
    trained(images, steps=12, reuse=4, updates="relative")
    assert len(reads) == 24 + 1  # one more, to learn how much room a batch takes


@pytest.mark.parametrize(("diversity", "seen"), [("pairwise", 1), ("targets", 6)])
def test_the_baseline_sees_the_transformed_views_only_for_targets(images, diversity, seen):
    batches = tiny_trainer(images, diversity=diversity, transforms_per_step=0).batches
    (part,) = next(batches.from_step(0))
    assert (len(part.shared), len(part.baseline.features)) == (6 * 8, seen)
