import re
from dataclasses import replace

import pytest
import timm
import torch
from samples import assert_same_state, random_model, tiny_ensemble

from qd4v_core.models.accel.folding import folded_copy
from qd4v_core.models.ensemble import Preprocessing
from qd4v_core.models.loading import load_ensemble, save_ensemble
from qd4v_core.models.named import from_timm

ARCHITECTURES = ["test_resnet", "resnet18", "resnet26d", "seresnext26t_32x4d", "resnetblur18"]
ARCHITECTURES += ["test_convnext", "convnext_atto_ols", "convnextv2_atto"]


@pytest.mark.parametrize("name", ARCHITECTURES)
@pytest.mark.parametrize("stride", [32, 16])
def test_the_baseline_equals_timms_model_after_a_round_trip(name, stride, tmp_path):
    ensemble = from_timm(random_model(name))
    ensemble.branch(1)
    save_ensemble(ensemble, tmp_path / "e.safetensors")
    loaded = load_ensemble(tmp_path / "e.safetensors", stride)
    model, images = random_model(name, output_stride=stride), torch.randn(2, 3, 64, 96)

    shared, last = loaded(images)
    assert last[-1].shape[-2:] == (64 // stride, 96 // stride)
    assert tuple(x.shape[1] for x in (*shared, last[-1])) == loaded.channels
    assert torch.equal(last[-1], model.forward_features(images))
    assert torch.equal(loaded.classify(images)[-1], model(images))


@pytest.mark.slow
def test_every_timm_resnet_and_convnext_comes_apart_into_all_of_its_tensors():
    names = timm.list_models(module=["resnet", "convnext"])
    assert len(names) > 100
    for name in (name for name in names if not re.search("152|2[07]0|350|420|101", name)):
        with torch.device("meta"):
            model = timm.create_model(name)
        ensemble = from_timm(model)
        assert {*map(id, ensemble.parameters())} == {*map(id, model.parameters())}, name
        assert len(ensemble.channels) == 4


@pytest.mark.parametrize(
    ("name", "options"),
    [("test_resnet", {}), ("test_convnext", {"head_norm_first": True})],
)
@pytest.mark.parametrize("stage", [2, 3, 4])
def test_the_branch_point_changes_what_is_shared_and_not_what_is_computed(name, options, stage):
    ensemble, images = from_timm(random_model(name, **options)), torch.randn(2, 3, 64, 64)
    ensemble.branch(1, 2)
    ensemble.branch(2, stage)
    assert (len(ensemble.trunk.stages), len(ensemble.members[1].stages)) == (stage - 1, 5 - stage)
    expected = random_model(name, **options)(images)
    assert torch.equal(ensemble.classify(images), expected.expand(3, -1, -1))


def test_a_checkpoint_keeps_its_branch_point_and_projector(tmp_path):
    ensemble = tiny_ensemble(0)
    ensemble.use_projector((16, 8))
    ensemble.branch(2, 3)
    save_ensemble(ensemble, tmp_path / "e.safetensors")
    loaded = load_ensemble(tmp_path / "e.safetensors")
    assert loaded.spec == ensemble.spec
    assert_same_state(loaded.state_dict(), ensemble.state_dict())


def test_a_timm_name_is_the_pretrained_baseline_alone():
    ensemble = load_ensemble("resnet18.a1_in1k")
    model = timm.create_model("resnet18.a1_in1k", pretrained=True).eval()
    images = torch.randn(1, 3, 64, 64)
    assert torch.equal(ensemble.classify(images), model(images)[None])
    assert ensemble.spec.preprocessing.mean == model.pretrained_cfg["mean"]
    assert ensemble.spec.origin == "resnet18.a1_in1k"


def test_the_trunk_runs_once_for_all_outputs():
    ensemble, calls = tiny_ensemble(3), []
    ensemble.trunk.stem.register_forward_hook(lambda *_: calls.append(1))
    assert ensemble.classify(torch.randn(2, 3, 32, 32)).shape == (4, 2, 4)
    assert calls == [1]


def test_train_mode_updates_no_statistic():
    ensemble = tiny_ensemble()
    torch.nn.Sequential(ensemble).train()
    ensemble(torch.randn(4, 3, 32, 32))
    assert_same_state(ensemble.state_dict(), tiny_ensemble().state_dict())


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_a_folded_copy_agrees_with_its_original(name):
    ensemble, images = from_timm(random_model(name, output_stride=16)), torch.randn(2, 3, 64, 64)
    folded = folded_copy(ensemble)
    assert sum(isinstance(layer, torch.nn.BatchNorm2d) for layer in folded.modules()) <= 1
    torch.testing.assert_close(folded(images), ensemble(images), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    ("name", "size", "resized"),
    [
        ("resnet50.tv2_in1k", 224, 232),  # torchvision's own figures for these weights
        ("resnet18.a3_in1k", 224, 235),
        ("resnetrs50.tf_in1k", 224, 246),
        ("resnet18.a1_in1k", 224, 235),
        ("convnext_tiny.fb_in1k", 224, 256),
        ("test_resnet.r160_in1k", 160, 168),
    ],
)
def test_weights_that_trained_on_small_images_are_used_at_their_test_size(name, size, resized):
    steps = Preprocessing.from_timm(timm.get_pretrained_cfg(name).to_dict())
    assert (steps.size, int(steps.size / steps.crop_fraction)) == (size, resized)


def test_a_stored_ensemble_keeps_the_size_that_it_recorded(tmp_path):
    ensemble = tiny_ensemble(0)
    steps = replace(ensemble.spec.preprocessing, size=176, crop_fraction=0.875)
    ensemble.spec = replace(ensemble.spec, preprocessing=steps, origin="resnet50.tv2_in1k")
    save_ensemble(ensemble, tmp_path / "e.safetensors")
    assert load_ensemble(tmp_path / "e.safetensors").spec.preprocessing == steps
