import re

import pytest

import qd4v_dense.seg  # noqa: F401

# isort: split
from mmengine.runner import Runner

from qd4v_core.errors import InputError


def stock_runner(backbone, scenes, folder, normalisation):
    pipeline = [{"type": x} for x in ("QDLoadImage", "QDLoadMask", "PackSegInputs")]
    head = {"type": "FCNHead", "in_channels": 96, "in_index": 3, "channels": 8, "num_classes": 6}
    return Runner.from_cfg(
        {
            "default_scope": "mmseg",
            "work_dir": str(folder),
            "log_level": "ERROR",
            "model": {
                "type": "EncoderDecoder",
                "data_preprocessor": {
                    "type": "SegDataPreProcessor",
                    "size_divisor": 1,
                    **normalisation,
                },
                "backbone": {"type": "QDBackbone", "source": str(backbone), "branches": 0},
                "decode_head": head,
            },
            "train_dataloader": {
                "batch_size": 1,
                "sampler": {"type": "InfiniteSampler"},
                "dataset": {
                    "type": "QDSegDataset",
                    "part": "val",
                    "root": str(scenes),
                    "pipeline": pipeline,
                },
            },
            "train_cfg": {"type": "IterBasedTrainLoop", "max_iters": 1},
            "optim_wrapper": {"optimizer": {"type": "SGD", "lr": 0.1}},
        }
    )


def test_a_stock_segmentor_must_normalise_as_its_backbone_expects(backbone, scenes, tmp_path):
    imagenet = {"mean": [123.675, 116.28, 103.53], "std": [58.395, 57.12, 57.375]}
    half = [127.5] * 3
    with pytest.raises(InputError, match=re.escape(f"dict(mean={half}, std={half})")):
        stock_runner(backbone, scenes, tmp_path, imagenet).train()
    model = stock_runner(backbone, scenes, tmp_path, {"mean": half, "std": half}).train()
    assert model.decode_head.conv_seg.bias.any()  # it starts at zero
