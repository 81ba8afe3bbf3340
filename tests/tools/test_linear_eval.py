import csv
import json
import os
import shutil
import subprocess
import sys

import numpy as np
import pytest
import torch
from readout_samples import COLOURS, write_colours, write_dots
from samples import DEVICES, assert_same_state, contents, slow, tiny_ensemble, write_image
from torch.nn import functional as F
from torchvision import transforms as T

from qd4v_core.errors import InputError
from qd4v_core.models.branched import BranchedExtractor
from qd4v_core.models.loading import save_ensemble
from qd4v_core.pipeline.storing import load_model
from qd4v_core.storage.tensor_files import read_tensors
from qd4v_tools.cli import main
from qd4v_tools.evaluate import evaluate
from qd4v_tools.few_shot import few_shot
from qd4v_tools.linear_eval import linear_eval
from qd4v_tools.predict import predict
from qd4v_tools.readout.data.dataset import ImageRef
from qd4v_tools.readout.data.views import View
from qd4v_tools.readout.features import POOLED, Part, extract
from qd4v_tools.readout.task import Readouts


@pytest.fixture
def colours(tmp_path):
    return write_colours(tmp_path / "colours")


@pytest.fixture(scope="module")
def dots(tmp_path_factory):
    return write_dots(tmp_path_factory.mktemp("dots"))


@pytest.fixture
def fit(colours, backbone, tmp_path):
    def run(config=None, name="run", **flags):
        flags = {"data": colours, "backbone": backbone, "device": "cpu", **flags}
        return linear_eval(config, work_dir=tmp_path / name, overwrite=True, **flags)

    return run


def tensors_of(run):
    return read_tensors(run / "model.safetensors", "readout")[0]


def rows_of(path):
    return list(csv.reader(path.read_text().splitlines()))


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", ["test_resnet", "test_convnext"])
def test_features_are_the_ensembles_own_and_metta_is_their_mean(tmp_path, name, device):
    ensemble, view = tiny_ensemble(2, name), View(64, "centre", 3)
    images = [ImageRef.of(write_image(tmp_path / f"{i}.png", (90, 70), i)) for i in range(5)]
    found = extract(
        BranchedExtractor(ensemble), images, view, [POOLED, Part(2, 2)], torch.device(device)
    )
    literal = T.Compose(
        [T.Resize(64, T.InterpolationMode.BICUBIC), T.CenterCrop(64), T.PILToTensor()]
    )
    close = {"atol": 1e-4 if device == "cpu" else 0.02, "rtol": 1e-3}
    for index, image in enumerate(images):
        views = view(image.read())
        assert torch.equal(views[0], literal(image.read()))
        inputs = ensemble.normalise(views / 255)
        trunk = F.adaptive_avg_pool2d(ensemble.trunk(inputs)[2], 2).flatten(1).mean(dim=0)
        torch.testing.assert_close(
            found[POOLED][:, index], ensemble.embed(inputs).mean(dim=1), **close
        )
        torch.testing.assert_close(found[Part(2, 2)][0, index], trunk, **close)


@pytest.mark.parametrize("device", DEVICES)
def test_a_run_holds_what_the_contract_says_and_predicts_when_moved(fit, colours, tmp_path, device):
    metrics = fit(device=device)
    head = {key: metrics[key] for key in ("format", "task", "split", "metric", "classes", "fused")}
    expected = {"format": 2, "task": "classification", "split": "test", "metric": "top1"}
    assert head == {**expected, "classes": sorted(COLOURS), "fused": 100}
    assert (len(metrics["members"]), sum(metrics["weights"])) == (2, pytest.approx(1))
    assert len(metrics["fit"]["tried"]) == 6
    assert "<b>green" not in (report := (tmp_path / "run" / "report.html").read_text())
    assert "&lt;b&gt;green" in report

    moved = (tmp_path / "run").rename(tmp_path / "moved")
    assert evaluate(moved, device=device) == metrics
    for _ in range(2):
        header, *rows = rows_of(predict(moved, colours / "test", out=tmp_path, device=device)[0])
    assert (header, len(rows)) == (["file_name", "prediction", "probability"], 9)
    assert all(name.split("/")[0] == guess for name, guess, _ in rows)
    assert {row[1] for row in rows} == {"'=red", "<b>green", "blue"}
    assert fit(moved / "config.yaml", data=None, backbone=None, device=device) == metrics


@pytest.mark.parametrize(
    ("config", "method"), [(None, "probe"), ("published.yaml", "probe"), (None, "lp_ft")]
)
def test_the_reported_labels_change_nothing_that_is_fitted(fit, colours, tmp_path, config, method):
    flags = {"method": method, "cfg_options": {"epochs": 1, "cache": None}}
    right = fit(config, "right", **flags)
    (colours / "test/blue").rename(colours / "test/other")
    (colours / "test/=red").rename(colours / "test/blue")
    (colours / "test/other").rename(colours / "test/=red")
    wrong = fit(config, "wrong", **flags)
    assert wrong["fused"] < 40 < right["fused"]
    assert wrong["fit"] == right["fit"]
    assert_same_state(tensors_of(tmp_path / "right"), tensors_of(tmp_path / "wrong"))


def test_the_published_config_pools_the_last_stage_and_fuses_the_members(fit):
    metrics = fit("published.yaml", cfg_options={"size": 48})
    assert (metrics["fit"]["features"], metrics["weights"][-1]) == ("the last stage, pooled", 0)
    assert metrics["fit"]["fusion"] == "least_squares"


def test_features_are_kept_and_never_stale(fit, colours, tmp_path, caplog):
    def images_read(options=(), **flags):
        seen = []
        with torch.nn.modules.module.register_module_forward_hook(
            lambda module, x, _: (
                seen.append(len(x[0])) if getattr(module, "in_channels", 0) == 3 else None
            )
        ):
            fit(cfg_options={"cache": str(tmp_path / "cache"), **dict(options)}, **flags)
        return sum(seen) - 6  # the report times each of three branches twice

    assert (images_read(), images_read(seed=1), images_read({"grid": 2})) == (42, 0, 0)
    changed = colours / "val/blue/2.png"
    before = changed.stat()
    write_image(changed)
    os.utime(changed, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert images_read() == 1
    assert images_read({"size": 40}) == images_read({"view": "centre"}) == 42
    other = tiny_ensemble()
    next(other.members[1].parameters()).data[0] += 1e-3
    save_ensemble(other, tmp_path / "other.safetensors")
    assert images_read(backbone=tmp_path / "other.safetensors") == 42
    for path in (tmp_path / "cache").iterdir():
        path.write_bytes(path.read_bytes()[:-4] + b"\1\2\3\4")
    assert images_read() == 42
    assert images_read({"cache": str(changed)}) == 42
    assert caplog.text.count("not being kept") == 1


def test_rare_and_missing_classes_get_a_right_answer(fit, colours, caplog):
    write_colours(colours, {"train": 1, "test": 1}, {"white": (250, 250, 250)})
    write_colours(colours, {"test": 2}, {"black": (0, 0, 0)})
    shutil.rmtree(colours / "test/blue")
    shutil.rmtree(colours / "val/=red")
    metrics = fit()
    each = dict(zip(metrics["classes"], metrics["scores"]["fused"]["each"], strict=True))
    assert each == {"<b>green": 100, "=red": 100, "black": 0, "blue": None, "white": 100}
    assert metrics["scores"]["fused"]["mean_per_class"] == 75
    assert "no training image shows them: black" in caplog.text


def test_unsplit_images_are_scored_again_on_the_same_part(fit, colours, tmp_path):
    shuffled = fit(data=colours / "train", cfg_options={"split_by": "shuffle"})
    assert shuffled["images"] == {"fit": 14, "held_out": 5, "report": 5}
    metrics = fit(data=colours / "train", folds=0)
    assert sum(metrics["images"].values()) == 24
    assert evaluate(tmp_path / "run", device="cpu") == metrics
    assert evaluate(tmp_path / "run", data=colours / "val")["images"]["report"] == 9


def test_keypoints_are_read_from_a_grid_and_predicted_in_pixels(fit, dots, tmp_path):
    metrics = fit(data=dots, cfg_options={"size": 96})
    assert (metrics["metric"], metrics["fit"]["features"][-4:]) == ("R2", "grid")
    assert min(metrics["fused"], metrics["scores"]["fused"]["PCK"]) > 80
    header, *rows = rows_of(predict(tmp_path / "run", dots / "test", out=tmp_path, device="cpu")[0])
    assert header[2:4] == ["point 0 x", "point 0 y"]
    truth = json.loads((dots / "test.json").read_text())["annotations"]
    errors = [np.array(row[2:4], float) - truth[int(row[0][:-4])]["keypoints"][:2] for row in rows]
    assert np.abs(errors).mean() < 5


def test_a_target_that_never_varies_is_left_out_or_refused(
    fit, colours, backbone, tmp_path, refused
):
    names = sorted(path.relative_to(colours) for path in colours.rglob("*.png"))
    lines = [f"{x},{x.parts[0]},{COLOURS[x.parts[1]][0]},0.1" for x in names]
    (colours / "labels.csv").write_text("\n".join(["file,split,red,same", *lines]))
    metrics = fit()
    assert metrics["absent_classes"] == ["same"]
    assert metrics["fused"] > 80
    command = [
        "linear-eval",
        "--data",
        colours,
        "--backbone",
        backbone,
        "--work-dir",
        tmp_path / "b",
    ]
    assert "nothing to learn" in refused(*command, "--cfg-options", "targets=[same]")


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("method", ["probe", slow("finetune"), slow("lp_ft")])
def test_shifted_data_is_matched_by_name_and_answered_among_its_own_classes(
    fit, backbone, tmp_path, method, device
):
    # These "red" images are green with a little red, but green is not among the answers.
    shifted = {"=red": (110, 200, 30), "blue": (20, 60, 160), "unknown": (9, 9, 9)}
    other = write_colours(tmp_path / "dim", {"test": 12}, shifted, seed=1)
    options = {"epochs": 8, "lrs": [1e-3, 1e-2], "batch_size": 8}
    metrics = fit(shift=[other], method=method, cfg_options=options, device=device)
    assert metrics["shift"]["dim"]["images"] == 8
    assert metrics["fused"] > 60
    # So short a fine-tuning of a random network tells such colours apart only for some seeds.
    assert metrics["shift"]["dim"]["fused"] > (70 if method == "probe" else 40)
    assert (
        evaluate(tmp_path / "run", shift=other, device=device)["fused"]
        == metrics["shift"]["dim"]["fused"]
    )
    start, end = read_tensors(backbone, "ensemble")[0], tensors_of(tmp_path / "run")
    moved = {name for name in start if not torch.equal(start[name], end[f"ensemble.{name}"])}
    assert any(name.startswith("trunk") for name in moved) == (method != "probe")
    assert not any("running" in name for name in moved)


def test_lp_ft_starts_from_the_probe(fit, tmp_path):
    as_lp_ft = {"refit": False, "stages": "last", "grid": 1, "precision": "float32"}
    fit(name="probe", cfg_options=as_lp_ft)
    fit(name="tuned", method="lp_ft", cfg_options={"epochs": 1, "lrs": [1e-12]})
    probe, tuned = (tensors_of(tmp_path / name)["heads.own.weight"] for name in ("probe", "tuned"))
    torch.testing.assert_close(probe, tuned, atol=1e-5, rtol=1e-5)


def test_a_mistake_leaves_the_earlier_run_alone(fit, colours, dots, backbone, tmp_path, refused):
    fit()
    run, before = tmp_path / "run", contents(tmp_path / "run")
    command = ["linear-eval", "--data", colours, "--backbone", backbone, "--work-dir", run]
    assert "already holds a run" in refused(*command)
    for flags, cause in [
        (["--data", "cifar10"], "cifar10=DIR"),
        (["--data", colours / "train/blue"], "a folder for each class"),
        (["--data", write_colours(tmp_path / "one", colours={"x": (0, 0, 0)})], "all of one class"),
        (["--data", dots, "--method", "lp_ft"], "probe for keypoints"),
        (["--shift", dots], "same names"),
        (["--cfg-options", "gird=2"], "Did you mean 'grid'"),
        (["--cfg-options", "metric=PCK"], "top1 or mean_per_class"),
        (["--method", "tune"], "lp_ft"),
    ]:
        assert cause in refused(*command, "--overwrite", *flags)
    (colours / "test/blue/2.png").write_bytes(b"")
    assert "blue/2.png" in refused(*command, "--overwrite")
    assert "for segmenters" in refused("distill", run, "--work-dir", tmp_path / "student")
    (tmp_path / "predictions.csv").write_text("mine")
    assert "would be lost" in refused("predict", run, colours / "val", "--out", tmp_path)
    assert contents(run) == before


@pytest.mark.parametrize("config", [[], ["published.yaml"]])
def test_few_shot_gives_intervals_or_says_what_to_lower(
    colours, backbone, tmp_path, refused, config
):
    command = ["few-shot", *config, "--data", colours, "--backbone", backbone, "--ways", 3]
    command += ["--work-dir", tmp_path / "run", "--cfg-options", "size=48"]
    assert "Lower --shots" in refused(*command)
    assert main([*map(str, command), "--shots", "1", "--episodes", "40"]) == 0
    metrics = json.loads((tmp_path / "run" / "metrics.json").read_text())
    low, high = metrics["intervals"]["baseline"]
    assert 70 < low <= metrics["baseline"] <= high
    assert (sum(metrics["weights"][:2]) == pytest.approx(2 / 3)) == (not config)
    assert (metrics["task"], metrics["split"], metrics["fit"]["queries"]) == ("few-shot", "test", 2)
    assert "40 episodes" in (tmp_path / "run" / "report.html").read_text()


def test_low_shot_regression_gains_from_a_larger_fraction(dots, backbone, tmp_path, refused):
    flags = {
        "data": dots,
        "backbone": backbone,
        "cfg_options": {"draws": 4, "size": 96, "split_by": "name"},
    }
    few, many = (few_shot(work_dir=tmp_path / str(x), fraction=x, **flags) for x in (0.1, 0.6))
    assert (few["images"], many["images"]["fit"]) == ({"fit": 7, "report": 27}, 43)
    assert few["fused"] < many["intervals"]["fused"][0] < many["fused"]
    command = ["few-shot", "--data", dots, "--backbone", backbone, "--work-dir", tmp_path / "x"]
    assert "Raise --fraction" in refused(*command)


def test_a_table_is_read_by_its_path_and_other_numbers_are_matched_by_name(fit, colours, tmp_path):
    names = sorted(path.relative_to(colours) for path in colours.rglob("*.png"))
    for file, columns in (("own.csv", ["red", "blue"]), ("other.csv", ["blue", "green", "red"])):
        channels = [["red", "green", "blue"].index(name) for name in columns]
        rows = [[x, x.parts[0], *(COLOURS[x.parts[1]][c] for c in channels)] for x in names]
        with (colours / file).open("w", newline="") as stream:
            csv.writer(stream).writerows([["file", "split", *columns], *rows])
    metrics = fit(data=colours / "own.csv")
    assert metrics["fused"] > 80
    other = evaluate(tmp_path / "run", data=colours / "other.csv", device="cpu")
    assert other["fused"] == pytest.approx(metrics["fused"])


@pytest.mark.parametrize("fusion", ["concatenated_features", "averaged_features"])
def test_a_joint_head_is_stored(fit, tmp_path, fusion):
    metrics = fit(cfg_options={"fusion": fusion})
    stored, joint = (
        tensors_of(tmp_path / "run"),
        load_model(Readouts(), tmp_path / "run").heads.joint,
    )
    assert torch.equal(joint.weight, stored["heads.joint.weight"])
    assert torch.equal(joint.bias, stored["heads.joint.bias"])
    assert evaluate(tmp_path / "run", device="cpu")["scores"] == metrics["scores"]


def test_resuming_a_finished_readout_changes_nothing(fit, colours, backbone, tmp_path):
    metrics, flags = fit(), {"data": colours, "backbone": backbone, "device": "cpu"}
    assert linear_eval(work_dir=tmp_path / "run", resume=True, **flags)["fused"] == metrics["fused"]
    with pytest.raises(InputError, match="size"):
        linear_eval(work_dir=tmp_path / "run", resume=True, cfg_options={"size": 96}, **flags)
    write_image(colours / "train" / "blue" / "new.png")
    with pytest.raises(InputError, match="digest of the images"):
        linear_eval(work_dir=tmp_path / "run", resume=True, **flags)


def test_a_finished_fine_tuning_keeps_no_state_and_is_only_scored_when_resumed(
    fit, colours, backbone, tmp_path, caplog
):
    flags = {"method": "finetune", "cfg_options": {"epochs": 1, "lrs": [1e-3]}}
    metrics = fit(**flags)
    assert (metrics["fit"]["lr"], "rate" in metrics["fit"]) == (1e-3, False)
    assert not (tmp_path / "run" / "checkpoints").exists()
    caplog.clear()
    flags |= {"data": colours, "backbone": backbone, "device": "cpu"}
    assert linear_eval(work_dir=tmp_path / "run", resume=True, **flags) == metrics
    assert "Learning rate" not in caplog.text


@pytest.mark.parametrize(("old", "new"), [("rates=[0.1]", "lrs"), ("share=0.1", "fraction")])
def test_an_old_spelling_is_refused_with_the_real_name(colours, tmp_path, refused, old, new):
    command = ["few-shot", "--data", colours, "--work-dir", tmp_path / "run"]
    assert f"Did you mean '{new}'" in refused(*command, "--cfg-options", old)


@pytest.mark.lengthy
def test_two_processes_score_folds_and_shifts_as_one_does(colours, backbone, tmp_path):
    words = ["linear-eval", "--data", colours, "--backbone", backbone, "--device", "cpu"]
    words += ["--folds", 2, "--shift", write_colours(tmp_path / "other", {"test": 7}, seed=1)]
    words += ["--cfg-options", "grid=2", "cache=null", "precision=float32", "--work-dir"]
    words = list(map(str, words))
    assert main([*words, str(tmp_path / "one")]) == 0
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"]
    shared = [*torchrun, "-m", "qd4v", *words, tmp_path / "two", "--launcher", "pytorch"]
    subprocess.run(shared, check=True, timeout=600)
    one, two = (json.loads((tmp_path / x / "metrics.json").read_text()) for x in ("one", "two"))
    for key in ("scores", "cross_validation", "shift"):
        assert two[key] == one[key]
    torch.testing.assert_close(
        tensors_of(tmp_path / "two"), tensors_of(tmp_path / "one"), atol=1e-2, rtol=1e-2
    )
