"""``QDConvHead`` as one of mmsegmentation's own decode heads."""

import pytest
import seg_samples  # noqa: F401
import torch
from mmengine.structures import PixelData
from mmseg.structures import SegDataSample

from qd4v_dense.pixels.backbone import Backbone, BackboneSettings
from qd4v_dense.seg.segmentor import build_segmentor


def losses_of(model):
    labels = PixelData(data=torch.randint(3, (1, 70, 90)))
    samples = [SegDataSample(gt_sem_seg=labels) for _ in range(2)]
    found = model.train()(torch.randn(2, 3, 70, 90), samples, mode="loss")
    losses = {name: x for name, x in found.items() if "loss" in name}
    sum(losses.values()).backward()
    return losses


@pytest.mark.parametrize("detail", [False, True])
def test_it_trains_under_a_stock_segmentor_with_the_image_or_without(backbone, detail):
    section = {"source": str(backbone), "branches": "baseline", "detail": detail}
    (levels,) = Backbone(BackboneSettings(**section)).levels
    head = {
        "type": "QDConvHead",
        "num_classes": 3,
        "in_channels": [x.channels for x in levels],
        "strides": [x.stride for x in levels[:4]],
    }
    parts = {"backbone": {"type": "QDBackbone", **section}, "decode_head": head}
    model = build_segmentor({"model": {"type": "EncoderDecoder", **parts}})
    assert len(losses_of(model)) == 1
    assert all(x.grad.any() for x in model.decode_head.parameters())


def test_a_second_head_trains_by_sgd_beside_the_first(backbone):
    section = {"source": str(backbone), "branches": [2, "baseline"], "twice": "baseline"}
    parts = {
        "backbone": {"type": "QDBackbone", **section},
        "decode_head": {"type": "QDDetailHead", "num_classes": 3, "channels": 8},
    }
    model = build_segmentor({"model": {"type": "QDSegmentor", **parts}})
    assert list(model.convolutional) == [0]
    assert len(losses_of(model)) == 2
    assert all(x.grad.any() for x in model.decoders[0].parameters())
