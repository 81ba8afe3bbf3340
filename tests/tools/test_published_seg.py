"""The Cityscapes and ADE20k configs, on generated trees in those data sets' own layouts."""

import numpy as np
import pytest
from samples import slow, tiny_ensemble, write_values
from seg_samples import metrics_of

from qd4v_dense.seg.store import load_segmenter
from qd4v_pretrain.checkpoint import save_ensemble
from qd4v_tools.cli import main
from qd4v_tools.scenes import draw_scene
from qd4v_tools.train_seg import train_seg

# The values of sky, grass, road, house, tree and ball, of which the last is ignored.
SHOWN = {
    "cityscapes": ([23, 22, 7, 11, 21, 3], ["road", "building", "vegetation", "terrain", "sky"]),
    "ade20k": ([3, 10, 7, 2, 150, 0], ["building", "sky", "road", "grass", "flag"]),
}


def write_tree(root, name):
    for index, split in enumerate(["train"] * 3 + ["val", "test"]):
        picture, mask, _ = draw_scene((64, 64), index)
        values = np.array(SHOWN[name][0])[np.asarray(mask)]
        values[0, :6] = SHOWN[name][0]
        if name == "cityscapes":
            stem = f"{split}/town/town_{index:06}_000019"
            write_values(root / f"leftImg8bit/{stem}_leftImg8bit.png", picture)
            write_values(root / f"gtFine/{stem}_gtFine_labelIds.png", values)
            write_values(root / f"gtFine/{stem}_gtFine_instanceIds.png", mask)
            write_values(root / f"gtFine/{stem}_gtFine_color.png", picture)
            (root / f"gtFine/{stem}_gtFine_polygons.json").write_text("{}")
        elif split != "test":
            stem = f"{'training' if split == 'train' else 'validation'}/ADE_{split}_{index:08}"
            write_values(root / f"images/{stem}.jpg", picture)
            write_values(root / f"annotations/{stem}.png", values)
    return root


@pytest.fixture(scope="module")
def convnext(tmp_path_factory):
    path = tmp_path_factory.mktemp("convnext") / "ensemble.safetensors"
    save_ensemble(tiny_ensemble(2, "test_convnext"), path)
    return path


# A config and its ConvNeXt twin differ in a name, so they take turns.
@pytest.mark.parametrize(
    ("name", "kind", "family"),
    [
        ("cityscapes", "", ""),
        slow("cityscapes", "_finetune", "_convnext"),
        slow("cityscapes", "_fast", ""),
        slow("ade20k", "", "_convnext"),
        ("ade20k", "_finetune", ""),
        ("ade20k", "_fast", "_convnext"),
    ],
)
def test_it_trains_resumes_and_evaluates(backbone, convnext, tmp_path, name, kind, family):
    data, run = write_tree(tmp_path / "data", name), tmp_path / "run"
    command = ["train-seg", f"configs/{name}_qd{kind}{family}.py", "--data", data]
    command += ["--backbone", convnext if family else backbone, "--work-dir", run, "--cfg-options"]
    loaders = ("train_dataloader", "val_dataloader", "test_dataloader")
    command += [f"{loader}.num_workers=0" for loader in loaders]
    if name == "ade20k":  # 150 classes at full size are slow on a CPU
        command += [
            f"{loader}.dataset.pipeline.1.scale=(256,64)" for loader in loaders[kind != "_fast" :]
        ]
    if kind == "_fast":
        assert main([*map(str, command)]) == 0
    else:
        command += ["train_dataloader.batch_size=2", "model.data_preprocessor.size=(64,64)"]
        steps = "train_dataloader.dataset.pipeline"
        command += [f"{steps}.2.scale=(128,64)", f"{steps}.3.crop_size=(64,64)"]
        assert main([*map(str, command), "train_cfg.max_iters=2"]) == 0
        assert main([*map(str, command), "train_cfg.max_iters=3", "--resume"]) == 0
        assert "Resuming after iteration 2" in (run / "log.txt").read_text()
        assert metrics_of(run)["fit"]["iterations"] == 3

    metrics = metrics_of(run)
    assert (metrics["split"], len(metrics["classes"])) == ("val", 150 if name == "ade20k" else 19)
    assert metrics["pictures"] == {"fit": 2, "held_out": 1, "report": 1}
    assert [x for x in metrics["classes"] if x not in metrics["absent_classes"]] == SHOWN[name][1]
    assert (metrics["baseline"] is None) == metrics["fit"]["fine_tuned"] == (kind == "_finetune")
    assert main(["evaluate", str(run)]) == 0
    assert metrics_of(run) == metrics
    assert load_segmenter(run).model.backbone.spec.architecture.endswith(family or "resnet")


@pytest.mark.parametrize("name", SHOWN)
def test_it_is_recognised_with_no_config(backbone, tmp_path, name):
    data = write_tree(tmp_path / "data", name)
    metrics = train_seg(data=data, backbone=backbone, work_dir=tmp_path / "run")
    assert (metrics["split"], len(metrics["classes"])) == ("val", 150 if name == "ade20k" else 19)
    assert [x for x in metrics["classes"] if x not in metrics["absent_classes"]] == SHOWN[name][1]


@pytest.mark.parametrize(
    ("name", "place", "layout"),
    [
        ("cityscapes", "data/cityscapes", "gtFine/train/**/*_gtFine_labelIds"),
        ("ade20k", "data/ade/ADEChallengeData2016", "images/training beside annotations/training"),
    ],
)
def test_without_the_data_it_says_where_it_looked_and_for_what(
    tmp_path, monkeypatch, refused, name, place, layout
):
    monkeypatch.chdir(tmp_path)
    message = refused("train-seg", f"configs/{name}_qd.py")
    assert f"{tmp_path / place} does not exist" in message
    assert layout in message
    assert list(tmp_path.iterdir()) == []
