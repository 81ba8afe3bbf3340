"""The real SAM 2, against transformers' whole model."""

import numpy as np
import pytest
import torch
import transformers
from PIL import Image, ImageDraw

from qd4v_core.errors import InputError
from qd4v_core.models import hub
from qd4v_dense.boxes import sam as module
from qd4v_dense.boxes.outlines import ABSENT, boxes_around, frames_of, resampled
from qd4v_dense.boxes.sam import Sam

pytestmark = pytest.mark.lengthy

NAME = "facebook/sam2.1-hiera-tiny"


@pytest.fixture(scope="module")
def sam():
    return Sam.load(NAME)


def ellipses(size, boxes):
    image = Image.fromarray(np.random.default_rng(0).integers(90, 140, (*size[::-1], 3), np.uint8))
    for x0, y0, x1, y1 in boxes.tolist():
        ImageDraw.Draw(image).ellipse((x0, y0, x1 - 1, y1 - 1), (220, 40, 30))
    return torch.from_numpy(np.array(image)).permute(2, 0, 1)[None] / 255


@torch.no_grad()
def test_in_a_window_of_the_whole_image_it_is_transformers_model(sam):
    boxes = torch.tensor([[200.0, 300, 700, 640]])
    image = ellipses((1024, 1024), boxes)
    ours = sam.outline(sam.embed(image, torch.float32), boxes, torch.tensor([True]))
    model = transformers.Sam2Model.from_pretrained(hub.cached(NAME, hub.CONFIG).parent).eval()
    (pixels,) = sam.encoder.prepare(image).values()
    theirs = model(pixels, input_boxes=boxes[None] - 0.5, multimask_output=False)
    whole = torch.tensor([[0.0, 0, 1024, 1024]])
    expected = resampled(theirs.pred_masks[0, 0], whole, frames_of(boxes), ABSENT)
    torch.testing.assert_close(ours, (expected, theirs.iou_scores[0, 0]), atol=0.02, rtol=0)


@torch.no_grad()
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_small_windows_find_what_the_whole_image_does(sam, dtype, monkeypatch):
    objects = torch.tensor(
        [[300, 30, 520, 330], [2, 4, 34, 30], [60, 200, 150, 270], [90, 40, 130, 70], [0, 0, 9, 9]]
    ).float()
    boxes = objects + 0.06 * (objects[:, 2:] - objects[:, :2]).repeat(1, 2)
    embedding = sam.embed(ellipses((544, 352), objects[:4]), dtype)
    asked = torch.tensor([True] * 4 + [False])
    outlines, qualities = sam.outline(embedding, boxes, asked)
    assert qualities[:4].min() > 0.8 and qualities[4] == -1 and outlines[4].max() == ABSENT
    around = boxes_around(outlines, frames_of(boxes), 0)
    torch.testing.assert_close(around[:4], objects[:4], atol=4, rtol=0)
    monkeypatch.setattr(module, "_WINDOWS", (1024,))
    whole = sam.outline(embedding, boxes, asked)[0]
    assert ((whole > 0) == (outlines > 0)).float().mean(dim=(1, 2)).min() > 0.93
    assert sam.outline(embedding, boxes[:0], asked[:0])[0].shape[0] == 0


def test_another_model_is_refused_by_name(tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "dinov2"}')
    for source in (str(tmp_path), "resnet18.a1_in1k"):
        with pytest.raises(InputError, match="is not a SAM 2"):
            Sam.load(source)
