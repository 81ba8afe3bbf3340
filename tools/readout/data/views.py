"""What the backbone sees of a picture."""

from __future__ import annotations

import math
import random
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import torch
from PIL import Image, ImageOps
from torch import Tensor
from torch.utils.data import Dataset
from torchvision.transforms import functional as T

from qd4v_tools.readout.data.dataset import Picture

_BICUBIC = Image.Resampling.BICUBIC


@dataclass(frozen=True)
class View:
    """A square of `size`: the `centre` of the picture, or the `whole` of it stretched.

    With a `count` above 1 the others are random crops and flips of it, as in MeTTA. They are the
    same ones for every picture, so that a picture's features do not depend on its neighbours.
    """

    size: int
    frame: str
    count: int = 1

    def __call__(self, picture: Image.Image) -> Tensor:
        """Bytes, (count, 3, size, size)."""
        if self.frame == "whole":
            clean = picture.resize((self.size, self.size), _BICUBIC)
        else:
            clean = T.center_crop(
                T.resize(picture, self.size, T.InterpolationMode.BICUBIC), self.size
            )
        others = (self.random(picture, seed) for seed in range(1, self.count))
        return torch.stack([T.pil_to_tensor(clean), *others])

    def random(self, picture: Image.Image, seed: int) -> Tensor:
        chance = random.Random(seed)
        area, aspect = chance.uniform(0.5, 1), (4 / 3) ** chance.uniform(-1, 1)
        side = math.sqrt(area * picture.width * picture.height)
        width, height = (
            min(picture.width, side * aspect**0.5),
            min(picture.height, side / aspect**0.5),
        )
        left, top = (
            chance.uniform(0, picture.width - width),
            chance.uniform(0, picture.height - height),
        )
        box = (left, top, min(picture.width, left + width), min(picture.height, top + height))
        crop = picture.resize((self.size, self.size), _BICUBIC, box)
        return T.pil_to_tensor(ImageOps.mirror(crop) if chance.random() < 0.5 else crop)


class Viewed(Dataset[Tensor]):
    """With a `seed`, each picture gives one random view of its own, for training."""

    def __init__(self, pictures: Sequence[Picture], view: View, seed: int | None = None) -> None:
        self.pictures, self.view, self.seed = pictures, view, seed

    def __len__(self) -> int:
        return len(self.pictures)

    def __getitem__(self, index: int) -> Tensor:
        picture = self.pictures[index].read()
        if self.seed is None:
            return self.view(picture)
        return self.view.random(picture, self.seed * len(self) + index)

    def __getitems__(self, indices: Sequence[int]) -> list[Tensor]:
        """On the cores that the network leaves idle meanwhile. A loader's worker has one."""
        with ThreadPoolExecutor(torch.get_num_threads()) as threads:
            return list(threads.map(self.__getitem__, indices))
