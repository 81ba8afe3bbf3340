"""Every command finds the same splits, none trains on a reported image, and training accepts
what `qd4v check` passes.
"""

import json
import shutil
import signal
from dataclasses import replace

import numpy as np
import pytest
from exports import as_box_table, as_csv, as_cvat, cvat_shapes
from forms import (
    BOXES,
    ITEMS,
    MASKS,
    as_coco,
    as_xml,
    as_yolo,
    place,
    put,
    read_detection,
    read_segmentation,
    write_coco,
    write_each,
    write_images,
    write_lists,
    write_masks,
)
from samples import QUICK_DETECTOR, write_image

import qd4v
from qd4v_core.data.finding import finder
from qd4v_core.errors import InputError
from qd4v_dense.data.masks.layouts import Layout
from qd4v_pretrain.augment import views
from qd4v_pretrain.data.folders import ImageFiles
from qd4v_pretrain.train import preparation
from qd4v_pretrain.train.engine import Trainer
from qd4v_tools.cli import main
from qd4v_tools.readout.data.sources import Source
from qd4v_tools.readout.settings import Settings
from qd4v_tools.scenes import write_scenes, write_voc_scenes

pytestmark = pytest.mark.lengthy

YAML = "names: [café, no, wet floor]\n"
STEMS = {split: {x.stem for x in ITEMS if x.split == split} for split in ("train", "val", "test")}
QUICK = {"members": 1, "size": 32, "batch_size": 4, "reuse": 1, "workers": 0, "report_images": 4}


@pytest.fixture
def pretrained_on(monkeypatch, backbone, tmp_path):
    """Runs `qd4v.pretrain`, and gives the images that its batches were drawn from."""

    def run(data, **options):
        drawn_from, start = [], views.CropReader.__init__

        def spy(self, images, *arguments, **keywords):
            drawn_from.append(images.paths)
            start(self, images, *arguments, **keywords)

        monkeypatch.setattr(views.CropReader, "__init__", spy)
        settings = {**QUICK, "steps": 1, **options.pop("cfg_options", {})}
        folder = tmp_path / "pretrained"
        flags = {"backbone": backbone, "work_dir": folder, "device": "cpu", "overwrite": True}
        run.metrics = qd4v.pretrain(data=data, cfg_options=settings, **flags, **options)
        return drawn_from[0]

    return run


def yolo(root, images, settings):
    write_each(root, images.replace("images", "labels")[:-3] + "txt", images, as_yolo)
    put(root / "data.yaml", YAML + settings)


def yolo_with_lists(root):
    yolo(root, "images/train/{n}.png", "train: images/train\nval: v.txt\ntest: [lists/t.txt]")
    for name, split in (("v.txt", "val"), ("lists/t.txt", "test")):
        put(root / name, "".join(f"./images/train/{x}.png\n" for x in sorted(STEMS[split])))


def in_one_table(root):
    write_images(root, "images/{n}.png")
    put(root / "boxes.csv", as_box_table(ITEMS, "filename,split,class,x1,y1,x2,y2"))


def in_cvat_subsets(root):
    write_images(root, "{n}.png")
    put(root / "annotations.xml", as_cvat(ITEMS, cvat_shapes("box", "box", "box"), subset=True))


def voc_and(name, content):
    def write(root):
        write_each(root, "labels/{n}.xml", "images/{n}.png", as_xml)
        put(root / name, content)

    return write


def voc_with_lists(images, lists):
    def write(root):
        write_each(root, images[:-3] + "xml", images, as_xml)
        write_lists(root, lists)

    return write


def voc_with_a_list_for_each_class(root):
    write_each(root, "Annotations/{n}.xml", "JPEGImages/{n}.png", as_xml)
    write_lists(root, "ImageSets/Main/{s}.txt")
    for name in ("train", "frame"):
        write_lists(root, f"ImageSets/Main/{name}_{{s}}.txt", "{n} -1")


LISTED = {split: sorted(stems) for split, stems in STEMS.items()}
DIVIDED = {
    "COCO's files": write_coco,
    "a column": in_one_table,
    "CVAT's subsets": in_cvat_subsets,
    "data.yaml's lists": yolo_with_lists,
    "data.yaml's folders": lambda root: yolo(
        root,
        "images/{short}x/{n}.png",
        "train: images/trainx\nval: images/validx\ntest: images/testx",
    ),
    "lists over a folder called train": voc_with_lists("train/{n}.png", "{s}.txt"),
    "lists in a folder of their own": voc_with_lists("images/{n}.png", "meta/{s}.txt"),
    "VOC's lists": voc_with_a_list_for_each_class,
    "splits.json": voc_and("splits.json", LISTED),
    "splits.yaml": voc_and("splits.yaml", json.dumps(LISTED)),
    "split.csv": voc_and(
        "split.csv", as_csv([("id", "split"), *((x.stem, x.split) for x in ITEMS)])
    ),
    "folders such as fire_train": lambda root: write_each(
        root, "fire_{s}/{n}.xml", "fire_{s}/{n}.png", as_xml
    ),
}


@pytest.mark.parametrize("way", DIVIDED)
def test_detection_and_pretraining_have_the_same_splits(tmp_path, pretrained_on, way):
    DIVIDED[way](data := tmp_path / "data")
    assert read_detection(data) == BOXES
    assert {path.stem for path in pretrained_on(data)} == STEMS["train"]
    assert pretrained_on.metrics["split"] == "test"


def test_yolos_split_may_be_several_lists(tmp_path):
    yolo(tmp_path, "images/{n}.png", "train: [a.txt, b.txt]\nval: val.txt\ntest: test.txt")
    write_lists(tmp_path, "{s}.txt", "./images/{n}.png")
    first, *rest = (tmp_path / "train.txt").read_text().splitlines()
    put(tmp_path / "a.txt", first)
    put(tmp_path / "b.txt", "\n".join(rest))
    assert read_detection(tmp_path) == BOXES


def test_lists_may_hold_what_an_image_and_its_mask_have_in_common(tmp_path):
    write_masks(tmp_path, "gts/{n}_gt.png", "imgs/{n}_img.png")
    write_lists(tmp_path, "splits/{s}.txt")
    assert read_segmentation(tmp_path)[1] == MASKS


def test_a_stale_list_beside_split_folders_is_warned_of(tmp_path, caplog):
    put(write_masks(tmp_path) / "train.txt", f"gone.png\n{ITEMS[0].stem}.png")
    assert read_segmentation(tmp_path)[1] == MASKS
    assert "train.txt: gone.png: is not in" in caplog.text


@pytest.mark.parametrize("name", ["{n}.png", "{n}", "images/{s}/{n}.png"])
def test_a_table_with_no_split_column_takes_the_folders(tmp_path, pretrained_on, name):
    write_images(data := tmp_path / "data", "images/{s}/{n}.png")
    rows = [(name.format(n=x.stem, s=x.split), index / 2) for index, x in enumerate(ITEMS)]
    put(data / "labels.csv", as_csv([("file", "mass"), *rows]))
    assert Source(data).read().splits.tolist() == [item.split for item in ITEMS]


def test_pretraining_keeps_to_a_tables_splits_whatever_its_targets(tmp_path, pretrained_on):
    write_images(data := tmp_path / "data", "{n}.png")
    rows = [(f"{x.stem}.png", x.split, "a word", "another") for x in ITEMS]
    put(data / "labels.csv", as_csv([("file", "split", "kind", "note"), *rows]))
    assert {path.stem for path in pretrained_on(data)} == STEMS["train"]


def test_one_file_of_keypoints_takes_the_folders(tmp_path):
    write_images(tmp_path, "images/{s}/{n}.png")
    document = as_coco(ITEMS[::-1])
    document["annotations"] = [{"image_id": i, "keypoints": [i, 2, 2]} for i in range(len(ITEMS))]
    put(tmp_path / "poses.json", document)
    assert Source(tmp_path).read().splits.tolist() == [item.split for item in ITEMS]


@pytest.mark.parametrize("images", ["images/{s}/{n}.png", "images/{n}.png"])
def test_pretraining_takes_unlabelled_images_and_nothing_derived(tmp_path, pretrained_on, images):
    write_masks(data := tmp_path / "data", images.replace("images", "masks"), images)
    write_lists(data, "{s}.txt")
    for folder in ("depth", "overlays"):
        write_masks(data, images.replace("images", folder), images)
    write_image(data / "unlabelled" / "new.png")
    shutil.copy(place(data, images, ITEMS[-1]), data / "unlabelled" / "a test image.png")
    found = pretrained_on(data)
    assert {path.stem for path in found} == {*STEMS["train"], "new"}
    assert {path.relative_to(data).parts[0] for path in found} == {"images", "unlabelled"}


@pytest.mark.parametrize("seed", [0, 5])
def test_with_no_splits_pretraining_leaves_out_what_each_command_reports(
    tmp_path, pretrained_on, seed
):
    write_scenes(masks := tmp_path / "masks", {"train": 14}, (40, 32))
    reported = {x.image for x in Layout(str(masks), seed=seed).read().parts().report}
    found = set(pretrained_on(masks, seed=seed))
    assert (len(reported | found), found & reported, bool(reported)) == (14, set(), True)

    for index in range(15):
        write_image(
            tmp_path / "classes" / ("a", "b", "train")[index % 3] / f"{index}.png", seed=index
        )
    data = Source(tmp_path / "classes").read()
    reported = {
        data.images[row].source
        for row in data.parts(tmp_path / "classes", Settings(seed=seed)).report
    }
    found = set(pretrained_on(tmp_path / "classes", seed=seed))
    assert (len(reported | found), found & reported, bool(reported)) == (15, set(), True)


def test_pretraining_reports_on_images_that_it_has_not_seen(tmp_path, pretrained_on):
    for index in range(12):
        write_image(tmp_path / "data" / f"{index}.png", seed=index)
    assert len(pretrained_on(tmp_path / "data")) == 8
    assert pretrained_on.metrics["split"] == "part of train"


@pytest.mark.parametrize("folders", ["", "a b"], ids=["flat", "class folders"])
def test_a_run_stopped_by_the_first_release_goes_on_with_its_own_images(
    tmp_path, backbone, monkeypatch, folders
):
    """That release set no images aside."""
    owners = (folders.split() or [""]) * 12
    paths = [write_image(tmp_path / "data" / owners[i] / f"{i:02}.png", seed=i) for i in range(12)]
    read, step = preparation.read_folder, Trainer.take_step

    def stop(trainer, *arguments):
        if trainer.step == 1:
            signal.raise_signal(signal.SIGTERM)
        return step(trainer, *arguments)

    words = ["pretrain", "--work-dir", str(tmp_path / "run"), "--device", "cpu"]
    settings = [f"{key}={value}" for key, value in {**QUICK, "steps": 5}.items()]
    with monkeypatch.context() as patch:
        everything = {"train": ImageFiles(sorted(paths))}
        patch.setattr(
            preparation, "read_folder", lambda *x, **y: replace(read(*x, **y), **everything)
        )
        patch.setattr(Trainer, "take_step", stop)
        flags = ["--data", str(tmp_path / "data"), "--backbone", str(backbone)]
        assert main([*words, *flags, "--cfg-options", *settings]) == 128 + signal.SIGTERM
    assert main([*words, "--resume"]) == 0
    assert "goes on with the 12 images that it began with" in (tmp_path / "run/log.txt").read_text()


def test_supervised_pretraining_needs_no_labels_in_val(labelled, pretrained_on, caplog):
    for path in list(labelled.glob("val/*/*")):
        path.rename(labelled / "val" / path.name)
    write_image(labelled / "unlabelled" / "a.png", seed=99)
    assert len(pretrained_on(labelled, cfg_options={"objective": "supervised"})) == 16
    assert (pretrained_on.metrics["split"], pretrained_on.metrics["fused"]) == ("val", None)
    assert "val has no labels" in caplog.text


def test_a_copy_of_a_reported_image_is_not_fitted_on(tmp_path, caplog):
    write_masks(tmp_path)
    first, last = (place(tmp_path, "images/{s}/{n}.png", x) for x in (ITEMS[0], ITEMS[-1]))
    shutil.copy(last, first)
    assert len(Layout(str(tmp_path)).read().parts().fit) == 3
    assert f"or in a group with one: {first.relative_to(tmp_path).as_posix()}" in caplog.text


def few_masks(root, count):
    write_scenes(root, {"train": count}, (40, 32))


def one_class(root):
    for index in range(8):
        write_image(root / "cat" / f"{index}.png", seed=index)


def boxes_in_one_image(root):
    for item in ITEMS:
        put(root / f"{item.stem}.png", item.pixels)
        put(
            root / f"{item.stem}.xml", as_xml(item if item is ITEMS[0] else item._replace(boxes=[]))
        )


def class_in_one_image(root):
    masks = iter([np.sign(ITEMS[4].mask) * (item is ITEMS[4]) for item in ITEMS])
    write_masks(root, "masks/{n}.png", "images/{n}.png", lambda _: next(masks))


def targets(*values):
    def write(root):
        paths = [write_image(root / f"{i}.png", seed=i) for i in range(len(values))]
        rows = zip((path.name for path in paths), values, strict=True)
        put(root / "labels.csv", as_csv([("file", "mass"), *rows]))

    return write


@pytest.mark.parametrize(
    ("command", "write", "cause"),
    [
        ("train-seg", lambda root: few_masks(root, 1), "at least 3"),
        ("train-seg", lambda root: few_masks(root, 2), "at least 3"),
        ("train-seg", class_in_one_image, "one class only"),
        ("train-det", lambda root: write_voc_scenes(root, {"train": 2}, (64, 48)), "at least 3"),
        ("train-det", boxes_in_one_image, "at least 3"),
        ("linear-eval", one_class, "all of one class"),
        ("linear-eval", targets(0, 1.5, 3), "too few training images"),
        ("linear-eval", targets(*[2.5] * 9), "No target"),
        ("pretrain", lambda root: write_image(root / "a.png"), "at least two"),
    ],
)
def test_check_refuses_what_training_refuses(tmp_path, backbone, refused, command, write, cause):
    write(data := tmp_path / "data")
    flags = ["--data", data, "--backbone", backbone, "--work-dir", tmp_path / "run"]
    assert cause in refused(command, *flags)
    assert cause in refused("check", data, "--out", tmp_path / "out")


def test_the_fewest_images_that_check_passes_are_trained_on(tmp_path, backbone):
    few_masks(tmp_path / "masks", 3)
    write_voc_scenes(tmp_path / "boxes", {"train": 3}, (96, 96))
    targets(0, 1.5, 3, 4, 5.5, 7, 8, 9)(tmp_path / "numbers")
    commands = {"masks": qd4v.train_seg, "boxes": qd4v.train_det, "numbers": qd4v.linear_eval}
    for name, train in commands.items():
        assert qd4v.check(tmp_path / name, out=tmp_path / "out")["problems"] == []
        options = {**QUICK_DETECTOR, "SOLVER.MAX_ITER": 1} if name == "boxes" else {}
        flags = {"backbone": backbone, "work_dir": tmp_path / f"{name} run", "device": "cpu"}
        split = "cross-validation" if name == "numbers" else "part of train"
        config = {"masks": "folder_qd.py", "boxes": "boxes_qd.yaml"}.get(name)
        assert train(config, data=tmp_path / name, cfg_options=options, **flags)["split"] == split


@pytest.mark.parametrize("cell", ["1,210.50", "1.5%", "1.5 kg", "$12.50", "1 210,5", "12 kg"])
def test_numbers_with_units_or_thousands_are_not_taken_for_classes(tmp_path, cell):
    targets(*(cell.replace("1", str(number), 1) for number in range(1, 7)))(tmp_path)
    with pytest.raises(InputError, match=r"in the row of 0\.png is not a number") as refusal:
        Source(tmp_path).read()
    assert f"'{cell}'" in str(refusal.value)
    assert len(Source(tmp_path).read(task="classification").names) == 6


def test_classes_that_start_with_a_number_stay_classes(tmp_path):
    targets(*["1 euro", "2 euro"] * 3)(tmp_path)
    assert Source(tmp_path).read().names == ["1 euro", "2 euro"]


def test_finding_namesakes_takes_work_in_proportion_to_their_number(tmp_path, monkeypatch):
    def work(count):
        root, calls = tmp_path / str(count), []
        for index in range(count):
            put(root / f"case{index}" / "image.png", b"")
        rows = [(f"case{index}/image.png", index % 2) for index in range(count)]
        put(root / "labels.csv", as_csv([("image", "label"), *rows]))
        monkeypatch.setattr(finder, "same_spelling", lambda name: calls.append(0) or name)
        assert len(Source(root).read().images) == count
        return len(calls)

    assert work(200) < 4.5 * work(50)
