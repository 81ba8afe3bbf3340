"""A segmenter's probabilities mean what they say, and sided classes are never mirrored."""

import pickle

import numpy as np
import pytest
from mmengine.config import Config
from PIL import Image
from samples import tiny_defaults
from seg_samples import SMALL_CROPS

import qd4v
from qd4v_dense.pixels.task.store import load_segmenter
from qd4v_tools.scenes import draw_scene


def spots(seed):
    """Bright squares, of which a random 60% are labelled as the rare class."""
    chance = np.random.default_rng(seed)
    bright = chance.random((12, 12)) < 0.08
    labelled = bright & (chance.random((12, 12)) < 0.6)
    image, mask = (np.kron(x, np.ones((8, 8))).astype(np.uint8) for x in (bright, labelled))
    return Image.fromarray(40 + 180 * image).convert("RGB"), mask


def test_confidence_is_the_fraction_that_is_right_for_a_rare_class(tmp_path, monkeypatch):
    tiny_defaults(tmp_path, monkeypatch)
    for seed in range(60):
        split = "train" if seed < 30 else "val" if seed < 56 else "test"
        image, mask = spots(seed)
        for folder, own in (("images", image), ("masks", Image.fromarray(mask))):
            (tmp_path / "data" / folder / split).mkdir(parents=True, exist_ok=True)
            own.save(tmp_path / "data" / folder / split / f"{seed}.png")
    options = {"train_cfg.steps": 60, "train_cfg.max_locations": 20_000}
    qd4v.train_seg(
        data=tmp_path / "data", work_dir=tmp_path / "run", preset="fast", cfg_options=options
    )
    images, masks = zip(*map(spots, range(100, 140)), strict=True)
    results = qd4v.load(tmp_path / "run")(images)
    called = np.stack([result.mask for result in results]) == 1
    confidence = np.stack([result.confidence for result in results])[called].mean()
    assert called.mean() > 0.04
    assert confidence == pytest.approx(np.stack(masks)[called].mean(), abs=0.07)


@pytest.mark.parametrize("tile", [None, 384])
def test_every_result_of_a_list_has_all_the_probabilities(seg_run, tile):
    model = qd4v.load(seg_run, tile=tile)
    for result in model([draw_scene(size, 0)[0] for size in ((500, 60), (70, 90))]):
        probabilities = result.probabilities
        assert probabilities.shape == (len(model.classes), *result.mask.shape)
        np.testing.assert_allclose(probabilities.sum(axis=0), 1, atol=1e-5)
        chosen = np.take_along_axis(probabilities, result.mask[None], axis=0)[0]
        np.testing.assert_allclose(chosen, result.confidence, atol=1e-6)


def test_a_pickled_result_has_its_probabilities_and_not_the_model(seg_run):
    result = qd4v.load(seg_run)(draw_scene((40, 30), 0)[0])
    content = pickle.dumps(result)
    assert len(content) < 2 * result.probabilities.nbytes
    assert np.array_equal(pickle.loads(content).probabilities, result.probabilities)


def test_a_pruned_run_is_calibrated_for_the_branches_that_it_keeps(seg_run, tmp_path):
    qd4v.prune(seg_run, keep=1, work_dir=tmp_path / "one")
    whole, pruned = (load_segmenter(run).record["fit"] for run in (seg_run, tmp_path / "one"))
    assert pruned["calibration"] == whole["subsets"][0]["calibration"] != whole["calibration"]


def name_sides(data):
    names = (data / "classes.txt").read_text().splitlines()
    (data / "classes.txt").write_text("\n".join([*names[:-2], "left hand", "right hand"]))
    return data


def test_the_default_does_not_mirror_classes_that_name_a_side(own_scenes, tmp_path, monkeypatch):
    tiny_defaults(tmp_path, monkeypatch)
    flags = {
        "preset": "default",
        "cfg_options": {"train_cfg.steps": 2, "dataset.splits": ["train"], "dataset.folds": 0},
    }
    metrics = qd4v.train_seg(data=name_sides(own_scenes), work_dir=tmp_path / "run", **flags)
    assert not {"flip", "turns"} & {*metrics["fit"]["families"]}


def test_nor_do_sgd_tta_and_the_student(own_scenes, backbone, tmp_path):
    options = {**SMALL_CROPS, "train_cfg.max_iters": 2}
    flags = {"data": name_sides(own_scenes), "backbone": backbone, "cfg_options": options}
    qd4v.train_seg("folder_qd_sgd.py", work_dir=tmp_path / "run", **flags)
    cfg = Config.fromfile(str(tmp_path / "run/config.py"))
    assert "RandomFlip" not in str(cfg.train_dataloader.dataset.pipeline)
    assert "'prob': 1" not in str(cfg.tta_pipeline)
    student = qd4v.distill(tmp_path / "run", work_dir=tmp_path / "student", steps=1)
    assert student["fit"]["distilled"]["flip"] is False
