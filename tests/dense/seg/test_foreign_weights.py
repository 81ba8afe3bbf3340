"""Training checkpoints that mmengine's own runner wrote."""

import pytest
import torch

import qd4v_dense.seg  # noqa: F401

# isort: split
from mmengine.config import Config
from mmengine.runner import Runner

from qd4v_core.errors import InputError
from qd4v_core.models.loading import load_ensemble


def write_checkpoint(folder, scenes, backbone):
    """After no training, but with the history and the optimiser that training leaves."""
    head = {"type": "FCNHead", "in_channels": 8, "channels": 8, "num_classes": 3}
    data = {"type": "BaseSegDataset", "data_prefix": {"img_path": str(scenes)}, "img_suffix": ""}
    sampler = {"type": "DefaultSampler"}
    cfg = {
        "default_scope": "mmseg",
        "model": {"type": "EncoderDecoder", "backbone": backbone, "decode_head": head},
        "train_dataloader": {"batch_size": 1, "sampler": sampler, "dataset": data},
        "train_cfg": {"by_epoch": False, "max_iters": 1},
        "optim_wrapper": {"optimizer": {"type": "SGD", "lr": 0.1}},
        **{"work_dir": str(folder), "experiment_name": folder.name, "log_level": "ERROR"},
        "visualizer": {"type": "Visualizer", "name": folder.name},
    }
    runner = Runner.from_cfg(Config(cfg))
    runner.optim_wrapper = runner.build_optim_wrapper(runner.optim_wrapper)
    runner.message_hub.update_scalar("train/loss", 0.5)
    runner.message_hub.update_info("settings", runner.cfg.train_cfg)
    runner.save_checkpoint(str(folder), "iter_1.pth", save_param_scheduler=False, by_epoch=False)
    assert b"HistoryBuffer" in (folder / "iter_1.pth").read_bytes()
    return runner.model.cpu().eval().backbone


@pytest.mark.parametrize(
    ("kind", "depth", "architecture"), [("ResNet", 18, "resnet18"), ("ResNetV1c", 50, "resnet50c")]
)
def test_a_training_checkpoints_backbone_computes_what_it_does_in_mmsegmentation(
    tmp_path, scenes, kind, depth, architecture
):
    stock = write_checkpoint(tmp_path, scenes, {"type": kind, "depth": depth})
    ensemble, images = load_ensemble(tmp_path / "iter_1.pth"), torch.randn(1, 3, 64, 64)
    assert ensemble.spec.architecture == architecture
    torch.testing.assert_close(ensemble(images)[1][0], stock(images)[-1])


def test_a_caffe_style_backbone_and_a_checkpoint_given_as_a_run_get_their_cause(
    tmp_path, scenes, refused
):
    backbone = {"type": "ResNet", "depth": 50, "style": "caffe", "base_channels": 4}
    write_checkpoint(tmp_path, scenes, backbone)
    with pytest.raises(InputError, match="Caffe-style"):
        load_ensemble(tmp_path / "iter_1.pth")
    flags = [
        "--data",
        scenes,
        "--work-dir",
        tmp_path / "run",
        "--load-from",
        tmp_path / "iter_1.pth",
    ]
    assert "is a PyTorch checkpoint" in refused("train-seg", "folder_qd_finetune.py", *flags)
