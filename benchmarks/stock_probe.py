"""A linear probe on CamVid in stock mmsegmentation: the peer that the fast path is timed against.

mmsegmentation cannot freeze a timm backbone, and has no head with batch norm before the layer, so
those two take a small subclass each. The runner, data set, transforms, loss and loop are its own.
"""

from __future__ import annotations

from pathlib import Path
from typing import Any

import torch
from mmengine.config import Config
from mmseg.models.backbones import TIMMBackbone
from mmseg.models.decode_heads import FCNHead
from mmseg.registry import MODELS
from torch import Tensor, nn

from qd4v_core.models.ensemble import Ensemble

CLASSES = 11
SGD: dict[str, Any] = {"momentum": 0.9, "weight_decay": 0.0005}


@MODELS.register_module()
class FrozenTimm(TIMMBackbone):
    def train(self, mode: bool = True) -> FrozenTimm:
        return super().train(False).requires_grad_(False)


@MODELS.register_module()
class NormLinearHead(FCNHead):
    def __init__(self, in_channels: int) -> None:
        super().__init__(
            in_channels=in_channels,
            channels=in_channels,
            num_classes=CLASSES,
            num_convs=0,
            concat_input=False,
            dropout_ratio=0,
            ignore_index=CLASSES,
            loss_decode={"type": "CrossEntropyLoss", "avg_non_ignore": True},
        )
        self.norm = nn.BatchNorm2d(in_channels)

    def init_weights(self) -> None:
        """From zero, so that the search for a rate and the timed run take the same steps."""
        nn.init.zeros_(self.conv_seg.weight)
        nn.init.zeros_(self.conv_seg.bias)

    def forward(self, inputs: list[Tensor]) -> Tensor:
        return self.cls_seg(self.norm(inputs[-1]))


@torch.no_grad()
def copy_branch(ensemble: Ensemble, output: int, backbone: FrozenTimm) -> None:
    model = backbone.timm_model
    parts = dict(ensemble.trunk.stem.named_children())
    stages = [*ensemble.trunk.stages, *ensemble.branches[output].stages]
    parts.update({f"layer{number}": stage for number, stage in enumerate(stages, 1)})
    model.load_state_dict(nn.ModuleDict(parts).state_dict())


def probe_config(
    ensemble: Ensemble, data: Path, work_dir: Path, rate: float, batch_size: int, iterations: int
) -> Config:
    steps = ensemble.spec.preprocessing
    pipeline = [
        {"type": name} for name in ("LoadImageFromFile", "LoadAnnotations", "PackSegInputs")
    ]
    settings: dict[str, Any] = {
        "default_scope": "mmseg",
        "work_dir": str(work_dir),
        "experiment_name": work_dir.name,
        "log_level": "ERROR",
        "randomness": {"seed": 0},
        "model": {
            "type": "EncoderDecoder",
            "data_preprocessor": {
                "type": "SegDataPreProcessor",
                "mean": [255 * value for value in steps.mean],
                "std": [255 * value for value in steps.std],
                "bgr_to_rgb": True,
                "size_divisor": 1,
            },
            "backbone": {
                "type": "FrozenTimm",
                "model_name": ensemble.spec.architecture,
                "pretrained": False,
                "output_stride": 16,
                "out_indices": (4,),
            },
            "decode_head": {"type": "NormLinearHead", "in_channels": ensemble.channels[-1]},
        },
        "train_dataloader": {
            "batch_size": batch_size,
            "sampler": {"type": "InfiniteSampler", "shuffle": True},
            "dataset": {
                "type": "BaseSegDataset",
                "data_root": str(data),
                "data_prefix": {"img_path": "train", "seg_map_path": "trainannot"},
                "pipeline": pipeline,
            },
        },
        "train_cfg": {"type": "IterBasedTrainLoop", "max_iters": iterations},
        "optim_wrapper": {"optimizer": {"type": "SGD", "lr": rate, **SGD}},
        "default_hooks": {"checkpoint": None},
        "log_processor": {"by_epoch": False},
    }
    return Config(settings)
