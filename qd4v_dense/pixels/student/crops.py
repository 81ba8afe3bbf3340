"""Keeps each image with its target on disk, and draws augmented crops of the two."""

import math
from pathlib import Path

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from qd4v_core.storage.ownership import write_bytes
from qd4v_dense.data.masks.files import IGNORE

SIDE = 192
_LABEL_WEIGHT = 0.5  # in a labelled pixel's target. The teacher has the rest
_LIKELIEST = 3  # classes are kept of each pixel
_ZOOM, _DEGREES, _COLOUR = 1.35, 10, 0.2  # the most, either way
_MIX = 0.5  # of the crops get a piece of another


def image_shown(seed: int, turn: int, count: int) -> int:
    """Each epoch shows all `count` images, in an order of its own."""
    epoch, place = divmod(turn, count)
    return np.random.default_rng([seed, 0, epoch]).permutation(count)[place]


class Targets:
    """Each pixel is stored as bytes: RGB, its likeliest classes, and their probabilities."""

    def __init__(self, folder: Path, num_classes: int, flip: bool) -> None:
        self.folder, self.num_classes, self.flip = folder, num_classes, flip
        self.shapes: list[tuple[int, ...]] = []
        self.pixels = torch.zeros(num_classes)

    def add(self, image: Tensor, teacher: Tensor, mask: Tensor | None) -> None:
        """RGB bytes (3, H, W), the teacher's probabilities (classes, H, W), and any labels."""
        if mask is not None:
            weight = _LABEL_WEIGHT * (mask != IGNORE)[None]
            index = mask.long().clamp(max=self.num_classes - 1)[None]
            teacher = (teacher * (1 - weight)).scatter_add_(0, index, weight)
        chances, classes = teacher.topk(min(_LIKELIEST, self.num_classes), dim=0)
        chances = (255 * chances / chances.sum(dim=0)).round()
        stored = torch.cat([x.byte().cpu() for x in (image, classes, chances)]).permute(1, 2, 0)
        write_bytes(self.folder / str(len(self.shapes)), stored.numpy().tobytes())
        self.shapes.append(tuple(stored.shape))
        self.pixels += classes[0].flatten().bincount(minlength=self.num_classes).cpu()

    def batch(self, seed: int, step: int, size: int, stride: int) -> tuple[Tensor, Tensor]:
        """RGB in [0, 1], and targets that are 0 beyond an image's edge. It depends on the step's
        number alone, so resuming is exact.
        """
        chance = np.random.default_rng([seed, 1, step])
        turns = range(step * size, (step + 1) * size)
        shown = [image_shown(seed, turn, len(self.shapes)) for turn in turns]
        crops = [self._crop(index, chance, stride) for index in shown]
        images, targets = (torch.cat(own) for own in zip(*crops, strict=True))
        # CutMix: a rectangle of one crop is pasted on another, which limits overfitting.
        for index in np.flatnonzero(chance.random(size) < _MIX):
            sides = (chance.uniform(0.3, 0.8, 2) * SIDE / 2).astype(int)
            starts = chance.integers(SIDE // 2 - sides)
            for batch, own, scale in zip(
                (images, targets), crops[index - 1], (2, 2 // stride), strict=True
            ):
                ys, xs = (
                    slice(scale * a, scale * (a + b)) for a, b in zip(starts, sides, strict=True)
                )
                batch[index, :, ys, xs] = own[0, :, ys, xs]
        return images, targets

    def _crop(self, index: int, chance: np.random.Generator, stride: int) -> tuple[Tensor, Tensor]:
        stored = np.memmap(self.folder / str(index), np.uint8, "r", shape=self.shapes[index])
        zoom = _ZOOM ** chance.uniform(-1, 1)
        angle = math.radians(_DEGREES) * chance.uniform(-1, 1)
        half, size = zoom * SIDE / 2, np.array(stored.shape[:2])
        edge = np.minimum(half, size / 2)
        centre = _centre(stored[..., 3], chance) + chance.uniform(-0.6, 0.6, 2) * half
        centre = centre.clip(edge, size - edge)
        reach = half * (math.cos(angle) + abs(math.sin(angle))) + 1
        (top, left), (bottom, right) = (
            np.maximum(0, centre + x).astype(int) for x in (-reach, reach)
        )
        window = torch.from_numpy(stored[top:bottom, left:right].copy()).permute(2, 0, 1)[None]

        cos, sin = half * math.cos(angle), half * math.sin(angle)
        height, width = window.shape[2:]
        sign = -1 if chance.integers(2) and self.flip else 1
        rows = [[sign * cos, -sin, centre[1] - left], [sign * sin, cos, centre[0] - top]]
        theta = 2 * torch.tensor(rows, dtype=torch.float32) / torch.tensor([[width], [height]])
        theta[:, 2] -= 1

        def sample(maps: Tensor, side: int, padding: str) -> Tensor:
            grid = F.affine_grid(theta[None], [1, 1, side, side], align_corners=False)
            return F.grid_sample(maps, grid, padding_mode=padding, align_corners=False)

        classes, chances = window[:, 3:].chunk(2, dim=1)
        dense = torch.zeros(1, self.num_classes, height, width)
        dense.scatter_(1, classes.long(), chances / 255)
        image = _recoloured(sample(window[:, :3] / 255, SIDE, "border"), chance)
        return image, sample(dense, SIDE // stride, "zeros")


def _centre(classes: np.ndarray, chance: np.random.Generator) -> np.ndarray:
    """A pixel. A class is drawn by the root of its area, so that small ones are often in view."""
    few = classes[::4, ::4]
    weights = np.bincount(few.ravel())[few.ravel()] ** -0.5
    place = chance.choice(few.size, p=weights / weights.sum())
    return 4 * np.array(divmod(place, few.shape[1]))


def _recoloured(image: Tensor, chance: np.random.Generator) -> Tensor:
    brightness, contrast, saturation = (1 + _COLOUR * chance.uniform(-1, 1, 3)).tolist()
    tint = torch.tensor(1 + _COLOUR / 4 * chance.uniform(-1, 1, (3, 1, 1)), dtype=torch.float32)
    image = image.mean(dim=1, keepdim=True).lerp(image, saturation)
    return (image.mean().lerp(image, contrast) * brightness * tint).clamp(0, 1)
