"""A detector's masks and keypoints: their own fusion weights, and their form in an ONNX file."""

import json
import shutil

import numpy as np
import onnxruntime
import pytest
import torch
from PIL import Image

import qd4v

pytestmark = pytest.mark.lengthy


def in_onnx(path, image):
    session = onnxruntime.InferenceSession(str(path))
    outputs = session.run(None, {"picture": np.asarray(image)[None]})
    return {own.name: x for own, x in zip(session.get_outputs(), outputs, strict=True)}


@pytest.fixture(scope="module")
def one_expert(shapes_run, tmp_path_factory):
    """A run in which only the member with the least weight for boxes has sound masks and
    keypoints, and the name of that member. Resuming fits the fusion again.
    """
    run = shutil.copytree(shapes_run, tmp_path_factory.mktemp("expert") / "run")
    metrics = json.loads((run / "metrics.json").read_text())
    expert = int(np.argmin(metrics["weights"]))
    checkpoint = torch.load(run / "model_final.pth", weights_only=True)
    for index in {0, 1, 2} - {expert}:
        heads, state = f"detectors.{index}.roi_heads", checkpoint["model"]
        state[f"{heads}.mask_head.predictor.bias"] -= 50
        state[f"{heads}.keypoint_head.score_lowres.weight"] *= -5
    torch.save(checkpoint, run / "model_final.pth")
    qd4v.train_det(work_dir=run, resume=True)
    return run, metrics["branches"][expert]


@pytest.fixture(scope="module")
def exported(one_expert):
    return qd4v.export(one_expert[0], out=one_expert[0].with_name("model.onnx"))


def test_masks_and_keypoints_come_from_the_member_that_is_good_at_them(one_expert, tmp_path):
    run, expert = one_expert
    metrics = json.loads((run / "metrics.json").read_text())
    pruned = qd4v.prune(run, keep=2, work_dir=tmp_path / "pruned")
    for key in ("mask_AP", "keypoint_AP"):
        assert min(metrics[key], pruned[key]) > 0.8 * metrics["scores"][expert][key] > 5


def test_onnx_weighs_masks_and_keypoints_as_torch_does(one_expert, exported, darts):
    image = Image.open(darts / "images" / "test" / "test_0.png")
    found, wanted = in_onnx(exported, image), qd4v.load(one_expert[0])(image)
    assert wanted.masks[0].any()
    assert (found["masks"][0] != wanted.masks[0]).sum() < 5
    assert found["keypoints"][0] == pytest.approx(wanted.keypoints[0], abs=0.1)
    assert found["scores"][0] == pytest.approx(wanted.scores[0], abs=0.005)


def test_box_masks_stretched_over_their_boxes_are_the_masks(exported, darts):
    found = in_onnx(exported, Image.open(darts / "images" / "test" / "test_0.png"))
    x0, y0, x1, y1 = found["boxes"][0].round().astype(int)
    stretched = np.zeros_like(found["masks"][0])
    patch = Image.fromarray(found["box_masks"][0]).resize((x1 - x0, y1 - y0), Image.BILINEAR)
    stretched[y0:y1, x0:x1] = np.asarray(patch) > 127
    assert (stretched & found["masks"][0]).sum() > 0.8 * (stretched | found["masks"][0]).sum()


def test_onnx_gives_a_crowded_images_masks_only_within_their_boxes(exported, darts):
    tile = np.asarray(Image.open(darts / "images" / "test" / "test_0.png"))
    found = in_onnx(exported, np.tile(tile, (12, 11, 1)))
    count = len(found["boxes"])
    assert count > 700
    assert (found["masks"].shape, found["box_masks"].shape) == ((count, 0, 0), (count, 28, 28))
