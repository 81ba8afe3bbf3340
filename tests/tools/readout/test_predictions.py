"""What a readout sees of an image, and what its answers mean."""

import json
import shutil

import numpy as np
import pytest
import yaml
from PIL import Image, ImageDraw
from readout_samples import COLOURS, COUNTS, write_colours, write_dots

import qd4v
from qd4v_core.pipeline.storing import load_model
from qd4v_tools.readout.task import Readouts


def write_marked(root, marks):
    """Wide, noisy images. `marks` gives each class the place and colour of a band on them."""
    chance = np.random.default_rng(0)
    for split, count in COUNTS.items():
        for name, (left, colour) in marks.items():
            (root / split / name).mkdir(parents=True)
            for index in range(count // 2):
                noise = chance.integers(100, 156, (9, 16, 3), np.uint8)
                image = Image.fromarray(noise).resize((160, 90))
                ImageDraw.Draw(image).rectangle((left, 0, left + 25, 90), colour)
                image.save(root / split / name / f"{index}.png")
    return root


@pytest.fixture(scope="module")
def edges(tmp_path_factory):
    """The classes differ only where a centre crop does not reach."""
    return write_marked(tmp_path_factory.mktemp("edges"), {"a": (0, "red"), "b": (0, "blue")})


def test_the_default_classifier_sees_the_edges_of_a_wide_image(edges, backbone, tmp_path):
    runtime = pytest.importorskip("onnxruntime")
    run = tmp_path / "run"
    assert qd4v.linear_eval(data=edges, backbone=backbone, work_dir=run)["fused"] == 100
    qd4v.export(run, out=tmp_path / "model.onnx")
    model, session = qd4v.load(run), runtime.InferenceSession(tmp_path / "model.onnx")
    for path in edges.glob("test/*/*.png"):
        (exported,) = session.run(None, {"picture": np.asarray(Image.open(path))[None]})
        assert model.classes[model(path).label] == path.parent.name
        assert model.classes[exported.argmax()] == path.parent.name


def test_the_published_protocol_and_an_earlier_run_keep_the_crop(edges, backbone, tmp_path):
    flags = {"data": edges, "backbone": backbone, "work_dir": tmp_path}
    qd4v.linear_eval("published.yaml", cfg_options={"size": 48}, **flags)
    assert load_model(Readouts(), tmp_path).view.frame == "centre"

    cropped = qd4v.linear_eval(cfg_options={"view": "centre"}, overwrite=True, **flags)
    config = yaml.safe_load((tmp_path / "config.yaml").read_text())
    (tmp_path / "config.yaml").write_text(yaml.safe_dump({**config, "view": "auto"}))
    for _ in range(2):
        assert qd4v.linear_eval(resume=True, **flags)["scores"] == cropped["scores"]
        assert load_model(Readouts(), tmp_path).view.frame == "centre"


def test_classes_that_say_a_side_are_not_mirrored(backbone, tmp_path):
    data = write_marked(tmp_path / "data", {"left": (20, "red"), "right": (115, "red")})
    options = {"views": 8}
    qd4v.linear_eval(data=data, backbone=backbone, work_dir=tmp_path / "run", cfg_options=options)
    views = (
        load_model(Readouts(), tmp_path / "run").view(Image.open(data / "test/left/0.png")).float()
    )
    redness = (views[:, 0] - views[:, 2]).mean(dim=1)
    assert redness[:, 24:].max() < 60


def test_other_data_is_scored_on_every_image_among_every_class(readout_run, tmp_path):
    run = shutil.copytree(readout_run, tmp_path / "run")
    # The model takes these "red" images for green, which this data set lacks.
    colours = {"=red": (70, 200, 40), "blue": COLOURS["blue"], "grey": (90, 90, 90)}
    other = write_colours(tmp_path / "other", {"test": 12}, colours, seed=1)
    model, paths = qd4v.load(run), list(other.rglob("*.png"))
    assert sum(model.classes[model(path).label] == path.parent.name for path in paths) == 4

    metrics = qd4v.evaluate(run, data=other)
    assert (metrics["fused"], metrics["images"]["report"]) == (pytest.approx(100 / 3), 12)
    each = dict(zip(metrics["classes"], metrics["scores"]["fused"]["each"], strict=True))
    assert each == {"<b>green": None, "=red": 0, "blue": 100, "grey": 0}
    shifted = qd4v.evaluate(run, shift=other)
    assert shifted["images"]["report"] == 8
    assert len(list(run.glob("evaluations/other-*"))) == 2


def test_a_shift_is_for_readouts_and_takes_the_place_of_data(readout_run, seg_run, refused):
    assert "for readouts" in refused("evaluate", seg_run, "--shift", "a")
    assert "only one" in refused("evaluate", readout_run, "--shift", "a", "--data", "b")


def write_boxed_dots(root, crowded):
    """Each dot has a close box. Where `crowded`, one training image has two objects."""
    write_dots(root)
    for split in COUNTS:
        document = json.loads((root / f"{split}.json").read_text())
        for index, entry in enumerate(document["annotations"]):
            x, y = entry["keypoints"][:2]
            entry["bbox"] = [x - 20 - index % 9, y - 14 - index % 7, 48, 34]
        if crowded and split == "train":
            document["annotations"].append(document["annotations"][0])
        (root / f"{split}.json").write_text(json.dumps(document))
    return root


@pytest.mark.lengthy
def test_a_model_of_crops_says_so_and_is_scored_on_crops(backbone, tmp_path, caplog, refused):
    crowded, run = write_boxed_dots(tmp_path / "crowded", True), tmp_path / "run"
    single = write_boxed_dots(tmp_path / "single", False)
    metrics = qd4v.linear_eval(data=crowded, backbone=backbone, work_dir=run)
    for use in (
        lambda: qd4v.load(run),
        lambda: qd4v.predict(run, single / "test", out=tmp_path / "out"),
    ):
        caplog.clear()
        use()
        assert caplog.text.count("takes a close crop around one object") == 1
    assert metrics["fit"]["crops"]
    assert qd4v.evaluate(run, data=single)["scores"] == metrics["scores"]

    caplog.clear()
    qd4v.linear_eval(data=single, backbone=backbone, work_dir=run, overwrite=True)
    qd4v.load(run)
    assert "close crop" not in caplog.text
    assert "several objects" in refused("evaluate", run, "--data", crowded)


def fitted_on_noisy_labels(backbone, folder, split, method):
    """The probabilities of one split's images, and their labels."""
    colours = {"a": (200, 40, 40), "b": (40, 40, 200)}
    data = write_colours(folder / "data", {"train": 100, "val": 100, "test": 100}, colours)
    for path in list(data.rglob("*[01].png")):  # a fifth of the labels cannot be predicted
        path.rename(path.parents[1] / {"a": "b", "b": "a"}[path.parent.name] / path.name)
    options = {"epochs": 2, "lrs": [1e-3], "size": 32, "batch_size": 8, "split_by": "name"}
    run = folder / "run"
    qd4v.linear_eval(data=data, backbone=backbone, work_dir=run, method=method, cfg_options=options)
    model, paths = qd4v.load(run), list(data.glob(f"{split}/*/*.png"))
    labels = [model.classes.index(path.parent.name) for path in paths]
    return np.array([result.probabilities for result in model(paths)]), np.array(labels)


@pytest.mark.lengthy
def test_a_probe_is_right_as_often_as_its_probabilities_say(backbone, tmp_path):
    probabilities, labels = fitted_on_noisy_labels(backbone, tmp_path, "test", "probe")
    accuracy = np.mean(probabilities.argmax(axis=1) == labels)
    assert accuracy == pytest.approx(0.8, abs=0.05)
    assert probabilities.max(axis=1).mean() == pytest.approx(accuracy, abs=0.06)


@pytest.mark.lengthy
def test_no_other_temperature_suits_a_fine_tuned_classifier_better(backbone, tmp_path):
    probabilities, labels = fitted_on_noisy_labels(backbone, tmp_path, "val", "finetune")

    def loss(power):
        sharpened = probabilities**power
        return -np.log(sharpened[np.arange(len(labels)), labels] / sharpened.sum(axis=1)).mean()

    assert loss(1) < min(map(loss, (0.5, 2, 4))) + 0.005
