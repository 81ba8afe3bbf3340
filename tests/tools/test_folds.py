"""``--folds``, ``splits.json``, the cache and the reports' mistakes, through the three commands."""

import json
import shutil
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
from PIL import Image
from readout_samples import write_colours
from safetensors.torch import load_file
from samples import QUICK_DETECTOR, assert_same_state, tiny_defaults, write_values

import qd4v
from qd4v_core.data.roles import Splitter
from qd4v_core.models.features import FeatureExtractor
from qd4v_core.storage.tensor_files import encode_tensors, kind_of, read_tensors
from qd4v_dense.pixels.task import fitting
from qd4v_tools.scenes import write_scenes, write_voc_scenes

pytestmark = pytest.mark.lengthy

DETAIL = {"train_cfg.steps": 12, "train_cfg.max_locations": 3000, "train_cfg.views": 0}


@pytest.fixture(params=["masks", "boxes", "classes"])
def task(request, tmp_path, monkeypatch):
    """Writes so many images in one split, and gives the function that trains on them."""
    monkeypatch.setenv("QD4V_CACHE", str(tmp_path / "cache"))
    tiny_defaults(tmp_path, monkeypatch)
    data, quick = tmp_path / "data", {**QUICK_DETECTOR, "SOLVER.MAX_ITER": 8, "QD4V.VIEWS": 1}
    write, train = {
        "masks": (
            partial(write_scenes, size=(48, 40)),
            partial(qd4v.train_seg, cfg_options=DETAIL),
        ),
        "boxes": (
            partial(write_voc_scenes, size=(96, 96)),
            partial(qd4v.train_det, cfg_options=quick, preset="fast"),
        ),
        "classes": (write_colours, qd4v.linear_eval),
    }[request.param]

    def run(count, name="run", **flags):
        shutil.rmtree(data, ignore_errors=True)
        write(data, {"train": count})
        metrics = train(data=data, work_dir=tmp_path / name, **flags)
        return metrics, json.loads((tmp_path / name / "splits.json").read_text())

    return run


@pytest.fixture
def passes(monkeypatch):
    """The number of images, other than blank or random ones, that have gone through a backbone."""
    seen, compute = set(), FeatureExtractor.compute

    def counted(self, known, wanted, *rest):
        if wanted and known.keys() == self.inputs.keys():
            seen.update(round(float(x.double().sum()), 3) for x in next(iter(known.values())))
        return compute(self, known, wanted, *rest)

    monkeypatch.setattr(FeatureExtractor, "compute", counted)
    return seen


def test_folds_score_every_image_and_then_fit_on_all(task, tmp_path, caplog):
    metrics, splits = task(9, folds=3)
    folds, everything = metrics["cross_validation"], sorted(splits["fit"] + splits["held_out"])
    assert (metrics["split"], metrics["images"]["report"]) == ("cross-validation", 9)
    assert (folds["fused"], len(folds["each"]), len(everything)) == (metrics["fused"], 3, 9)
    assert folds["interval"][0] <= folds["fused"] <= folds["interval"][1]
    assert sorted(name for fold in splits["folds"] for name in fold) == everything
    assert all((tmp_path / "data" / name).is_file() for name in everything)
    page = (tmp_path / "run/report.html").read_text()
    for part in (
        "Cross-validation",
        "The worst images",
        "Confusion",
        "Time alone",
        "more labels",
    ):
        assert part in page
    assert qd4v.evaluate(tmp_path / "run") == metrics
    assert "nothing is scored again" in caplog.text
    assert not (tmp_path / "run/evaluations").exists()
    assert json.loads((tmp_path / "run/metrics.json").read_text()) == metrics


def test_more_images_keep_the_sides_and_only_they_are_extracted(task, tmp_path, passes, caplog):
    metrics, before = task(16, folds=0)
    assert set(before) == {"format", "fit", "held_out", "report", "split_by", "root", "digests"}
    assert "Train with --folds 5" in caplog.text
    assert np.sum(metrics["confusion"]) > 0
    first = len(passes)
    passes.clear()
    grown, after = task(18, "grown", folds=0)
    assert all(set(before[side]) <= set(after[side]) for side in ("fit", "held_out", "report"))
    assert first >= 16 > 7 >= len(passes) >= 2  # with the images that are timed
    assert qd4v.evaluate(tmp_path / "run")["images"]["report"] == len(after["report"])

    for path in sorted((tmp_path / "cache/features").iterdir())[::2]:
        path.write_bytes(path.read_bytes()[:-2] + b"\1\2")
    again, _ = task(18, "again", folds=0)
    assert "is damaged" in caplog.text
    if grown["task"] == "classification":  # whose images go through in batches
        assert again["fused"] == grown["fused"]
    else:
        assert {**again, "warnings": grown["warnings"]} == grown
        assert_same_state(
            *(load_file(tmp_path / x / "model.safetensors") for x in ("grown", "again"))
        )


def test_a_folds_own_labels_change_nothing_that_it_fits(tmp_path, monkeypatch, passes):
    tiny_defaults(tmp_path, monkeypatch)
    write_scenes(data := tmp_path / "data", {"train": 6}, (48, 40))
    fitted, solve = [], fitting.solve_heads

    def watched(model, training, held_out, settings, seed, brief, compute):
        record = solve(model, training, held_out, settings, seed, brief, compute)
        if brief:  # as a fold's fit is
            fitted.append({name: x.clone() for name, x in model.state_dict().items()})
        return record

    monkeypatch.setattr(fitting, "solve_heads", watched)
    train = partial(qd4v.train_seg, data=data, folds=2, cfg_options=DETAIL, overwrite=True)
    right = train(work_dir=tmp_path / "run")
    for name in json.loads((tmp_path / "run/splits.json").read_text())["folds"][1]:
        path = (data / name.replace("images", "masks")).with_suffix(".png")
        write_values(path, np.asarray(Image.open(path))[::-1])
    assert train(work_dir=tmp_path / "run")["fused"] != right["fused"]
    assert_same_state(fitted[1], fitted[3])
    with pytest.raises(AssertionError):
        assert_same_state(fitted[0], fitted[2])


def test_with_a_test_split_folds_are_reported_beside_it(scenes, backbone, seg_run, tmp_path):
    metrics = qd4v.train_seg(
        "folder_qd.py", data=scenes, backbone=backbone, work_dir=tmp_path, folds=2
    )
    plain = json.loads((seg_run / "metrics.json").read_text())
    assert (metrics["split"], metrics["cross_validation"]["images"]) == ("test", 21)
    assert metrics["fused"] == pytest.approx(plain["fused"], abs=0.05)
    assert qd4v.evaluate(tmp_path)["cross_validation"] == metrics["cross_validation"]
    matrix = np.array(metrics["confusion"])
    assert 100 * matrix.trace() / matrix.sum() == pytest.approx(metrics["scores"]["fused"]["aAcc"])
    assert metrics["learning_curve"]["images"] == [4, 8, 16]


def test_folds_are_refused_where_no_features_are_kept(
    scenes, labelled, backbone, refused, tmp_path
):
    flags = ["--backbone", backbone, "--work-dir", tmp_path / "run", "--folds", 3]
    assert "trains by SGD" in refused("train-seg", "folder_qd_sgd.py", "--data", scenes, *flags)
    assert "lp_ft" in refused("linear-eval", "--data", labelled, "--method", "lp_ft", *flags)
    assert not (tmp_path / "run").exists()


def test_a_table_of_groups_is_no_table_of_labels_and_near_copies_are_named(
    tmp_path, backbone, caplog
):
    paths = sorted(
        write_colours(data := tmp_path / "data", {"train": 30, "test": 3}).rglob("*.png")
    )
    Image.open(paths[-1]).save(paths[0].with_name("again.jpg"), quality=95)
    names = [path.relative_to(data).as_posix() for path in paths if "train" in path.parts]
    rows = (f"{name},{index // 5}\n" for index, name in enumerate(names))
    (data / "groups.csv").write_text("file_name,group\n" + "".join(rows))
    assert (
        len(qd4v.linear_eval(data=data, backbone=backbone, work_dir=tmp_path / "run")["classes"])
        == 3
    )
    held_out = json.loads((tmp_path / "run/splits.json").read_text())["held_out"]
    assert len(held_out) == 5 * len({names.index(name) // 5 for name in held_out})
    assert paths[-1].relative_to(data).as_posix() in caplog.text.partition("Not training on 1 ")[2]


def test_a_run_of_the_first_release_keeps_its_shuffled_splits(task, tmp_path, monkeypatch):
    """Such a run had no ``splits.json``, and no setting that says how it split."""
    run, divide = tmp_path / "run", Splitter.divide
    with monkeypatch.context() as patch:
        patch.setattr(Splitter, "divide", lambda x, found: divide(replace(x, by="shuffle"), found))
        metrics, _ = task(14, folds=0)
    tensors, header = read_tensors(path := run / "model.safetensors", kind := kind_of(path))
    config = header["config"]
    del (config.get("dataset") or config)[("split_by", "QD4V.DATA.SPLIT_BY")[kind == "detector"]]
    path.write_bytes(encode_tensors(kind, tensors, header))
    for name in ("splits.json", ".qd4v-files"):
        (run / name).unlink()
    again = qd4v.evaluate(run)
    assert (again["split"], again["images"]) == ("part of train", metrics["images"])
    assert again["fused"] == pytest.approx(metrics["fused"])
    assert not (run / "evaluations").exists()
