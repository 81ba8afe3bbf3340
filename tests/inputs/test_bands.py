"""Images of many bands train on the three that the user names, and the run remembers them."""

import json
import shutil
from functools import partial

import numpy as np
import pytest
import tifffile
from PIL import Image
from samples import QUICK_DETECTOR, slow

import qd4v
from qd4v_tools.cli import main

BANDS = [5, 2, 4]
QUICK = {"members": 1, "steps": 1, "batch_size": 4, "size": 32, "report_images": 4}


def in_six_bands(source, target):
    """A copy whose photos hide their red, green and blue among bands of noise."""
    shutil.copytree(source, target)
    for path in [x for x in target.rglob("*") if x.suffix in (".jpg", ".png")]:
        if "masks" not in path.parts:
            pixels = np.asarray(Image.open(path).convert("RGB"))
            values = np.random.default_rng(0).integers(256, size=(*pixels.shape[:2], 6), dtype="u1")
            values[..., np.subtract(BANDS, 1)] = pixels
            options = {"photometric": "minisblack", "planarconfig": "contig"}
            tifffile.imwrite(path.with_suffix(".tif"), values, **options)
            path.unlink()
    return target


@pytest.mark.parametrize(
    ("command", "fixture", "options", "images"),
    [
        ("train_seg", "scenes", {}, "images/test"),
        slow("train_det", "voc", QUICK_DETECTOR, "JPEGImages"),
        ("linear_eval", "labelled", {}, "val"),
    ],
)
@pytest.mark.lengthy
def test_a_run_on_named_bands_is_the_run_on_their_colours(
    request, tmp_path, backbone, command, fixture, options, images
):
    plain = request.getfixturevalue(fixture)
    many = in_six_bands(plain, tmp_path / "many")
    flags = {"backbone": backbone, "device": "cpu", "cfg_options": options}
    config = {"train_seg": "folder_qd.py", "train_det": "boxes_qd.yaml"}.get(command)
    train = partial(getattr(qd4v, command), config)
    with pytest.raises(qd4v.InputError, match=r"has 6 bands\. Pass --bands"):
        train(data=many, work_dir=tmp_path / "run", **flags)
    assert qd4v.check(many, bands=BANDS, out=tmp_path / "check")["problems"] == []

    expected = train(data=plain, work_dir=tmp_path / "plain", **flags)
    found = train(data=many, work_dir=tmp_path / "run", bands=BANDS, **flags)
    assert found["scores"] == expected["scores"] == qd4v.evaluate(tmp_path / "run")["scores"]

    def predicted(run, data, out, **more):
        path = qd4v.predict(tmp_path / run, data / images, out=tmp_path / out, **more)[0]
        if path.suffix == ".csv":  # whose last digits depend on the batches of cached features
            return np.genfromtxt(path, delimiter=",")[1:, -1].tolist()
        return path.read_bytes().replace(b".tif", b".jpg")

    wanted = predicted("plain", plain, "a")
    assert len(wanted) > 3
    wanted = pytest.approx(wanted, abs=1e-3) if isinstance(wanted, list) else wanted
    assert predicted("run", many, "b") == wanted
    assert predicted("run", plain, "c", bands=(1, 2, 3)) == wanted

    before = (tmp_path / "run" / "metrics.json").read_bytes()
    qd4v.evaluate(tmp_path / "run", bands=[1, 3, 6])
    assert (tmp_path / "run" / "metrics.json").read_bytes() == before
    assert len(list((tmp_path / "run" / "evaluations").iterdir())) == 1


@pytest.mark.slow
def test_pretraining_and_its_measures_take_bands(tmp_path, labelled, backbone):
    many = in_six_bands(labelled, tmp_path / "many")
    flags = {"backbone": backbone, "cfg_options": QUICK, "device": "cpu"}
    expected = qd4v.pretrain(data=labelled, work_dir=tmp_path / "plain", **flags)
    found = qd4v.pretrain(data=many, work_dir=tmp_path / "run", bands=BANDS, **flags)
    assert found["invariance"] == expected["invariance"]
    assert (
        qd4v.pretrain(work_dir=tmp_path / "run", resume=True)["invariance"] == found["invariance"]
    )

    words = ["--backbone", tmp_path / "run", "--work-dir", tmp_path / "again", "--images", "4"]
    assert main(["invariance", "--data", str(many), "--bands", "5,2,4", *map(str, words)]) == 0
    again = json.loads((tmp_path / "again" / "metrics.json").read_text())
    assert again["invariance"] == found["invariance"]


def test_a_runs_config_gives_its_bands_to_mmsegmentations_own_tools(tmp_path, scenes, backbone):
    from mmengine.config import Config

    many = in_six_bands(scenes, tmp_path / "many")
    qd4v.train_seg(
        "folder_qd.py", data=many, backbone=backbone, work_dir=tmp_path / "run", bands=BANDS
    )
    cfg = Config.fromfile(tmp_path / "run" / "config.py")
    for pipeline in (cfg.test_pipeline, cfg.tta_pipeline, cfg.test_dataloader.dataset.pipeline):
        assert pipeline[0] == {"type": "QDLoadImage", "bands": BANDS}


@pytest.mark.parametrize("bands", [[1, 2], [0, 1, 2], "432"])
def test_bands_are_three_numbers_from_one(scenes, tmp_path, bands):
    with pytest.raises(qd4v.InputError, match="three band numbers counted from 1"):
        qd4v.check(scenes, bands=bands, out=tmp_path)


def test_an_undeclared_fourth_band_is_alpha_only_if_it_is_opaque(tmp_path):
    from qd4v_core.data.decoding.images import read_image

    values = np.full((4, 4, 4), 255, np.uint8)
    options = {"photometric": "rgb", "extrasamples": ["unspecified"]}
    tifffile.imwrite(tmp_path / "a.tif", values, **options)
    assert read_image(tmp_path / "a.tif").size == (4, 4)
    values[0, 0, 3] = 9
    tifffile.imwrite(tmp_path / "a.tif", values, **options)
    with pytest.raises(qd4v.InputError, match="has 4 bands"):
        read_image(tmp_path / "a.tif")
