import math

import pytest
import timm
import torch
from samples import ROOT, random_model, slow, write_image

from qd4v_core.models.loading import save_ensemble
from qd4v_core.models.named import from_timm
from qd4v_core.parallel.processes import Processes
from qd4v_core.setting_files import read_settings
from qd4v_pretrain.train.engine import Trainer
from qd4v_pretrain.train.preparation import prepare
from qd4v_pretrain.train.recipe import Recipe

pytestmark = pytest.mark.lengthy

CONFIGS = ROOT / "configs" / "pretrain"
PUBLISHED = sorted(
    p.stem for p in CONFIGS.glob("*.yaml") if "resnet50" in p.stem or "convnext" in p.stem
)
ONE_OF_EACH = ("resnet50", "moco_resnet50_in100", "convnext_tiny_in100")


@pytest.fixture(scope="module")
def imagenet(tmp_path_factory):
    """120 of ImageNet's class folders, with a generated image for each split."""
    root = tmp_path_factory.mktemp("imagenet")
    for index, name in enumerate(timm.data.ImageNetInfo().label_names()[:120]):
        write_image(root / "train" / name / "1.jpg", seed=index)
        write_image(root / "val" / name / "1.jpg", seed=index + 120)
    return root


@pytest.fixture(scope="module")
def weights(tmp_path_factory):
    root = tmp_path_factory.mktemp("weights")
    for name in ("resnet50", "convnext_tiny"):
        save_ensemble(from_timm(random_model(name, 1000)), root / f"{name}.safetensors")
    return root


def test_the_published_settings_are_in_the_configs():
    assert len(PUBLISHED) == 8
    for recipe in (read_settings(Recipe, CONFIGS / f"{name}.yaml", {}) for name in PUBLISHED):
        assert (recipe.members, recipe.epochs, recipe.batch_size, recipe.size) == (5, 20, 128, 224)
        assert recipe.warmup * recipe.epochs == 5
        assert recipe.lr == (0.03 if recipe.objective == "moco" else 0.5)
        assert recipe.backbone is None or recipe.backbone in timm.list_pretrained()


@pytest.mark.parametrize("name", [x if x in ONE_OF_EACH else slow(x) for x in PUBLISHED])
def test_a_published_config_builds_and_takes_real_steps(name, imagenet, weights, tmp_path):
    backbone = weights / f"{'convnext_tiny' if 'convnext' in name else 'resnet50'}.safetensors"
    options = {"data": str(imagenet), "backbone": str(backbone), "moco_queue": 8}
    small = {"steps": 4, "batch_size": 4, "size": 32}
    recipe = read_settings(Recipe, CONFIGS / f"{name}.yaml", {**options, **small})
    processes = Processes(torch.device("cpu"))
    inputs = prepare(recipe, tmp_path, processes, overwrite=False, resume=False)
    assert len(inputs.folder.train.paths) == (100 if name.endswith("in100") else 120)
    trainer = Trainer(inputs.ensemble, inputs.folder.train, recipe, processes)
    start = [parameter.clone() for parameter in trainer.members[4].parameters()]
    record = next(trainer.run())
    assert math.isfinite(record["loss"])
    assert record["lr"] == pytest.approx(0.01 * recipe.lr)
    assert not any(map(torch.equal, start, trainer.members[4].parameters()))
