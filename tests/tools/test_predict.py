import json
import shutil

import numpy as np
import pytest
from PIL import Image
from samples import contents, turned, write_image
from sklearn.metrics import jaccard_score

from qd4v_tools.predict import predict
from qd4v_tools.train_seg import train_seg


def pixels(paths):
    return np.concatenate([np.asarray(Image.open(path)).ravel() for path in sorted(paths)])


def test_a_moved_run_writes_masks_that_give_its_reported_score(scenes, backbone, tmp_path):
    source = shutil.copy(backbone, tmp_path / "gone.safetensors")
    train_seg(data=scenes, backbone=source, work_dir=tmp_path / "run")
    source.unlink()
    moved = (tmp_path / "run").rename(tmp_path / "moved")
    (moved / "config.py").write_text("raise SystemExit")

    masks = predict(moved, scenes / "images" / "test", out=tmp_path / "out")
    truth = pixels((scenes / "masks" / "test").iterdir())
    recomputed = 100 * jaccard_score(truth, pixels(masks), average="macro")
    assert recomputed == pytest.approx(json.loads((moved / "metrics.json").read_text())["fused"])
    assert len(list((tmp_path / "out" / "overlays").iterdir())) == 5


def test_a_mask_has_a_palette_and_the_upright_images_size(seg_run, tmp_path):
    image = write_image(tmp_path / "à b.v2.JPG", (60, 31), exif=turned(6))
    assert predict(seg_run, image, out=tmp_path / "out") == [tmp_path / "out" / "à b.v2.png"]
    with Image.open(tmp_path / "out" / "à b.v2.png") as mask:
        assert (mask.mode, mask.size) == ("P", (31, 60))


def test_subfolders_are_mirrored_and_earlier_output_is_not_input(seg_run, tmp_path):
    for name in ("a/1.jpg", "b/1.jpg"):
        write_image(tmp_path / name)
    for _ in range(2):
        masks = predict(seg_run, tmp_path, out=tmp_path / "out")
        assert masks == [tmp_path / "out/a/1.png", tmp_path / "out/b/1.png"]


def test_nothing_of_the_users_is_written_over(seg_run, own_scenes, refused):
    images, before = own_scenes / "images" / "test", contents(own_scenes)
    assert "would be lost" in refused(
        "predict", seg_run, images, "--out", own_scenes / "masks/test"
    )
    assert "mixed with" in refused("predict", seg_run, images, "--out", images)
    assert contents(own_scenes) == before


def test_mistakes_are_named_before_any_mask_is_written(own_run, tmp_path, refused):
    folder, out = write_image(tmp_path / "in" / "a.jpg").parent, ["--out", tmp_path / "out"]
    assert "does not exist" in refused("predict", own_run, tmp_path / "nowhere", *out)
    assert "holds no model.safetensors" in refused("predict", folder, folder, *out)
    assert "multiple of 32" in refused("predict", own_run, folder, *out, "--tile", 500)
    (folder / "b.jpg").touch()
    assert "b.jpg" in refused("predict", own_run, folder, *out)
    write_image(folder / "a.png")
    assert "share one result" in refused("predict", own_run, folder, *out)
    (own_run / "model.safetensors").write_bytes(b"cut")
    assert "cut off" in refused("predict", own_run, folder, *out)
    assert not (tmp_path / "out").exists()
