"""The Cityscapes and ADE20k configs, on generated trees in those data sets' own layouts."""

import pytest
from mmseg.utils import get_palette
from published.ade20k import write_ade20k
from published.cityscapes import write_cityscapes
from samples import slow, tiny_ensemble
from seg_samples import metrics_of

from qd4v_core.models.loading import save_ensemble
from qd4v_dense.pixels.task.store import load_segmenter
from qd4v_tools import train_seg
from qd4v_tools.cli import main


def write_tree(parent, name):
    if name == "ade20k":
        return write_ade20k(parent, (3, 1), release_test=True)
    return write_cityscapes(parent, (3, 1, 1), train_ids=True, coarse=True)


def shown(metrics):
    return tuple(name for name in metrics["classes"] if name not in metrics["absent_classes"])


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
        slow("ade20k", "_finetune", ""),
        ("ade20k", "_fast", "_convnext"),
    ],
)
def test_it_trains_resumes_and_evaluates(backbone, convnext, tmp_path, name, kind, family):
    tree, run = write_tree(tmp_path / "data", name), tmp_path / "run"
    command = [f"configs/{name}_qd{kind}{family}.py", "--data", tree.root]
    command += ["--backbone", convnext if family else backbone, "--work-dir", run, "--cfg-options"]
    loaders = ("train_dataloader", "val_dataloader", "test_dataloader")
    command += [f"{loader}.num_workers=0" for loader in loaders]
    if name == "ade20k":  # 150 classes at full size are slow on a CPU
        command += [
            f"{loader}.dataset.pipeline.1.scale=(256,64)" for loader in loaders[kind != "_fast" :]
        ]
    if kind == "_fast":
        assert train_seg.main([*map(str, command)]) == 0
    else:
        command += ["train_dataloader.batch_size=2", "model.data_preprocessor.size=(64,64)"]
        steps = "train_dataloader.dataset.pipeline"
        command += [f"{steps}.2.scale=(128,64)", f"{steps}.3.crop_size=(64,64)"]
        assert train_seg.main([*map(str, command), "train_cfg.max_iters=2"]) == 0
        assert train_seg.main([*map(str, command), "train_cfg.max_iters=3", "--resume"]) == 0
        assert "Resuming after iteration 2" in (run / "log.txt").read_text()
        assert metrics_of(run)["fit"]["iterations"] == 3

    metrics = metrics_of(run)
    assert (metrics["split"], len(metrics["classes"])) == ("val", 150 if name == "ade20k" else 19)
    assert metrics["images"] == {"fit": 2, "held_out": 1, "report": 1}
    assert shown(metrics) == tree.shown
    assert (metrics["baseline"] is None) == metrics["fit"]["fine_tuned"] == (kind == "_finetune")
    assert (run / "report.html").is_file()
    assert main(["evaluate", str(run)]) == 0
    assert metrics_of(run) == metrics
    assert load_segmenter(run).model.backbone.spec.architecture.endswith(family or "resnet")


@pytest.mark.parametrize("name", ["cityscapes", "ade20k"])
def test_it_is_recognised_with_no_config_of_its_own(backbone, tmp_path, name):
    tree = write_tree(tmp_path / "data", name)
    metrics = train_seg.train_seg(
        "folder_qd.py", data=tree.root, backbone=backbone, work_dir=tmp_path / "run"
    )
    assert (metrics["split"], len(metrics["classes"])) == ("val", 150 if name == "ade20k" else 19)
    assert shown(metrics) == tree.shown
    assert metrics["images"] == {"fit": 2, "held_out": 1, "report": 1}
    if name == "ade20k":
        palette = load_segmenter(tmp_path / "run").labels.palette
        assert list(map(list, palette)) == get_palette("ade20k")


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
