"""Trains a segmenter with one branch on the fused probabilities of one with several."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from qd4v_dense.probe.grids import resize, sampling_grid
from qd4v_dense.seg.commands.prediction import Predictor
from qd4v_dense.seg.decoders import decode
from qd4v_dense.seg.store import Segmenter
from qd4v_pretrain.core.errors import InputError
from qd4v_pretrain.core.optimisers import lr_factor
from qd4v_pretrain.core.settings import SEED, setting
from qd4v_pretrain.models.updates import Updates, input_whiteners

_BATCH = 2
_WHITENING_VIEWS = 8
_LONGEST = 1024  # a view's side, in the pixels that the backbone sees


@dataclass(frozen=True)
class Schedule:
    steps: int = setting(600, gt=0)
    lr: float = setting(0.004, gt=0, was="rate")
    seed: int = setting(0, **SEED)


class Distiller:
    """Only the student's own stages and its decoder train, so the teacher's trunk serves both.

    A step's views depend on its number alone, so resuming is exact.
    """

    def __init__(
        self, teacher: Segmenter, student: Any, images: Sequence[Path], schedule: Schedule
    ) -> None:
        self.predictor = Predictor(teacher)
        self.teacher = teacher.model
        self.student = student.eval()
        self.images, self.schedule = images, schedule
        self.extractor = student.backbone.extractor
        own = [stage for stage in self.extractor.stages() if not stage.in_trunk]
        self.extractor.train_only(own).train()
        stages = torch.nn.Sequential(*(stage.module for stage in own))
        trained = torch.nn.ModuleList([stages, student.decoders[0]])

        def look() -> None:
            for turn in range(_WHITENING_VIEWS):
                self._loss(self._view(turn))

        # As in pre-training: plain steps would wreck a student that starts so near its teacher.
        members = torch.nn.ModuleList([trained.requires_grad_(True)])
        self.updates = Updates(members, input_whiteners(trained, look), 0, torch.Generator())
        self.optimiser = torch.optim.Adam(self.updates.parameters(), betas=(0.9, 0.99))

    def steps_from(self, first: int) -> Iterator[float]:
        """Yields each step's loss, at a moment when the state can be saved."""
        schedule = self.schedule
        self.updates.write()
        for step in range(first, schedule.steps):
            total = 0.0
            for turn in range(step * _BATCH, (step + 1) * _BATCH):
                loss = self._loss(self._view(turn)) / _BATCH
                loss.backward()
                total += loss.item()
            if not math.isfinite(total):
                raise InputError(
                    f"The loss became {total} at step {step + 1}. Lower --lr. Then --resume goes "
                    "on from the last good checkpoint, if there is one."
                )
            lr = schedule.lr * lr_factor(step, schedule.steps, 0.05)
            self.optimiser.param_groups[0]["lr"] = lr
            self.updates.take_gradients()
            self.optimiser.step()
            self.optimiser.zero_grad()
            self.updates.write()
            yield total
        self.extractor.train_only([]).eval()

    def _view(self, turn: int) -> Tensor:
        seed, (epoch, place) = self.schedule.seed, divmod(turn, len(self.images))
        index = np.random.default_rng([seed, 0, epoch]).permutation(len(self.images))[place]
        chance = np.random.default_rng([seed, 1, turn])
        packed = self.predictor.pack(self.images[index])
        image = packed["inputs"][0]
        # A head is fitted to maps of the images' own size, whose borders dilation reaches.
        size = [min(side, _LONGEST) for side in image.shape[1:]]
        for axis, (side, wanted) in enumerate(zip(image.shape[1:], size, strict=True), 1):
            length = wanted - int(chance.integers(wanted // 16 + 1))
            image = image.narrow(axis, int(chance.integers(side - length + 1)), length)
        image = resize(image[None].float(), size)[0]
        packed["inputs"] = [image.flip(2) if chance.integers(2) else image]
        return self.teacher.data_preprocessor(packed, False)["inputs"]

    def _loss(self, inputs: Tensor) -> Tensor:
        """KL(teacher || student), on the grid of locations."""
        teacher, offsets = self.teacher, self.teacher.fuser.offsets[:, None, None]
        with torch.no_grad():
            pyramids = teacher.extract_feat(inputs, teacher.fuser.sources)
            grid = sampling_grid(next(iter(pyramids.values()))[1])
            wanted = teacher.fuser(
                (head, (decode(teacher.decoders[head], own, grid) + offsets).softmax(dim=1))
                for head, own in pyramids.items()
            ).softmax(dim=1)
        # Of the teacher's maps, only the trunk's are the student's too.
        known = self.extractor.prepare(inputs, self.extractor.normalisation)
        trunk = {stage.name for stage in self.extractor.stages() if stage.in_trunk}
        for head, own in pyramids.items():
            pairs = zip(teacher.backbone.levels[head], own, strict=True)
            known.update((level.name, x) for level, x in pairs if level.name in trunk)
        # Without a loss scale, float16's gradients would vanish.
        half = teacher.backbone.dtype_on(inputs.device) == torch.bfloat16
        names = [level.name for level in self.student.backbone.levels[0]]
        computed = self.extractor.compute(known, names, torch.bfloat16 if half else torch.float32)
        maps = [computed[name] for name in names]
        found = (decode(self.student.decoders[0], maps, grid) + offsets).log_softmax(dim=1)
        return (wanted.xlogy(wanted) - wanted * found).sum(dim=1).mean()
