"""The student of a pre-trained ensemble: one of its own branches, which learns from the fusion."""

from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from qd4v_core.data.decoding.images import read_image
from qd4v_core.errors import InputError
from qd4v_core.fitting.optimisers import lr_factor
from qd4v_core.models.updates import Updates, input_whiteners
from qd4v_dense.pixels.grids import resize, sampling_grid
from qd4v_dense.pixels.segmenter import Segmenter
from qd4v_dense.pixels.student.crops import image_shown
from qd4v_dense.pixels.student.training import Schedule
from qd4v_dense.pixels.task.branches import keep_branches
from qd4v_dense.pixels.task.predictor import Predictor
from qd4v_dense.pixels.task.store import Configured

DEFAULTS = {"steps": 600, "lr": 0.004}

_BATCH = 2
_WHITENING_VIEWS = 8
_LONGEST = 1024  # a view's side, in the pixels that the backbone sees


def has_branches(teacher: Configured) -> bool:
    """Whether it is one ensemble with linear heads, or at least not one with unlike members."""
    backbone = teacher.model.backbone
    return not backbone.detail and len(set(backbone.extractor.sources)) == 1


def best_branch(teacher: Configured, run: Path) -> Configured:
    singles = [x for x in teacher.record["fit"]["subsets"] if len(x["branches"]) == 1]
    if len(singles) < 2:
        raise InputError(
            f"{run} does not fuse several heads, so it has nothing to teach one of them. To train "
            "a small network on its predictions, name that with --backbone."
        )
    student = keep_branches(teacher, next(x for x in singles if x["branches"] != ["baseline"]))
    student.record["fit"].pop("pruned_from", None)
    student.record["fit"]["subsets"] = []
    # It learns to give the fusion's logits, so it takes the fusion's calibration.
    student.record["fit"]["calibration"] = teacher.record["fit"].get("calibration", {})
    return student


class Distiller:
    """Only the student's own stages and its decoder train, so the teacher's trunk serves both.

    A step's views depend on its number alone, so resuming is exact.
    """

    def __init__(
        self, teacher: Configured, student: Segmenter, images: Iterable[Path], schedule: Schedule
    ) -> None:
        self.predictor = Predictor(teacher)
        self.teacher = teacher.model
        self.model = student.eval()
        self.images = list(images)
        self.schedule = schedule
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
        self.trained = Updates(members, input_whiteners(trained, look), 0, torch.Generator())
        self.optimiser = torch.optim.Adam(self.trained.parameters(), betas=(0.9, 0.99))
        self.optimisers = {"optimizer": self.optimiser}

    def steps_from(self, first: int) -> Iterator[Tensor]:
        """Yields each step's loss, at a moment when the state can be saved."""
        schedule = self.schedule
        self.trained.write()
        for step in range(first, schedule.steps):
            losses = []
            for turn in range(step * _BATCH, (step + 1) * _BATCH):
                loss = self._loss(self._view(turn)) / _BATCH
                loss.backward()
                losses.append(loss.detach())
            lr = schedule.lr * lr_factor(step, schedule.steps, 0.05)
            self.optimiser.param_groups[0]["lr"] = lr
            self.trained.take_gradients()
            self.optimiser.step()
            self.optimiser.zero_grad()
            self.trained.write()
            yield torch.stack(losses).sum()
        self.extractor.train_only([]).eval()

    def _view(self, turn: int) -> Tensor:
        index = image_shown(self.schedule.seed, turn, len(self.images))
        chance = np.random.default_rng([self.schedule.seed, 1, turn])
        image = self.predictor.view(read_image(self.images[index], self.predictor.bands)).pixels
        # Crops are resized back, since dilated layers make a map depend on the image's size.
        size = [min(side, _LONGEST) for side in image.shape[1:]]
        for axis, (side, wanted) in enumerate(zip(image.shape[1:], size, strict=True), 1):
            length = wanted - int(chance.integers(wanted // 16 + 1))
            image = image.narrow(axis, int(chance.integers(side - length + 1)), length)
        pixels = resize(image[None].float(), size)
        if chance.integers(2) and self.schedule.flip:
            pixels = pixels.flip(3)
        return self.teacher.normalise(pixels)

    def _loss(self, inputs: Tensor) -> Tensor:
        """KL(teacher || student), on the grid of locations."""
        teacher = self.teacher
        offsets = teacher.fuser.offsets[:, None, None]
        with torch.no_grad():
            pyramids = teacher.extract_feat(inputs, teacher.fuser.sources)
            grid = sampling_grid(next(iter(pyramids.values()))[1])
            wanted = teacher.fuser(
                (head, (teacher.decoders[head].logits(own, grid) + offsets).softmax(dim=1))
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
        names = [level.name for level in self.model.backbone.levels[0]]
        computed = self.extractor.compute(known, names, torch.bfloat16 if half else torch.float32)
        maps = [computed[name] for name in names]
        found = (self.model.decoders[0].logits(maps, grid) + offsets).log_softmax(dim=1)
        return (wanted.xlogy(wanted) - wanted * found).sum(dim=1).mean()
