"""Builds the small student as a segmenter, and has the teacher give its targets."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from qd4v_core.data.decoding.images import read_image
from qd4v_core.devices import seed_torch
from qd4v_core.errors import InputError
from qd4v_core.models.loading import absolute_sources
from qd4v_core.parallel.processes import Processes
from qd4v_core.progress import progress
from qd4v_dense.data.masks.layouts import Pair
from qd4v_dense.pixels.conv_head import ConvHead
from qd4v_dense.pixels.detail_head import DetailHead
from qd4v_dense.pixels.passes import fit_fusion
from qd4v_dense.pixels.segmenter import Segmenter
from qd4v_dense.pixels.student.crops import Targets
from qd4v_dense.pixels.student.head import PyramidHead
from qd4v_dense.pixels.task.config_files import copied
from qd4v_dense.pixels.task.predictor import Predictor
from qd4v_dense.pixels.task.reading import labelled_views
from qd4v_dense.pixels.task.store import Configured, build_model
from qd4v_dense.pixels.tiles import sliding_windows


def new_student(teacher: Configured, backbone: str, seed: int) -> Configured:
    """It reads images as its teacher does, and predicts every pixel if that does."""
    head = teacher.model.decoders[0].layers
    stride = min(2, head.stride) if isinstance(head, DetailHead | ConvHead | PyramidHead) else 2
    classes = teacher.model.num_classes
    cfg = copied(teacher.cfg)
    cfg["model"] = {
        "type": "QDSegmentor",
        "backbone": {
            "type": "QDBackbone",
            "source": absolute_sources(backbone),
            "amp": "auto",
            "branches": "baseline",
            "output_stride": 32,
            "frozen_stages": -1,
            "norm_eval": False,
        },
        "decode_head": {"type": "QDPyramidHead", "num_classes": classes, "stride": stride},
        "fusion": {"method": "equal"},
    }
    seed_torch(seed)
    model = build_model(cfg)
    if not model.backbone.extractor.feature_info[0].pyramid:
        raise InputError(f"{backbone} is a ViT, and a student is not. Name a ResNet or a ConvNeXt.")
    fit = {"method": "distilled", "fine_tuned": True, "own_weights": [], "subsets": []}
    return Configured(model, cfg, {**teacher.record, "fit": fit})


def calibrate(student: Configured, held_out: Sequence[Pair]) -> None:
    """Fits a trained student's probabilities, on images whose labels it has not learnt from."""
    if held_out:
        views = labelled_views(student, held_out, Processes(student.model.device))
        record = fit_fusion(student.model, views, seed=0)
        student.record["fit"]["calibration"] = record["calibration"]


def targets_of(
    teacher: Configured, images: Mapping[Path, Pair | None], folder: Path, flip: bool
) -> Targets:
    """The teacher sees each image once. `images` has the labels of those that have any."""
    predictor = Predictor(teacher)
    targets = Targets(folder, teacher.model.num_classes, flip)
    for path, pair in progress(images.items(), "Predicting with the teacher"):
        pixels = predictor.view(read_image(path, predictor.bands)).pixels
        labels = None if pair is None else teacher.labels.read(pair)
        _add_image(targets, teacher.model, pixels, labels)
    return targets


@torch.no_grad()
def _add_image(
    targets: Targets, teacher: Segmenter, pixels: Tensor, labels: np.ndarray | None
) -> None:
    """At the size that the network sees, and in parts if that is large."""
    _, height, width = pixels.shape
    mask = None
    if labels is not None:
        fitted = Image.fromarray(labels).resize((width, height), Image.Resampling.NEAREST)
        mask = torch.from_numpy(np.array(fitted)).to(teacher.device)
    sides = [teacher.tiling.side] * 2
    for ys, xs in sliding_windows((height, width), sides, sides):
        part = pixels[:, ys, xs]
        logits = teacher.fused(teacher.normalise(part[None]))[0]
        chances = logits[:, : part.shape[1], : part.shape[2]].softmax(dim=0)
        targets.add(part, chances, None if mask is None else mask[ys, xs])
