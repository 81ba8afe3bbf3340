"""A segmenter predicts at the scale that it learnt, through every interface."""

import numpy as np
import onnxruntime
import pytest
from PIL import Image
from samples import tiny_defaults

import qd4v
from qd4v_dense.pixels.task.store import load_segmenter
from qd4v_tools.scenes import draw_scene


def stripes(size, seed):
    """Squares of fine stripes among squares of coarse ones: only the scale tells the classes."""
    width, height = size
    blocks = np.random.default_rng(seed).integers(2, size=(height // 32 + 1, width // 32 + 1))
    mask = np.kron(blocks, np.ones((32, 32), int))[:height, :width].astype(np.uint8)
    grey = np.arange(width) // np.where(mask, 1, 8) % 2 * 200 + 20
    return Image.fromarray(grey.astype(np.uint8)).convert("RGB"), Image.fromarray(mask)


def write(root, sizes, draw=stripes):
    """The last four images are val and test."""
    splits = ["train"] * (len(sizes) - 4) + ["val", "val", "test", "test"]
    for number, (size, split) in enumerate(zip(sizes, splits, strict=True)):
        for folder, image in zip(("images", "masks"), draw(size, number), strict=False):
            (root / folder / split).mkdir(parents=True, exist_ok=True)
            image.save(root / folder / split / f"{number}.png")
    return root


@pytest.fixture(scope="module")
def tile_run(tmp_path_factory, backbone):
    folder = tmp_path_factory.mktemp("tiles")
    data = write(folder / "data", [(128, 128)] * 12)
    options = {"model.decode_head.in_index": (0, 1, 2, 3), "model.backbone.amp": False}
    qd4v.train_seg(
        "folder_qd.py", data=data, backbone=backbone, work_dir=folder / "run", cfg_options=options
    )
    return folder / "run"


def in_onnx(run, image, folder, **flags):
    path = qd4v.export(run, out=folder / "model.onnx", overwrite=True, **flags)
    return onnxruntime.InferenceSession(str(path)).run(None, {"picture": np.asarray(image)[None]})


def test_a_mosaic_is_predicted_as_well_as_its_tiles(tile_run, tmp_path, caplog):
    model = qd4v.load(tile_run)
    tiles = [stripes((128, 128), seed) for seed in range(50, 54)]
    alone = np.mean([model(image).mask == np.asarray(mask) for image, mask in tiles])
    image, truth = stripes((4000, 600), 99)
    image.save(tmp_path / "mosaic.png")
    (written,) = qd4v.predict(tile_run, tmp_path / "mosaic.png", out=tmp_path / "out")
    mask = np.asarray(Image.open(written))
    assert (mask == np.asarray(truth)).mean() > alone - 0.05 > 0.75
    assert "predicted at the scale that was learnt" in caplog.text
    masks, probabilities = in_onnx(tile_run, image, tmp_path)
    assert (masks[0] == mask).mean() > 0.999
    np.testing.assert_allclose(probabilities[0], model(image).probabilities, atol=0.01)


def test_the_user_can_say_that_a_larger_image_is_a_whole_scene(tile_run, tmp_path):
    image = stripes((128, 128), 50)[0]
    larger = image.resize((512, 512), Image.Resampling.NEAREST)
    seen = larger.resize((128, 128), Image.Resampling.BILINEAR)
    wanted = np.kron(qd4v.load(tile_run)(seen).mask, np.ones((4, 4), int))
    found = qd4v.load(tile_run, whole_scenes=True)(larger).mask
    assert (found == wanted).mean() > 0.97 > (qd4v.load(tile_run)(larger).mask == wanted).mean()
    assert (in_onnx(tile_run, larger, tmp_path, whole_scenes=True)[0] == found).mean() > 0.999


def test_whole_scenes_of_mixed_sizes_are_resized_to_one(backbone, tmp_path, caplog):
    sizes = [(4 * side, 3 * side) for side in (12, 40, 16, 32, 20, 24, 14, 36, 20, 30, 20, 30)]
    data = write(tmp_path / "data", sizes, draw_scene)
    qd4v.train_seg("folder_qd.py", data=data, backbone=backbone, work_dir=tmp_path / "run")
    assert "taken as whole scenes" in caplog.text
    model = qd4v.load(tmp_path / "run")
    scenes = [draw_scene(size, 77) for size in ((120, 90), (1000, 750))]
    usual, large = ((model(x[0]).mask == np.asarray(x[1])).mean() for x in scenes)
    assert large > usual - 0.03
    masks = in_onnx(tmp_path / "run", scenes[1][0], tmp_path)[0]
    assert (masks[0] == model(scenes[1][0]).mask).mean() > 0.98


@pytest.mark.parametrize("draw", [stripes, draw_scene])
def test_two_large_images_among_small_ones_cost_a_bounded_amount(draw, tmp_path, monkeypatch):
    tiny_defaults(tmp_path, monkeypatch)
    data = write(tmp_path / "data", [(1024, 1024)] * 2 + [(64, 64)] * 14, draw)
    options = {"train_cfg.steps": 5, "dataset.split_by": "published"}  # small ones look alike
    qd4v.train_seg(data=data, work_dir=tmp_path / "run", preset="fast", cfg_options=options)
    segmenter = load_segmenter(tmp_path / "run")
    zoom = max(scale for _, scale in segmenter.model.backbone.spec.uses)
    assert zoom * 1024 < 1500
    learnt = segmenter.cfg["test_dataloader"]["dataset"]["pipeline"][1]["learnt"]
    assert learnt["whole_scenes"] == (draw is draw_scene)


def test_images_that_were_shrunk_in_training_set_the_scale_of_all(backbone, tmp_path):
    data = write(tmp_path / "data", [(128, 128)] * 8)
    qd4v.train_seg(
        "folder_qd.py", data=data, backbone=backbone, work_dir=tmp_path / "run", max_side=64
    )
    predictor = qd4v.load(tmp_path / "run")._predictor
    for side in (64, 128, 600):
        assert predictor.view(stripes((side, side), 0)[0]).pixels.shape[1] == side // 2


def test_a_run_that_resizes_in_its_own_way_refuses_the_flag(scenes, backbone, tmp_path, refused):
    flags = ["--data", scenes, "--backbone", backbone, "--work-dir", tmp_path, "--whole-scenes"]
    assert "no QDLimitSize" in refused("train-seg", "camvid_qd.py", *flags)
