"""The decoder of the small students that version 0.1.0 stored."""

from collections.abc import Sequence

from torch import Tensor, nn
from torch.nn import functional as F

from qd4v_dense.pixels.grids import resize

_WIDTHS = (128, 96, 64, 32)  # at strides 32, 16, 8 and 4
_FINE = 16


def _layer(inputs: int, outputs: int, side: int, stride: int = 1) -> nn.Sequential:
    conv = nn.Conv2d(inputs, outputs, side, stride, (side - stride + 1) // 2, bias=False)
    return nn.Sequential(conv, nn.BatchNorm2d(outputs))


class PyramidHead(nn.Module):
    """From the coarsest of four maps to the finest, and then to the image at stride 2,

        x = relu(conv(relu(project(map) + upsample(narrow(x))))).

    The classes are read at stride 8, where the layers are wide, and corrected at stride 2. With a
    `stride` of 1, each location there gives the logits of its four pixels.
    """

    def __init__(self, channels: Sequence[int], num_classes: int, stride: int) -> None:
        super().__init__()
        widths, self.stride, self.split = (*_WIDTHS, _FINE), stride, 2 // stride
        lateral = [_layer(a, b, 1) for a, b in zip(channels[3::-1], _WIDTHS, strict=True)]
        self.lateral = nn.ModuleList([*lateral, _layer(3, _FINE, 4, 2)])
        self.narrow = nn.ModuleList(map(_layer, widths, widths[1:], [1] * len(_WIDTHS)))
        self.mix = nn.ModuleList(_layer(x, x, 3) for x in widths)
        self.coarse = nn.Conv2d(widths[2], num_classes, 1)
        self.fine = nn.Conv2d(_FINE, num_classes * self.split**2, 1)

    def forward(self, maps: Sequence[Tensor]) -> Tensor:
        """Four maps, finest first, and then the image."""
        # Made even, the image has a whole location for every two pixels.
        image = resize(maps[4], [(side + 1) // 2 * 2 for side in maps[4].shape[2:]])
        found: list[Tensor] = []
        for level, own in enumerate([*maps[3::-1], image]):
            x = self.lateral[level](own)
            if found:
                x = x + resize(self.narrow[level - 1](found[-1]), x.shape[2:])
            found.append(self.mix[level](x.relu()).relu())
        fine = self.fine(found[-1]).contiguous()
        fine = F.pixel_shuffle(fine, self.split) if self.split > 1 else fine
        return fine + resize(self.coarse(found[2]).contiguous(), fine.shape[2:])
