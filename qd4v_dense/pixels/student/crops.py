"""Keeps each image with its target on disk, and draws augmented crops of the two."""

import math
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from qd4v_core.storage.ownership import write_bytes
from qd4v_dense.data.masks.files import IGNORE

SIDE = 192
FEATURE_STRIDE = 16  # at which a crop has the teacher's features
_LABEL_WEIGHT = 0.5  # in a labelled pixel's target. The teacher has the rest
_LIKELIEST = 3  # classes are kept of each pixel
_ZOOM, _DEGREES, _COLOUR = 1.35, 10, 0.2  # the most, either way
_MIX = 0.5  # of the crops get a piece of another


def image_shown(seed: int, turn: int, count: int) -> int:
    """Each epoch shows all `count` images, in an order of its own."""
    epoch, place = divmod(turn, count)
    return np.random.default_rng([seed, 0, epoch]).permutation(count)[place]


class Batch(NamedTuple):
    """RGB in [0, 1], the classes' probabilities and the teacher's standardised features. The
    probabilities are 0 beyond an image's edge.
    """

    images: Tensor
    chances: Tensor
    features: Tensor


class Targets:
    """Each pixel is stored as bytes: RGB, its likeliest classes, and their probabilities. A second
    file has the image's features.
    """

    def __init__(self, folder: Path, num_classes: int, flip: bool) -> None:
        self.folder, self.num_classes, self.flip = folder, num_classes, flip
        self.shapes: list[tuple[int, ...]] = []
        self.pixels = torch.zeros(num_classes)
        self._feature_shapes: list[tuple[int, ...]] = []
        self._moments = torch.zeros((), dtype=torch.float64)  # summed over the images

    def add(self, image: Tensor, teacher: Tensor, features: Tensor, mask: Tensor | None) -> None:
        """RGB bytes (3, H, W), the teacher's probabilities (classes, H, W), one of its maps
        (C, h, w), and any labels.
        """
        if mask is not None:
            weight = _LABEL_WEIGHT * (mask != IGNORE)[None]
            index = mask.long().clamp(max=self.num_classes - 1)[None]
            teacher = (teacher * (1 - weight)).scatter_add_(0, index, weight)
        chances, classes = teacher.topk(min(_LIKELIEST, self.num_classes), dim=0)
        chances = (255 * chances / chances.sum(dim=0)).round()
        stored = torch.cat([x.byte().cpu() for x in (image, classes, chances)]).permute(1, 2, 0)
        name = str(len(self.shapes))
        write_bytes(self.folder / name, stored.numpy().tobytes())
        self.shapes.append(tuple(stored.shape))
        self.pixels += classes[0].flatten().bincount(minlength=self.num_classes).cpu()

        cells = features.cpu().permute(1, 2, 0).bfloat16().contiguous()
        write_bytes(self.folder / f"{name}-features", cells.view(torch.uint8).numpy().tobytes())
        self._feature_shapes.append(tuple(cells.shape))
        rows = cells.flatten(0, 1).double()
        self._moments = self._moments + torch.stack([rows, rows.square()]).mean(dim=1)

    def batch(self, seed: int, step: int, size: int, stride: int) -> Batch:
        """It depends on the step's number alone, so resuming is exact."""
        chance = np.random.default_rng([seed, 1, step])
        turns = range(step * size, (step + 1) * size)
        shown = [image_shown(seed, turn, len(self.shapes)) for turn in turns]
        crops = [self._crop(index, chance, stride) for index in shown]
        batch = Batch(*(torch.cat(own) for own in zip(*crops, strict=True)))
        # CutMix: a rectangle of one crop is pasted on another, which limits overfitting.
        cells = SIDE // FEATURE_STRIDE
        for index in np.flatnonzero(chance.random(size) < _MIX):
            sides = (chance.uniform(0.3, 0.8, 2) * cells).astype(int)
            starts = chance.integers(cells - sides + 1)
            for whole, own in zip(batch, crops[index - 1], strict=True):
                scale = whole.shape[2] // cells
                ys, xs = (
                    slice(scale * a, scale * (a + b)) for a, b in zip(starts, sides, strict=True)
                )
                whole[index, :, ys, xs] = own[0, :, ys, xs]
        return batch

    def _crop(self, index: int, chance: np.random.Generator, stride: int) -> Batch:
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
        sign = -1 if chance.integers(2) and self.flip else 1

        def sample(maps: Tensor, side: int, padding: str, whole: bool = False) -> Tensor:
            """`maps` cover the window, or the `whole` image."""
            y, x = centre if whole else centre - (top, left)
            height, width = size.tolist() if whole else window.shape[2:]
            rows = torch.tensor([[sign * cos, -sin, x], [sign * sin, cos, y]], dtype=torch.float32)
            theta = 2 * rows / torch.tensor([[width], [height]])
            theta[:, 2] -= 1
            grid = F.affine_grid(theta[None], [1, 1, side, side], align_corners=False)
            return F.grid_sample(maps, grid, padding_mode=padding, align_corners=False)

        classes, chances = window[:, 3:].chunk(2, dim=1)
        dense = torch.zeros(1, self.num_classes, *window.shape[2:])
        dense.scatter_(1, classes.long(), chances / 255)
        features = sample(self._features(index), SIDE // FEATURE_STRIDE, "border", whole=True)
        return Batch(
            _recoloured(sample(window[:, :3] / 255, SIDE, "border"), chance),
            sample(dense, SIDE // stride, "zeros"),
            self._standardised(features),
        )

    def _features(self, index: int) -> Tensor:
        stored = torch.from_numpy(np.fromfile(self.folder / f"{index}-features", np.uint8))
        cells = stored.view(torch.bfloat16).view(self._feature_shapes[index])
        return cells.float().permute(2, 0, 1)[None]

    def _standardised(self, features: Tensor) -> Tensor:
        """All channels share one scale, so that those which vary most count most."""
        mean, square = self._moments / len(self.shapes)
        scale = ((square - mean.square()).mean() + 1e-12).sqrt()
        return (features - mean.float()[:, None, None]) / scale.float()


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
