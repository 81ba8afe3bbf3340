"""The commands from start to report, on generated trees with all the side files of a download.

Those of train-seg are in test_published_seg.py.
"""

import json

import pytest
from published import classification, regression
from published.ade20k import write_ade20k
from published.cityscapes import write_cityscapes
from published.imagenet import FORMS, write_imagenet
from published.voc import CLASSES, write_voc
from samples import QUICK_DETECTOR, ROOT, slow

from qd4v_pretrain.train.engine import Trainer
from qd4v_tools import check, linear_eval, pretrain, train_det

pytestmark = pytest.mark.lengthy


@pytest.fixture(scope="module")
def devkit(tmp_path_factory):
    return write_voc(tmp_path_factory.mktemp("voc"))


@pytest.fixture
def run(backbone, tmp_path):
    """Runs a script to its report, and gives its metrics."""

    def run_script(script, *words):
        folder = tmp_path / "run"
        flags = ["--backbone", backbone, "--work-dir", folder, "--device", "cpu"]
        assert script.main([str(word) for word in (*flags, *words)]) == 0
        assert (folder / "report.html").is_file()
        return json.loads((folder / "metrics.json").read_text())

    return run_script


@pytest.fixture
def pretrained(run, monkeypatch):
    """Gives the images and labels that reached the trainer, and the run's metrics."""
    given, start = [], Trainer.__init__

    def note(trainer, ensemble, images, *others, **named):
        given.append(images)
        start(trainer, ensemble, images, *others, **named)

    def pretrain_on(data, *config):
        options = ["steps=1", "batch_size=4", "size=32", "members=2", "report_images=4"]
        metrics = run(pretrain, *config, "--data", data, "--cfg-options", *options)
        return given[0], metrics

    monkeypatch.setattr(Trainer, "__init__", note)
    return pretrain_on


@pytest.fixture
def checked(tmp_path):
    def check_folder(data, *flags):
        out = tmp_path / "check"
        assert check.main([str(data), "--out", str(out), *flags]) == 0
        return json.loads((out / "check.json").read_text())

    return check_folder


@pytest.mark.slow
def test_train_det_on_voc_trains_on_both_years_trainval_and_reports_on_2007s_test(run, devkit):
    options = [word for pair in {**QUICK_DETECTOR, "SOLVER.MAX_ITER": 2}.items() for word in pair]
    metrics = run(train_det, "--data", devkit.root, ROOT / "configs/voc_qd.yaml", *options)
    assert (metrics["split"], metrics["rule"]) == ("test", "voc07")
    assert metrics["classes"] == list(CLASSES)
    assert metrics["images"] == {"fit": len(devkit.trainval) - 1, "held_out": 1, "report": 4}


def test_pretrain_on_voc_takes_every_training_image_and_none_of_test(pretrained, devkit):
    images, metrics = pretrained(devkit.root)
    optional = set(devkit.years[2012].outside_main)
    assert sorted(set(images.paths) - optional) == sorted(devkit.trainval)
    assert metrics["split"] == "test"


@pytest.mark.parametrize("extras", [False, slow(True)])
def test_pretrain_on_cityscapes_takes_the_images_and_no_label_file(pretrained, tmp_path, extras):
    tree = write_cityscapes(tmp_path, train_ids=extras, coarse=extras)
    images, _ = pretrained(tree.root)
    assert sorted(images.paths) == sorted(tree.images["train"] + tree.images.get("train_extra", []))


@pytest.mark.slow
def test_pretrain_on_ade20k_takes_the_training_images(pretrained, tmp_path):
    tree = write_ade20k(tmp_path)
    assert sorted(pretrained(tree.root)[0].paths) == tree.images["train"]


@pytest.mark.parametrize("form", ["archives", slow("sorted"), "kaggle"])
def test_supervised_pretrain_on_imagenet_trains_on_its_classes(pretrained, tmp_path, caplog, form):
    tree = write_imagenet(tmp_path, form)
    images, metrics = pretrained(tree.root, ROOT / "configs/pretrain/supervised.yaml")
    labels = {x: tree.wnids[label] for x, label in zip(images.paths, images.labels, strict=True)}
    assert labels == {path: tree.classes[path] for path in tree.images["train"]}
    if form == "sorted":
        assert (metrics["split"], metrics["metric"]) == ("val", "top1")
    else:
        assert "no labels" in caplog.text


def test_check_counts_the_boxes_of_voc_and_not_the_parts_of_people(checked, devkit):
    found = checked(devkit.root, "--task", "detection")
    assert found["classes"] == list(CLASSES)
    assert found["images"] == {"train": len(devkit.trainval), "test": len(devkit.test)}
    names = [name for image in devkit.trainval for name, _, _ in devkit.boxes[image]]
    assert found["counts"]["train"] == [names.count(name) for name in CLASSES]


def test_check_names_the_labels_of_voc_that_its_task_does_not_read(checked, devkit, caplog):
    checked(devkit.root, "--task", "detection")
    assert "SegmentationClass" in caplog.text
    assert "No problems" not in caplog.text


@pytest.mark.parametrize("year", [2007, 2012])
def test_check_finds_the_class_masks_of_a_year_of_voc_by_their_own_lists(checked, devkit, year):
    own = devkit.years[year]
    found = checked(own.folder, "--task", "segmentation")
    assert found["classes"] == ["background", *CLASSES]
    assert found["images"] == {split: len(images) for split, images in own.segmentation.items()}


def test_check_does_not_take_the_instance_masks_of_voc_for_images(checked, devkit):
    notes = checked(devkit.years[2012].folder, "--task", "segmentation")["notes"]
    assert [note for note in notes if "no mask" in note and "SegmentationObject" in note] == []


def test_check_passes_a_whole_vocdevkit_with_no_task_named(checked, devkit):
    assert checked(devkit.root)["classes"][-20:] == list(CLASSES)


@pytest.mark.parametrize("extras", [False, True])
def test_check_finds_the_fine_labels_of_cityscapes(checked, tmp_path, extras):
    tree = write_cityscapes(tmp_path, (3, 2, 2), train_ids=extras, coarse=extras)
    found = checked(tree.root)
    assert (found["images"], len(found["classes"])) == ({"train": 3, "val": 2}, 19)
    pixels = zip(found["classes"], found["counts"]["val"], strict=True)
    assert tuple(name for name, count in pixels if count) == tree.shown


@pytest.mark.parametrize("release_test", [False, True])
def test_check_finds_the_labelled_splits_of_ade20k(checked, tmp_path, release_test):
    tree = write_ade20k(tmp_path / "ade", (3, 2), release_test)
    found = checked(tree.root.parent if release_test else tree.root)
    assert (found["images"], len(found["classes"])) == ({"train": 3, "val": 2}, 150)
    pixels = zip(found["classes"], found["counts"]["val"], strict=True)
    assert tuple(name for name, count in pixels if count) == tree.shown


@pytest.mark.parametrize("form", FORMS)
def test_check_finds_the_classes_of_imagenet_by_its_name(checked, tmp_path, form):
    tree = write_imagenet(tmp_path, form, (2, 1, 1))
    found = checked(f"imagenet={tree.root}")
    assert (found["classes"], found["images"]) == (tree.wnids, {"train": 8, "val": 4})


@pytest.mark.parametrize("form", ["archives", "sorted"])
def test_check_finds_the_classes_of_imagenet_as_a_plain_folder(tmp_path, form):
    tree = write_imagenet(tmp_path, form, (2, 1, 1))
    found = check.check(tree.root, out=tmp_path / "check")
    assert (found["task"], found["classes"]) == ("classification", tree.wnids)
    assert found["counts"]["train"] == [2] * 4


def test_check_never_takes_kaggles_boxes_of_imagenet_for_classes(tmp_path, capsys):
    tree, out = write_imagenet(tmp_path, "kaggle", (2, 1, 1)), tmp_path / "check"
    if check.main([str(tree.root), "--out", str(out)]) == 2:
        assert "imagenet=" in capsys.readouterr().err
    else:
        assert json.loads((out / "check.json").read_text())["classes"] == tree.wnids


@pytest.mark.parametrize(
    ("name", "write", "metric", "sizes"),
    [
        ("dtd", classification.write_dtd, "top1", (6, 6, 6)),
        ("mpii", regression.write_mpii, "PCK", (8, 2, 2)),
        slow("300w", regression.write_300w, "R2", (3, 3, 4)),
        slow("aloi", regression.write_aloi, "R2", (28, 10, 10)),
        slow("imagenet", write_imagenet, "top1", (14, 2, 8)),
    ],
)
def test_linear_eval_reports_on_a_published_set(run, tmp_path, name, write, metric, sizes):
    data = write(tmp_path / "data").root
    metrics = run(
        linear_eval, "published.yaml", "--data", f"{name}={data}", "--cfg-options", "size=32"
    )
    assert (metrics["data"], metrics["metric"]) == (name, metric)
    assert metrics["images"] == dict(zip(("fit", "held_out", "report"), sizes, strict=True))
