"""A config with parts of its own goes through mmengine's runner, on the plain segmenter's code."""

import numpy as np
import pytest
from PIL import Image
from samples import assert_same_state
from seg_samples import metrics_of, state_of

import qd4v

# isort: split
from mmengine.hooks import Hook
from mmseg.registry import HOOKS

pytestmark = pytest.mark.lengthy


def test_a_hook_of_its_own_is_called_and_changes_no_weight(scenes, backbone, seg_run, tmp_path):
    calls = []

    @HOOKS.register_module(force=True)
    class Counting(Hook):
        def after_train(self, runner):
            calls.append("trained")

        def after_test_iter(self, runner, **_):
            calls.append("scored")

    flags = {"data": scenes, "backbone": backbone, "work_dir": tmp_path, "device": "cpu"}
    options = {"custom_hooks": [{"type": "Counting"}]}
    metrics = qd4v.train_seg("folder_qd.py", cfg_options=options, **flags)
    assert calls == ["trained", *["scored"] * 5]
    log = (tmp_path / "log.txt").read_text()
    assert "Iter(test)" in log
    assert log.count("System environment") == 1
    assert_same_state(state_of(tmp_path), state_of(seg_run))
    assert metrics["scores"] == metrics_of(seg_run)["scores"]


def test_a_stock_transform_is_kept_in_folds_and_in_predictions(scenes, backbone, tmp_path):
    flip = {"_delete_": True, "type": "RandomFlip", "prob": 1.0}
    options = {"test_dataloader.dataset.pipeline.1": flip, "train_cfg.l2": 0.01}
    flags = {"data": scenes, "backbone": backbone, "work_dir": tmp_path, "folds": 2}
    metrics = qd4v.train_seg("folder_qd.py", cfg_options=options, **flags)
    assert min(metrics["fused"], metrics["cross_validation"]["fused"]) > 40
    (mask,) = scenes.glob("masks/test/*21.png")
    result = qd4v.load(tmp_path)(next(scenes.glob("images/test/*21.*")))
    truth = np.asarray(Image.open(mask))
    assert (result.mask == truth).mean() > (result.mask[:, ::-1] == truth).mean()
