from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from samples import tiny_defaults

import qd4v
from qd4v_core.models.bank import Bank
from qd4v_core.models.features import FeatureExtractor
from qd4v_core.models.loading import load_extractor
from qd4v_core.storage.feature_store import FeatureStore, stored_in

IMAGE = torch.rand(1, 3, 64, 48, generator=torch.Generator().manual_seed(0))


@pytest.fixture
def maps(tmp_path, monkeypatch):
    """Gives the last maps of some of the tiny networks, and how many entries that added."""
    names = dict(
        zip(("vit", "convnext", "resnet"), tiny_defaults(tmp_path, monkeypatch), strict=True)
    )

    def run(*sources, image=IMAGE, exact=False, limit=1e9, stride=32, change=lambda _: None):
        paths = [names[x.partition("@")[0]] + "".join(x.partition("@")[1:]) for x in sources]
        change(extractor := load_extractor(paths, None, stride))
        wanted = [member.levels[-1].name for member in extractor.feature_info]
        before, inputs = len(stored_in(tmp_path / "cache")), extractor.prepare(image)
        bank = Bank(FeatureStore(tmp_path / "cache", limit))
        found = (bank.exact if exact else bank.rounded)(extractor, inputs, wanted)
        plain = extractor.compute(inputs, wanted)
        for name in wanted:
            rounded = exact or not extractor.is_frozen([name])
            assert torch.equal(found[name], plain[name] if rounded else plain[name].bfloat16())
        return len(stored_in(tmp_path / "cache")) - before

    return run


def test_a_members_maps_are_shared_between_runs_and_kept_or_not_are_the_same(maps):
    assert maps("vit", "resnet", limit=0) == 0
    assert (maps("vit", "resnet"), maps("vit", "resnet"), maps("vit", "convnext")) == (2, 0, 1)
    assert (maps("vit", "resnet", exact=True), maps("vit", "resnet", exact=True)) == (2, 0)


def test_whatever_changes_a_map_changes_its_key(maps):
    def nudge(extractor):
        next(extractor.stages()[1].module.parameters()).data += 1e-3

    other = IMAGE.clone()
    other[0, 0, 5, 5] += 1 / 255
    assert maps("resnet", "convnext") == 2
    assert maps("resnet", "convnext", image=other) == 2
    assert maps("resnet@1.5", "convnext") == 1
    assert maps("resnet", "convnext", stride=16) >= 1
    assert maps("resnet", "convnext", change=nudge) == 1


def test_maps_of_stages_that_train_are_not_kept(maps):
    assert maps("resnet", change=lambda x: x.train_only(x.deeper_than(3))) == 0


class Counted:
    """The last maps of some images, and how many of them went through the network."""

    def __init__(self, backbone):
        self.extractor = load_extractor(backbone)
        self.name = self.extractor.feature_info[-1].levels[-1].name
        self.images = torch.rand(6, 1, 3, 64, 48, generator=torch.Generator().manual_seed(0))
        self.bytes_each = self.plain(0).nbytes

    def plain(self, number):
        inputs = self.extractor.prepare(self.images[number])
        return self.extractor.compute(inputs, [self.name])[self.name]

    def through(self, bank, number):
        inputs = self.extractor.prepare(self.images[number])
        return bank.exact(self.extractor, inputs, [self.name])[self.name]

    def passes(self, bank):
        (stem,) = self.extractor.faster(self.extractor.stages()[:1], torch.float32).values()
        calls = []
        with stem.register_forward_hook(lambda *_: calls.append(1)):
            found = [self.through(bank, number) for number in range(6)]
        assert all(torch.equal(x, self.plain(number)) for number, x in enumerate(found))
        return len(calls)


def test_with_the_cache_off_memory_holds_the_first_maps_that_fit(backbone):
    counted, bank = Counted(backbone), Bank(FeatureStore(None, 0))
    assert [counted.passes(bank) for _ in range(2)] == [6, 6]
    bank.limit_memory(4.5 * counted.bytes_each)
    assert [counted.passes(bank) for _ in range(3)] == [6, 2, 2]
    bank.limit_memory(counted.bytes_each)
    assert counted.passes(bank) == 5
    bank.limit_memory(-1)
    assert counted.passes(bank) == 6


def test_maps_that_are_held_in_memory_are_on_disk_for_later_commands_too(backbone, tmp_path):
    counted = Counted(backbone)
    assert counted.passes(Bank(FeatureStore(tmp_path, 1e9), 1e9)) == 6
    later = Bank(FeatureStore(tmp_path, 1e9), 2 * counted.bytes_each)
    assert counted.passes(later) == 0
    for entry in stored_in(tmp_path):
        (tmp_path / entry.name).unlink()
    assert counted.passes(later) == 4


def test_writing_into_a_map_does_not_change_the_one_that_is_held(backbone):
    counted, bank = Counted(backbone), Bank(FeatureStore(None, 0), 1e9)
    for _ in range(2):
        counted.through(bank, 0).fill_(7)
    assert counted.passes(bank) == 5


def test_one_bank_follows_weights_that_are_loaded_or_trained_meanwhile(backbone):
    counted, bank = Counted(backbone), Bank(FeatureStore(None, 0), 1e9)
    extractor = counted.extractor
    assert counted.passes(bank) == 6
    extractor.load_state_dict({k: x + 1e-3 for k, x in extractor.state_dict().items()})
    assert counted.passes(bank) == 6
    extractor.train_only(extractor.stages())
    next(extractor.stages()[0].module.parameters()).data += 1e-3
    extractor.train_only([])
    assert [counted.passes(bank) for _ in range(2)] == [6, 0]


def test_threads_share_a_bank_and_its_budget(backbone):
    counted = Counted(backbone)
    bank, numbers = Bank(FeatureStore(None, 0), 3 * counted.bytes_each), [*range(6)] * 4
    with ThreadPoolExecutor(6) as threads:
        found = list(threads.map(lambda number: counted.through(bank, number), sorted(numbers)))
    for number, own in zip(sorted(numbers), found, strict=True):
        torch.testing.assert_close(own, counted.plain(number))
    assert counted.passes(bank) == 3


@pytest.mark.lengthy
def test_with_the_cache_off_folds_run_the_backbone_once_for_each_image(
    scenes, backbone, tmp_path, monkeypatch
):
    seen, compute = [], FeatureExtractor.compute

    def watched(extractor, known, wanted, *more):
        if wanted and (image := known["image"]).any():  # not the blank one that tries a config
            seen.append(float(image.double().sum()))
        return compute(extractor, known, wanted, *more)

    monkeypatch.setenv("QD4V_CACHE_GB", "0")
    monkeypatch.setattr(FeatureExtractor, "compute", watched)
    qd4v.train_seg("folder_qd.py", data=scenes, backbone=backbone, work_dir=tmp_path, folds=2)
    assert len(seen) == len(set(seen)) == len(list((scenes / "images").glob("*/*")))
