"""Every score comes from images that nothing was fitted on, or there is no score."""

import json
import shutil
from functools import partial

import numpy as np
import onnxruntime
import pytest
from PIL import Image
from readout_samples import write_colours
from samples import QUICK_DETECTOR, write_values
from twins import save, texture

import qd4v
from qd4v_core.errors import InputError
from qd4v_core.exporting.tracing import Graph
from qd4v_tools.scenes import draw_scene, write_scenes, write_voc_scenes

pytestmark = pytest.mark.lengthy

SIZE = (64, 48)
BRIEF = {"members": 1, "size": 32, "batch_size": 4, "steps": 1, "workers": 0, "report_images": 4}
linear_segmenter = partial(qd4v.train_seg, "folder_qd.py")


def splits_of(run):
    return json.loads((run / "splits.json").read_text())


def learnt_by(run):
    return {*splits_of(run)["fit"], *splits_of(run)["held_out"]}


def scored_by(run):
    found = splits_of(run)
    return {*found["report"], *(name for fold in found.get("folds", ()) for name in fold)}


def add_scene(data, name, seed, size=SIZE):
    image, mask, _ = draw_scene(SIZE, seed)
    save(data / f"images/{name}.jpg", image.resize(size))
    write_values(
        data / f"masks/{name}.png", np.asarray(mask.resize(size, Image.Resampling.NEAREST))
    )


@pytest.fixture(params=["masks", "boxes", "classes"])
def task(request, backbone):
    """The function that writes its data, and the one that trains."""
    quick = {**QUICK_DETECTOR, "SOLVER.MAX_ITER": 2}
    write, train = {
        "masks": (partial(write_scenes, size=SIZE), linear_segmenter),
        "boxes": (
            partial(write_voc_scenes, size=(96, 96)),
            partial(qd4v.train_det, "boxes_qd.yaml", cfg_options=quick),
        ),
        "classes": (write_colours, qd4v.linear_eval),
    }[request.param]
    return write, partial(train, backbone=backbone, device="cpu")


def images_in(data):
    return sorted(x for x in data.rglob("*.[jp][pn]g") if "masks" not in x.parts)


@pytest.fixture(scope="module")
def folded(tmp_path_factory, backbone):
    """A run that has learnt from all its data, which lies beside it."""
    top = tmp_path_factory.mktemp("folded")
    write_scenes(top / "data", {"train": 8}, SIZE)
    linear_segmenter(data=top / "data", backbone=backbone, work_dir=top / "run", folds=2)
    return top / "run"


def test_a_training_twin_of_a_test_image_is_left_out_and_the_results_say_so(task, tmp_path):
    write, train = task
    write(data := tmp_path / "data", {"train": 9, "val": 3, "test": 3})
    train(data=data, work_dir=(run := tmp_path / "run"))
    twin, tested = splits_of(run)["fit"][0], splits_of(run)["report"][0]
    Image.open(data / tested).transpose(Image.Transpose.FLIP_LEFT_RIGHT).save(data / twin)
    metrics = train(data=data, work_dir=run, overwrite=True)
    assert twin not in learnt_by(run)
    assert (metrics["twins_left_out"], splits_of(run)["left_out"]) == (1, [twin])
    assert "Not training on 1 of the images" in (run / "report.html").read_text()
    assert qd4v.evaluate(run)["twins_left_out"] == 1


@pytest.mark.parametrize("kind", ["masks", "classes"])
def test_a_small_set_is_scored_in_folds_unless_that_is_turned_off(kind, backbone, tmp_path):
    if kind == "masks":
        write_scenes(tmp_path / "data", {"train": 12}, SIZE)
    else:
        write_colours(tmp_path / "data", {"train": 12})
    train = linear_segmenter if kind == "masks" else qd4v.linear_eval
    train = partial(train, data=tmp_path / "data", backbone=backbone)
    metrics = train(work_dir=tmp_path / "folds")
    assert (metrics["split"], metrics["images"]["report"]) == ("cross-validation", 12)
    assert train(work_dir=tmp_path / "folds", resume=True)["fused"] == metrics["fused"]
    assert train(work_dir=tmp_path / "plain", folds=0)["split"] == "part of train"
    assert train(work_dir=tmp_path / "plain", resume=True)["split"] == "part of train"


def test_the_default_folds_bear_masks_that_are_blank_or_unlabelled(backbone, tmp_path):
    write_scenes(data := tmp_path / "data", {"train": 8}, SIZE)
    for path, value in zip(sorted(data.rglob("*.png")), (0, 0, 0, 0, 255, 255), strict=False):
        write_values(path, np.full(SIZE[::-1], value, np.uint8))
    for seed in range(4):
        flags = {"backbone": backbone, "work_dir": tmp_path / str(seed), "seed": seed}
        assert linear_segmenter(data=data, ignore_index=255, **flags)["fused"] > 0


def test_after_folds_only_new_images_are_scored(task, tmp_path):
    write, train = task
    write(data := tmp_path / "data", {"train": 9})
    metrics = train(data=data, work_dir=(run := tmp_path / "run"), folds=3)
    assert qd4v.evaluate(run) == metrics
    write(tmp_path / "grown", {"train": 12})
    grown = qd4v.evaluate(run, data=tmp_path / "grown")
    assert (grown["split"], grown["images"]["report"]) == ("new images", 3)


def test_resized_copies_of_what_was_learnt_are_not_scored(folded, tmp_path):
    for seed in range(4):
        add_scene(tmp_path / "other", f"copy {seed}", seed, (96, 72))
    with pytest.raises(InputError, match="has learnt from every image"):
        qd4v.evaluate(folded, data=tmp_path / "other")
    add_scene(tmp_path / "other", "new", 50)
    assert qd4v.evaluate(folded, data=tmp_path / "other")["images"]["report"] == 1


def test_a_moved_runs_images_are_known_under_other_names(folded, backbone, tmp_path):
    shutil.copytree(folded.parent / "data", data := tmp_path / "data")
    linear_segmenter(data=data, backbone=backbone, work_dir=tmp_path / "run", folds=0)
    for path in list(data.rglob("scene_*")):
        path.rename(path.with_name(f"renamed {path.name}"))
    again = qd4v.evaluate(tmp_path / "run", data=data.rename(tmp_path / "moved"))
    assert again["images"]["report"] == len(scored_by(tmp_path / "run"))


def test_a_corrected_label_does_not_bring_training_images_into_the_score(backbone, tmp_path):
    write_scenes(data := tmp_path / "data", {"train": 12}, SIZE)
    linear_segmenter(data=data, backbone=backbone, work_dir=(run := tmp_path / "run"), folds=0)
    mask = (data / min(scored_by(run)).replace("images", "masks")).with_suffix(".png")
    write_values(mask, np.asarray(Image.open(mask))[:, ::-1])
    assert qd4v.evaluate(run)["images"]["report"] == len(scored_by(run))


def test_a_run_made_from_a_folded_one_has_no_score_until_it_meets_new_images(folded, tmp_path):
    pruned = qd4v.prune(folded, keep=1, work_dir=tmp_path / "pruned")
    taught = qd4v.distill(folded, work_dir=tmp_path / "student", steps=1)
    write_scenes(tmp_path / "grown", {"train": 10}, SIZE)
    for metrics, run in ((pruned, tmp_path / "pruned"), (taught, tmp_path / "student")):
        assert (metrics["fused"], scored_by(run)) == (None, set())
        assert "There is no score" in metrics["warnings"][-1]
        with pytest.raises(InputError, match="has learnt from every image"):
            qd4v.evaluate(run)
        assert qd4v.evaluate(run, data=tmp_path / "grown")["images"]["report"] == 2


def test_a_detector_pruned_after_folds_has_no_score(backbone, tmp_path):
    write_voc_scenes(tmp_path / "data", {"train": 6}, (96, 96))
    flags = {"backbone": backbone, "cfg_options": {**QUICK_DETECTOR, "SOLVER.MAX_ITER": 2}}
    qd4v.train_det(data=tmp_path / "data", work_dir=tmp_path / "run", folds=2, **flags)
    assert qd4v.prune(tmp_path / "run", keep=1, work_dir=tmp_path / "pruned")["fused"] is None


def int8_report(run, out, **flags):
    session = onnxruntime.InferenceSession(qd4v.export(run, out=out, int8=True, **flags))
    return json.loads(session.get_modelmeta().custom_metadata_map["int8"])


def test_int8_after_folds_is_timed_and_not_scored(task, tmp_path):
    write, train = task
    write(tmp_path / "data", {"train": 9})
    train(data=tmp_path / "data", work_dir=tmp_path / "run", folds=3)
    report = int8_report(tmp_path / "run", tmp_path / "a.onnx")
    assert (report["held_out_images"], report["int8"]["score"]) == (0, None)
    assert report["int8"]["milliseconds"] > 0


def test_int8s_time_for_one_image_leaves_out_loading(backbone, tmp_path, monkeypatch):
    """The clock stands still, but for a second whenever a model is loaded."""
    write_scenes(tmp_path / "data", {"train": 4, "val": 1, "test": 1}, SIZE)
    linear_segmenter(data=tmp_path / "data", backbone=backbone, work_dir=tmp_path / "run")
    loaded, call = [], Graph.__call__

    def counted(graph, image):
        loaded.extend([graph] if graph not in loaded else [])
        return call(graph, image)

    monkeypatch.setattr(Graph, "__call__", counted)
    monkeypatch.setattr("time.perf_counter", lambda: float(len(loaded)))
    report = int8_report(tmp_path / "run", tmp_path / "a.onnx")
    assert (report["held_out_images"], report["int8"]["milliseconds"]) == (1, 0)


@pytest.mark.parametrize("flags", [{"seed": 3}, {"folds": 3}, {"groups": r"(\d)\.\w+$"}], ids=str)
def test_what_pretraining_learnt_from_is_never_scored(task, backbone, tmp_path, flags):
    write, train = task
    write(data := tmp_path / "data", {"train": 24})
    qd4v.pretrain(data=data, backbone=backbone, work_dir=tmp_path / "qd", cfg_options=BRIEF)
    metrics = train(data=data, work_dir=tmp_path / "run", backbone=tmp_path / "qd", **flags)
    assert scored_by(tmp_path / "run") <= scored_by(tmp_path / "qd")
    assert qd4v.evaluate(tmp_path / "run")["images"] == metrics["images"]


def test_pretraining_keeps_twins_of_reported_images_out(backbone, tmp_path):
    for seed in range(20):
        save(tmp_path / f"data/{seed}.jpg", texture(seed))
        save(tmp_path / f"data/{seed} small.jpg", texture(seed).reduce(2))
    run = tmp_path / "qd"
    qd4v.pretrain(data=tmp_path / "data", backbone=backbone, work_dir=run, cfg_options=BRIEF)
    sides = [{x[:-4].split()[0] for x in own} for own in (learnt_by(run), scored_by(run))]
    assert (len(sides[0]), len(sides[1]), len(learnt_by(run))) == (17, 3, 34)


def test_a_run_that_starts_from_another_takes_its_split(folded, backbone, tmp_path):
    write_scenes(data := tmp_path / "data", {"train": 14}, SIZE)
    linear_segmenter(data=data, backbone=backbone, work_dir=tmp_path / "first", folds=0)
    linear_segmenter(data=data, load_from=tmp_path / "first", work_dir=tmp_path / "next", seed=4)
    assert scored_by(tmp_path / "next") == scored_by(tmp_path / "first")
    flags = {"data": folded.parent / "data", "load_from": folded, "work_dir": tmp_path / "none"}
    assert linear_segmenter(**flags)["fused"] is None
    assert linear_segmenter(**flags, resume=True)["fused"] is None
    with pytest.raises(InputError, match="has learnt from every image"):
        qd4v.evaluate(tmp_path / "none")


def test_copies_of_one_image_give_a_model_and_no_score(task, tmp_path):
    write, train = task
    write(data := tmp_path / "data", {"train": 9})
    first = Image.open(images_in(data)[0]).copy()
    for quality, path in enumerate(images_in(data), 80):
        first.save(path, quality=quality)
    assert train(data=data, work_dir=tmp_path / "run")["fused"] is None
    assert qd4v.check(data, out=tmp_path / "checked")["problems"] == []
    assert qd4v.load(tmp_path / "run") is not None


def test_suggest_and_distill_leave_out_resized_copies_of_reported_images(seg_run, scenes, tmp_path):
    for path in (scenes / "images/test").iterdir():
        save(tmp_path / "new" / f"small {path.name}", Image.open(path).resize((80, 60)))
    save(tmp_path / "new/fresh.jpg", draw_scene((100, 75), 99)[0])
    rows = qd4v.suggest(seg_run, tmp_path / "new", out=tmp_path / "out", count=6)
    assert [row["file_name"] for row in rows] == ["fresh.jpg"]
    taught = qd4v.distill(seg_run, work_dir=tmp_path / "run", unlabelled=tmp_path / "new", steps=1)
    assert taught["fit"]["distilled"]["images"] == 16 + 5 + 1


def test_a_student_does_not_learn_from_the_twins_that_its_teacher_left_out(backbone, tmp_path):
    write_scenes(data := tmp_path / "data", {"train": 6, "val": 2, "test": 2}, SIZE)
    add_scene(data, "train/twin", 9, (96, 72))
    linear_segmenter(data=data, backbone=backbone, work_dir=tmp_path / "run")
    taught = qd4v.distill(tmp_path / "run", work_dir=tmp_path / "student", steps=1)
    assert taught["fit"]["distilled"]["images"] == 8


def test_an_audit_in_a_run_reads_and_groups_as_that_run_did(backbone, tmp_path, caplog):
    write_scenes(data := tmp_path / "data", {"train": 8}, SIZE)
    for path in data.rglob("*.png"):
        write_values(path, np.where(np.arange(SIZE[0]) < 4, 77, np.asarray(Image.open(path))))
    flags = {"data": data, "backbone": backbone, "work_dir": tmp_path / "run"}
    rows = "".join(f"{path.name},{i // 2}\n" for i, path in enumerate(images_in(data)))
    (tmp_path / "pairs.csv").write_text(f"image,group\n{rows}")
    linear_segmenter(ignore_index=77, groups=tmp_path / "pairs.csv", folds=0, **flags)
    quick = {"train_cfg.steps": 2, "train_cfg.max_locations": 1000}
    caplog.clear()
    assert len(qd4v.audit(folds=2, cfg_options=quick, **flags)) == 8
    assert "8 images are in 4 groups" in caplog.text
