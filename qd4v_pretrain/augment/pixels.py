"""Changes a batch of images, each by its own amount, on their device.

Images are (B, 3, S, S) in [0, 1], and amounts are (B,). Each function gives what torchvision's
gives for one image.
"""

import torch
from torch import Tensor
from torch.nn import functional as F


def crop(images: Tensor, left: Tensor, top: Tensor, width: Tensor, height: Tensor) -> Tensor:
    """Stretches a box, given in fractions of the side, over the image."""
    zero = torch.zeros_like(left)
    rows = [width, zero, 2 * left + width - 1, zero, height, 2 * top + height - 1]
    return _sample(images, rows, "border")


def keep_box(images: Tensor, left: Tensor, top: Tensor, width: Tensor, height: Tensor) -> Tensor:
    """Blacks out all but a box, given in fractions of the side."""
    centres = (torch.arange(images.shape[-1], device=images.device) + 0.5) / images.shape[-1]
    across, down = (
        (centres >= start[:, None]) & (centres < (start + length)[:, None])
        for start, length in ((left, width), (top, height))
    )
    return images * (down[:, None, :, None] & across[:, None, None, :])


def rotate(images: Tensor, degrees: Tensor) -> Tensor:
    cos, sin, zero = degrees.deg2rad().cos(), degrees.deg2rad().sin(), torch.zeros_like(degrees)
    return _sample(images, [cos, -sin, zero, sin, cos, zero], "zeros")


def zoom(images: Tensor, factor: Tensor) -> Tensor:
    zero = torch.zeros_like(factor)
    return _sample(images, [1 / factor, zero, zero, zero, 1 / factor, zero], "zeros")


def shift(images: Tensor, right: Tensor, down: Tensor) -> Tensor:
    one, zero = torch.ones_like(right), torch.zeros_like(right)
    return _sample(images, [one, zero, -2 * right, zero, one, -2 * down], "zeros")


def grey(images: Tensor) -> Tensor:
    red, green, blue = images.split(1, dim=1)
    return (0.2989 * red + 0.587 * green + 0.114 * blue).expand_as(images)


def brightness(images: Tensor, factor: Tensor) -> Tensor:
    return (images * _each(factor)).clamp(0, 1)


def contrast(images: Tensor, factor: Tensor) -> Tensor:
    return _blend(images, grey(images)[:, :1].mean(dim=(2, 3), keepdim=True), factor)


def saturation(images: Tensor, factor: Tensor) -> Tensor:
    return _blend(images, grey(images), factor)


def hue(images: Tensor, turns: Tensor) -> Tensor:
    red, green, blue = images.split(1, dim=1)
    top = torch.maximum(torch.maximum(red, green), blue)
    chroma = top - torch.minimum(torch.minimum(red, green), blue)
    otherwise = torch.where(top == green, blue - red + 2 * chroma, red - green + 4 * chroma)
    sextant = torch.where(top == red, green - blue, otherwise) / chroma.clamp(min=1e-12)
    phases = torch.arange(5, 0, -2, device=images.device).view(3, 1, 1)
    angle = (sextant + 6 * _each(turns) + phases) % 6
    return top - chroma * torch.minimum(angle, 4 - angle).clamp(0, 1)


def jitter(images: Tensor, amounts: Tensor, order: Tensor) -> Tensor:
    """Brightness, contrast, saturation and hue by `amounts` (B, 4), in each image's `order`.

    The first three are blends, and a blend by 1 changes nothing. So every image gets three
    blends, its hue and three more blends, of which three in all are real.
    """
    hue_place = (order == 3).int().argmax(dim=1)

    def blend_at(images: Tensor, place: int, due: Tensor) -> Tensor:
        kind, plain = order[:, place], grey(images)[:, :1]
        other = plain * _each(kind == 2) + plain.mean(dim=(2, 3), keepdim=True) * _each(kind == 1)
        return _blend(images, other, torch.where(due, amounts.gather(1, kind[:, None])[:, 0], 1))

    for place in range(3):
        images = blend_at(images, place, place < hue_place)
    images = hue(images, amounts[:, 3])
    for place in range(1, 4):
        images = blend_at(images, place, place > hue_place)
    return images


def blur(images: Tensor, sigma: Tensor, radius: int) -> Tensor:
    offsets = torch.arange(-radius, radius + 1, device=images.device)
    kernels = (-0.5 * (offsets / sigma[:, None]).square()).softmax(dim=1).repeat_interleave(3, 0)
    planes = F.pad(images, [radius] * 4, mode="reflect").flatten(0, 1)[None]
    for shape in ((1, -1), (-1, 1)):
        planes = F.conv2d(planes, kernels.view(len(kernels), 1, *shape), groups=len(kernels))
    return planes.reshape(images.shape)


def _each(amounts: Tensor) -> Tensor:
    return amounts.view(-1, 1, 1, 1)


def _blend(images: Tensor, other: Tensor, factor: Tensor) -> Tensor:
    return torch.lerp(other, images, _each(factor)).clamp_(0, 1)


def _sample(images: Tensor, matrix: list[Tensor], outside: str) -> Tensor:
    theta = torch.stack(matrix, dim=1).view(-1, 2, 3)
    grid = F.affine_grid(theta, list(images.shape), align_corners=False)
    return F.grid_sample(images, grid, padding_mode=outside, align_corners=False)
