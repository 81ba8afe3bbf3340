"""Families of views: changes to a labelled image that a segmenter may learn to take no notice of.

A view follows from the image's own pixels and from the view's number. So every fold and every run
makes the same one, and finds its maps in the cache.
"""

import math
import random
from collections.abc import Callable, Collection, Iterator

import torch
from torch import Tensor
from torch.nn import functional as F

from qd4v_core.models.digests import digest_of
from qd4v_dense.pixels.passes import LabelledViews, mask_at

# Of RGB (3, h, w) from 0 to 1, its mask (h, w), and the view's number, which counts from 1.
_Change = Callable[[Tensor, Tensor, int, random.Random], tuple[Tensor, Tensor]]
_SHRUNK = 0.75
_ZOOMS = (1.2, 1.6)


def _flip(image: Tensor, mask: Tensor, number: int, _: random.Random) -> tuple[Tensor, Tensor]:
    """Every other view, and in such a way that eight turned views all differ."""
    if (number + number // 4) % 2 == 0:
        return image, mask
    return image.flip(2), mask.flip(1)


def _turn(image: Tensor, mask: Tensor, number: int, _: random.Random) -> tuple[Tensor, Tensor]:
    return image.rot90(number, (1, 2)), mask.rot90(number)


def _scale(image: Tensor, mask: Tensor, number: int, draw: random.Random) -> tuple[Tensor, Tensor]:
    """An enlarged crop, but for the second view, which is the whole image shrunk. Few sizes mean
    few graphs to compile.
    """
    size = list(mask.shape)
    if number != 2:
        zoom = draw.uniform(*_ZOOMS)
        rows, columns = (_stretch(side, math.ceil(side / zoom), draw) for side in size)
        image, mask = image[:, rows, columns], mask[rows, columns]
    else:
        size = [math.ceil(_SHRUNK * side) for side in size]
    return _resized(image, size), mask_at(mask, size)


def _stretch(side: int, length: int, draw: random.Random) -> slice:
    start = draw.randint(0, side - length)
    return slice(start, start + length)


def _light(image: Tensor, mask: Tensor, _: int, draw: random.Random) -> tuple[Tensor, Tensor]:
    """Another exposure, contrast, gamma and white balance."""
    exposure, contrast, gamma = (1.4 ** draw.uniform(-1, 1) for _ in range(3))
    balance = image.new_tensor([1.1 ** draw.uniform(-1, 1) for _ in range(3)])[:, None, None]
    image = image**gamma
    image = image.mean().lerp(image, contrast) * (exposure * balance)
    return image.clamp_(0, 1), mask


def _colour(image: Tensor, mask: Tensor, number: int, draw: random.Random) -> tuple[Tensor, Tensor]:
    """Any hue and another saturation, in another light. The hue turns about the axis of greys."""
    angle, saturation = draw.uniform(0, 2 * math.pi), draw.uniform(0.3, 1.5)
    same, grey = torch.eye(3), torch.full((3, 3), 1 / 3)
    across = (same.roll(1, 0) - same.roll(-1, 0)) / math.sqrt(3)
    matrix = grey + saturation * (math.cos(angle) * (same - grey) + math.sin(angle) * across)
    return _light(torch.tensordot(matrix, image, 1).clamp_(0, 1), mask, number, draw)


def _blur(image: Tensor, mask: Tensor, number: int, draw: random.Random) -> tuple[Tensor, Tensor]:
    """As a camera with fewer pixels would give it. Every other view is only a little softer."""
    coarser = draw.uniform(1.5, 3) if number % 2 else draw.uniform(1.1, 1.5)
    small = _resized(image, [math.ceil(side / coarser) for side in mask.shape])
    return _resized(small, list(mask.shape)), mask


def _resized(image: Tensor, size: list[int]) -> Tensor:
    return F.interpolate(image[None], size, mode="bilinear", antialias=True)[0]


_CHANGES: dict[str, _Change] = {
    "flip": _flip,
    "turns": _turn,
    "scale": _scale,
    "light": _light,
    "colour": _colour,
    "blur": _blur,
}
# The views that differ from the image and from each other, where no change is drawn by chance.
_DISTINCT = {(): 0, ("flip",): 1, ("turns",): 3, ("flip", "turns"): 7}


def count_views(families: Collection[str], most: int) -> int:
    return min(most, _DISTINCT.get(tuple(sorted(families)), most))


def views_of(images: LabelledViews, families: Collection[str], most: int) -> list[LabelledViews]:
    """Up to `most` views of each image. Each is changed by all the `families` at once."""

    def numbered(number: int) -> LabelledViews:
        def own() -> Iterator[tuple[Tensor, Tensor]]:
            return (view_of(pixels, mask, families, number) for pixels, mask in images.own())

        return LabelledViews(images.total, own)

    return [numbered(number) for number in range(1, count_views(families, most) + 1)]


def view_of(
    pixels: Tensor, mask: Tensor, families: Collection[str], number: int
) -> tuple[Tensor, Tensor]:
    """Of RGB (3, h, w) from 0 to 255 and its mask, which may be of any size."""
    image, mask = pixels.cpu() / 255, mask_at(mask.cpu(), pixels.shape[1:])
    digest = digest_of(pixels)
    for name, change in _CHANGES.items():
        if name in families:
            image, mask = change(image, mask, number, random.Random(f"{digest} {name} {number}"))
    return image.mul(255).round_().to(pixels.dtype).contiguous(), mask.contiguous()
