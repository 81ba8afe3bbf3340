"""What training reaches from real weights, on real images where they are at hand, and on generated
scenes everywhere.
"""

import copy
from statistics import mean

import pytest
import torch
from PIL import Image
from samples import REAL_DATA, ROOT
from seg_samples import SCENES

from qd4v_core.models.loading import load_ensemble
from qd4v_core.parallel.processes import Processes
from qd4v_core.setting_files import read_settings
from qd4v_pretrain.augment.transforms import read_transforms
from qd4v_pretrain.data.folders import ImageFiles
from qd4v_pretrain.measure.gauge import Gauge
from qd4v_pretrain.train.engine import Trainer
from qd4v_pretrain.train.preparation import branch_backbone
from qd4v_pretrain.train.recipe import Recipe
from qd4v_tools.scenes import write_scenes
from qd4v_tools.train_seg import train_seg

BACKBONE = "resnet18.a1_in1k"


def real(name, *values):
    absent = pytest.mark.skipif(not (REAL_DATA / name).is_dir(), reason=f"no {name} in {REAL_DATA}")
    return pytest.param(name, *values, marks=absent)


@pytest.mark.parametrize(("data", "most"), [real("imagenet-mini", 0.8), ("generated", 0.92)])
def test_mocos_loss_falls_and_its_momentum_encoders_follow(data, most, tmp_path):
    if data == "generated":
        write_scenes(tmp_path, {"train": 96}, (128, 96))
        paths = sorted(tmp_path.glob("images/train/*"))
    else:
        paths = sorted((REAL_DATA / data).glob("train/*/*"))[::18]
    options = {"members": 1, "steps": 10, "warmup": 0, "batch_size": 16, "size": 32}
    options |= {"optimiser": "sgd", "moco_queue": 64, "moco_momentum": 0.8, "diversity": "none"}
    recipe = read_settings(Recipe, ROOT / "configs" / "pretrain" / "moco_resnet50.yaml", options)
    torch.manual_seed(0)
    ensemble = branch_backbone(load_ensemble(BACKBONE), recipe)
    trainer = Trainer(ensemble, ImageFiles(paths), recipe, Processes(torch.device("cpu")))
    start = copy.deepcopy(trainer.contrast.encoders)
    quality = [record["quality"] for record in trainer.run()]
    assert mean(quality[-4:]) < most * mean(quality[:4])

    def distance(encoders):
        pairs = zip(encoders.parameters(), trainer.members.parameters(), strict=True)
        return torch.stack([(a - b).norm() for a, b in pairs]).norm()

    assert 0 < distance(trainer.contrast.encoders) < 0.7 * distance(start)


@pytest.mark.slow
def test_the_default_recipes_members_part_on_images_that_they_never_saw(tmp_path):
    write_scenes(tmp_path, {"train": 96, "val": 24}, (96, 96))
    seen, unseen = (ImageFiles(sorted(tmp_path.glob(f"images/{x}/*"))) for x in ("train", "val"))
    recipe, cpu = Recipe(steps=36, batch_size=8, size=64), torch.device("cpu")
    ensemble = branch_backbone(load_ensemble(BACKBONE), recipe)
    list(Trainer(ensemble, seen, recipe, Processes(cpu)).run())
    found = Gauge(ensemble, 64, cpu).invariance(unseen, read_transforms(recipe.transforms), 24)
    members = torch.tensor(found["centred"][:-1])
    apart = members.amax(dim=0) - members.amin(dim=0) > 0.1
    assert apart.sum() >= 3
    assert len(members[:, apart].argmin(dim=0).unique()) >= 2
    assert min(found["similarity"]) > 0.7


@pytest.mark.parametrize(
    ("data", "published_floor", "default_floor"), [real("camvid", 26, 40), ("generated", 43, 68)]
)
def test_the_default_head_clearly_beats_the_published_one(
    data, published_floor, default_floor, tmp_path
):
    root, options = tmp_path / "data", {"train_cfg.max_locations": 3000}
    if data == "generated":
        write_scenes(root, {"train": 12, "val": 6}, (128, 96))
        options |= SCENES
    else:
        for split in ("train", "trainannot", "val", "valannot"):
            (root / split).mkdir(parents=True)
            for path in sorted((REAL_DATA / data / split).iterdir())[::24]:
                how = Image.Resampling.NEAREST if "annot" in split else Image.Resampling.BILINEAR
                Image.open(path).resize((288, 216), how).save(root / split / path.name)
    flags = {"data": root, "backbone": BACKBONE, "cfg_options": options}
    default, published = (
        train_seg(f"{name}.py", work_dir=tmp_path / name, **flags)["fused"]
        for name in ("camvid_qd", "camvid_qd_published")
    )
    assert published > published_floor
    assert default > max(default_floor, published + 8)
