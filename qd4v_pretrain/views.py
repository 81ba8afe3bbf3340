"""Turns a picture into its clean view and one view for each transform."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.utils.data import Dataset
from torchvision.transforms import InterpolationMode, v2

from qd4v_pretrain.folders import Pictures
from qd4v_pretrain.images import read_picture
from qd4v_pretrain.network import Preprocessing

TRANSFORMS = ("crop", "flip", "jitter", "grey", "blur")


def build_transforms(size: int) -> dict[str, Callable[[Tensor], Tensor]]:
    """The published transforms. Each always applies, or it would measure half an invariance."""
    return {
        "crop": v2.RandomResizedCrop(size, scale=(0.08, 1.0), antialias=True),
        "flip": v2.functional.horizontal_flip,
        "jitter": v2.ColorJitter(0.4, 0.4, 0.2, 0.1),
        "grey": v2.Grayscale(3),
        "blur": v2.GaussianBlur(13, sigma=(0.1, 2.0)),
    }


class Views(Dataset[tuple[Tensor, int]]):
    """Maps (index, seed) to views (1 + transforms, 3, size, size) in [0, 1], and a label or -1.

    The clean view comes first: the centre crop, or with `min_crop` below 1 a random crop of at
    least that share of the area. The seed travels with the index, so the views do not depend on
    which worker makes them.
    """

    def __init__(
        self,
        pictures: Pictures,
        preprocessing: Preprocessing,
        size: int,
        transforms: Sequence[str] = TRANSFORMS,
        min_crop: float = 1.0,
    ) -> None:
        self.pictures = pictures
        mode = InterpolationMode(preprocessing.interpolation)
        if min_crop < 1:
            self.clean = v2.RandomResizedCrop(size, (min_crop, 1.0), interpolation=mode)
        else:
            resize = v2.Resize(int(size / preprocessing.crop_fraction), interpolation=mode)
            self.clean = v2.Compose([resize, v2.CenterCrop(size)])
        known = build_transforms(size)
        self.transforms = [known[name] for name in transforms]

    def __len__(self) -> int:
        return len(self.pictures.paths)

    def __getitem__(self, key: tuple[int, int]) -> tuple[Tensor, int]:
        index, seed = key
        picture = read_picture(self.pictures.paths[index])
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(seed)
            clean = v2.functional.pil_to_tensor(self.clean(picture)) / 255
            views = torch.stack([clean, *(transform(clean) for transform in self.transforms)])
        labels = self.pictures.labels
        return views, -1 if labels is None else labels[index]
