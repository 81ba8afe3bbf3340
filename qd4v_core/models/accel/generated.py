"""Generated images, on which a converted network is calibrated and checked.

They are always the same, so a conversion depends on nothing but the network's weights.
"""

import math

import torch
from torch import Tensor
from torch.nn import functional as F

_SHAPES = (200, 40, 8, 100)  # in each image, in turn
_GRAINS = (4, 16, 64, 224)  # how many cells of noise lie along a side


def generated_images(count: int, height: int, width: int) -> Tensor:
    """RGB (count, 3, height, width) in [0, 1]: ellipses and bars of all sizes that hide each
    other, under noise of all sizes. Photographs have like statistics.
    """
    generator = torch.Generator().manual_seed(height * width)
    ys = torch.linspace(0, 1, height)[:, None]
    xs = torch.linspace(0, 1, width)[None]
    images = []
    for number in range(count):
        shapes = _SHAPES[number % len(_SHAPES)]
        colours = 0.6 * torch.rand(shapes + 1, 1, generator=generator)
        colours = colours + 0.4 * torch.rand(shapes + 1, 3, generator=generator)
        uppermost = torch.zeros(height, width, dtype=torch.long)
        for index, drawn in enumerate(torch.rand(shapes, 5, generator=generator).tolist(), 1):
            y, x, size, thickness, turn = drawn
            cos, sin = math.cos(math.pi * turn), math.sin(math.pi * turn)
            along = (xs - x) * cos + (ys - y) * sin
            across = ((ys - y) * cos - (xs - x) * sin) / (0.1 + thickness)
            distance = along.abs().maximum(across.abs()) if index % 2 else along.hypot(across)
            uppermost.masked_fill_(distance < 0.02 + 0.4 * size**3, index)
        image = colours[uppermost].permute(2, 0, 1)
        for cells in _GRAINS:
            noise = torch.randn(1, 1, cells, cells, generator=generator)
            noise = F.interpolate(noise, (height, width), mode="bilinear")[0]
            image = image + 0.025 * (number % 3) * noise
        images.append(image.clamp(0, 1))
    return torch.stack(images)
