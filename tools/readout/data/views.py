"""What the backbone sees of an image."""

import random
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import torch
from PIL import Image, ImageOps
from torch import Tensor
from torch.utils.data import Dataset
from torchvision.transforms import functional as T

from qd4v_tools.readout.data.dataset import ImageRef

_BICUBIC = Image.Resampling.BICUBIC


@dataclass(frozen=True)
class View:
    """A square of `size`: the `centre` of the image, or the `whole` of it stretched.

    With a `count` above 1 the others are random crops and flips of it, as in MeTTA. They are the
    same ones for every image, so that an image's features do not depend on its neighbours.
    Without `mirrors` none is flipped.
    """

    size: int
    frame: str
    count: int = 1
    mirrors: bool = True

    def __call__(self, image: Image.Image) -> Tensor:
        """Bytes, (count, 3, size, size)."""
        if self.frame == "whole":
            clean = image.resize((self.size, self.size), _BICUBIC)
        else:
            clean = T.center_crop(
                T.resize(image, self.size, T.InterpolationMode.BICUBIC), self.size
            )
        others = (self.random(image, seed) for seed in range(1, self.count))
        return torch.stack([T.pil_to_tensor(clean), *others])

    def for_training(self, image: Image.Image, seed: int) -> Tensor:
        """A random view, as stretched as the plain one is."""
        if self.frame == "whole":
            side = min(2 * self.size, max(image.size))
            image = image.resize((side, side), _BICUBIC)
        return self.random(image, seed)

    def random(self, image: Image.Image, seed: int) -> Tensor:
        left, top, right, bottom, mirrored = random_crop(*image.size, seed)
        crop = image.resize((self.size, self.size), _BICUBIC, (left, top, right, bottom))
        return T.pil_to_tensor(ImageOps.mirror(crop) if mirrored and self.mirrors else crop)


def random_crop(width: Any, height: Any, seed: int, least: Any = min) -> tuple[Any, ...]:
    """Its left, top, right and bottom, and whether to mirror it. In a trace the sides are tensors,
    and `least` is torch's minimum.
    """
    chance = random.Random(seed)
    area, aspect = chance.uniform(0.5, 1), (4 / 3) ** chance.uniform(-1, 1)
    side = (area * width * height) ** 0.5
    across, down = least(width, side * aspect**0.5), least(height, side / aspect**0.5)
    left, top = (width - across) * chance.random(), (height - down) * chance.random()
    return left, top, least(width, left + across), least(height, top + down), chance.random() < 0.5


class Viewed(Dataset[Tensor]):
    """With a `seed`, each image gives one random view of its own, for training."""

    def __init__(self, images: Sequence[ImageRef], view: View, seed: int | None = None) -> None:
        self.images, self.view, self.seed = images, view, seed

    def __len__(self) -> int:
        return len(self.images)

    def __getitem__(self, index: int) -> Tensor:
        image = self.images[index].read()
        if self.seed is None:
            return self.view(image)
        return self.view.for_training(image, self.seed * len(self) + index)

    def __getitems__(self, indices: Sequence[int]) -> list[Tensor]:
        """On the cores that the network leaves idle meanwhile. A loader's worker has one."""
        with ThreadPoolExecutor(torch.get_num_threads()) as threads:
            return list(threads.map(self.__getitem__, indices))
