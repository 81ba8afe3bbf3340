"""Changes a batch of pictures, each by its own amount, on their device.

Pictures are (B, 3, S, S) in [0, 1], and amounts are (B,). Each function gives what torchvision's
gives for one picture.
"""

from __future__ import annotations

import torch
from torch import Tensor
from torch.nn import functional as F


def crop(pictures: Tensor, left: Tensor, top: Tensor, width: Tensor, height: Tensor) -> Tensor:
    """Stretches a box, given in shares of the side, over the picture."""
    zero = torch.zeros_like(left)
    rows = [width, zero, 2 * left + width - 1, zero, height, 2 * top + height - 1]
    return _sample(pictures, rows, "border")


def keep_box(pictures: Tensor, left: Tensor, top: Tensor, width: Tensor, height: Tensor) -> Tensor:
    """Blacks out all but a box, given in shares of the side."""
    centres = (torch.arange(pictures.shape[-1], device=pictures.device) + 0.5) / pictures.shape[-1]
    across, down = (
        (centres >= start[:, None]) & (centres < (start + length)[:, None])
        for start, length in ((left, width), (top, height))
    )
    return pictures * (down[:, None, :, None] & across[:, None, None, :])


def rotate(pictures: Tensor, degrees: Tensor) -> Tensor:
    cos, sin, zero = degrees.deg2rad().cos(), degrees.deg2rad().sin(), torch.zeros_like(degrees)
    return _sample(pictures, [cos, -sin, zero, sin, cos, zero], "zeros")


def zoom(pictures: Tensor, factor: Tensor) -> Tensor:
    zero = torch.zeros_like(factor)
    return _sample(pictures, [1 / factor, zero, zero, zero, 1 / factor, zero], "zeros")


def shift(pictures: Tensor, right: Tensor, down: Tensor) -> Tensor:
    one, zero = torch.ones_like(right), torch.zeros_like(right)
    return _sample(pictures, [one, zero, -2 * right, zero, one, -2 * down], "zeros")


def grey(pictures: Tensor) -> Tensor:
    red, green, blue = pictures.split(1, dim=1)
    return (0.2989 * red + 0.587 * green + 0.114 * blue).expand_as(pictures)


def brightness(pictures: Tensor, factor: Tensor) -> Tensor:
    return (pictures * _each(factor)).clamp(0, 1)


def contrast(pictures: Tensor, factor: Tensor) -> Tensor:
    return _blend(pictures, grey(pictures)[:, :1].mean(dim=(2, 3), keepdim=True), factor)


def saturation(pictures: Tensor, factor: Tensor) -> Tensor:
    return _blend(pictures, grey(pictures), factor)


def hue(pictures: Tensor, turns: Tensor) -> Tensor:
    red, green, blue = pictures.split(1, dim=1)
    top = torch.maximum(torch.maximum(red, green), blue)
    chroma = top - torch.minimum(torch.minimum(red, green), blue)
    otherwise = torch.where(top == green, blue - red + 2 * chroma, red - green + 4 * chroma)
    sextant = torch.where(top == red, green - blue, otherwise) / chroma.clamp(min=1e-12)
    phases = torch.arange(5, 0, -2, device=pictures.device).view(3, 1, 1)
    angle = (sextant + 6 * _each(turns) + phases) % 6
    return top - chroma * torch.minimum(angle, 4 - angle).clamp(0, 1)


def jitter(pictures: Tensor, amounts: Tensor, order: Tensor) -> Tensor:
    """Brightness, contrast, saturation and hue by `amounts` (B, 4), in each picture's `order`.

    The first three are blends, and a blend by 1 changes nothing. So every picture gets three
    blends, its hue and three more blends, of which three in all are real.
    """
    hue_place = (order == 3).int().argmax(dim=1)

    def blend_at(pictures: Tensor, place: int, due: Tensor) -> Tensor:
        kind, plain = order[:, place], grey(pictures)[:, :1]
        other = plain * _each(kind == 2) + plain.mean(dim=(2, 3), keepdim=True) * _each(kind == 1)
        return _blend(pictures, other, torch.where(due, amounts.gather(1, kind[:, None])[:, 0], 1))

    for place in range(3):
        pictures = blend_at(pictures, place, place < hue_place)
    pictures = hue(pictures, amounts[:, 3])
    for place in range(1, 4):
        pictures = blend_at(pictures, place, place > hue_place)
    return pictures


def blur(pictures: Tensor, sigma: Tensor, radius: int) -> Tensor:
    offsets = torch.arange(-radius, radius + 1, device=pictures.device)
    kernels = (-0.5 * (offsets / sigma[:, None]).square()).softmax(dim=1).repeat_interleave(3, 0)
    planes = F.pad(pictures, [radius] * 4, mode="reflect").flatten(0, 1)[None]
    for shape in ((1, -1), (-1, 1)):
        planes = F.conv2d(planes, kernels.view(len(kernels), 1, *shape), groups=len(kernels))
    return planes.reshape(pictures.shape)


def _each(amounts: Tensor) -> Tensor:
    return amounts.view(-1, 1, 1, 1)


def _blend(pictures: Tensor, other: Tensor, factor: Tensor) -> Tensor:
    return torch.lerp(other, pictures, _each(factor)).clamp_(0, 1)


def _sample(pictures: Tensor, matrix: list[Tensor], outside: str) -> Tensor:
    theta = torch.stack(matrix, dim=1).view(-1, 2, 3)
    grid = F.affine_grid(theta, list(pictures.shape), align_corners=False)
    return F.grid_sample(pictures, grid, padding_mode=outside, align_corners=False)
