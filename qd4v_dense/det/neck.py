"""A feature pyramid for frozen members, in which a ViT's maps and fine ones meet non-linearly."""

from collections.abc import Collection, Sequence

from detectron2.layers import ShapeSpec
from detectron2.modeling import Backbone
from torch import Tensor, nn
from torch.nn import functional as F

from qd4v_core.models.features import Maps


class ChannelNorm(nn.LayerNorm):
    """Over the channels at each location, so that neither padding nor a tile's size changes it."""

    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x.permute(0, 2, 3, 1)).permute(0, 3, 1, 2)


class QDNeck(Backbone):
    """Takes and gives what Detectron2's FPN does. From the coarsest level to the finest,

        x = relu(norm(project(level) + upsample(coarser output)));  output = x + conv(x).

    Only the levels from the finest of `read` on are made. Finer inputs are not lost: a strided
    convolution projects them into that level.
    """

    def __init__(
        self, bottom_up: Backbone, in_features: Sequence[str], channels: int, read: Collection[str]
    ) -> None:
        super().__init__()
        self.bottom_up, self.in_features = bottom_up, tuple(in_features)
        shapes = [bottom_up.output_shape()[name] for name in in_features]
        finest = min(2 ** int(name[1:]) for name in read)
        self.strides = [max(finest, shape.stride) for shape in shapes]
        steps = [own // shape.stride for own, shape in zip(self.strides, shapes, strict=True)]
        self.projections = nn.ModuleList(
            nn.Conv2d(shape.channels, channels, step, step, bias=False)
            for shape, step in zip(shapes, steps, strict=True)
        )
        self.made = sorted(set(self.strides), reverse=True)
        self.norms = nn.ModuleList(ChannelNorm(channels) for _ in self.made)
        self.convs = nn.ModuleList(_mixer(channels, x) for x in self.made)
        self.channels = channels

    @property
    def size_divisibility(self) -> int:
        return self.made[0]

    def output_shape(self) -> dict[str, ShapeSpec]:
        strides = [*self.made[::-1], 2 * self.made[0]]
        return {_name(x): ShapeSpec(channels=self.channels, stride=x) for x in strides}

    def forward(self, inputs: Tensor | Maps) -> Maps:
        levels, outputs = self.bottom_up(inputs), list[Tensor]()
        each = list(zip(self.in_features, self.projections, self.strides, strict=True))
        for stride, norm, conv in zip(self.made, self.norms, self.convs, strict=True):
            x, *others = (project(levels[name]) for name, project, own in each if own == stride)
            if outputs:
                others.append(F.interpolate(outputs[-1], x.shape[2:], mode="nearest"))
            x = F.relu(norm(sum(others, x)))
            outputs.append(x + conv(x))
        top = outputs[0][:, :, ::2, ::2]
        return dict(zip(self.output_shape(), [*outputs[::-1], top], strict=True))


def _mixer(channels: int, stride: int) -> nn.Module:
    """Fine levels have most of the locations, so there the 3x3 convolution is a narrow one."""
    if stride >= 16:
        return nn.Conv2d(channels, channels, 3, padding=1)
    narrow = max(8, channels // 3)
    widths = ((channels, narrow, 1), (narrow, narrow, 3), (narrow, channels, 1))
    first, middle, last = (nn.Conv2d(a, b, side, padding=side // 2) for a, b, side in widths)
    return nn.Sequential(first, middle, nn.ReLU(), last)


def _name(stride: int) -> str:
    return f"p{stride.bit_length() - 1}"
