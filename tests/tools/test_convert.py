import argparse
import copy
import os
from pathlib import Path

import numpy as np
import pytest
import timm
import torch
import torchvision
import yaml
from safetensors.torch import save_file
from samples import QUICK_DETECTOR, assert_same_state, random_model, slow, tiny_ensemble
from timm.models._hub import save_for_hf
from torch import nn

import qd4v
from qd4v_core.models.loading import load_ensemble, save_ensemble
from qd4v_core.parallel.processes import Processes
from qd4v_pretrain.train.preparation import prepare
from qd4v_pretrain.train.recipe import Recipe
from qd4v_tools.cli import main
from qd4v_tools.convert import convert

pytestmark = pytest.mark.lengthy

IMAGES = torch.randn(2, 3, 64, 64, generator=torch.Generator().manual_seed(0))


def prefixed(prefix, module):
    return {prefix + name: tensor for name, tensor in module.state_dict().items()}


def shaken(module):
    module = copy.deepcopy(module).eval()
    with torch.no_grad():
        for tensor in module.state_dict().values():
            if tensor.is_floating_point():
                tensor += 0.02 * torch.rand_like(tensor)
    return module


def converted(contents, folder, **options):
    torch.save(contents, folder / "in.pth.tar")
    out = folder / "out.safetensors"
    return load_ensemble(convert(folder / "in.pth.tar", out=out, overwrite=True, **options))


@pytest.mark.parametrize("name", ["resnet18", "resnet50", slow("resnext50_32x4d"), "convnext_tiny"])
def test_torchvisions_weights_compute_what_they_do_in_torchvision(name, tmp_path):
    model = shaken(torchvision.models.get_model(name, num_classes=7))
    old = {k: v for k, v in model.state_dict().items() if "num_batches" not in k}
    torch.save(old, tmp_path / "w.pth")
    ensemble = load_ensemble(tmp_path / "w.pth")
    assert (ensemble.spec.architecture, ensemble.spec.origin) == (name, "w.pth")
    torch.testing.assert_close(ensemble.classify(IMAGES)[0], model(IMAGES), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    "wrap",
    [
        lambda model: model.state_dict(),
        lambda model: {"model": prefixed("module.", model), "epoch": 3, "optimizer": {"state": {}}},
        lambda model: {"state_dict": prefixed("_orig_mod.", model)},
        lambda model: {
            "state_dict_ema": shaken(model).state_dict(),
            "state_dict": model.state_dict(),
        },
        lambda model: {"state_dict": {**prefixed("backbone.", model), "head.w": torch.ones(1)}},
        lambda model: {"model": model.state_dict(), "args": argparse.Namespace(a=np.float64(1))},
    ],
)
@pytest.mark.parametrize("name", ["test_resnet", "test_convnext"])
def test_wrappers_and_prefixes_are_seen_through(name, wrap, tmp_path):
    model = random_model(name)
    assert torch.equal(converted(wrap(model), tmp_path).classify(IMAGES)[0], model(IMAGES))


def test_a_timm_folder_and_a_tag_give_the_architecture_and_preprocessing(tmp_path):
    model = random_model("test_resnet")
    save_for_hf(model, str(tmp_path), safe_serialization=True)
    assert load_ensemble(tmp_path / "model.safetensors").spec.preprocessing.mean == (0.5,) * 3
    assert converted(model.state_dict(), tmp_path).spec.preprocessing.size == 224
    named = converted(model.state_dict(), tmp_path, architecture="test_resnet.r160_in1k")
    assert named.spec.preprocessing.size == 160


def linked_timm_folder(root, store):
    """A folder of links, whose files lie under their hashes in `store`."""
    folder = root / "snapshots" / "0a1b"
    for path in (folder, root / store):
        path.mkdir(parents=True)
    save_for_hf(random_model("test_resnet"), str(folder), safe_serialization=True)
    for name, digest in (("model.safetensors", "2c3d"), ("config.json", "4e5f")):
        (folder / name).rename(root / store / digest)
        (folder / name).symlink_to(Path("..", "..", store, digest))
    return folder / "model.safetensors"


def test_a_file_in_the_hubs_cache_keeps_its_preprocessing_by_any_of_its_paths(tmp_path):
    link = linked_timm_folder(tmp_path, "blobs")
    (tmp_path / "mine.safetensors").symlink_to(link)
    spec = load_ensemble(link).spec
    assert (spec.preprocessing.mean, spec.preprocessing.size) == ((0.5,) * 3, 160)
    assert load_ensemble(link.resolve()).spec == spec
    assert load_ensemble(tmp_path / "mine.safetensors").spec.preprocessing == spec.preprocessing


@pytest.mark.parametrize("command", ["pretrain", "linear_eval", "train_det"])
def test_a_run_records_a_linked_backbone_by_its_link(command, labelled, voc, tmp_path, monkeypatch):
    link = linked_timm_folder(tmp_path / "hub", "objects")
    monkeypatch.chdir(link.parent)
    data, options = {
        "pretrain": (labelled, {"steps": 1, "batch_size": 4, "size": 32, "report_images": 4}),
        "linear_eval": (labelled, {"size": 32}),
        "train_det": (voc, {**QUICK_DETECTOR, "SOLVER.MAX_ITER": 2}),
    }[command]
    run = tmp_path / "run"
    getattr(qd4v, command)(data=data, backbone=link.name, work_dir=run, cfg_options=options)
    config = yaml.safe_load((run / "config.yaml").read_text())
    assert (config.get("backbone") or config["QD4V"]["BACKBONE"]) == str(link)


def moco_encoder(version):
    model = random_model("test_resnet")
    width = model.num_features
    mlp = nn.Sequential(nn.Linear(width, width), nn.ReLU(), nn.Linear(width, 128))
    model.fc = mlp if version == 2 else nn.Linear(width, 128)
    return model


@pytest.mark.parametrize("version", [1, 2])
def test_moco_gives_its_query_encoder_and_pretraining_its_momentum_one(version, labelled, tmp_path):
    query = moco_encoder(version)
    key = shaken(query)
    state = {**prefixed("module.encoder_k.", key), **prefixed("module.encoder_q.", query)}
    ensemble = converted({"state_dict": {**state, "module.queue": torch.ones(128, 9)}}, tmp_path)
    assert (ensemble.spec.num_classes, ensemble.spec.projector[-1]) == (0, 128)
    assert torch.equal(ensemble.classify(IMAGES)[0], query(IMAGES))

    recipe = Recipe(data=str(labelled), backbone=str(tmp_path / "in.pth.tar"), objective="moco")
    processes = Processes(torch.device("cpu"))
    inputs = prepare(recipe, tmp_path / "run", processes, overwrite=False, resume=False)
    assert_same_state(inputs.momentum_encoder.stages[0].state_dict(), key.layer4.state_dict())
    assert_same_state(inputs.momentum_encoder.classifier.state_dict(), key.fc.state_dict())


def papers_state(model, branches, lists="module.base_model."):
    state = prefixed("module.base_model.", model)
    state = {k: v for k, v in state.items() if ".layer4." not in k and ".fc." not in k}
    for index, branch in enumerate(branches):
        state |= prefixed(f"{lists}branches_layer4.{index}.", branch.layer4)
        state |= prefixed(f"{lists}branches_fc.{index}.", branch.fc)
    return state


@pytest.mark.parametrize("lists", ["module.base_model.", "module."])
def test_the_papers_checkpoint_gives_its_members_and_its_last_branch_as_baseline(lists, tmp_path):
    model, sets = random_model(), []
    for _ in range(2):
        sets.append([copy.deepcopy(model) for _ in range(11)] + [model])
        for member in sets[-1][:-1]:
            member.layer4, member.fc = shaken(model.layer4), shaken(model.fc)
    trained, averaged = (papers_state(model, branches, lists) for branches in sets)
    both = {"state_dict": trained, "model_ema": {**averaged, "n_averaged": torch.tensor(5)}}
    for contents, part, branches in [
        (both, None, sets[0]),
        (both, "model_ema", sets[1]),
        ({"model_ema": averaged}, None, sets[1]),
    ]:
        found = converted(contents, tmp_path, part=part).classify(IMAGES)
        assert torch.equal(found, torch.stack([branch(IMAGES) for branch in branches]))


@pytest.mark.parametrize("name", ["test_resnet", "test_convnext"])
@pytest.mark.parametrize(
    ("member", "index", "ending"), [(1, 1, "pth"), ("baseline", 2, "safetensors")]
)
def test_an_output_goes_back_out_as_a_plain_timm_model(name, member, index, ending, tmp_path):
    ensemble, out = tiny_ensemble(0, name), tmp_path / f"out.{ending}"
    ensemble.branch(2, 3)
    ensemble.members = shaken(ensemble.members)
    save_ensemble(ensemble, tmp_path / "e.safetensors")
    words = ["convert", tmp_path / "e.safetensors", "--member", member, "--out", out]
    assert main([str(word) for word in words]) == 0
    model = timm.create_model(name, num_classes=4, checkpoint_path=str(out)).eval()
    assert torch.equal(model(IMAGES), ensemble.classify(IMAGES)[index])


class MakesAFolder:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


def test_wrong_weights_get_a_message_and_write_nothing(tmp_path, refused):
    model, source, out = random_model(), tmp_path / "w.pth", tmp_path / "out.safetensors"
    state = model.state_dict()
    for contents, flags, cause in [
        (
            {k: v for k, v in state.items() if k != "layer3.0.bn1.bias"},
            [],
            "missing, such as layer3",
        ),
        ({**state, "layer2.0.se.weight": torch.ones(1)}, [], "unexpected"),
        ({**state, "bn1.bias": state["bn1.bias"] * torch.nan}, [], "not finite"),
        ({**state, "fc.weight": torch.ones(4, 3)}, [], "wrong shape"),
        (state, ["--architecture", "resnet18"], "does not hold the weights of resnet18"),
        (state, ["--architecture", "resnet18.nope"], "timm knows no"),
        (state, ["--architecture", "swin_tiny_patch4_window7_224"], "not of this architecture"),
        (state, ["--member", "0"], "has no member 0"),
        (state, ["--out", tmp_path / "out.pth"], "ending in .safetensors"),
        ({"teacher": state, "student": state}, [], "--part"),
        (state, ["--part", "ema"], "no network under 'ema'"),
        ({"blocks.0.attn.qkv.weight": torch.ones(1)}, [], "holds no ResNet, ConvNeXt or ViT"),
        ([1, 2], [], "holds no tensors"),
        ({"model": state, "extra": MakesAFolder(tmp_path / "made")}, [], "could run code"),
    ]:
        torch.save(contents, source)
        assert cause in refused("convert", source, "--out", out, *flags)
    for raw in (source.read_bytes()[:9000], b"", b"<html>Not found</html>"):
        source.write_bytes(raw)
        assert "cut off, damaged" in refused("convert", source, "--out", out)
    assert list(tmp_path.iterdir()) == [source]


def test_an_existing_file_is_not_written_over(tmp_path, refused):
    source, out = tmp_path / "w.safetensors", tmp_path / "out.safetensors"
    save_file(random_model().state_dict(), source)
    out.write_text("mine")
    assert "--overwrite" in refused("convert", source, "--out", out)
    assert "is the input" in refused("convert", source, "--out", source, "--overwrite")
    assert out.read_text() == "mine"
