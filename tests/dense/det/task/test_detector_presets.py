import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from samples import ROOT

from qd4v_dense.data.boxes.data import check_boxes, read_boxes
from qd4v_dense.det.config import sources_of, tiling_of
from qd4v_dense.det.data.schedule import resized
from qd4v_dense.det.task.presets import EFFORTS, Profile, choose, preset_values
from qd4v_dense.det.task.settings import check_config, keys_given, read_config, variant

CONFIG = ROOT / "configs" / "folder_det.yaml"


def chosen(size, side, images=100, preset="default"):
    boxes = side * np.exp(np.random.default_rng(0).normal(0, 0.3, (5 * images, 2)))
    cfg = read_config(CONFIG, {"QD4V.DATA.ROOT": "data"})
    return variant(cfg, choose(preset, Profile(images, size, max(size), boxes)))


SIDES = st.integers(64, 9000)


@given(SIDES, SIDES, st.floats(2, 500), st.integers(1, 3000), st.sampled_from(list(EFFORTS)))
def test_any_data_gets_a_valid_config_within_the_presets_pixels(width, height, side, count, preset):
    cfg, size = chosen((width, height), side, count, preset), (width, height)
    check_config(cfg)
    whole = resized(size, cfg.INPUT.MIN_SIZE_TEST, cfg.INPUT.MAX_SIZE_TEST)
    seen = tiling.tiles(size)[0].seen_at if (tiling := tiling_of(cfg)).cuts(size) else whole
    assert math.prod(seen) < 1.6 * EFFORTS[preset].pixels


def test_only_small_objects_in_large_images_are_tiled():
    cases = [((4000, 3000), 20), ((4000, 3000), 400), ((500, 400), 8)]
    assert [tiling_of(chosen(*case)).cuts(case[0]) for case in cases] == [True, False, False]


def test_with_plenty_of_images_a_members_time_goes_to_further_iterations():
    few, many = (chosen((500, 400), 30, images) for images in (200, 400))
    assert [len(sources_of(cfg)) for cfg in (few, many)] == [2, 1]
    assert many.QD4V.DETAIL and EFFORTS["default"].iterations < many.SOLVER.MAX_ITER


def test_the_anchors_follow_the_boxes():
    small, large = (chosen((500, 400), x).MODEL.ANCHOR_GENERATOR.SIZES for x in (30, 200))
    assert small[0][0] < 30 < small[-1][-1]
    assert large[0][0] > 3 * small[0][0]


@pytest.mark.parametrize("in_file", [False, True])
def test_what_the_user_sets_is_kept(voc, tmp_path, in_file):
    options, path = {"SOLVER.MAX_ITER": 7, "QD4V.BACKBONE": "mine"}, tmp_path / "mine.yaml"
    path.write_text(f"_BASE_: {CONFIG}\nSOLVER: {{MAX_ITER: 7}}\nQD4V: {{BACKBONE: mine}}")
    config, options = (path, {}) if in_file else (CONFIG, options)
    cfg = read_config(config, options)
    truths = check_boxes(read_boxes(voc).splits, ["ball", "house", "tree"]).truths["train"]
    cfg = variant(cfg, preset_values(cfg, keys_given(config, options), truths))
    assert (cfg.SOLVER.MAX_ITER, sources_of(cfg), cfg.QD4V.DETAIL) == (7, ["mine"], "")
    assert cfg.INPUT.MIN_SIZE_TEST == 288
