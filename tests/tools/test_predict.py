import json
import shutil
import subprocess
import sys

import numpy as np
import pytest
from PIL import Image
from samples import QUICK_SEGMENTER, contents, turned, write_image
from sklearn.metrics import jaccard_score

from qd4v_core.errors import InputError
from qd4v_dense.inference.segmenters import Segmenting
from qd4v_tools.predict import predict
from qd4v_tools.train_seg import train_seg


def pixels(paths):
    return np.concatenate([np.asarray(Image.open(path)).ravel() for path in sorted(paths)])


def test_a_moved_run_writes_masks_that_give_its_reported_score(scenes, backbone, tmp_path):
    source = shutil.copy(backbone, tmp_path / "gone.safetensors")
    train_seg(data=scenes, backbone=source, work_dir=tmp_path / "run", cfg_options=QUICK_SEGMENTER)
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
    assert "b.jpg" in refused("predict", own_run, folder / "b.jpg", *out)
    assert "names band 4" in refused("predict", own_run, folder, *out, "--bands", "4,3,2")
    write_image(folder / "a.png")
    assert "share one result" in refused("predict", own_run, folder, *out)
    (own_run / "model.safetensors").write_bytes(b"cut")
    assert "cut off" in refused("predict", own_run, folder, *out)
    assert not (tmp_path / "out").exists()


def test_a_damaged_image_is_named_and_only_it_is_done_again(det_run, voc, tmp_path, refused):
    images, out = shutil.copytree(voc / "JPEGImages", tmp_path / "in"), tmp_path / "out"
    (whole,) = predict(det_run, images, out=tmp_path / "whole")
    path = images / "scene_0007.jpg"
    path.write_bytes(path.read_bytes()[:700])
    message = refused("predict", det_run, images, "--out", out)
    assert all(words in message for words in ("results of 14 images", "scene_0007.jpg"))
    found, wanted = (json.loads(x.read_text()) for x in (out / whole.name, whole))
    assert {x["file_name"] for x in found} == {x["file_name"] for x in wanted} - {path.name}

    times = {x: x.stat().st_mtime_ns for x in out.glob("overlays/*")}
    shutil.copy(voc / "JPEGImages" / path.name, path)
    found = json.loads(predict(det_run, images, out=out)[0].read_text())
    assert list(dict.fromkeys(x["file_name"] for x in found)) == sorted(
        x.name for x in images.iterdir()
    )
    assert times == {x: x.stat().st_mtime_ns for x in times}


def test_resuming_does_the_new_the_changed_and_the_missing(seg_run, tmp_path, monkeypatch, refused):
    paths = [write_image(tmp_path / f"in/{i}.png", (40 + i, 32), seed=i) for i in range(4)]
    masks = predict(seg_run, tmp_path / "in", out=tmp_path / "out")
    seen, call = [], Segmenting.__call__
    monkeypatch.setattr(Segmenting, "__call__", lambda self, x: seen.extend(x) or call(self, x))
    masks[1].unlink()
    write_image(paths[2], (50, 32))
    write_image(tmp_path / "in/4.png", (44, 32))
    assert len(predict(seg_run, tmp_path / "in", out=tmp_path / "out", resume=True)) == 5
    assert [image.width for image in seen] == [41, 50, 44]
    words = ["predict", seg_run, tmp_path / "in", "--out", tmp_path / "out", "--resume"]
    assert "--map-back was" in refused(*words, "--map-back")


@pytest.mark.lengthy
def test_two_processes_write_what_one_does(seg_run, tmp_path):
    for index in range(6):  # in batches of two, of which the last process gets none at the end
        write_image(tmp_path / f"in/{index}.png", (400, 250), seed=index)
    (tmp_path / "in/3.png").write_bytes(b"")
    words = ["predict", seg_run, tmp_path / "in", "--format", "coco", "--device", "cpu", "--out"]
    launch = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"]
    command = [*launch, "--local-addr=127.0.0.1", "-m", "qd4v", *words, tmp_path / "two"]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.stderr.count("3.png: is empty") == 1
    with pytest.raises(InputError, match="results of 5 images"):
        predict(seg_run, tmp_path / "in", out=tmp_path / "one", format="coco", device="cpu")
    assert contents(tmp_path / "two") == contents(tmp_path / "one")


def test_another_folders_namesake_replaces_a_mask_only_if_asked(seg_run, tmp_path):
    for name, size in (("a/0", (40, 32)), ("a/1", (40, 32)), ("b/0", (50, 32)), ("b/2", (40, 32))):
        write_image(tmp_path / f"{name}.png", size)
    first, _ = predict(seg_run, tmp_path / "a", out=tmp_path / "out")
    with pytest.raises(InputError, match=r"0\.png: has a result"):
        predict(seg_run, tmp_path / "b", out=tmp_path / "out", resume=True)
    assert Image.open(first).size == (40, 32)
    predict(seg_run, tmp_path / "b", out=tmp_path / "out", overwrite=True)
    assert Image.open(first).size == (50, 32)
    predict(seg_run, tmp_path / "a", out=tmp_path / "out", resume=True)
    assert Image.open(first).size == (40, 32)
