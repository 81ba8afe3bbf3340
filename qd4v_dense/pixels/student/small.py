"""Builds the small student as a segmenter, and has the teacher give its targets."""

import copy
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn

from qd4v_core.data.decoding.images import read_image
from qd4v_core.devices import seed_torch
from qd4v_core.errors import InputError
from qd4v_core.models.loading import absolute_sources
from qd4v_core.progress import progress
from qd4v_dense.data.masks.layouts import Pair
from qd4v_dense.pixels.student.crops import Targets
from qd4v_dense.pixels.student.training import Schedule, Trainer
from qd4v_dense.pixels.task.predictor import Predictor
from qd4v_dense.pixels.task.store import Segmenter, build_model
from qd4v_dense.pixels.tiles import sliding_windows
from qd4v_dense.seg.fitting import fit_fusion
from qd4v_dense.seg.head import QDDetailHead, QDPyramidHead
from qd4v_dense.seg.running.runner import loader_of


def new_student(teacher: Segmenter, backbone: str, seed: int) -> Segmenter:
    """It reads images as its teacher does, and predicts every pixel if that does."""
    head, cfg = teacher.model.decode_head, copy.deepcopy(teacher.cfg)
    stride = 2
    if isinstance(head, QDDetailHead | QDPyramidHead):
        stride = min(stride, head.layers.stride)
    whole = {"outputs": "baseline", "output_stride": 32, "frozen_stages": -1, "norm_eval": False}
    source = {"type": "QDBackbone", "source": absolute_sources(backbone), "amp": "auto"}
    classes = teacher.model.num_classes
    cfg.model = {
        "type": "QDSegmentor",
        "backbone": {**source, **whole},
        "decode_head": {"type": "QDPyramidHead", "num_classes": classes, "stride": stride},
        "fusion": {"method": "equal"},
    }
    seed_torch(seed)
    model = build_model(cfg)
    if not model.backbone.extractor.feature_info[0].pyramid:
        raise InputError(f"{backbone} is a ViT, and a student is not. Name a ResNet or a ConvNeXt.")
    fit = {"method": "distilled", "fine_tuned": True, "own_weights": [], "subsets": []}
    return Segmenter(model, cfg, {**teacher.record, "fit": fit})


def calibrate(student: Segmenter, held_out: Sequence[Pair]) -> None:
    """Fits a trained student's probabilities, on images whose labels it has not learnt from."""
    if held_out:
        loader = loader_of(student.cfg, "test_dataloader", held_out)
        record = fit_fusion(student.model, loader, seed=0)
        student.record["fit"]["calibration"] = record["calibration"]


class Distiller:
    """The teacher sees each image once, and its targets wait in a temporary folder."""

    def __init__(
        self,
        teacher: Segmenter,
        student: Any,
        images: Mapping[Path, Pair | None],
        schedule: Schedule,
    ) -> None:
        self.teacher, self.student, self.images, self.schedule = teacher, student, images, schedule
        self.trainer = trainer_of(student, schedule)
        self.trained, self.optimiser = self.trainer.trained, self.trainer.optimiser

    def steps_from(self, first: int) -> Iterator[Tensor]:
        """The teacher's part is done by the time that this returns."""
        with ExitStack() as stack:
            folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
            targets = targets_of(self.teacher, self.images, folder, self.schedule.flip)
            return self._steps(first, targets, stack.pop_all())

    def _steps(self, first: int, targets: Targets, cleaning: ExitStack) -> Iterator[Tensor]:
        with cleaning:
            yield from self.trainer.steps_from(first, targets)


def trainer_of(model: Any, schedule: Schedule) -> Trainer:
    head, steps = model.decode_head, model.data_preprocessor

    def segment(images: Tensor) -> Tensor:
        inputs = (255 * images - steps.mean) / steps.std
        return head(model.extract_feat(inputs.contiguous(memory_format=torch.channels_last))[0])

    return Trainer(nn.ModuleList([model.backbone, head]), segment, head.layers.stride, schedule)


def targets_of(
    teacher: Segmenter, images: Mapping[Path, Pair | None], folder: Path, flip: bool
) -> Targets:
    """`images` has the labels of those that have any."""
    predictor, targets = Predictor(teacher), Targets(folder, teacher.model.num_classes, flip)
    for path, pair in progress(images.items(), "Predicting with the teacher"):
        image = read_image(path, predictor.bands)
        for own in _taught(predictor, image, None if pair is None else teacher.labels.read(pair)):
            targets.add(*own)
    return targets


@torch.no_grad()
def _taught(
    predictor: Predictor, image: Image.Image, labels: np.ndarray | None
) -> Iterator[tuple[Tensor, Tensor, Tensor | None]]:
    """At the size that the network sees, and in parts if that is large."""
    model, pixels, mask = predictor.model, predictor.pack(image)["inputs"][0], None
    if labels is not None:
        fitted = Image.fromarray(labels).resize(pixels.shape[:0:-1], Image.Resampling.NEAREST)
        mask = torch.from_numpy(np.array(fitted)).to(model.fuser.weights.device)
    sides = [model.tiling.side] * 2
    for ys, xs in sliding_windows(pixels.shape[1:], sides, sides):
        part = pixels[:, ys, xs]
        inputs = model.data_preprocessor({"inputs": [part], "data_samples": None}, False)["inputs"]
        chances = model.fused(inputs)[0, :, : part.shape[1], : part.shape[2]].softmax(dim=0)
        yield part.flip(0), chances, None if mask is None else mask[ys, xs]
