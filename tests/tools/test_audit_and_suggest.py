import csv
import shutil

import numpy as np
import pytest
from PIL import Image
from readout_samples import write_colours
from samples import QUICK_DETECTOR, contents, tiny_defaults, write_image, write_values

import qd4v
from qd4v_core.pipeline import suggesting
from qd4v_tools.cli import main
from qd4v_tools.scenes import write_scenes

pytestmark = pytest.mark.lengthy


def rows_of(path):
    rows = list(csv.DictReader(path.read_text().splitlines()))
    assert list(rows[0])[:3] == ["file_name", "score", "reason"]
    scores = [float(row["score"]) for row in rows]
    assert scores == sorted(scores, reverse=True)
    return rows


def test_a_spoilt_mask_is_on_top_and_no_file_is_changed(own_scenes, backbone, tmp_path, capsys):
    path = sorted(own_scenes.glob("masks/test/*"))[1]
    write_values(path, np.asarray(Image.open(path))[::-1])
    before, options = contents(own_scenes), ["train_cfg.steps=40", "train_cfg.max_locations=4000"]
    words = [
        "audit",
        "--data",
        own_scenes,
        "--work-dir",
        tmp_path / "audit",
        "--backbone",
        backbone,
    ]
    flags = ["--folds", 2, "--preset", "fast", "--cfg-options", *options]
    assert main(list(map(str, [*words, *flags]))) == 0
    assert capsys.readouterr().out.count("as images and masks") == 1
    rows = rows_of(tmp_path / "audit/suspects.csv")
    assert (len(rows), rows[0]["file_name"].rpartition(".")[0]) == (26, f"images/test/{path.stem}")
    assert "upside down" in rows[0]["reason"]
    assert all(Image.open(tmp_path / "audit" / row["overlay"]).width > 300 for row in rows)
    assert contents(own_scenes) == before


def test_boxes_are_audited_into_a_run_which_stays_whole(det_run, voc, backbone, tmp_path):
    before = contents(run := shutil.copytree(det_run, tmp_path / "run"))
    rows = qd4v.audit(
        data=voc, work_dir=run, backbone=backbone, folds=2, cfg_options=QUICK_DETECTOR
    )
    images = sorted(path.relative_to(voc).as_posix() for path in voc.glob("JPEGImages/*"))
    assert sorted(row["file_name"] for row in rows) == images
    assert before.items() < contents(run).items()


def test_a_wrong_class_is_on_top_and_an_edited_table_is_kept(tmp_path, backbone, refused):
    data = write_colours(tmp_path / "data")
    (data / "train/=red/0.png").rename(data / "train/blue/=0.png")
    words = ["audit", "--data", data, "--work-dir", data / "audit", "--backbone", backbone]
    for _ in range(2):  # its overlays, which lie in the data, are no data the second time
        assert main(list(map(str, words))) == 0
        first, *rest = rows_of(data / "audit/suspects.csv")
        assert (first["file_name"], len(rest)) == ("train/blue/=0.png", 41)
    assert "blue; predicted =red" in first["reason"]
    assert "<b>green" not in (data / "audit/suspects.html").read_text()
    assert "--preset is not for readout" in refused(*words, "--preset", "fast")
    (data / "audit/suspects.csv").write_text("my notes")
    assert "has changed since" in refused(*words)


@pytest.mark.parametrize("run", ["seg_run", "det_run", "readout_run"])
def test_suggestions_are_new_and_of_different_scenes(run, request, scenes, tmp_path):
    run, pool = request.getfixturevalue(run), tmp_path / "pool"
    write_scenes(tmp_path / "more", {"train": 31}, (90, 70))
    *others, scene = sorted(tmp_path.glob("more/images/train/*"))[-5:]
    shutil.copytree(scenes / "images/train", pool / "labelled") if "seg" in str(
        run
    ) else pool.mkdir()
    for path in others:
        shutil.copy(path, pool)
    for quality in range(88, 98):
        Image.open(scene).save(pool / f"=frame {quality}.jpg", quality=quality)
    assert main(["suggest", str(run), str(pool), "--count", "4", "--out", str(pool / "next")]) == 0
    names = [row["file_name"] for row in rows_of(pool / "next/suggestions.csv")]
    assert (len(set(names)), sum(name.startswith("'=frame") for name in names)) == (4, 1)
    assert not any(name.startswith("labelled") for name in names)


@pytest.fixture
def three_kinds(tmp_path, monkeypatch):
    """Twelve, four and two noisy images of three scenes."""
    tiny_defaults(tmp_path, monkeypatch)
    noise = np.random.default_rng(0)
    (tmp_path / "pool").mkdir()
    for seed, (kind, count) in enumerate({"a": 12, "b": 4, "c": 2}.items()):
        scene = np.asarray(Image.open(write_image(tmp_path / "scene.png", (64, 48), seed)))
        for index in range(count):
            pixels = (scene + noise.normal(0, 4, scene.shape)).clip(0, 255).astype(np.uint8)
            Image.fromarray(pixels).save(tmp_path / f"pool/{kind}{index}.png")
    return tmp_path / "pool"


def test_with_no_run_each_kind_of_scene_is_suggested_and_the_commonest_first(three_kinds, tmp_path):
    assert main(["suggest", str(three_kinds), "--count", "3", "--out", str(tmp_path / "out")]) == 0
    rows = rows_of(tmp_path / "out/suggestions.csv")
    assert [row["file_name"][0] for row in rows] == ["a", "b", "c"]
    assert "11 other" in rows[0]["reason"] and "disagreement" not in rows[0]
    assert "to label first" in (tmp_path / "out/suggestions.html").read_text()
    again = qd4v.suggest(images=three_kinds, count=3, out=tmp_path / "out")
    assert [row["file_name"] for row in again] == [row["file_name"] for row in rows]


def test_with_no_run_deep_images_are_read_in_their_own_range(three_kinds, tmp_path):
    for path in three_kinds.iterdir():  # values below 256 are black in 16 bits
        Image.fromarray(np.asarray(Image.open(path).convert("L")).astype(np.uint16)).save(path)
    rows = qd4v.suggest(three_kinds, count=3, out=tmp_path / "out")
    assert sorted(row["file_name"][0] for row in rows) == ["a", "b", "c"]


def test_a_large_folder_is_sampled_evenly(three_kinds, tmp_path, monkeypatch):
    monkeypatch.setattr(suggesting, "_MOST_UNLABELLED", 2)
    rows = qd4v.suggest(three_kinds, out=tmp_path / "out")
    assert sorted(row["file_name"] for row in rows) == ["a0.png", "c1.png"]


def test_what_cannot_be_suggested_is_refused(seg_run, scenes, tmp_path, refused):
    out = ["--out", tmp_path / "out"]
    assert "is labelled already" in refused("suggest", seg_run, scenes, *out)
    assert "Name the folder of unlabelled" in refused("suggest", seg_run, *out)
    assert "Name a run" in refused("suggest", scenes, "--data", scenes, *out)
    assert "1 or more" in refused("suggest", seg_run, scenes, "--count", 0, *out)
    write_image(tmp_path / "pool/a.jpg").with_name("b.jpg").write_text("no image")
    assert "b.jpg" in refused("suggest", seg_run, tmp_path / "pool", *out)
    assert not (tmp_path / "out").exists()


def test_an_equals_sign_in_the_datas_path_is_part_of_it(scenes, tmp_path, refused, monkeypatch):
    data = shutil.copytree(scenes, tmp_path / "year=2024")
    assert str(data) in refused("audit", "--data", data, "--work-dir", data / "images/train")
    assert contents(data).keys() == contents(scenes).keys()
    monkeypatch.chdir(tmp_path)
    assert main(["check", str(data)]) == 0
    assert (tmp_path / "runs/check/year=2024").is_dir()
