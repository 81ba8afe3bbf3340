"""What a user reads after a run: on its page, on the console and in metrics.json."""

import html
import json
import re

import numpy as np
import pytest
from PIL import Image
from readout_samples import write_colours
from samples import QUICK_DETECTOR, QUICK_SEGMENTER, tiny_defaults, tiny_ensemble, write_values
from scribbles import scribble

import qd4v
from qd4v_core.models.loading import save_ensemble
from qd4v_tools.scenes import write_scenes, write_voc_scenes

WRITE = {
    "masks": lambda root, counts: write_scenes(root, counts, (48, 40)),
    "boxes": lambda root, counts: write_voc_scenes(root, counts, (96, 96)),
    "classes": write_colours,
}
TRAIN = {
    "masks": lambda **flags: qd4v.train_seg(cfg_options=QUICK_SEGMENTER, **flags),
    "boxes": lambda **flags: qd4v.train_det("boxes_qd.yaml", cfg_options=QUICK_DETECTOR, **flags),
    "classes": qd4v.linear_eval,
}
TASKS = ["masks", pytest.param("boxes", marks=pytest.mark.lengthy), "classes"]


def words_on(run):
    """The page's text, as a reader sees it."""
    body = (run / "report.html").read_text().partition("<body>")[2]
    return " ".join(html.unescape(re.sub("<[^>]*>", " ", body)).split())


def interval_in(metrics):
    fused = metrics["intervals"]["fused"]
    return fused["AP"] if isinstance(fused, dict) else fused


@pytest.fixture(scope="module")
def single(tmp_path_factory):
    path = tmp_path_factory.mktemp("single") / "lone.safetensors"
    save_ensemble(tiny_ensemble(0), path)
    return path


@pytest.mark.parametrize("task", TASKS)
def test_a_single_models_report_leads_with_its_classes(task, single, tmp_path, caplog):
    WRITE[task](tmp_path / "data", {"train": 9, "val": 3, "test": 6})
    metrics = TRAIN[task](data=tmp_path / "data", backbone=single, work_dir=tmp_path / "run")
    fused, page = metrics["scores"]["fused"], words_on(tmp_path / "run")
    each = fused.get("IoU") or fused.get("each") or fused["by_class"]["AP"]
    console = " ".join(caplog.text.split())
    for name, score in zip(metrics["classes"], each, strict=True):
        row = f"{name} {'n/a' if score is None else format(score, '.1f')}"
        assert row in page.partition("The worst images")[0]
        assert row in console
    said = " ".join(caplog.messages).replace(str(tmp_path), "")
    assert not re.findall(r"(?i)\b(?:baseline|fused|fusion)", page + said)
    assert {"fused", "baseline", "members"} < set(metrics)
    # Six images are too few.
    assert interval_in(metrics) is None
    # The trial of views has intervals of its own, from the twelve other images.
    assert "95%" not in page.replace("95% interval Learnt from", "") + said


@pytest.mark.lengthy
def test_unlike_backbones_go_by_their_names(scenes, tmp_path, monkeypatch, caplog):
    tiny_defaults(tmp_path, monkeypatch)
    options = {"train_cfg.steps": 12, "train_cfg.max_locations": 3000}
    metrics = qd4v.train_seg(data=scenes, work_dir=tmp_path / "run", cfg_options=options)
    page, said = words_on(tmp_path / "run"), " ".join(" ".join(caplog.messages).split())
    assert not re.findall(r"baseline|member \d", page + said)
    assert f"{metrics['sources'][-1]} {metrics['baseline']:.1f}" in page
    assert f"{metrics['sources'][-1]} {metrics['baseline']:.1f}" in said
    table = qd4v.compare([tmp_path / "run"]).replace("\\", "")
    assert f"| {metrics['sources'][-1]} |" in table


@pytest.mark.parametrize("task", TASKS)
def test_a_warning_from_reading_the_data_is_in_the_report(task, single, tmp_path, caplog):
    data, run = tmp_path / "data", tmp_path / "run"
    WRITE[task](data, {"train": 9, "val": 3, "test": 3})
    first = sorted(x for x in data.rglob("*") if x.suffix in (".jpg", ".png"))[0]
    (data / "groups.csv").write_text(f"image,group\n{first.relative_to(data)},one\n")
    metrics = TRAIN[task](data=data, backbone=single, work_dir=run)
    warned = [x.getMessage() for x in caplog.records if x.levelname == "WARNING"]
    assert any("in no group" in text for text in warned)
    assert metrics["warnings"] == list(dict.fromkeys(warned))
    assert qd4v.evaluate(run)["warnings"] == metrics["warnings"]
    assert all(text in words_on(run).partition("The worst images")[0] for text in warned)


@pytest.mark.parametrize("task", TASKS)
def test_an_interval_counts_groups_and_not_their_images(task, single, tmp_path):
    data = tmp_path / "data"
    WRITE[task](data, {"train": 9, "val": 3, "test": 12})
    flags = {"data": data, "backbone": single}
    apart = TRAIN[task](work_dir=tmp_path / "apart", **flags)
    low, high = interval_in(apart)
    assert low <= apart["fused"] <= high
    assert high - low > 0.1
    assert f"{low:.1f} to {high:.1f}" in words_on(tmp_path / "apart")
    reported = json.loads((tmp_path / "apart/splits.json").read_text())["report"]
    rows = [f"{name},patient {index % 3}\n" for index, name in enumerate(reported)]
    (data / "groups.csv").write_text("image,group\n" + "".join(rows))
    assert interval_in(TRAIN[task](work_dir=tmp_path / "grouped", **flags)) is None
    assert interval_in(qd4v.evaluate(tmp_path / "grouped")) is None


def test_the_reported_images_are_not_called_held_out(single, tmp_path, caplog):
    write_colours(tmp_path / "data", {"train": 150})
    metrics = qd4v.linear_eval(data=tmp_path / "data", backbone=single, work_dir=tmp_path / "run")
    assert metrics["split"] == "part of train"
    assert "held-out split" not in caplog.text + words_on(tmp_path / "run")


def test_a_score_on_scribbles_is_named_so(own_run, own_scenes, seg_run, caplog):
    chance = np.random.default_rng(0)
    for path in own_scenes.glob("masks/test/*"):
        write_values(path, scribble(np.asarray(Image.open(path)), 255, chance))
    metrics = qd4v.evaluate(own_run, data=own_scenes)
    assert metrics["metric"] == "scribble_mIoU"
    assert metrics["scores"]["fused"]["scribble_mIoU"] == metrics["fused"]
    (folder,) = own_run.glob("evaluations/*")
    assert f"{metrics['fused']:.1f} mIoU on scribbles" in words_on(folder)
    assert f"{metrics['fused']:.1f} mIoU on scribbles" in caplog.text
    assert r"(scribble\_mIoU)" in qd4v.compare([f"a={folder}", f"b={seg_run}"])


def test_a_curve_that_was_scored_on_five_images_gives_no_advice(seg_run):
    assert json.loads((seg_run / "metrics.json").read_text())["learning_curve"]["scored_on"] == 5
    assert "would probably" not in words_on(seg_run) + (seg_run / "log.txt").read_text()
    assert "This curve cannot tell" in words_on(seg_run)


@pytest.mark.lengthy
def test_a_student_shows_no_curve_of_its_teachers(seg_run, tmp_path):
    assert qd4v.distill(seg_run, steps=2, work_dir=tmp_path / "student")["learning_curve"] is None
    assert "Would more labels help?" not in words_on(tmp_path / "student")


def test_a_plot_leaves_the_background_as_it_is_and_the_page_has_a_legend(single, tmp_path):
    data, run = tmp_path / "data", tmp_path / "run"
    write_scenes(data, {"train": 8, "val": 3, "test": 3}, (100, 75))
    for path in data.glob("masks/*/*"):
        write_values(path, np.asarray(Image.open(path)) == 1)
    (data / "classes.txt").write_text("road\ncrack\n")
    TRAIN["masks"](data=data, backbone=single, work_dir=run)
    result = qd4v.load(run)(next(data.glob("images/test/*")))
    changed = (np.asarray(result.plot()) != np.asarray(result.image)).any(axis=2)
    assert 0 < result.mask.mean() < 1
    assert np.array_equal(changed, result.mask == 1)
    assert "road (not painted) crack missed crack false crack" in words_on(run)
