import pytest
import torch
from samples import tiny_defaults

from qd4v_core.models.caching import MapCache
from qd4v_core.models.features import ExtractorHost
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
        (host := ExtractorHost()).host(extractor)
        wanted = [member.levels[-1].name for member in extractor.feature_info]
        before, inputs = len(stored_in(tmp_path / "cache")), extractor.prepare(image)
        with MapCache(host, FeatureStore(tmp_path / "cache", limit)).in_use(exact):
            found = host.maps_of(inputs, wanted, torch.float32)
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
