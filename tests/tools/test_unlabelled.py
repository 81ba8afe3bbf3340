"""``train-seg --unlabelled``, and the images of a data folder that have no labels."""

import json
import shutil

import numpy as np
import pytest
from PIL import Image
from safetensors.torch import load_file
from samples import assert_same_state, write_values

import qd4v
from qd4v_core.data import unlabelled
from qd4v_core.data.fingerprints import digest_of
from qd4v_core.errors import InputError
from qd4v_dense.pixels import teaching
from qd4v_dense.pixels.task import fitting
from qd4v_tools.scenes import draw_scene, write_scenes

SIZE = (96, 72)
QUICK = {"train_cfg.steps": 40, "train_cfg.max_locations": 6000, "train_cfg.views": 0}


def write_more(folder, count, first=100):
    folder.mkdir(parents=True, exist_ok=True)
    for seed in range(first, first + count):
        draw_scene(SIZE, seed)[0].save(folder / f"more_{seed}.jpg", quality=92)
    return folder


@pytest.fixture
def data(tmp_path):
    write_scenes(tmp_path / "data", {"train": 5, "val": 2, "test": 3}, SIZE)
    return tmp_path / "data"


@pytest.fixture
def train(data, backbone, tmp_path):
    def run(name="run", options=(), **flags):
        usual = {"data": data, "backbone": backbone, "cfg_options": QUICK | dict(options)}
        return qd4v.train_seg(work_dir=tmp_path / name, **(usual | flags))["fit"]

    return run


@pytest.fixture
def taught(monkeypatch):
    """The names of the unlabelled images that each fit was given."""
    names, views = [], fitting.unlabelled_views

    def watched(cfg, images, processes):
        names.append({x.path.name for x in images})
        return views(cfg, images, processes)

    monkeypatch.setattr(fitting, "unlabelled_views", watched)
    return names


def state_of(run):
    return load_file(run / "model.safetensors")


@pytest.mark.lengthy
def test_they_change_the_model_and_the_test_labels_do_not(train, data, tmp_path, monkeypatch):
    monkeypatch.setattr(teaching, "DOUBT", 1000)
    more = write_more(tmp_path / "more", 6)
    assert "unlabelled" not in train("plain")
    outcome = train(unlabelled=more)["unlabelled"]
    assert (outcome["images"], outcome["used"]) == (6, True)
    with pytest.raises(AssertionError):
        assert_same_state(state_of(tmp_path / "run"), state_of(tmp_path / "plain"))
    assert "6 unlabelled images" in (tmp_path / "run/report.html").read_text()
    digests = json.loads((tmp_path / "run/splits.json").read_text())["digests"]
    assert digest_of(more / "more_100.jpg") in digests

    for path in (data / "masks/test").iterdir():
        write_values(path, np.asarray(Image.open(path))[::-1])
    train("turned", unlabelled=more)
    assert_same_state(state_of(tmp_path / "run"), state_of(tmp_path / "turned"))


@pytest.mark.lengthy
def test_the_model_without_them_is_kept_if_they_hurt(train, tmp_path, monkeypatch):
    def upside_down(*arguments):
        right = labels(*arguments)
        return right._replace(own=lambda: ((x, mask.flip(0)) for x, mask in right.own()))

    labels = teaching.pseudo_labels
    monkeypatch.setattr(teaching, "pseudo_labels", upside_down)
    steps = {"train_cfg.steps": 120}
    plain, fit = (
        train("plain", steps),
        train("run", steps, unlabelled=write_more(tmp_path / "m", 6)),
    )
    assert not fit.pop("unlabelled")["used"]
    assert fit == plain
    assert_same_state(state_of(tmp_path / "run"), state_of(tmp_path / "plain"))
    assert "without them" in (tmp_path / "run/report.html").read_text()


def test_no_copy_of_a_reported_image_is_learnt_from(train, data, tmp_path, taught):
    more = write_more(tmp_path / "more", 2)
    first, second, _ = sorted((data / "images/test").iterdir())
    shutil.copy(first, more / "copy.jpg")
    Image.open(second).resize((144, 108)).save(more / "larger.jpg")
    shutil.copy(more / "more_100.jpg", more / "twice.jpg")
    (more / "cut.jpg").write_bytes(first.read_bytes()[:300])
    train(unlabelled=more)
    assert taught == [{"more_100.jpg", "more_101.jpg"}]


@pytest.mark.lengthy
def test_no_fold_learns_from_a_copy_of_an_image_that_folds_score(train, tmp_path, taught):
    write_scenes(few := tmp_path / "few", {"train": 6}, SIZE)
    more = write_more(tmp_path / "more", 1)
    Image.open(few / "images/train/scene_0002.jpg").resize((144, 108)).save(more / "larger.jpg")
    train(data=few, unlabelled=more, folds=2)
    assert taught == [{"more_100.jpg"}, {"more_100.jpg"}, {"more_100.jpg", "larger.jpg"}]


@pytest.mark.parametrize("folder", ["unlabelled", "images/train", "images/unlabeled"])
def test_those_in_the_data_folder_are_found(train, data, folder, taught):
    write_more(data / folder, 3)
    write_more(data / "figures", 2, first=200)
    write_more(data / "test/unlabelled", 2, first=300)
    train()
    assert taught == [{"more_100.jpg", "more_101.jpg", "more_102.jpg"}]


@pytest.mark.lengthy
def test_they_are_left_alone_by_a_config_with_no_preset_or_on_request(train, data, taught):
    write_more(data / "unlabelled", 3)
    train("linear", config="folder_qd.py")
    train("refused", unlabelled=False)
    assert not taught
    assert train("asked", config="folder_qd.py", unlabelled=True)["unlabelled"]["images"] == 3


@pytest.mark.lengthy
def test_files_that_a_pattern_passes_over_are_not_unlabelled(train, data, taught):
    write_more(data / "images/train", 3)
    train(images="images/*/scene_*.jpg")
    assert not taught


def test_a_lost_mask_or_a_test_image_with_none_is_still_refused(train, data):
    write_more(data / "images/train", 1)
    write_more(data / "images/test", 3, first=200)
    with pytest.raises(InputError, match=r"(?s)more_100.jpg: no mask.*more_200.jpg: no mask"):
        train()


@pytest.mark.lengthy
def test_only_so_many_are_opened_and_fewer_are_learnt_from(train, tmp_path, monkeypatch, taught):
    opened, look = [], unlabelled.look_at
    monkeypatch.setattr(unlabelled, "look_at", lambda *x: opened.append(x) or look(*x))
    monkeypatch.setattr(unlabelled, "MOST_OPENED", 6)
    monkeypatch.setattr(unlabelled, "MOST_LEARNT", 2)
    train(unlabelled=write_more(tmp_path / "more", 20))
    assert (len(opened), taught) == (6, [{"more_100.jpg", "more_119.jpg"}])


def test_mistakes_are_refused_before_a_run_begins(train, data, tmp_path):
    (tmp_path / "empty").mkdir()
    more = write_more(tmp_path / "more", 1)
    for flags, words in (
        ({"unlabelled": tmp_path / "none"}, "does not exist"),
        ({"unlabelled": tmp_path / "empty"}, "holds no images"),
        ({"unlabelled": data / "images/test"}, "no unlabelled image"),
        ({"unlabelled": more, "config": "folder_qd_sgd.py", "cfg_options": {}}, "kept features"),
        ({"invariant_to": "color"}, "colour"),
        ({"invariant_to": "blur", "config": "folder_qd_sgd.py", "cfg_options": {}}, "SGD"),
    ):
        with pytest.raises(InputError, match=words):
            train(**flags)
        assert not (tmp_path / "run").exists()


@pytest.mark.lengthy
def test_a_run_is_not_resumed_with_other_ones(train, tmp_path):
    train(unlabelled=write_more(tmp_path / "more", 2))
    with pytest.raises(InputError, match="cannot be resumed"):
        train(unlabelled=write_more(tmp_path / "more", 1, first=200), resume=True)


@pytest.mark.lengthy
def test_from_python_they_may_be_arrays_and_are_saved_with_the_run(backbone, tmp_path):
    images, masks, _ = zip(*(draw_scene(SIZE, seed) for seed in range(9)), strict=True)
    model = qd4v.fit_segmenter(
        images[:5],
        [np.asarray(mask) for mask in masks[:5]],
        unlabelled=map(np.asarray, images[5:]),
        invariant_to="colour",
        backbone=backbone,
        cfg_options={**QUICK, "train_cfg.views": 1},
    )
    assert model.metrics["fit"]["unlabelled"]["images"] == 4
    assert "colour" in model.metrics["fit"]["families"]
    run = model.save(tmp_path / "run")
    assert len(list((run / "labelled/unlabelled").iterdir())) == 4
    assert qd4v.evaluate(run)["fused"] == pytest.approx(model.metrics["fused"], abs=0.5)
