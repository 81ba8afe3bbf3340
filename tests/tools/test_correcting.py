"""Labels in a data folder are labels, whoever wrote them, and ``predict`` loses none."""

import csv
import json
import shutil

import numpy as np
import pytest
import rounds
import yaml
from box_samples import load_detector, save_changed
from PIL import Image
from rounds import DETECTOR, write_video
from samples import QUICK_SEGMENTER, contents, turned, write_image

import qd4v
from qd4v_core.errors import InputError
from qd4v_dense.data.boxes.data import read_boxes
from qd4v_dense.inference.segmenters import Segmenting
from qd4v_tools.predict import FORMATS

BOX = (4, 4, 24, 30)


@pytest.fixture
def batches(voc, tmp_path):
    """Two folders of three images that the detector finds objects in."""
    paths = sorted((voc / "JPEGImages").iterdir())
    for index, path in enumerate(paths[:6]):
        (tmp_path / "ab"[index // 3]).mkdir(exist_ok=True)
        shutil.copy(path, tmp_path / "ab"[index // 3])
    return tmp_path / "a", tmp_path / "b"


def put(images, out, key):
    shutil.copytree(images, out / rounds.IMAGE_FOLDERS.get(key, "images"), dirs_exist_ok=True)


def predicted(run, *folders):
    model = qd4v.load(run, min_score=qd4v.load(run).threshold)
    results = {path.name: model(path) for folder in folders for path in folder.iterdir()}
    names = np.array(model.classes)
    found = {k: list(zip(names[x.labels], x.boxes, strict=True)) for k, x in results.items()}
    assert any(found.values())
    return found


def label_by_hand(folder, key, names, count=4, outlines=False):
    chance, left = np.random.default_rng(0), {}
    if key == "yolo":
        folder.mkdir(parents=True, exist_ok=True)
        (folder / "data.yaml").write_text(yaml.safe_dump({"names": dict(enumerate(names))}))
    for index in range(count):
        image = folder / rounds.IMAGE_FOLDERS.get(key, "images") / f"own_{index}.jpg"
        rounds.scene(image, chance)
        left[image.name] = [(names[index % len(names)], BOX)]
        rounds.label(folder, key, image, left[image.name], outlines)
    return left


def renamed(run, folder, change):
    detector = load_detector(run)
    return save_changed(detector, {"QD4V.DATA.CLASSES": tuple(change(detector.classes))}, folder)


@pytest.mark.parametrize("key", FORMATS)
def test_accepted_pre_labels_beside_the_users_are_read(det_run, batches, tmp_path, key):
    data = tmp_path / "data"
    left = label_by_hand(data / "round1", key, qd4v.load(det_run).classes)
    qd4v.predict(det_run, batches[0], out=data / "round2", format=key)
    put(batches[0], data / "round2", key)
    rounds.assert_same_boxes(rounds.boxes_read(data), left | predicted(det_run, batches[0]))


def test_a_correction_that_keeps_the_files_size_is_read(det_run, batches, tmp_path):
    data, classes = tmp_path / "data", qd4v.load(det_run).classes
    label_by_hand(data / "round1", "yolo", classes)
    paths = qd4v.predict(det_run, batches[0], out=data / "round2", format="yolo")
    put(batches[0], data / "round2", "yolo")
    path = next(path for path in paths if path.read_text())
    number = 1 if path.read_text()[0] == "0" else 0
    path.write_text(f"{number}{path.read_text()[1:]}")
    assert rounds.boxes_read(data)[f"{path.stem}.jpg"][0][0] == classes[number]


@pytest.mark.parametrize("key", FORMATS)
def test_batches_join_the_labels_of_the_folder_that_they_go_into(det_run, batches, tmp_path, key):
    data = tmp_path / "data"
    left = label_by_hand(data, key, qd4v.load(det_run).classes[::-1])
    own = contents(data)
    for batch in batches:
        qd4v.predict(det_run, batch, out=data, format=key)
        put(batch, data, key)
    assert own.items() <= contents(data).items()
    rounds.assert_same_boxes(rounds.boxes_read(data), left | predicted(det_run, *batches))


@pytest.mark.parametrize("key", FORMATS)
def test_only_the_unlabelled_images_of_a_folder_are_done_in_place(
    det_run, batches, tmp_path, key, refused
):
    data = tmp_path / "data"
    left = label_by_hand(data, key, qd4v.load(det_run).classes)
    put(batches[0], data, key)
    assert "--resume" in refused("predict", det_run, data, "--out", data, "--format", key)
    qd4v.predict(det_run, data, out=data, format=key, resume=True)
    rounds.assert_same_boxes(rounds.boxes_read(data), left | predicted(det_run, batches[0]))


@pytest.mark.parametrize("key", FORMATS)
def test_a_later_model_leaves_earlier_classes_their_meaning(det_run, batches, tmp_path, key):
    later = renamed(det_run, tmp_path / "later", lambda names: ["new", *names[:-1]])
    for run, batch in zip((det_run, later), batches, strict=True):
        qd4v.predict(run, batch, out=tmp_path / "data", format=key)
        put(batch, tmp_path / "data", key)
    wanted = predicted(det_run, batches[0]) | predicted(later, batches[1])
    rounds.assert_same_boxes(rounds.boxes_read(tmp_path / "data"), wanted)


@pytest.mark.parametrize("key", FORMATS)
def test_accepted_pre_labels_are_replaced_only_if_asked(det_run, batches, tmp_path, key, refused):
    data, later = tmp_path / "data", renamed(det_run, tmp_path / "later", reversed)
    for run in (later, det_run):  # they are not labels before their images are there
        qd4v.predict(run, batches[0], out=data, format=key)
    put(batches[0], data, key)
    assert "--overwrite" in refused("predict", later, batches[0], "--out", data, "--format", key)
    rounds.assert_same_boxes(rounds.boxes_read(data), predicted(det_run, batches[0]))
    qd4v.predict(later, batches[0], out=data, format=key, overwrite=True)
    rounds.assert_same_boxes(rounds.boxes_read(data), predicted(later, batches[0]))


@pytest.mark.parametrize("key", FORMATS)
def test_a_round_under_vocs_split_lists_is_train(det_run, own_voc, batches, tmp_path, key, refused):
    before = {name: len(items) for name, items in read_boxes(own_voc).splits.items()}
    for path in batches[0].iterdir():
        path.rename(path.with_stem(f"new_{path.stem}"))
    message = refused("predict", det_run, batches[0], "--out", own_voc, "--format", key)
    assert f"such as {own_voc / 'round2'}" in message
    qd4v.predict(det_run, batches[0], out=own_voc / "round2", format=key)
    put(batches[0], own_voc / "round2", key)
    after = {name: len(items) for name, items in read_boxes(own_voc).splits.items()}
    assert after == {**before, "train": before["train"] + 3}


@pytest.mark.parametrize("key", ["yolo", "coco"])
@pytest.mark.parametrize(("name", "trained_on"), [("latest", 6), ("holdout", 4), ("my_eval", 4)])
def test_a_further_folder_is_train_unless_it_is_named_for_scoring(tmp_path, key, name, trained_on):
    label_by_hand(tmp_path / "train", key, ["ant"])
    chance = np.random.default_rng(1)
    for image in (tmp_path / name / f"images/{index}.jpg" for index in range(2)):
        rounds.label(tmp_path / name, key, image, rounds.scene(image, chance))
    assert len(read_boxes(tmp_path).items) == trained_on


def test_ultralytics_splits_stay_as_they_are(det_run, batches, tmp_path):
    data, classes = tmp_path / "data", qd4v.load(det_run).classes
    label_by_hand(data, "yolo", classes)
    for path in [*data.glob("images/*"), *data.glob("labels/*")]:
        split = path.parent / ("val" if path.stem == "own_0" else "train")
        split.mkdir(exist_ok=True)
        path.rename(split / path.name)
    settings = {"train": "images/train", "val": "images/val", "names": classes}
    (data / "data.yaml").write_text(yaml.safe_dump(settings))
    qd4v.predict(det_run, batches[0], out=data, format="yolo")
    put(batches[0], data, "yolo")
    shutil.copytree(batches[1], data / "images/train", dirs_exist_ok=True)
    qd4v.predict(det_run, data / "images/train", out=data, format="yolo", resume=True)
    splits = read_boxes(data).splits
    assert (len(splits["train"]), len(splits["val"])) == (9, 1)
    assert all(item.source.suffix == ".txt" for item in splits["train"])


def test_a_class_that_the_users_list_lacks_is_refused(det_run, batches, tmp_path, refused):
    first, *others = qd4v.load(det_run).classes
    label_by_hand(data := tmp_path / "data", "yolo", others)
    before = contents(data)
    message = refused("predict", det_run, batches[0], "--out", data, "--format", "yolo")
    assert f"no number for the run's {first}" in message
    assert contents(data) == before


@pytest.mark.parametrize("key", FORMATS)
def test_labels_do_not_pass_to_another_image_of_the_same_name(det_run, batches, tmp_path, key):
    data, (first, second) = tmp_path / "data", batches
    qd4v.predict(det_run, first, out=data, format=key)
    min(second.iterdir()).rename(second / min(first.iterdir()).name)
    for _ in ("before the images are there", "and after"):
        with pytest.raises(InputError, match="Other images of these names"):
            qd4v.predict(det_run, second, out=data, format=key, resume=True)
        put(first, data, key)


@pytest.fixture(scope="module")
def from_one(scenes, backbone, tmp_path_factory):
    """Masks whose values start at 1 and have no names, and a run that was trained on them."""
    folder = tmp_path_factory.mktemp("from_one")
    for split in ("train", "val"):
        shutil.copytree(scenes / "images" / split, folder / "data/images", dirs_exist_ok=True)
        (folder / "data/masks").mkdir(exist_ok=True)
        for path in (scenes / "masks" / split).iterdir():
            values = np.asarray(Image.open(path)) + 1
            Image.fromarray(values).save(folder / "data/masks" / path.name)
    flags = {"backbone": backbone, "folds": 0, "cfg_options": QUICK_SEGMENTER}
    qd4v.train_seg(data=folder / "data", work_dir=folder / "run", **flags)
    return folder


@pytest.mark.lengthy
@pytest.mark.parametrize(
    ("out", "key", "images"),
    [
        ("masks", None, "images"),
        ("masks/later", None, "images/later"),
        ("round2/masks", None, "round2/images"),
        ("round2", None, "round2/images"),
        ("round2/guessed", None, "round2/images"),
        (".", "voc", "JPEGImages"),
        ("round2", "voc", "round2/JPEGImages"),
    ],
)
def test_masks_among_a_data_sets_have_its_values(from_one, scenes, tmp_path, out, key, images):
    data, new = shutil.copytree(from_one / "data", tmp_path / "data"), scenes / "images/test"
    left, labels = rounds.masks_read(data)
    qd4v.predict(from_one / "run", new, out=data / out, format=key)
    shutil.copytree(new, data / images, dirs_exist_ok=True)
    model = qd4v.load(from_one / "run")
    left |= {x.name: np.array(model.classes, object)[model(x).mask] for x in new.iterdir()}
    found, now = rounds.masks_read(data)
    assert list(now.mask_values) == list(labels.mask_values) == [1, 2, 3, 4, 5, 6]
    rounds.assert_same_masks(found, left)


@pytest.mark.lengthy
def test_masks_of_a_run_with_other_values_are_refused(from_one, seg_run, scenes, tmp_path, refused):
    data = shutil.copytree(from_one / "data", tmp_path / "data")
    before = contents(data)
    words = ["predict", seg_run, scenes / "images/test", "--out", data / "masks"]
    assert "no value for the run's" in refused(*words)
    assert contents(data) == before


def test_masks_take_the_numbers_of_the_folders_own_list(seg_run, own_scenes, tmp_path):
    names = (own_scenes / "classes.txt").read_text().splitlines()
    (own_scenes / "classes.txt").write_text("\n".join(names[::-1]))
    new = shutil.move(own_scenes / "images/val", tmp_path / "new")
    shutil.rmtree(own_scenes / "masks/val")
    path, *_ = qd4v.predict(seg_run, new, out=own_scenes / "masks/val")
    wanted = len(names) - 1 - qd4v.load(seg_run)(min(new.iterdir())).mask
    assert (np.asarray(Image.open(path)) == wanted).mean() > 0.999


def test_masks_do_not_hide_a_folders_polygons(seg_run, scenes, tmp_path, refused):
    label_by_hand(data := tmp_path / "data", "coco", ["ant"], outlines=True)
    message = refused("predict", seg_run, scenes / "images/test", "--out", data / "masks")
    assert "is labelled with COCO" in message


@pytest.mark.slow
@pytest.mark.parametrize("task", ["segmenter", "detector"])
def test_yolos_classes_have_the_numbers_that_the_run_was_trained_with(backbone, tmp_path, task):
    chance, data, run = np.random.default_rng(0), tmp_path / "data", tmp_path / "run"
    for image in (data / f"images/{index}.jpg" for index in range(10)):
        rounds.label(data, "yolo", image, rounds.scene(image, chance), task == "segmenter")
    if task == "segmenter":
        qd4v.train_seg(data=data, backbone=backbone, work_dir=run, cfg_options=QUICK_SEGMENTER)
    else:
        qd4v.train_det(
            "boxes_qd.yaml", data=data, backbone=backbone, work_dir=run, cfg_options=DETECTOR
        )
    data = data.rename(tmp_path / "moved")
    flags = {} if task == "segmenter" else {"min_score": 0}
    (path,) = qd4v.predict(run, data / "images/0.jpg", out=tmp_path / "out", format="yolo", **flags)
    assert yaml.safe_load((tmp_path / "out/data.yaml").read_text())["names"] == {
        0: "zebra",
        1: "ant",
    }
    model = qd4v.load(run, **flags)
    result = model(data / "images/0.jpg")
    found = np.unique(result.mask if task == "segmenter" else result.labels)
    written = {rounds.CLASSES[int(row.split()[0])] for row in path.read_text().splitlines()}
    assert written == {model.classes[x] for x in found} - {"background"} != set()


def test_coco_has_the_likely_boxes_unless_all_are_asked_for(det_run, batches, tmp_path):
    def scores(**flags):
        (path,) = qd4v.predict(det_run, batches[0], out=tmp_path / "out", format="coco", **flags)
        return [entry["score"] for entry in json.loads(path.read_text())["annotations"]]

    threshold, every = qd4v.load(det_run).threshold, scores(min_score=0)
    assert min(every) < threshold
    assert scores() == [score for score in every if score >= threshold - 1e-7]


def test_cocos_masks_are_exact_only_in_the_full_list(shapes_run, darts, tmp_path):
    for least, form in ((0, dict), (None, list)):
        flags = {"out": tmp_path / str(least), "format": "coco", "min_score": least}
        (path,) = qd4v.predict(shapes_run, darts / "images/test", **flags)
        entries = json.loads(path.read_text())["annotations"]
        assert {type(entry["segmentation"]) for entry in entries} == {form}


def test_keypoints_come_with_the_way_to_import_them(shapes_run, darts, tmp_path, caplog):
    qd4v.predict(shapes_run, darts / "images/test", out=tmp_path, format="coco")
    assert '"COCO Keypoints 1.0"' in caplog.text


@pytest.mark.parametrize("resume", [False, True])
def test_a_second_folder_adds_to_the_detections(det_run, batches, tmp_path, resume):
    each = [qd4v.predict(det_run, x, out=tmp_path / f"only {x.name}")[0] for x in batches]
    for batch in (*batches, batches[1]):
        (path,) = qd4v.predict(det_run, batch, out=tmp_path / "out", resume=resume)
    assert json.loads(path.read_text()) == [x for own in each for x in json.loads(own.read_text())]


def test_a_second_folder_adds_to_the_table(readout_run, tmp_path):
    for name in ("a/=1.jpg", "a/-2.jpg", "b/3.jpg"):
        write_image(tmp_path / name)
    (path,) = qd4v.predict(readout_run, tmp_path / "a", out=tmp_path / "out")
    first = path.read_text()
    for folder in "bab":
        qd4v.predict(readout_run, tmp_path / folder, out=tmp_path / "out")
    assert path.read_text().startswith(first)
    assert [row.split(",")[0] for row in path.read_text().split()[3:]] == ["3.jpg"]


@pytest.mark.parametrize("key", ["cvat", "coco"])
def test_resuming_leaves_a_corrected_file_alone(det_run, batches, tmp_path, key):
    data, (first, second) = tmp_path / "data", batches
    (path,) = qd4v.predict(det_run, first, out=data, format=key)
    left, image = predicted(det_run, first, second), min(first.iterdir())
    left[image.name] = [("mine", BOX)]
    rounds.label(data, key, image, left[image.name])
    path.write_text(path.read_text().replace('width="64" height="48"', 'width="128" height="96"'))
    corrected = path.read_bytes()
    assert qd4v.predict(det_run, first, out=data, format=key, resume=True) == [path]
    shutil.copytree(second, first, dirs_exist_ok=True)
    qd4v.predict(det_run, first, out=data, format=key, resume=True)
    put(first, data, key)
    assert path.read_bytes() == corrected
    rounds.assert_same_boxes(rounds.boxes_read(data), left)


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [("cvat", "coco"), ("coco", "cvat"), ("cvat", "cvat"), ("voc", "cvat"), ("yolo", "yolo")],
)
def test_a_corrected_export_beside_a_videos_pre_labels_is_read(det_run, tmp_path, ours, theirs):
    video, out = write_video(tmp_path / "a.mp4", 4), tmp_path / "out"
    qd4v.predict(det_run, video, out=out, format=ours)
    left = {f"a_{index:06}.jpg": [("ant", (index, 4, 24, 30))] for index in range(4)}
    for name, shapes in left.items():
        rounds.label(tmp_path / "export", theirs, name, shapes)
    shutil.move(tmp_path / "export", out / "corrected")
    rounds.assert_same_boxes(rounds.boxes_read(out), left)


def test_each_videos_frames_are_a_group(det_run, tmp_path):
    out = tmp_path / "data" / "round2"
    for name in "ab":
        qd4v.predict(det_run, write_video(tmp_path / f"{name}.mp4", 3), out=out, format="coco")
    rows = list(csv.DictReader((out / "groups.csv").read_text().splitlines()))
    frames = [item.image for item in read_boxes(out.parent).items]
    assert [(out / row["image"], row["group"]) for row in rows] == [(x, x.name[0]) for x in frames]
    assert [float(row["seconds"]) for row in rows[:3]] == pytest.approx([0, 0.033, 0.067], abs=1e-3)


def test_a_video_goes_on_past_a_corrected_frame(det_run, tmp_path):
    video, out = write_video(tmp_path / "a.mp4", 4), tmp_path / "out"
    paths = qd4v.predict(det_run, video, out=out, format="yolo")
    paths[1].unlink()
    paths[2].write_text(corrected := "0 0.5 0.5 0.2 0.2\n")
    assert qd4v.predict(det_run, video, out=out, format="yolo", resume=True) == paths
    assert paths[2].read_text() == corrected


@pytest.mark.parametrize(("key", "turn"), [("yolo", 6), ("yolo", 8), ("coco", 3), ("labelme", 3)])
def test_pre_labels_of_a_turned_photo_are_upright(det_run, batches, tmp_path, key, turn):
    back = {3: Image.Transpose.ROTATE_180, 6: Image.Transpose.ROTATE_90}
    for path in batches[0].iterdir():
        stored = Image.open(path).transpose(back.get(turn, Image.Transpose.ROTATE_270))
        stored.save(path, quality=95, exif=turned(turn))
    qd4v.predict(det_run, batches[0], out=tmp_path / "out", format=key)
    put(batches[0], tmp_path / "out", key)
    for drawn_on in ("auto", "stored"):
        found = rounds.boxes_read(tmp_path / "out", drawn_on=drawn_on)
        rounds.assert_same_boxes(found, predicted(det_run, batches[0]))


def test_a_second_job_at_once_is_refused_and_the_first_ends_well(seg_run, tmp_path, monkeypatch):
    image, call, refusals = write_image(tmp_path / "in/a.png"), Segmenting.__call__, []
    write_image(tmp_path / "in/b.png")

    def beside_another(self, images):
        monkeypatch.undo()
        with pytest.raises(InputError, match="Another command is writing") as raised:
            qd4v.predict(seg_run, image.parent, out=tmp_path / "out")
        refusals.append(raised)
        return call(self, images)

    monkeypatch.setattr(Segmenting, "__call__", beside_another)
    assert len(qd4v.predict(seg_run, image.parent, out=tmp_path / "out")) == 2
    assert refusals
    assert qd4v.predict(seg_run, image.parent, out=tmp_path / "out")


@pytest.mark.parametrize("key", FORMATS)
def test_long_names_and_leading_spaces_come_back(det_run, batches, tmp_path, key):
    for path, stem in zip(sorted(batches[0].iterdir()), ("é" * 123, " a", "a"), strict=True):
        path.rename(path.with_stem(stem))
    qd4v.predict(det_run, batches[0], out=tmp_path / "out", format=key)
    put(batches[0], tmp_path / "out", key)
    rounds.assert_same_boxes(rounds.boxes_read(tmp_path / "out"), predicted(det_run, batches[0]))


def test_a_name_too_long_for_its_labels_stops_no_other(det_run, batches, tmp_path, refused):
    min(batches[0].iterdir()).rename(batches[0] / f"{'a' * 251}.jpg")
    words = ["predict", det_run, batches[0], "--out", tmp_path / "out", "--format", "labelme"]
    assert "its name is too long" in refused(*words)
    assert len(list((tmp_path / "out").glob("*.json"))) == 2


@pytest.mark.parametrize("key", [None, *FORMATS])
def test_guesses_for_labelled_images_hide_none_of_their_labels(seg_run, tmp_path, key):
    data = tmp_path / "data"
    label_by_hand(data, "cvat", ["ant"], outlines=True)
    before, _ = rounds.masks_read(data)
    qd4v.predict(seg_run, data / "images", out=data / "guessed", format=key)
    rounds.assert_same_masks(rounds.masks_read(data)[0], before)
