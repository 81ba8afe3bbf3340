"""An exported file, loaded and predicted with as its run is."""

import json
import pickle
import shutil
import subprocess
import sys

import av
import numpy as np
import onnx
import pytest
from PIL import Image
from readout_samples import write_dots
from rounds import write_video
from samples import contents

import qd4v
from qd4v_tools.scenes import draw_scene

FLOAT32 = {"model.backbone.amp": False}  # as the graph computes
BARRED = ("mmseg", "mmengine", "mmcv", "detectron2", "timm", "torchvision", "sklearn", "onnx")


def exported(run, tmp_path_factory):
    return qd4v.export(run, out=tmp_path_factory.mktemp("exported") / "model.onnx")


@pytest.fixture(scope="module")
def valued_run(scenes, backbone, tmp_path_factory):
    """Its masks' values are not their classes' positions."""
    data = tmp_path_factory.mktemp("valued") / "data"
    shutil.copytree(scenes / "images", data / "images")
    shutil.copytree(scenes / "masks", data / "masks")
    for path in (data / "masks").rglob("*.png"):
        Image.fromarray(np.asarray(Image.open(path)) % 3 * 50).save(path)
    qd4v.train_seg(
        "folder_qd.py",
        data=data,
        backbone=backbone,
        work_dir=data.parent / "run",
        cfg_options=FLOAT32,
    )
    return data.parent / "run"


@pytest.fixture(scope="module")
def segmenter(valued_run, tmp_path_factory):
    return exported(valued_run, tmp_path_factory)


@pytest.fixture(scope="module")
def detector(shapes_run, tmp_path_factory):
    return exported(shapes_run, tmp_path_factory)


@pytest.fixture(scope="module")
def classifier(readout_run, tmp_path_factory):
    return exported(readout_run, tmp_path_factory)


@pytest.fixture
def photos(tmp_path):
    (tmp_path / "photos").mkdir()
    for seed, size in enumerate([(100, 75), (64, 90)]):
        draw_scene(size, seed)[0].save(tmp_path / "photos" / f"{seed}.png")
    return tmp_path / "photos"


def rewritten(path, out, drop=(), **changes):
    """A copy with other metadata, and without the keys and outputs to `drop`."""
    model = onnx.load(path)
    texts = {x.key: x.value for x in model.metadata_props if x.key not in drop}
    onnx.helper.set_model_props(model, texts | {k: json.dumps(x) for k, x in changes.items()})
    for output in [x for x in model.graph.output if x.name in drop]:
        model.graph.output.remove(output)
    onnx.save(model, out)
    return out


def in_format_1(path, out):
    later = ("origin", "mask_values", "ignore_index", "sizing", "max_side", "limits", "targets")
    return rewritten(path, out, (*later, "box_masks"), qd4v={"format": 1, "written_by": "0.1.0"})


def assert_same_pixels(first, second):
    assert first.mode == second.mode
    assert (np.asarray(first) == np.asarray(second)).mean() > 0.998


def test_a_segmenters_results_are_its_runs(valued_run, segmenter, photos):
    images, model = sorted(photos.iterdir()), qd4v.load(segmenter)
    assert model.classes == qd4v.load(valued_run).classes
    for found, wanted in zip(model(images), qd4v.load(valued_run)(images), strict=True):
        assert type(found) is qd4v.SegmentationResult
        assert len(np.unique(wanted.mask)) > 1
        assert_same_pixels(found.plot(), wanted.plot())
        assert (found.mask == wanted.mask).mean() > 0.999
        assert np.abs(found.confidence - wanted.confidence).mean() < 1e-3
        assert np.abs(found.probabilities - wanted.probabilities).mean() < 1e-3
        assert np.array_equal(pickle.loads(pickle.dumps(found)).probabilities, found.probabilities)


@pytest.mark.parametrize(
    ("out", "flags"),
    [("out", {"map_back": True}), ("masks", {}), ("out", {"format": "voc"})],
)
def test_a_segmenters_files_are_its_runs(valued_run, segmenter, photos, tmp_path, out, flags):
    found, wanted = tmp_path / "found" / out, tmp_path / "wanted" / out
    qd4v.predict(segmenter, photos, out=found, **flags)
    qd4v.predict(valued_run, photos, out=wanted, **flags)
    names = [x.relative_to(wanted) for x in sorted(wanted.rglob("[!.]*.*"))]
    assert names == [x.relative_to(found) for x in sorted(found.rglob("[!.]*.*"))]
    for name in names:
        if name.suffix == ".png":
            assert_same_pixels(Image.open(found / name), Image.open(wanted / name))
        elif name.suffix != ".jpg":
            assert (found / name).read_text() == (wanted / name).read_text()


def test_a_file_of_8_bits_refuses_a_dark_deep_image(segmenter):
    with pytest.raises(qd4v.InputError, match="Convert it to 8 bits"):
        qd4v.load(segmenter)(Image.fromarray(np.full((40, 40), 4000, np.uint16)))


def test_a_file_knows_its_training_data_without_holding_the_path(valued_run, segmenter):
    data = valued_run.parent / "data"
    origin = qd4v.load(segmenter)._predictor.origin
    assert origin.holds(data / "round2")
    assert not origin.holds(data.parent)
    assert bytes(data) not in segmenter.read_bytes()


@pytest.mark.lengthy
def test_a_detector_predicts_as_its_run_with_no_framework(shapes_run, detector, darts, tmp_path):
    images = min(darts.rglob("*.*g")).parent
    program = (
        f"import sys; sys.modules.update(dict.fromkeys({BARRED!r}))\n"
        "from qd4v_tools.cli import main; sys.exit(main())"
    )
    words = ["predict", detector, images, "--out", tmp_path / "found", "--format", "coco"]
    done = subprocess.run([sys.executable, "-c", program, *words], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    qd4v.predict(shapes_run, images, out=tmp_path / "wanted", format="coco")
    found, wanted = (
        json.loads((tmp_path / name / "annotations.json").read_text())
        for name in ("found", "wanted")
    )
    assert (found["images"], found["categories"]) == (wanted["images"], wanted["categories"])
    assert len(wanted["annotations"]) > 2
    for ours, theirs in zip(found["annotations"], wanted["annotations"], strict=True):
        assert ours.keys() == theirs.keys()
        assert (ours["image_id"], ours["category_id"]) == (
            theirs["image_id"],
            theirs["category_id"],
        )
        for key, tolerance in (("bbox", 0.3), ("score", 0.01), ("area", 3), ("keypoints", 1)):
            assert ours[key] == pytest.approx(theirs[key], abs=tolerance), key


def test_a_detector_takes_a_least_score(shapes_run, detector, darts):
    image, model = min(darts.rglob("*.*g")), qd4v.load(detector)
    run = qd4v.load(shapes_run)
    assert (model.threshold, model.keypoint_names) == (run.threshold, run.keypoint_names)
    scores = model(image).scores
    result = qd4v.load(detector, min_score=float(scores[1]))(image)
    assert len(scores) > len(result.scores) == len(result.masks) == len(result.keypoints) == 2


def test_a_videos_objects_have_their_frames(detector, tmp_path):
    video = tmp_path / "a.mp4"
    write_video(video, 3)
    (table,) = qd4v.predict(detector, video, out=tmp_path / "out")
    with av.open(str(tmp_path / "out" / "overlays" / "a.mp4")) as drawn:
        count = sum(1 for _ in drawn.decode(video=0))
    assert {entry["frame"] for entry in json.loads(table.read_text())} == set(range(count))
    assert count == 3


@pytest.mark.lengthy
def test_an_int8_file_predicts_nearly_as_its_run(valued_run, photos, tmp_path):
    small = qd4v.export(valued_run, out=tmp_path / "small.onnx", int8=True)
    found, wanted = (qd4v.load(path)(photos / "0.png") for path in (small, valued_run))
    assert (found.mask == wanted.mask).mean() > 0.85
    assert not np.allclose(found.confidence, wanted.confidence, atol=1e-4)


def test_a_classifiers_table_is_its_runs_and_resumes(readout_run, classifier, photos, tmp_path):
    (wanted,) = qd4v.predict(readout_run, photos, out=tmp_path / "wanted")
    (photos / "1.png").rename(tmp_path / "1.png")
    qd4v.predict(classifier, photos, out=tmp_path / "found")
    (tmp_path / "1.png").rename(photos / "1.png")
    (found,) = qd4v.predict(classifier, photos, out=tmp_path / "found", resume=True)
    ours, theirs = (np.loadtxt(path, str, delimiter=",") for path in (found, wanted))
    assert np.array_equal(ours[:, :2], theirs[:, :2])
    assert ours[1:, 2].astype(float) == pytest.approx(theirs[1:, 2].astype(float), abs=0.05)


@pytest.mark.lengthy
def test_deep_images_are_read_with_the_runs_range_and_bands(scenes, backbone, tmp_path):
    import tifffile

    data = shutil.copytree(scenes, tmp_path / "data")
    for path in list((data / "images").rglob("*.*g")):
        rgb = np.asarray(Image.open(path)).astype(np.uint16) * 8
        bands = np.dstack([np.zeros_like(rgb[..., :2]), rgb])
        tifffile.imwrite(path.with_suffix(".tif"), bands, planarconfig="contig")
        path.unlink()
    run = tmp_path / "run"
    qd4v.train_seg(
        "folder_qd.py",
        data=data,
        backbone=backbone,
        work_dir=run,
        bands=[5, 4, 3],
        cfg_options=FLOAT32,
    )
    model, wanted = qd4v.load(qd4v.export(run, out=tmp_path / "a.onnx")), qd4v.load(run)(bands)
    for image in (bands, path.with_suffix(".tif")):
        assert model(image).image == wanted.image
        assert (model(image).mask == wanted.mask).mean() > 0.999


def test_a_segmenter_of_format_1_names_its_indices(segmenter, photos, tmp_path, refused):
    old = in_format_1(segmenter, tmp_path / "old.onnx")
    for name, model in (("new", segmenter), ("old", old)):
        qd4v.predict(model, photos, out=tmp_path / name)
    for name in ("0.png", "classes.json", "overlays/1.jpg"):
        assert (tmp_path / "old" / name).read_bytes() == (tmp_path / "new" / name).read_bytes()
    words = ["predict", old, photos, "--out", tmp_path / "back", "--map-back"]
    assert "Export its run again" in refused(*words)


def test_a_detector_of_format_1_has_its_masks_from_the_images_size(detector, darts, tmp_path):
    old, image = in_format_1(detector, tmp_path / "old.onnx"), min(darts.rglob("*.*g"))
    found, wanted = qd4v.load(old)(image), qd4v.load(detector)(image)
    assert np.array_equal(found.boxes, wanted.boxes)
    assert (found.masks != wanted.masks).sum() <= 0.005 * wanted.masks.sum()
    assert wanted.masks.any()


def test_readouts_of_format_1_are_told_apart(classifier, backbone, photos, tmp_path):
    image, run = photos / "0.png", tmp_path / "run"
    old = in_format_1(classifier, tmp_path / "classes.onnx")
    assert qd4v.load(old)(image).label == qd4v.load(classifier)(image).label
    qd4v.linear_eval(data=write_dots(tmp_path / "dots"), backbone=backbone, work_dir=run)
    new, wanted = qd4v.export(run, out=tmp_path / "new.onnx"), qd4v.load(run)(image).keypoints
    for path in (new, in_format_1(new, tmp_path / "points.onnx")):
        result = qd4v.load(path)(image)
        assert result.keypoints == pytest.approx(wanted, abs=2)
        assert result.plot() != result.image
    numbers = rewritten(
        path, tmp_path / "numbers.onnx", classes=[f"t{i}" for i in range(wanted.size)]
    )
    assert qd4v.load(numbers)(image).keypoints is None


@pytest.mark.parametrize(
    ("flags", "said"),
    [
        (["--tile", 512], "Leave out --tile, or pass its run"),
        (["--no-whole-scenes"], "Leave out --no-whole-scenes, or export"),
        (["--device", "cuda"], "runs on the CPU"),
        (["--min-score", 0.5], "holds a segmenter, and `--min-score` is for detectors"),
    ],
)
def test_a_flag_that_a_graph_cannot_honour_is_refused(segmenter, photos, refused, flags, said):
    assert said in refused("predict", segmenter, photos, "--out", photos.parent / "out", *flags)
    assert not (photos.parent / "out").exists()


def test_a_file_that_cannot_be_used_is_named(segmenter, photos, tmp_path, refused):
    path, content = tmp_path / "a.onnx", segmenter.read_bytes()

    def said():
        message = refused("predict", path, photos, "--out", tmp_path / "out")
        assert str(path) in message
        return message

    assert "No such file" in said()
    for broken in (b"", b"text", content[: len(content) // 2]):
        path.write_bytes(broken)
        assert "cut off, damaged or not an ONNX file" in said()
    weights = max(
        (x.raw_data for x in onnx.load(segmenter).graph.initializer), key=len, default=b""
    )
    middle = content.index(weights) + 8 if weights else len(content) * 9 // 10
    path.write_bytes(content[:middle] + bytes([content[middle] ^ 1]) + content[middle + 1 :])
    assert "damaged" in said()
    for changes, expected in (
        ({"drop": ["qd4v"]}, "was not written by qd4v"),
        ({"qd4v": {"format": 99}}, "has format 99"),
        ({"qd4v": {"format": 2, "kind": "tracker"}}, "Upgrade qd4v"),
        ({"qd4v": []}, "metadata cannot be read"),
        ({"drop": ["palette"]}, "describes no segmenter"),
        ({"palette": []}, "describes no segmenter"),
    ):
        rewritten(segmenter, path, **changes)
        assert expected in said()
    assert not (tmp_path / "out").exists()


def test_keys_that_another_program_added_do_no_harm(segmenter, tmp_path):
    model = onnx.load(segmenter)
    model.metadata_props.add(key="author", value="not JSON")
    onnx.save(model, tmp_path / "a.onnx")
    assert qd4v.load(tmp_path / "a.onnx").classes == qd4v.load(segmenter).classes


def test_a_missing_runtime_says_how_to_add_it(segmenter, monkeypatch):
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    with pytest.raises(qd4v.InputError, match=r"onnxruntime cannot be imported.*\[export\]"):
        qd4v.load(segmenter)


def test_a_command_that_needs_a_run_says_so(segmenter, photos, tmp_path, refused):
    before, out = contents(segmenter.parent), tmp_path / "out"
    for command, *flags in (
        ["evaluate"],
        ["export", "--out", tmp_path / "a.onnx"],
        ["prune", "--keep", 1, "--work-dir", out],
        ["distill", "--work-dir", out],
        ["suggest", photos, "--out", out],
    ):
        assert "is an ONNX file" in refused(command, segmenter, *flags)
    assert contents(segmenter.parent) == before
