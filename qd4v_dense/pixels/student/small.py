"""Builds the small student as a segmenter, and has the teacher give its targets."""

import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from qd4v_core.data.decoding.images import read_image
from qd4v_core.devices import seed_torch
from qd4v_core.errors import InputError
from qd4v_core.models.features import Level, Maps
from qd4v_core.models.loading import absolute_sources
from qd4v_core.parallel.processes import Processes
from qd4v_core.progress import progress
from qd4v_dense.data.masks.layouts import Pair
from qd4v_dense.pixels.conv_head import ConvHead
from qd4v_dense.pixels.detail_head import DetailHead
from qd4v_dense.pixels.passes import fit_fusion
from qd4v_dense.pixels.segmenter import ANEW, Segmenter
from qd4v_dense.pixels.student.crops import Targets
from qd4v_dense.pixels.student.head import PyramidHead
from qd4v_dense.pixels.task.config_files import copied
from qd4v_dense.pixels.task.predictor import Predictor
from qd4v_dense.pixels.task.reading import labelled_views
from qd4v_dense.pixels.task.store import Configured, build_model
from qd4v_dense.pixels.tiles import sliding_windows


def new_student(teacher: Configured, backbone: str, head_type: str, seed: int) -> Configured:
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
        "decode_head": {"type": head_type, "num_classes": classes, "stride": stride},
        "fusion": {"method": "equal"},
    }
    seed_torch(seed)
    model = build_model(cfg)
    if not model.backbone.extractor.feature_info[0].pyramid:
        raise InputError(f"{backbone} is a ViT, and a student is not. Name a ResNet or a ConvNeXt.")
    fit = {"method": "distilled", "fine_tuned": True, "own_weights": [], "subsets": []}
    return Configured(model, cfg, {**teacher.record, "fit": fit})


def taught_level(teacher: Segmenter) -> Level:
    """The map that a student learns: the last of the branch that the fusion trusts most."""
    weights = teacher.fuser.branch_weights()
    return teacher.backbone.levels[weights.index(max(weights))][3]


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
    sides, name, kept = [teacher.tiling.side] * 2, taught_level(teacher).name, []

    def keeping(*arguments: Any) -> Maps:
        maps = ANEW(*arguments)
        kept.append(maps[name])
        return maps

    for ys, xs in sliding_windows(pixels.shape[1:], sides, sides):
        part = pixels[:, ys, xs]
        inputs = teacher.normalise(part[None])
        logits = teacher.fused(inputs, keeping)[0]
        # A teacher that reads in windows of its own has given no map of the whole part.
        if len(kept) > 1:
            teacher.extract_feat(inputs, teacher.fuser.needed, keeping)
        rows, columns = part.shape[1:]
        height, width = kept[-1].shape[2:]
        # Less the cells of any padding.
        height = math.ceil(height * rows / inputs.shape[2])
        width = math.ceil(width * columns / inputs.shape[3])
        features = kept[-1][0, :, :height, :width]
        kept.clear()
        chances = logits[:, :rows, :columns].softmax(dim=0)
        targets.add(part, chances, features, None if mask is None else mask[ys, xs])
