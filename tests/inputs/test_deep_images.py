"""A run reads images of more than 8 bits in one range, which its training images give it."""

import json
import shutil
from functools import partial

import numpy as np
import pytest
import tifffile
from PIL import Image
from samples import QUICK_DETECTOR, slow

import qd4v

TASKS = [
    ("train_seg", "scenes", {}, "images/test"),
    slow("train_det", "voc", QUICK_DETECTOR, "JPEGImages"),
    ("linear_eval", "labelled", {}, "val"),
]
QUICK = {"members": 1, "steps": 1, "batch_size": 4, "size": 32, "report_images": 4}


def as_floats(pixels):
    return pixels.astype(np.float32)


def in_twelve_bits(pixels):
    return np.rint(pixels * (4095 / 255)).astype(np.uint16)


def deepened(source, target, convert):
    """A copy whose photos are TIFFs of the converted pixels."""
    shutil.copytree(source, target)
    for path in [x for x in target.rglob("*") if x.suffix in (".jpg", ".png")]:
        if "masks" not in path.parts:
            pixels = np.asarray(Image.open(path).convert("RGB"))
            tifffile.imwrite(path.with_suffix(".tif"), convert(pixels), photometric="rgb")
            path.unlink()
    return target


def shown(model, image):
    return np.asarray(model(image).image)


@pytest.mark.parametrize(("command", "fixture", "options", "images"), TASKS)
@pytest.mark.lengthy
def test_every_command_reads_floats_up_to_255_as_their_bytes(
    request, tmp_path, backbone, command, fixture, options, images
):
    """Read by their type, as they would be wherever the range got lost, they are refused."""
    plain, run = request.getfixturevalue(fixture), tmp_path / "run"
    deep = deepened(plain, tmp_path / "deep", as_floats)
    flags = {"backbone": backbone, "device": "cpu", "cfg_options": options}
    config = {"train_seg": "folder_qd.py", "train_det": "boxes_qd.yaml"}.get(command)
    train = partial(getattr(qd4v, command), config)
    assert qd4v.check(deep, out=tmp_path / "check")["problems"] == []
    expected = train(data=plain, work_dir=tmp_path / "plain", **flags)
    found = train(data=deep, work_dir=run, **flags)
    assert found["scores"] == expected["scores"] == qd4v.evaluate(run)["scores"]
    assert not (run / "evaluations").exists()
    train(data=deep, work_dir=run, resume=True, **flags)
    qd4v.evaluate(run, bands=[3, 2, 1])
    assert qd4v.predict(run, deep / images, out=tmp_path / "predicted")

    path = min((deep / images).rglob("*.tif"))
    values = tifffile.imread(path)
    for image in (path, values, values.astype(np.uint8)):
        assert np.array_equal(shown(qd4v.load(run), image), values)
    assert np.array_equal(shown(qd4v.load(run, bands=[3, 2, 1]), path), values[..., ::-1])

    (tmp_path / "new").mkdir()
    noise = np.random.default_rng(0).integers(256, size=values.shape)
    tifffile.imwrite(tmp_path / "new" / "a.tif", as_floats(noise), photometric="rgb")
    assert len(qd4v.suggest(run, tmp_path / "new", out=tmp_path / "next", count=1)) == 1
    assert qd4v.audit(data=deep, work_dir=tmp_path / "audit", folds=2, **flags)


@pytest.mark.slow
@pytest.mark.parametrize(("command", "fixture", "options", "images"), TASKS)
def test_an_exported_model_says_its_range(
    request, tmp_path, backbone, command, fixture, options, images
):
    onnx = pytest.importorskip("onnx")
    deep = deepened(request.getfixturevalue(fixture), tmp_path / "deep", as_floats)
    run = tmp_path / "run"
    config = {"train_seg": "folder_qd.py", "train_det": "boxes_qd.yaml"}.get(command)
    getattr(qd4v, command)(config, data=deep, work_dir=run, backbone=backbone, cfg_options=options)
    path = qd4v.export(run, out=tmp_path / "a.onnx")
    metadata = {entry.key: entry.value for entry in onnx.load(path).metadata_props}
    assert json.loads(metadata["value_range"]) == [0, 255]


@pytest.mark.lengthy
def test_twelve_bits_keep_their_levels_whatever_the_test_images_hold(tmp_path, scenes, backbone):
    deep, run = deepened(scenes, tmp_path / "deep", in_twelve_bits), tmp_path / "run"
    for path in (deep / "images" / "test").iterdir():
        tifffile.imwrite(path, tifffile.imread(path) * 16, photometric="rgb")
    qd4v.train_seg("folder_qd.py", data=deep, backbone=backbone, work_dir=run)

    ramp = np.tile(np.arange(256), (32, 1))
    colours = np.dstack([ramp, ramp[:, ::-1], ramp // 2])
    tifffile.imwrite(path := tmp_path / "a.tif", in_twelve_bits(colours), photometric="rgb")
    model = qd4v.load(run)
    with Image.open(path) as opened:
        for image in (path, opened, in_twelve_bits(colours)):
            assert np.array_equal(shown(model, image), colours)
    for image in (in_twelve_bits(ramp), Image.fromarray(in_twelve_bits(ramp))):
        assert np.array_equal(shown(model, image), np.dstack([ramp] * 3))

    qd4v.distill(run, work_dir=tmp_path / "student", backbone=backbone, steps=2)
    assert np.array_equal(shown(qd4v.load(tmp_path / "student"), path), colours)


@pytest.mark.lengthy
def test_kept_features_belong_to_one_range(tmp_path, labelled, backbone):
    deep = deepened(labelled, tmp_path / "deep", in_twelve_bits)

    def trained(name, **options):
        run = tmp_path / name
        qd4v.linear_eval(data=deep, backbone=backbone, work_dir=run, cfg_options=options)
        return qd4v.load(run)(min(deep.rglob("*.tif"))).probabilities

    own = trained("own")
    kept = trained("narrow", value_range=[0, 2000])
    assert kept == pytest.approx(trained("anew", value_range=[0, 2000], cache=None), abs=1e-3)
    assert kept != pytest.approx(own, abs=1e-3)


@pytest.mark.lengthy
def test_pretraining_reads_them_as_their_bytes(tmp_path, labelled, backbone):
    deep = deepened(labelled, tmp_path / "deep", as_floats)
    flags = {"backbone": backbone, "cfg_options": QUICK, "device": "cpu"}
    expected = qd4v.pretrain(data=labelled, work_dir=tmp_path / "plain", **flags)
    found = qd4v.pretrain(data=deep, work_dir=tmp_path / "run", **flags)
    resumed = qd4v.pretrain(work_dir=tmp_path / "run", resume=True)
    assert found["invariance"] == expected["invariance"] == resumed["invariance"]
