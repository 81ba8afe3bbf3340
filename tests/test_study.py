"""The study's script, at a tiny size on generated data."""

import itertools
import shutil
import sys
from dataclasses import replace

import pytest
import torch
import yaml
from PIL import Image
from readout_samples import write_colours
from samples import ROOT, write_image
from study.__main__ import main
from study.layouts import SHIFTS, lay_out
from study.plan import read_plan
from study.sharing import SharedMaps
from study.tables import OURS, paired_gain, write_tables

from qd4v_core.models.branched import dilate
from qd4v_core.models.loading import load_extractor
from qd4v_core.settings import validated
from qd4v_dense.pixels.task.store import load_segmenter
from qd4v_pretrain.train.recipe import Recipe

pytestmark = pytest.mark.lengthy

STUDY = ROOT / "benchmarks" / "study"


def test_it_runs_what_is_missing_and_writes_the_tables(
    scenes, backbone, tmp_path, monkeypatch, capsys
):
    shutil.copytree(scenes, tmp_path / "data" / "scenes")
    write_colours(tmp_path / "data" / "colours")
    recipe = {"steps": 1, "size": 32, "batch_size": 4, "members": 1, "report_images": 4}
    methods = {"one backbone": None, OURS: {"data": "colours", **recipe}}
    shared = {"backbone": str(backbone), "seeds": [0], "methods": methods}
    masks = {"config": "folder_qd.py", "options": {"train_cfg.l2": 0.1}, "every": {"train": 2}}
    plan = {
        "tasks": {
            "masks": {"command": "train-seg", "data": "scenes", **masks},
            "classes": {"command": "linear-eval", "data": "colours", "shift": "colour"},
        },
        "tables": {
            "trials": {**shared, "split": "val", "tasks": ["classes"]},
            "final": {**shared, "split": "test", "tasks": ["masks"]},
        },
    }
    (tmp_path / "plan.yaml").write_text(yaml.safe_dump(plan, sort_keys=False))
    page = tmp_path / "page.md"
    page.write_text("Before.\n<!-- final -->\nold\n<!-- end -->\nAfter.\n")
    flags = {"data": "data", "plan": "plan.yaml", "results": "results", "work-dir": "work"}
    words = [x for key, name in flags.items() for x in (f"--{key}", str(tmp_path / name))]
    for tables, cells in ((["--tables", "trials"], 2), ([], 2), ([], 0)):
        monkeypatch.setattr(sys, "argv", ["study", *words, "--page", str(page), *tables])
        main()
        assert capsys.readouterr().out.count("baseline") == cells
        assert ("\nold\n" in page.read_text()) == bool(tables)
    assert page.read_text().startswith("Before.\n<!-- final -->\n|  | one backbone | QD |")
    assert page.read_text().count("QD less one backbone") == 1
    seen = {path.name for path in tmp_path.glob("work/data/*/colours/*")}
    assert seen == {"train", "val"}


def test_a_gain_is_paired():
    def result(shift):
        return {"fused": 50 + shift, "resampled": [x + shift for x in range(100)]}

    assert paired_gain([result(2), result(3)], [result(0), result(1)]) == pytest.approx((2, 2, 2))
    assert paired_gain([result(1), result(3)], [result(0)] * 2) == pytest.approx((2, 1, 3))
    assert paired_gain([result(1), None], [result(0)] * 2) is None


def test_a_figure_that_rounds_to_zero_has_no_sign(tmp_path):
    cells = [x for x in read_plan(STUDY / "plan.yaml") if x.table == "default-segmenter"]
    for cell in cells:
        score = -0.04 if cell.method == OURS else -0.01
        cell.write(tmp_path, {"split": "test", "fused": score, "resampled": [score, -score]})
    (page := tmp_path / "page.md").write_text("<!-- default-segmenter -->\n<!-- end -->\n")
    write_tables(cells, tmp_path, page)
    assert page.read_text().count("| 0.0 | 0.0 | 0.0 (0.0 to 0.0) |") == 3


@pytest.mark.parametrize("shift", SHIFTS)
def test_a_shift_changes_the_reported_images_alone(shift, tmp_path):
    for split, index in itertools.product(("train", "val", "test"), range(4)):
        write_image(tmp_path / "set" / split / "a" / f"{index}.png", seed=index)
    lay_out(tmp_path / "set", target := tmp_path / "part", "val", {"train": 2}, shift)
    assert sorted(x.name for x in target.glob("train/a/*") if x.is_symlink()) == ["0.png", "2.png"]
    assert not (target / "test").exists()
    before, after = (Image.open(x / "val/a/1.png") for x in (tmp_path / "set", target))
    assert before.size == after.size
    assert before.tobytes() != after.tobytes()


def test_the_page_shows_the_committed_results_and_no_result_is_left_over(tmp_path):
    page, cells = ROOT / "docs" / "study.md", read_plan(STUDY / "plan.yaml")
    write_tables(cells, STUDY / "results", shutil.copy(page, tmp_path / "page.md"))
    assert (tmp_path / "page.md").read_text() == page.read_text()
    assert {path.stem for path in (STUDY / "results").iterdir()} <= {cell.key for cell in cells}


def test_the_default_recipe_is_the_one_that_the_study_scored():
    cells = read_plan(STUDY / "plan.yaml")
    scored = validated(
        Recipe, next(x for x in cells if (x.table, x.method) == ("dinov2", OURS)).recipe
    )
    beside = ("data", "precision", "report_images", "check_images")
    default = Recipe(rank=Recipe().update_rank)
    assert replace(scored, **{key: getattr(default, key) for key in beside}) == default


def test_shared_maps_change_no_result(seg_run):
    shared, images = SharedMaps(1), torch.randn(2, 1, 3, 48, 64)

    def predict(dilations):
        model = load_segmenter(seg_run).model
        dilate(model.backbone.branches[0], dilations)
        with torch.no_grad():
            return torch.cat([model.fused(x) for x in images])

    alone = [predict(1), predict(2)]
    assert not torch.equal(*alone)
    with shared.in_extractors():
        assert all(torch.equal(predict(x), alone[x - 1]) for x in (1, 2, 1))
    assert shared.hits > 0


def test_shared_maps_tell_two_scales_of_a_backbone_apart(backbone):
    extractor, images = (
        load_extractor([f"{backbone}@2", f"{backbone}@1.5"]),
        torch.rand(1, 3, 48, 64),
    )
    alone = extractor(images)
    with SharedMaps(1).in_extractors():
        torch.testing.assert_close(extractor(images), alone)
