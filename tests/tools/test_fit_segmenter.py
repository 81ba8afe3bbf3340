"""``qd4v.fit_segmenter``, on arrays, PIL images and paths."""

import gc
import json
import tempfile
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from samples import contents

import qd4v
from qd4v_core.data.roles import Splitter
from qd4v_dense.data.masks.arrays import write_data_set

CLASSES = ["ground", "square"]
QUICK = {"train_cfg.steps": 60, "train_cfg.max_locations": 2000, "train_cfg.views": 0}


def squares(count, seed=0):
    """Generated noise with a red square, and masks of that."""
    generator, images, masks = np.random.default_rng(seed), [], []
    for _ in range(count):
        image, mask = generator.integers(0, 120, (40, 48, 3), np.uint8), np.zeros((40, 48), int)
        top, left = generator.integers(0, 20, 2)
        mask[top : top + 18, left : left + 22] = 1
        image[mask == 1, 0] += 130
        images.append(image)
        masks.append(mask)
    return images, masks


@pytest.fixture(scope="module")
def fit(backbone):
    def run(images, masks, **keywords):
        usual = {"classes": CLASSES, "backbone": backbone, "folds": 0, "cfg_options": QUICK}
        return qd4v.fit_segmenter(images, masks, device="cpu", **(usual | keywords))

    return run


@pytest.fixture(scope="module")
def model(fit):
    return fit(*squares(8))


def test_arrays_give_a_model_that_segments_new_images(model):
    (image,), (mask,) = squares(1, seed=1)
    result = model(image)
    assert model.classes == CLASSES
    assert (result.mask == mask).mean() > 0.95
    assert result.probabilities.shape == (2, 40, 48)
    assert model.metrics["fused"] > 85


@pytest.mark.lengthy
def test_it_is_the_model_that_train_seg_fits(model, backbone, tmp_path):
    data = model.save(tmp_path / "saved") / "labelled"
    flags = {"backbone": backbone, "folds": 0, "cfg_options": QUICK, "device": "cpu"}
    metrics = qd4v.train_seg(data=data, work_dir=tmp_path / "run", **flags)
    assert (metrics["classes"], metrics["scores"]) == (CLASSES, model.metrics["scores"])


@pytest.mark.lengthy
def test_a_saved_model_is_a_run_like_any_other(fit, tmp_path, monkeypatch):
    (scratch := tmp_path / "scratch").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(scratch))
    model, (images, _) = fit(*squares(8)), squares(2, seed=1)
    run, expected, metrics = model.save(tmp_path / "run"), model(images[0]), model.metrics
    expected = (expected.mask, expected.probabilities)
    del model
    gc.collect()
    assert not list(scratch.glob("qd4v-*"))
    assert not any(b"scratch" in content for content in contents(run).values())

    found = qd4v.load(run, "cpu")(images[0])
    assert np.array_equal(found.mask, expected[0])
    assert np.array_equal(found.probabilities, expected[1])
    assert json.loads((run / "metrics.json").read_text())["scores"] == metrics["scores"]
    assert qd4v.evaluate(run)["scores"] == metrics["scores"]
    assert not (run / "evaluations").exists()
    assert qd4v.prune(run, keep=1, work_dir=tmp_path / "pruned")["fused"] > 50


def test_saving_replaces_only_what_it_is_allowed_to(model, tmp_path):
    run = model.save(tmp_path / "run")
    with pytest.raises(qd4v.InputError, match="already holds a run"):
        model.save(run)
    with pytest.raises(qd4v.InputError, match="labelled is an input"):
        qd4v.train_seg(data=run / "labelled", work_dir=run, overwrite=True)
    model.save(run, overwrite=True)
    Image.new("L", (48, 40)).save(run / "labelled/masks/0.png")
    before = contents(run)
    with pytest.raises(qd4v.InputError, match=r"0\.png .* has been changed"):
        model.save(run, overwrite=True)
    assert contents(run) == before


def as_files(images, masks, folder):
    paths = [[folder / f"{side} {i}.png" for i in range(len(images))] for side in ("a", "b")]
    for image, mask, image_path, mask_path in zip(images, masks, *paths, strict=True):
        Image.fromarray(image).save(image_path)
        Image.fromarray(mask.astype(np.uint8)).save(mask_path)
    return paths[0], map(str, paths[1])


FORMS = {
    "paths": as_files,
    "PIL images": lambda x, y, _: (
        map(Image.fromarray, x),
        [Image.fromarray(mask.astype(np.uint8)).convert("P") for mask in y],
    ),
    "one array, and booleans": lambda x, y, _: (np.stack(x), np.stack(y) > 0),
    "tensors, and 0 and 255": lambda x, y, _: (
        torch.tensor(np.stack(x)),
        255 * torch.tensor(np.stack(y)),
    ),
    "floats with a last axis": lambda x, y, _: (x, [mask[..., None].astype(float) for mask in y]),
}


@pytest.mark.lengthy
@pytest.mark.parametrize("form", FORMS)
def test_every_form_of_the_same_data_gives_the_same_mask(fit, model, form, tmp_path):
    other = fit(*FORMS[form](*squares(8), tmp_path))
    (image,), _ = squares(1, seed=1)
    assert other.classes == CLASSES
    assert (other(image).mask == model(image).mask).mean() > 0.97


@pytest.mark.lengthy
@pytest.mark.parametrize(
    "convert",
    [lambda x: x / 255, lambda x: x[..., 0], lambda x: x[..., 0].astype(np.uint16) * 16],
    ids=["floats", "grey", "12 bits"],
)
def test_the_model_takes_images_in_the_form_that_it_was_fitted_on(fit, convert):
    images, masks = squares(9)
    model = fit([convert(image) for image in images[:8]], masks[:8])
    assert (model(convert(images[8])).mask == masks[8]).mean() > 0.9


@pytest.mark.lengthy
def test_scribbles_leave_the_other_pixels_unlabelled(fit):
    images, masks = squares(9)
    strokes = [np.where(np.arange(40)[:, None] % 5 == 0, mask, -1) for mask in masks[:8]]
    model = fit(images[:8], strokes)
    assert model.metrics["labelled_fraction"] == pytest.approx(0.2)
    assert (model(images[8]).mask == masks[8]).mean() > 0.9


@pytest.mark.lengthy
def test_a_group_stays_on_one_side(fit, tmp_path):
    run = fit(*squares(12), groups=[number // 2 for number in range(12)]).save(tmp_path / "run")
    splits = json.loads((run / "splits.json").read_text())
    sides = [
        {int(Path(x).stem) // 2 for x in splits[side]} for side in ("fit", "held_out", "report")
    ]
    assert sum(map(len, sides)) == 6


@pytest.mark.parametrize("count", [20, 50, 100])
def test_about_the_usual_fraction_of_the_images_is_held_out(tmp_path, count):
    write_data_set(tmp_path / "data", *squares(count), CLASSES, None)
    names = sorted((tmp_path / "data/images").iterdir())
    splitter = Splitter(tmp_path / "data", file_of=Path, source_of=Path)
    assert 0.1 <= len(splitter.hold_out(names)[1]) / count <= 0.25


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda x, y: (x, y[:-1]), "8 images and 7 masks"),
        (lambda x, y: ([], []), "`images` is empty"),
        (lambda x, y: ("photos", y), "use qd4v.train_seg"),
        (lambda x, y: ([*x[:7], None], y), r"images\[7\] is a NoneType"),
        (lambda x, y: ([*x[:7], "gone.png"], y), r"images\[7\] is gone.png, which is not a file"),
        (lambda x, y: ([own.transpose(2, 0, 1) for own in x], y), "channels come last"),
        (lambda x, y: (x, [*y[:7], y[7][:11]]), r"masks\[7\]"),
        (lambda x, y: (x, [*y[:7], y[7] + np.eye(40, 48, dtype=int) * 7]), r"masks\[7\]"),
    ],
)
def test_a_mistake_is_named_in_the_callers_terms(fit, change, message):
    with pytest.raises(qd4v.InputError, match=message) as raised:
        fit(*change(*squares(8)))
    assert "qd4v-" not in str(raised.value)


def test_a_saved_run_that_is_moved_reads_its_own_data(model, tmp_path):
    run = model.save(tmp_path / "run").rename(tmp_path / "moved")
    assert qd4v.evaluate(run, device="cpu")["scores"] == model.metrics["scores"]
    assert not (run / "evaluations").exists()


@pytest.mark.parametrize("classes", [{"square": 1, "ground": 0}, set(CLASSES), iter(CLASSES)])
def test_classes_whose_order_is_not_that_of_the_values_are_refused(fit, classes):
    with pytest.raises(qd4v.InputError, match="must be a list of names"):
        fit(*squares(8), classes=classes)
