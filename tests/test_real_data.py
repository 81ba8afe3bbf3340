import copy
from statistics import mean

import pytest
import torch
from samples import REAL_DATA, ROOT

from qd4v_dense.boxes.data import check_boxes, read_boxes
from qd4v_pretrain.checkpoint import load_ensemble
from qd4v_pretrain.engine import Trainer
from qd4v_pretrain.folders import Pictures, read_folder
from qd4v_pretrain.preparation import branch_backbone
from qd4v_pretrain.processes import Processes
from qd4v_pretrain.recipe import Recipe
from qd4v_pretrain.setting_files import read_settings
from qd4v_tools.readout.sources import Source
from qd4v_tools.train_seg import train_seg

pytestmark = pytest.mark.skipif(not REAL_DATA.is_dir(), reason=f"no data sets in {REAL_DATA}")


def test_imagenet_labels_follow_the_class_list_though_val_lacks_folders():
    folder = read_folder(REAL_DATA / "imagenet-mini", 1000)
    assert (len(folder.train.paths), len(folder.report.paths)) == (1750, 430)
    pairs = zip(folder.report.paths, folder.report.labels, strict=True)
    assert all(folder.classes[label] == path.parent.name for path, label in pairs)


def test_bccd_keeps_every_box_but_its_two_points():
    data = read_boxes(REAL_DATA / "bccd")
    splits = check_boxes(data.splits, data.class_names()).truths
    assert (data.class_names(), data.rule) == (["Platelets", "RBC", "WBC"], "coco")
    assert [len(truths) for truths in splits.values()] == [205, 87, 72]
    assert sum(len(x.classes) for truths in splits.values() for x in truths) == 4888 - 2


def test_leeds_has_its_known_number_of_hidden_joints_and_imagenet_is_read_as_folders():
    leeds = Source(REAL_DATA / "lspet").read()
    assert [len(leeds.rows(split)) for split in ("train", "val", "test")] == [600, 150, 250]
    assert torch.tensor(leeds.targets).isnan().sum() == 2 * 1713
    assert len(Source(REAL_DATA / "imagenet-mini").read().names) == 1000


@pytest.mark.slow
def test_mocos_loss_falls_on_real_pictures_and_its_momentum_encoders_follow():
    options = {"members": 2, "steps": 24, "batch_size": 8, "size": 64, "transforms_per_step": 1}
    options |= {"optimiser": "sgd", "moco_queue": 128, "moco_momentum": 0.9}
    recipe = read_settings(Recipe, ROOT / "configs" / "pretrain" / "moco_resnet50.yaml", options)
    torch.manual_seed(0)
    ensemble = branch_backbone(load_ensemble("resnet18.a1_in1k"), recipe)
    pictures = Pictures(read_folder(REAL_DATA / "imagenet-mini", 0).train.paths[::6])
    trainer = Trainer(ensemble, pictures, recipe, Processes(torch.device("cpu")))
    start = copy.deepcopy(trainer.contrast.encoders)
    quality = [record["quality"] for record in trainer.run()]
    assert mean(quality[-6:]) < 0.85 * mean(quality[:6])

    def distance(encoders):
        pairs = zip(encoders.parameters(), trainer.members.parameters(), strict=True)
        return torch.stack([(a - b).norm() for a, b in pairs]).norm()

    assert 0 < distance(trainer.contrast.encoders) < 0.7 * distance(start)


@pytest.mark.slow
def test_on_part_of_camvid_the_default_head_clearly_beats_the_published_one(tmp_path):
    for split in ("train", "trainannot", "val", "valannot"):
        (tmp_path / split).mkdir()
        for path in sorted((REAL_DATA / "camvid" / split).iterdir())[::14]:
            (tmp_path / split / path.name).symlink_to(path)
    options = {"train_cfg.max_cells": 15_000}
    flags = {"data": tmp_path, "backbone": "resnet18.a1_in1k", "cfg_options": options}
    default, published = (
        train_seg(f"{name}.py", work_dir=tmp_path / name, **flags)["fused"]
        for name in ("camvid_qd", "camvid_qd_published")
    )
    assert published > 33
    assert default > published + 8
