"""Linear layers in int8, smoothed as in SmoothQuant (Xiao et al., 2023).

A few of a transformer's channels are far larger than the rest, and one scale for all would round
the rest away. So each input channel gets its own step, which the weights then take up.
"""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from timm.layers import Mlp
from torch import Tensor, nn
from torch.nn import functional as F

from qd4v_core.devices import has_avx512

LEVELS = 255
_MARGIN = 1.3  # times the widest range that calibration saw
_FLOOR = 0.3  # of the median range is added to each, as other images wake other channels
_LOWEST_GELU = -0.171


class Seen(NamedTuple):
    """Of each input channel."""

    low: Tensor
    high: Tensor
    mean: Tensor


@contextmanager
def calibrating(network: nn.Module) -> Iterator[dict[str, Seen]]:
    """What each linear layer reads in its last call inside, by its name and in running order."""
    names = {x: name for name, x in network.named_modules() if isinstance(x, nn.Linear)}
    seen: dict[str, Seen] = {}

    def note(layer: nn.Linear, inputs: tuple[Tensor, ...]) -> None:
        rows = inputs[0].flatten(0, -2)
        seen[names[layer]] = Seen(rows.amin(dim=0), rows.amax(dim=0), rows.mean(dim=0))

    hooks = [layer.register_forward_pre_hook(note) for layer in names]
    try:
        yield seen
    finally:
        for hook in hooks:
            hook.remove()


def quantised_layers(
    network: nn.Module, seen: Mapping[str, Seen], is_first: bool
) -> dict[nn.Module, nn.Module]:
    """What stands in for each linear layer. A network's first block is left as it is, since every
    later one enlarges its errors.
    """
    names = list(seen)
    if is_first:
        ends = [index for index, name in enumerate(names) if name.endswith("fc2")]
        names = names[ends[0] + 1 :] if ends else []
    layers = {network.get_submodule(name): seen[name] for name in names}
    if has_avx512():
        return {layer: Int8Linear(layer, own) for layer, own in layers.items()}
    # With AVX2, OpenVINO's integer product is no faster than float32's, but its convolution is.
    convs = {layer: Int8Conv(layer, own) for layer, own in layers.items()}
    found: dict[nn.Module, nn.Module] = {layer: OnTokens(conv) for layer, conv in convs.items()}
    mlps: list[Any] = [layer for layer in network.modules() if type(layer) is Mlp]
    for mlp in mlps:  # whole, so that their widest values are never transposed
        if mlp.fc1 in convs and isinstance(mlp.norm, nn.Identity):
            found[mlp] = OnTokens(convs[mlp.fc1], mlp.act, convs[mlp.fc2])
    return found


class Int8Linear(nn.Module):
    """In torch it only imitates the rounding. OpenVINO finds the integer product in its trace."""

    def __init__(self, layer: nn.Module, seen: Seen) -> None:
        super().__init__()
        weight = layer.get_parameter("weight").detach()
        spread = (seen.high - seen.low).clamp(min=1e-5)
        floored = spread + _FLOOR * spread.median()
        steps = (floored / weight.abs().amax(dim=0).clamp(min=1e-8)).sqrt()
        steps *= _MARGIN * (spread / steps).max() / LEVELS
        if seen.low.min() >= _LOWEST_GELU:
            # All the room is above, and the commonest value, which is 0, is one of the levels.
            zeros = (-_LOWEST_GELU / steps).ceil().clamp(max=128)
        else:
            zeros = (LEVELS / 2 - (seen.low + seen.high) / (2 * steps)).round()
        smoothed = weight * steps
        self.scales = _widest_sums(smoothed).clamp(min=1e-20) / 127
        self.integers = (smoothed / self.scales).round().to(torch.int8)
        self.factors = 1 / steps
        self.zeros = zeros
        # The mean output stays what it was, which also makes up for the weights' rounding.
        mean_levels = seen.mean * self.factors + zeros
        rounded = self.integers.double() * self.scales
        self.bias = (layer(seen.mean).detach() - rounded @ mean_levels.double()).float()

    def forward(self, x: Tensor) -> Tensor:
        levels = _rounded(x * self.factors + self.zeros)
        return F.linear(levels, self.integers.float() * self.scales, self.bias)


class Int8Conv(Int8Linear):
    """The same layer, on (B, C, H, W)."""

    def forward(self, x: Tensor) -> Tensor:
        levels = _rounded(x * self.factors[:, None, None] + self.zeros[:, None, None])
        weight = self.integers[:, :, None, None].float() * self.scales[:, :, None, None]
        return F.conv2d(levels, weight, self.bias)


class OnTokens(nn.Sequential):
    """Runs layers that take maps on (B, N, C), as a map of one row."""

    def forward(self, x: Tensor) -> Tensor:
        maps = super().forward(x[:, None].permute(0, 3, 1, 2))
        return maps.permute(0, 2, 3, 1).squeeze(1)


def _rounded(levels: Tensor) -> Tensor:
    return torch.fake_quantize_per_tensor_affine(levels, 1.0, 0, 0, LEVELS)


def _widest_sums(weight: Tensor) -> Tensor:
    """(outputs, 1): the largest of each row's weights, and of their sums in twos.

    A processor without VNNI adds two neighbouring products in 16 bits. Those sums must not exceed
    128, or it would overflow.
    """
    pairs = F.pad(weight, (0, weight.shape[1] % 2)).unflatten(1, (-1, 2))
    return torch.cat([weight, pairs.sum(dim=2)], dim=1).abs().amax(dim=1, keepdim=True)
