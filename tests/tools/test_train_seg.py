import subprocess
import sys

import numpy as np
import pytest
import torch
from forms import NAMES, write_coco, write_masks
from PIL import Image
from samples import DEVICES, ROOT, assert_same_state, contents, write_values
from seg_samples import SCENES, WHOLE_SCENES, metrics_of, state_of

from qd4v_core.errors import InputError
from qd4v_dense.pixels.fusion import JOINT_METHODS
from qd4v_dense.pixels.task import segmentation
from qd4v_dense.pixels.task.store import load_segmenter
from qd4v_dense.seg.backbone import QDBackbone
from qd4v_tools.cli import main
from qd4v_tools.evaluate import evaluate
from qd4v_tools.predict import predict
from qd4v_tools.scenes import CLASSES, draw_scene
from qd4v_tools.train_seg import train_seg


def rewrite_masks(folder, change):
    for path in folder.rglob("*.png"):
        with Image.open(path) as image:
            values = np.asarray(image)
        write_values(path, change(values))


def test_a_run_holds_what_the_contract_says(seg_run):
    metrics = metrics_of(seg_run)
    head = {key: metrics[key] for key in ("format", "task", "split", "metric")}
    assert head == {"format": 2, "task": "segmentation", "split": "test", "metric": "mIoU"}
    assert metrics["classes"] == list(CLASSES)
    assert (len(metrics["members"]), len(metrics["weights"])) == (2, 3)
    assert sum(metrics["weights"]) == pytest.approx(1)
    assert min(metrics["fused"], metrics["baseline"], *metrics["members"]) > 45
    report = (seg_run / "report.html").read_text()
    assert f"{metrics['fused']:.1f} mIoU" in report
    assert report.count('src="data:image/jpeg') == report.count("src=") - 1 == 20
    assert "QDSolverLoop" in (seg_run / "config.py").read_text()
    assert "Kept" in (seg_run / "log.txt").read_text()


@pytest.mark.lengthy
def test_the_script_is_the_command_and_is_quiet(scenes, backbone, seg_run, tmp_path):
    flags = ["--data", scenes, "--backbone", backbone, "--work-dir", "run", "--device", "cpu"]
    command = [sys.executable, ROOT / "tools" / "train_seg.py", "configs/folder_qd.py", *flags]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert len(result.stdout.splitlines()) < 22 + len(CLASSES)
    assert "Warning" not in result.stderr
    assert result.stdout.endswith("Report: run/report.html\n")
    assert metrics_of(tmp_path / "run")["fused"] == pytest.approx(
        metrics_of(seg_run)["fused"], abs=0.05
    )


def test_the_solver_runs_the_trunk_once_for_each_image(scenes, backbone, tmp_path, monkeypatch):
    monkeypatch.setattr("qd4v_core.pipeline.training.write_results", lambda *_: {})
    monkeypatch.setenv("QD4V_CACHE_GB", "0")
    calls = []
    with torch.nn.modules.module.register_module_forward_hook(
        lambda module, *_: calls.append(1) if getattr(module, "in_channels", 0) == 3 else None
    ):
        train_seg("folder_qd.py", data=scenes, backbone=backbone, work_dir=tmp_path, device="cpu")
    assert len(calls) == 16 + 5 + 5 + 1  # and a dry run


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("config", ["folder_qd.py", "folder_qd_sgd.py"])
def test_both_ways_to_fit_give_one_kind_of_checkpoint_and_move_nothing_frozen(
    scenes, backbone, seg_run, tmp_path, config, device
):
    options = {"train_cfg.max_iters": 100, **WHOLE_SCENES} if "sgd" in config else {}
    metrics = train_seg(
        config,
        data=scenes,
        backbone=backbone,
        work_dir=tmp_path,
        cfg_options=options,
        device=device,
    )
    model = load_segmenter(tmp_path).model
    assert_same_state(model.backbone.state_dict(), QDBackbone(str(backbone)).state_dict())
    kinds = [{k: (v.shape, v.dtype) for k, v in state_of(r).items()} for r in (tmp_path, seg_run)]
    assert kinds[0] == kinds[1]
    assert metrics["fused"] > 40
    assert len(set(metrics["weights"])) > 1


def test_the_published_head_reads_the_last_stage_and_fuses_the_members(scenes, backbone, tmp_path):
    metrics = train_seg(
        "camvid_qd_published.py",
        data=scenes,
        backbone=backbone,
        work_dir=tmp_path,
        cfg_options=SCENES,
    )
    assert load_segmenter(tmp_path).model.decoders[0].layers.channels == [96]
    assert (metrics["weights"][-1], metrics["fit"]["balance"]) == (0, 0)


@pytest.mark.parametrize("method", ["equal", *JOINT_METHODS])
def test_a_rival_decoder_changes_the_fusion_but_not_the_outputs(
    scenes, backbone, seg_run, tmp_path, method, refused
):
    usual = metrics_of(seg_run)
    options = {"model.fusion.method": method, "model.fusion.balance": usual["fit"]["balance"]}
    flags = {"data": scenes, "backbone": backbone, "device": "cpu"}
    metrics = train_seg("folder_qd.py", work_dir=tmp_path, cfg_options=options, **flags)
    assert metrics["members"] == pytest.approx(usual["members"], abs=0.01)
    assert metrics["weights"] == pytest.approx([1 / 3] * 3)
    assert usual["fused"] != metrics["fused"] > 0.9 * usual["fused"]
    assert evaluate(tmp_path, device="cpu") == metrics
    if method != "equal":
        assert "none can be" in refused(
            "prune", tmp_path, "--keep", 1, "--work-dir", tmp_path / "p"
        )


def test_one_output_alone_scores_what_it_scores_in_the_ensemble(
    scenes, backbone, seg_run, tmp_path
):
    options = {"model.backbone.branches": "baseline"}
    options["model.fusion.balance"] = metrics_of(seg_run)["fit"]["balance"]
    metrics = train_seg(
        "folder_qd.py", data=scenes, backbone=backbone, work_dir=tmp_path, cfg_options=options
    )
    assert (metrics["members"], metrics["weights"]) == ([], [1])
    assert metrics["fused"] == pytest.approx(metrics["baseline"], abs=1e-3)
    assert metrics["baseline"] == pytest.approx(metrics_of(seg_run)["baseline"], abs=0.3)


def test_the_reported_labels_change_nothing_that_is_fitted(own_scenes, backbone, seg_run, tmp_path):
    rewrite_masks(own_scenes / "masks" / "test", lambda values: (values + 1) % 6)
    metrics = train_seg(
        "folder_qd.py", data=own_scenes, backbone=backbone, work_dir=tmp_path / "r", device="cpu"
    )
    assert metrics["fused"] < 15
    assert_same_state(state_of(tmp_path / "r"), state_of(seg_run))


def test_colours_give_the_same_result_and_are_mapped_back(own_scenes, backbone, seg_run, tmp_path):
    colours = np.array([[0, 0, 0], [9, 9, 9], *([40 * i, 0, 255] for i in range(4))], np.uint8)
    rewrite_masks(own_scenes / "masks", lambda values: colours[values])
    table = [f"{name},{r},{g},{b}" for name, (r, g, b) in zip(CLASSES, colours, strict=True)]
    (tmp_path / "table.csv").write_text("\n".join(table))
    flags = {"data": own_scenes, "backbone": backbone, "device": "cpu"}
    metrics = train_seg(
        "folder_qd.py", work_dir=tmp_path / "run", classes=tmp_path / "table.csv", **flags
    )
    assert metrics["scores"] == metrics_of(seg_run)["scores"]
    assert metrics["mask_values"][1:3] == ["#090909", "#0000ff"]

    image = next((own_scenes / "images" / "test").iterdir())
    (mask,) = predict(tmp_path / "run", image, out=tmp_path / "out", map_back=True)
    with Image.open(mask) as ours, Image.open(tmp_path / "out/mapped_back" / mask.name) as theirs:
        assert np.array_equal(colours[np.asarray(ours)], theirs)

    rewrite_masks(own_scenes / "masks", lambda x: np.where(x[..., :1] == 120, [1, 2, 3], x))
    with pytest.raises(InputError, match=r"#010203.*--ignore-index"):
        evaluate(tmp_path / "run")
    other = evaluate(tmp_path / "run", ignore_index="#010203")
    assert (other["absent_classes"], other["scores"]["fused"]["IoU"][5]) == (["ball"], None)


def test_masks_of_0_and_255_are_two_classes(own_scenes, backbone, tmp_path, capsys):
    rewrite_masks(own_scenes / "masks", lambda values: np.where(values == 0, 0, 255))
    (own_scenes / "classes.txt").write_text("<script>sky</script>\nground\n")
    flags = ["--data", own_scenes, "--backbone", backbone, "--work-dir", tmp_path / "run"]
    assert main(["train-seg", "folder_qd.py", *map(str, flags), "--max-side", "64"]) == 0
    assert metrics_of(tmp_path / "run")["fused"] > 80
    for text in (capsys.readouterr().out, (tmp_path / "run" / "log.txt").read_text()):
        assert "the mask values 0, 255" in text
        assert "is seen at 64" in text
    report = (tmp_path / "run" / "report.html").read_text()
    assert "<script>" not in report
    assert "&lt;script&gt;sky" in report


def test_polygons_train_as_their_masks_do(backbone, tmp_path):
    flags = {"backbone": backbone, "device": "cpu", "cfg_options": {"train_cfg.l2": 0.01}}
    painted = train_seg(
        "folder_qd.py", data=write_coco(tmp_path / "coco"), work_dir=tmp_path / "a", **flags
    )
    drawn = train_seg(
        "folder_qd.py", data=write_masks(tmp_path / "masks"), work_dir=tmp_path / "b", **flags
    )
    assert (painted["classes"], painted["scores"]) == (NAMES, drawn["scores"])
    assert evaluate(tmp_path / "a", device="cpu") == painted
    assert (
        evaluate(tmp_path / "a", data=tmp_path / "masks", device="cpu")["fused"] == drawn["fused"]
    )


def test_unsplit_images_of_mixed_sizes_work(backbone, tmp_path):
    for kind in ("images", "masks"):
        (tmp_path / kind).mkdir()
    for index, size in enumerate([(1300, 60), (9, 7), *[(64 + i, 48) for i in range(10)]]):
        for kind, image in zip(("images", "masks"), draw_scene(size, index)[:2], strict=True):
            image.save(tmp_path / kind / f"{index}.png")
    (tmp_path / "classes.txt").write_text("\n".join(CLASSES))
    options = {"train_dataloader.batch_size": 3, "train_cfg.max_locations": 500}
    metrics = train_seg(
        "folder_qd.py",
        data=tmp_path,
        backbone=backbone,
        work_dir=tmp_path / "run",
        cfg_options=options,
    )
    assert (metrics["split"], metrics["images"]["report"]) == ("cross-validation", 12)
    assert evaluate(tmp_path / "run") == metrics


def test_a_mistake_leaves_the_earlier_run_alone(own_scenes, backbone, own_run, tmp_path, refused):
    cut = tmp_path / "cut.safetensors"
    cut.write_bytes(backbone.read_bytes()[:-9])
    before = contents(own_run)
    inputs = ["--data", own_scenes, "--backbone", backbone, "--work-dir", own_run]
    command = ["train-seg", "folder_qd.py", *inputs]
    assert "already holds a run" in refused(*command)
    assert "the seed was 0" in refused(*command, "--resume", "--seed", 1)
    for flags, cause in [
        (["--data", tmp_path / "nowhere"], "nowhere does not exist"),
        (["--data", backbone.parent], "images/ beside masks/"),
        (["--backbone", "resnet19"], "Did you mean"),
        (["--backbone", cut], "cut off"),
        (["--backbone", own_run / "model.safetensors"], "is an input"),
        (["--cfg-options", "train_cfg.memory_gb=1"], "Raise it"),
        (["--cfg-options", "train_cfg.l2=strong"], "train_cfg.l2"),
        (["--cfg-options", "model.decode_head.in_index=[1,2]"], "ending with 3"),
        (["--cfg-options", "model.decode_head.in_index=[1,2"], "in_index"),
        (["--cfg-options", "optim_wrapper.optimizer.type=Nope"], "optim_wrapper cannot be built"),
        (["--cfg-options", "train_dataloader.sampler.type=InfiniteSampler"], "DefaultSampler"),
        (["--cfg-options", "val_dataloader.num_workers=many"], "num_workers"),
        (["--cfg-options", "train_dataloader.batch_size=0"], "batch_size"),
        (
            ["--cfg-options", "val_dataloader.dataset.pipeline.0.type=QDLoadPicture"],
            "'QDLoadImage'",
        ),
        (["--cfg-options", "dataset.classes=5"], "dataset.classes"),
        (["--cfg-options", "dataset.splits=5"], "dataset.splits"),
        (["--load-from", "nothing.pth"], "nothing.pth is not a folder"),
        (["--load-from", own_run], "is an input"),
        (["--launcher", "pytorch"], "torchrun"),
        (["--cfg-options", "model.backbone.frozen_stages=2"], "fine-tuning needs SGD"),
        (["--cfg-options", "model.test_cfg.mode=slide"], "crop_size"),
        (["--cfg-options", "model.fusion.method=vote"], "averaged_features"),
        (["--cfg-options", "dataset.classes=cityscape"], "cityscapes"),
        (["--seed", "-1"], "seed"),
        (["--device", "gpu"], "not a device"),
    ]:
        assert cause in refused(*command, "--overwrite", *flags)
    for config, cause in [
        ("nothing.py", "nothing.py does not exist"),
        ("configs/cityscapes_qd.py", "beside gtFine/train/**/*_gtFine_labelIds"),
    ]:
        assert cause in refused("train-seg", config, *inputs, "--overwrite")
    (own_scenes / "images" / "test" / "scene_0025.jpg").write_bytes(b"")
    write_values(own_scenes / "masks" / "train" / "scene_0000.png", [[0]])
    message = refused(*command, "--overwrite")
    assert "scene_0025.jpg" in message
    assert "scene_0000.png" in message
    assert contents(own_run) == before


def test_a_large_data_set_has_its_config_tried_first_and_gives_the_same_run(
    scenes, backbone, seg_run, tmp_path, monkeypatch
):
    monkeypatch.setattr(segmentation, "_SLOW_TO_CHECK", 0)
    train_seg("folder_qd.py", data=scenes, backbone=backbone, work_dir=tmp_path, device="cpu")
    assert_same_state(state_of(tmp_path), state_of(seg_run))


@pytest.mark.parametrize(
    ("head", "first_fault"),
    [
        ({"type": "NoSuchHead"}, "NoSuchHead"),
        ({"type": "FCNHead", "channels": 8, "out_channels": len(CLASSES)}, "broken.png"),
        ({"type": "FCNHead", "channels": 8, "out_channels": 1}, "broken.png"),
    ],
)
def test_on_a_large_data_set_only_a_wrong_config_is_refused_before_the_masks_are_read(
    own_scenes, backbone, tmp_path, monkeypatch, head, first_fault
):
    monkeypatch.setattr(segmentation, "_SLOW_TO_CHECK", 0)
    for kind in ("images", "masks"):
        (own_scenes / kind / "train" / "broken.png").write_text("no image")
    head = {"_delete_": True, "in_channels": 96, "in_index": 3, **head}
    with pytest.raises(InputError, match=first_fault):
        train_seg(
            "folder_qd_sgd.py",
            data=own_scenes,
            backbone=backbone,
            work_dir=tmp_path / "run",
            cfg_options={"model.decode_head": head},
        )


def test_resuming_a_finished_run_only_scores_it(scenes, backbone, seg_run, own_run):
    metrics = train_seg(
        "folder_qd.py", data=scenes, backbone=backbone, work_dir=own_run, device="cpu", resume=True
    )
    assert "fitted already" in (own_run / "log.txt").read_text()
    assert metrics["fused"] == metrics_of(seg_run)["fused"]
    assert_same_state(state_of(own_run), state_of(seg_run))


@pytest.mark.slow
def test_values_to_ignore_are_read_from_the_flag(scenes, backbone, tmp_path):
    flags = ["--data", scenes, "--backbone", backbone, "--work-dir", tmp_path, "--device", "cpu"]
    assert main(["train-seg", "folder_qd.py", *map(str, flags), "--ignore-index", "254,255"]) == 0
    assert list(load_segmenter(tmp_path).labels.ignore_index) == [254, 255]
