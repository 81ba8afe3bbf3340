"""A name that was released in other words works beside its usual one, and gives the same."""

import json

import numpy as np
import pytest
import yaml
from samples import QUICK_DETECTOR, ROOT

import qd4v
from qd4v_core.setting_files import read_settings
from qd4v_core.settings import as_stored
from qd4v_dense.data.masks.data import layout_of
from qd4v_dense.pixels.fitting import SolverSettings
from qd4v_pretrain.augment.transforms import read_transforms
from qd4v_pretrain.measure.targets import read_targets
from qd4v_pretrain.train.recipe import Recipe
from qd4v_tools.cli import main
from qd4v_tools.readout.settings import Settings


@pytest.mark.parametrize(
    ("read", "released", "usual", "value"),
    [
        (lambda x: read_settings(Recipe, None, x), "rate", "lr", 0.25),
        (lambda x: read_settings(Recipe, None, x), "check_pictures", "check_images", False),
        (lambda x: read_settings(Recipe, None, x), "report_pictures", "report_images", 9),
        (lambda x: read_settings(Settings, None, x), "rates", "lrs", [0.5]),
        (lambda x: read_settings(Settings, None, x), "share", "fraction", 0.5),
        (SolverSettings.of, "max_cells", "max_locations", 300),
        (lambda x: layout_of({"root": "a", **x}), "picture_suffix", "image_suffix", "_rgb"),
    ],
)
def test_both_keys_set_one_setting_and_the_released_one_is_stored(read, released, usual, value):
    assert read({released: value}) == read({usual: value}) != read({})
    assert as_stored(read({usual: value}))[released] == value


def test_a_released_key_overrides_the_usual_one_of_a_shipped_base_and_can_be_referred_to(tmp_path):
    (tmp_path / "r.yaml").write_text("base: published.yaml\nrate: 0.125\nspread: ${rate}\n")
    recipe = read_settings(Recipe, tmp_path / "r.yaml", {}, ROOT / "configs" / "pretrain")
    assert (recipe.lr, recipe.spread) == (0.125, 0.125)


def test_a_target_may_be_invariant_or_blind():
    flip = read_transforms(["flip"])
    found = [read_targets([{"flip": x}], flip, 1).directions for x in ("invariant", "blind")]
    assert found == [1, 1]


@pytest.mark.parametrize("flag", ["--pictures", "--images"])
def test_invariance_takes_either_flag_and_writes_both_keys(labelled, backbone, tmp_path, flag):
    flags = ["--data", labelled, "--backbone", backbone, "--work-dir", tmp_path / "run", flag, 4]
    assert main(["invariance", *map(str, flags)]) == 0
    found = json.loads((tmp_path / "run" / "invariance.json").read_text())
    assert found["pictures"] == found["images"] == 4
    assert yaml.safe_load((tmp_path / "run" / "config.yaml").read_text())["pictures"] == 4


def test_results_have_both_keys_and_predict_takes_either_keyword(seg_run, scenes, tmp_path):
    metrics = json.loads((seg_run / "metrics.json").read_text())
    assert (metrics["images"], metrics["branches"]) == (metrics["pictures"], metrics["outputs"])
    image = next((scenes / "images").rglob("*.*"))
    masks = [
        qd4v.predict(seg_run, out=tmp_path / x[0], **{x: image}) for x in ("images", "pictures")
    ]
    assert masks[0][0].read_bytes() == masks[1][0].read_bytes()


def test_branches_choose_what_outputs_does(scenes, voc, backbone, tmp_path):
    options = {"model.backbone.branches": 1}
    found = qd4v.train_seg(data=scenes, backbone=backbone, work_dir=tmp_path, cfg_options=options)
    assert found["branches"] == qd4v.evaluate(tmp_path)["outputs"] == ["member 1"]
    options, run = {**QUICK_DETECTOR, "QD4V.BRANCHES": "member1"}, tmp_path.with_suffix(".det")
    found = qd4v.train_det(data=voc, backbone=backbone, work_dir=run, cfg_options=options)
    assert found["branches"] == ["member 1"]


def test_the_estimators_and_the_bound_take_a_fraction_or_a_share():
    X, y = np.random.default_rng(0).normal(size=(40, 4)), np.arange(40) % 2
    given = ({"held_out_fraction": 0.5}, {"held_out_share": 0.5}, {})
    usual, released, default = (qd4v.StackedClassifier(2, **x).fit(X, y).weights_ for x in given)
    assert list(usual) == list(released) != list(default)
    sizes = dict.fromkeys(("members", "feature_norm", "head_norm", "head_l2", "fusion_l2"), 1)
    keys = ("train_fraction", "train_share")
    assert len({qd4v.error_bound(0, samples=99, **sizes, **{key: 0.5}) for key in keys}) == 1
