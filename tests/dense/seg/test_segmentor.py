import copy
from dataclasses import replace

import numpy as np
import pytest
import torch
from PIL import Image
from samples import DEVICES, write_image

import qd4v_dense.seg  # noqa: F401

# isort: split
from mmengine.config import Config
from mmengine.evaluator import Evaluator
from mmengine.registry import DefaultScope
from mmengine.runner import Runner
from mmseg.evaluation import IoUMetric
from mmseg.models import SegTTAModel

from qd4v_core.data.decoding.images import read_image
from qd4v_core.models.loading import load_ensemble
from qd4v_dense.pixels.fusion import JOINT_METHODS
from qd4v_dense.pixels.task.predictor import Predictor
from qd4v_dense.pixels.task.store import load_segmenter
from qd4v_dense.seg.metric import QDMetric
from qd4v_dense.seg.segmentor import build_segmentor
from qd4v_dense.seg.tta import QDTTAModel
from qd4v_tools.scenes import draw_scene


@pytest.fixture
def segmenter(seg_run):
    """As mmsegmentation builds it."""
    plain = load_segmenter(seg_run)
    model = build_segmentor(plain.cfg).eval()
    model.load_state_dict(plain.model.state_dict())
    return replace(plain, model=model, cfg=Config(plain.cfg))


def batches(segmenter):
    with DefaultScope.overwrite_default_scope("mmseg"):
        return Runner.build_dataloader(segmenter.cfg.test_dataloader)


def test_the_backbone_sees_rgb_with_the_checkpoints_statistics(segmenter, backbone):
    data = segmenter.model.data_preprocessor(next(iter(batches(segmenter))), False)
    pixels = torch.tensor(np.array(read_image(data["data_samples"][0].img_path)))
    literal = load_ensemble(backbone).normalise(pixels.permute(2, 0, 1) / 255)
    torch.testing.assert_close(data["inputs"][0], literal)


@torch.no_grad()
def test_it_gives_exactly_what_the_plain_segmenter_does(segmenter, seg_run):
    (sample,) = segmenter.model.test_step(next(iter(batches(segmenter))))
    pixels = torch.tensor(np.array(read_image(sample.img_path))).permute(2, 0, 1).contiguous()
    assert torch.equal(load_segmenter(seg_run).model(pixels[None])[0], sample.seg_logits.data)


def stock_twin(segmenter, output, test_cfg):
    """One output, as a stock EncoderDecoder with the same weights."""
    model, settings = segmenter.model, copy.deepcopy(segmenter.cfg.model)
    settings.backbone.branches = [0, 1, "baseline"][output]
    settings.decode_head.in_channels = model.decode_head.in_channels
    settings.update(type="EncoderDecoder", test_cfg=test_cfg)
    del settings.fusion
    twin = build_segmentor(Config({"model": settings})).eval()
    twin.data_preprocessor = model.data_preprocessor
    twin.backbone.trunk.load_state_dict(model.backbone.trunk.state_dict())
    twin.backbone.branches[0].load_state_dict(model.backbone.branches[output].state_dict())
    twin.decode_head.load_state_dict(model.decoders[output].decode_head.state_dict())
    twin.decode_head.linear.bias += model.fuser.offsets
    return twin


@torch.no_grad()
@pytest.mark.parametrize(
    "test_cfg", [{"mode": "whole"}, {"mode": "slide", "crop_size": (48, 120), "stride": (20, 9)}]
)
def test_it_fuses_what_a_stock_segmentor_gives_for_each_output(segmenter, test_cfg):
    model = segmenter.model
    model.test_cfg.update(test_cfg)
    data = model.data_preprocessor(next(iter(batches(segmenter))), False)
    data["data_samples"][0].set_metainfo({"flip": True, "flip_direction": "horizontal"})
    stock = [stock_twin(segmenter, i, test_cfg).predict(**copy.deepcopy(data))[0] for i in range(3)]
    (ours,) = model.predict(**data)
    for mask, own in zip(ours.pred_outputs.data[:3], stock, strict=True):
        assert (mask == own.pred_sem_seg.data).float().mean() > 0.999
    shares = torch.stack([own.seg_logits.data.softmax(dim=0) for own in stock])
    literal = torch.einsum("oc,ochw->chw", model.fuser.weights, shares)
    torch.testing.assert_close(ours.seg_logits.data.exp(), literal, atol=1e-4, rtol=1e-4)
    assert torch.equal(ours.pred_sem_seg.data[0], ours.seg_logits.data.argmax(dim=0))


@torch.no_grad()
def test_augmentation_at_test_time_is_the_stock_one_for_each_output(segmenter):
    segmenter.cfg.test_dataloader.dataset.pipeline = segmenter.cfg.tta_pipeline
    batch = next(iter(batches(segmenter)))
    (ours,) = QDTTAModel(segmenter.model).test_step(copy.deepcopy(batch))
    models = [*(stock_twin(segmenter, i, {"mode": "whole"}) for i in range(3)), segmenter.model]
    for mask, model in zip(ours.pred_outputs.data, models, strict=True):
        (stock,) = SegTTAModel(model).test_step(copy.deepcopy(batch))
        assert (mask == stock.pred_sem_seg.data).float().mean() > 0.995

    metric = QDMetric()  # the stock one leaves its last view's outputs, which must not be scored
    metric.dataset_meta = {"classes": segmenter.cfg.dataset.classes}
    metric.process(batch, [stock.to_dict()])
    assert metric.compute_metrics(metric.results).keys() == {"mIoU", "aAcc", "mAcc"}


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("size", [(704, 448), (2048, 512)])  # the second is shrunk first
def test_tiles_give_the_mask_of_the_whole_image(segmenter, size, device):
    segmenter.model.to(device)
    images = [draw_scene(size, 0)[0]]
    whole, tiled = (Predictor(segmenter, tile)(images)[0].mask for tile in (None, 384))
    assert len(np.unique(whole)) > 2
    assert (whole == tiled).mean() > 0.998


@torch.no_grad()
def test_a_tiled_image_is_scored_like_a_whole_one(segmenter):
    batch = next(iter(batches(segmenter)))
    (whole,) = segmenter.model.test_step(copy.deepcopy(batch))
    segmenter.model.tile = 384
    (tiled,) = segmenter.model.test_step(batch)
    assert "seg_logits" not in tiled
    assert torch.equal(tiled.pred_outputs.data.long(), whole.pred_outputs.data)


@pytest.mark.parametrize("method", JOINT_METHODS)
def test_only_a_joint_heads_loss_moves_the_backbone(segmenter, method):
    segmenter.cfg.model.fusion.method, segmenter.cfg.model.backbone.frozen_stages = method, 3
    model = build_segmentor(segmenter.cfg).train()
    losses = model.loss(**model.data_preprocessor(next(iter(batches(segmenter))), True))
    losses["member_0.decode.loss_ce"].backward()
    assert all(x.grad is None for x in model.backbone.parameters())
    losses["joint.decode.loss_ce"].backward()
    assert all(x.grad is not None for x in model.backbone.branches.parameters())


@torch.no_grad()
def test_each_score_is_that_of_mmsegmentations_metric_on_that_output_alone(segmenter):
    def score(metric):
        evaluator = Evaluator(metric)
        evaluator.dataset_meta = {"classes": segmenter.cfg.dataset.classes}
        for batch in batches(segmenter):
            evaluator.process(segmenter.model.test_step(batch), batch)
        return evaluator.evaluate(5)

    ours, stock = score(QDMetric()), score(IoUMetric())
    assert {key: ours[key] for key in stock} == pytest.approx(stock, abs=0.006)
    for output, alone in enumerate(torch.eye(3)):
        segmenter.model.fuser.weights.copy_(alone[:, None])
        assert ours[f"output_{output}/mIoU"] == pytest.approx(score(IoUMetric())["mIoU"], abs=0.006)


@pytest.mark.parametrize("size", [(1, 1), (5, 3), (97, 33), (1500, 40)])
def test_any_size_of_image_gets_a_mask_of_that_size(segmenter, tmp_path, size):
    assert (
        Predictor(segmenter)([Image.open(write_image(tmp_path / "a.png", size))])[0].mask.shape
        == size[::-1]
    )


@torch.no_grad()
def test_padding_at_test_time_is_cut_off(segmenter):
    segmenter.model.data_preprocessor.test_cfg = Config({"size_divisor": 64})
    (sample,) = segmenter.model.test_step(next(iter(batches(segmenter))))
    truth, found = sample.gt_sem_seg.data, sample.pred_sem_seg.data
    assert sample.img_padding_size == (0, 28, 0, 53)
    assert (found == truth).float().mean() > 0.7
