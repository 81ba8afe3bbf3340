"""Workers read and crop images. The transformed views are made from those, on the device."""

import zlib
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset, default_collate
from torchvision.transforms import InterpolationMode, v2

from qd4v_core.data.decoding.images import read_image
from qd4v_core.errors import InputError
from qd4v_core.models.ensemble import Preprocessing
from qd4v_pretrain.augment.transforms import DRAWS, Transform
from qd4v_pretrain.data.folders import ImageFiles

Key = tuple[int, int]  # an image's index, and the seed of all that is random about its views


@dataclass(frozen=True)
class Crops:
    """`pixels` is (B, crops, 3, S, S) bytes, `draws` (B, transforms, DRAWS); no label is -1."""

    pixels: Tensor
    draws: Tensor
    labels: Tensor
    indices: Tensor

    def clean(self, which: int = 0) -> Tensor:
        return self.pixels[:, which] / 255

    def views(self, transforms: Sequence[Transform], chosen: Iterable[int]) -> Tensor:
        """(1 + chosen, B, 3, S, S) in [0, 1], the clean view first."""
        clean = self.clean()
        return torch.stack([clean, *(transforms[k].apply(clean, self.draws[:, k]) for k in chosen)])


class CropReader(Dataset[Any]):
    """The clean view is the centre crop, or with `min_crop` below 1 a random crop of at least that
    fraction of the area. A seed travels with each index, so nothing depends on which worker,
    process or batch an image falls to.
    """

    def __init__(
        self,
        images: ImageFiles,
        preprocessing: Preprocessing,
        size: int,
        transforms: Sequence[Transform] = (),
        min_crop: float = 1.0,
        crops: int = 1,
    ) -> None:
        self.images, self.crops = images, crops
        # By name, so that a transform draws the same numbers in any company.
        self.streams = [zlib.crc32(transform.name.encode()) for transform in transforms]
        mode = InterpolationMode(preprocessing.interpolation)
        if min_crop < 1:
            self.crop = v2.RandomResizedCrop(size, (min_crop, 1.0), interpolation=mode)
        else:
            resize = v2.Resize(int(size / preprocessing.crop_fraction), interpolation=mode)
            self.crop = v2.Compose([resize, v2.CenterCrop(size)])

    def __getitem__(self, key: Key) -> tuple[Tensor, Tensor, int, int] | InputError:
        index, seed = key
        try:
            image = read_image(self.images.paths[index], self.images.bands)
        except InputError as error:
            return error  # raised in a worker, it would come back wrapped in a traceback
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(seed)
            crops = [v2.functional.pil_to_tensor(self.crop(image)) for _ in range(self.crops)]
        draws = [np.random.default_rng([seed, stream]).random(DRAWS) for stream in self.streams]
        labels = self.images.labels
        numbers = torch.tensor(np.array(draws), dtype=torch.float32).view(-1, DRAWS)
        return torch.stack(crops), numbers, -1 if labels is None else labels[index], index

    def read(
        self, batches: Iterable[Sequence[Key]], device: torch.device, workers: int = 0
    ) -> Iterator[Crops]:
        sampler: Any = batches
        loader = DataLoader(
            self,
            batch_sampler=sampler,
            num_workers=workers,
            collate_fn=_collate,
            pin_memory=device.type == "cuda",
            generator=torch.Generator(),
        )
        for batch in loader:
            if isinstance(batch, InputError):
                raise batch
            yield Crops(*(tensor.to(device, non_blocking=True) for tensor in batch))


def in_batches(indices: Sequence[int], size: int, seed: int = 0) -> list[list[Key]]:
    keys = [(index, (seed * 1_000_003 + index) % 2**32) for index in indices]
    return [keys[start : start + size] for start in range(0, len(keys), size)]


def evenly_spaced(count: int, most: int) -> list[int]:
    return np.linspace(0, count - 1, min(most, count)).round().astype(int).tolist()


def _collate(items: list[Any]) -> Any:
    errors = [item for item in items if isinstance(item, InputError)]
    return errors[0] if errors else default_collate(items)
