import copy

import numpy as np
import pytest
import torch
from samples import write_picture

import qd4v_dense.seg  # noqa: F401

# isort: split
from mmengine.config import Config
from mmengine.evaluator import Evaluator
from mmengine.registry import DefaultScope
from mmengine.runner import Runner
from mmseg.evaluation import IoUMetric
from mmseg.models import EncoderDecoder

from qd4v_dense.seg.metric import QDMetric
from qd4v_dense.seg.prediction import Predictor
from qd4v_dense.seg.store import load_segmenter
from qd4v_pretrain.checkpoint import load_ensemble
from qd4v_pretrain.images import read_picture


@pytest.fixture
def segmenter(seg_run):
    return load_segmenter(seg_run)


def batches(segmenter):
    with DefaultScope.overwrite_default_scope("mmseg"):
        return Runner.build_dataloader(segmenter.cfg.test_dataloader)


def test_the_backbone_sees_rgb_with_the_checkpoints_statistics(segmenter, backbone):
    data = segmenter.model.data_preprocessor(next(iter(batches(segmenter))), False)
    pixels = torch.tensor(np.array(read_picture(data["data_samples"][0].img_path)))
    literal = load_ensemble(backbone).normalise(pixels.permute(2, 0, 1) / 255)
    torch.testing.assert_close(data["inputs"][0], literal)


@torch.no_grad()
def test_the_fused_mask_is_that_of_mmsegmentations_own_encoder_decoder(segmenter):
    model = segmenter.model
    data = model.data_preprocessor(next(iter(batches(segmenter))), False)
    data["data_samples"][0].set_metainfo({"flip": True, "flip_direction": "horizontal"})
    (stock,) = EncoderDecoder.predict(model, **copy.deepcopy(data))
    (ours,) = model.predict(**data)
    assert torch.equal(ours.pred_sem_seg.data, stock.pred_sem_seg.data)
    torch.testing.assert_close(ours.seg_logits.data, stock.seg_logits.data, atol=1e-4, rtol=1e-4)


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
        segmenter.model.decode_head.heads.weights.copy_(alone)
        assert ours[f"output_{output}/mIoU"] == pytest.approx(score(IoUMetric())["mIoU"], abs=0.006)


@pytest.mark.parametrize("size", [(1, 1), (5, 3), (97, 33), (1500, 40)])
def test_any_size_of_picture_gets_a_mask_of_that_size(segmenter, tmp_path, size):
    assert Predictor(segmenter)(write_picture(tmp_path / "a.png", size)).shape == size[::-1]


@torch.no_grad()
def test_padding_at_test_time_is_cut_off(segmenter):
    segmenter.model.data_preprocessor.test_cfg = Config({"size_divisor": 64})
    (sample,) = segmenter.model.test_step(next(iter(batches(segmenter))))
    truth, found = sample.gt_sem_seg.data, sample.pred_sem_seg.data
    assert sample.img_padding_size == (0, 28, 0, 53)
    assert (found == truth).float().mean() > 0.7
