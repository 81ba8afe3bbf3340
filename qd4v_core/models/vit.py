"""A timm ViT as a stem, four stages of blocks and a pooling, for images of any size.

Between them goes one tensor, (B, rows, columns, prefix + h, w, C): for each window, a row for each
class or register token, and then its grid of patches.
"""

import copy
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from qd4v_core.devices import send
from qd4v_core.models import windows

_TOKENS_AT_ONCE = 4096  # on a CPU, so that a block's activations stay in the cache


class Stem(nn.Module):
    """Stretches the image to whole patches and windows. Each window is an image to the ViT."""

    heavy = ()

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.proj, self.norm = model.patch_embed.proj, model.patch_embed.norm
        self.cls_token, self.reg_token = model.cls_token, model.reg_token
        self.pos_embed, self.norm_pre = model.pos_embed, model.norm_pre
        self.grid, self.patch = model.patch_embed.grid_size, model.patch_embed.patch_size[0]
        self.antialias = True
        self.placed_prefix = 0 if model.no_embed_class else model.num_prefix_tokens

    def forward(self, images: Tensor) -> Tensor:
        patch, sides = self.patch, list(images.shape[2:])
        grid = [windows.length(*windows.layout((side + patch - 1) // patch)) for side in sides]
        size = [side * patch for side in grid]
        if torch.jit.is_tracing() or size != sides:
            images = F.interpolate(images, size, mode="bilinear", align_corners=False)
        # The convolution, as the one product that it is. On a CPU that is many times as fast.
        patches = images.reshape(-1, 3, grid[0], patch, grid[1], patch).permute(0, 2, 4, 1, 3, 5)
        embedded = F.linear(patches.flatten(3), self.proj.weight.flatten(1), self.proj.bias)
        tokens = windows.cut(self.norm(embedded))
        own = [token[0] for token in (self.cls_token, self.reg_token) if token is not None]
        prefix = torch.cat(own) if own else None
        if self.pos_embed is not None:
            tokens = tokens + self._positions(*tokens.shape[3:5])
            if self.placed_prefix:
                prefix = prefix + self.pos_embed[0, : self.placed_prefix]
        if prefix is not None:
            batch, rows, columns, _, width, _ = tokens.shape
            prefix = prefix[:, None].expand(batch, rows, columns, -1, width, -1)
            tokens = torch.cat([prefix.to(tokens.dtype), tokens], dim=3)
        return self.norm_pre(tokens)

    def _positions(self, height: Any, width: Any) -> Tensor:
        trained = self.pos_embed[0, self.placed_prefix :]
        if not self.antialias:
            table = trained.float().reshape(1, *self.grid, -1).permute(0, 3, 1, 2)
            table = F.interpolate(table, (height, width), mode="bicubic", align_corners=False)
            return table[0].permute(1, 2, 0).to(trained.dtype)
        down, across = (
            _bicubic(*sides, trained.device).to(trained.dtype)
            for sides in zip(self.grid, (height, width), strict=True)
        )
        return across @ (down @ trained.reshape(self.grid[0], -1)).reshape(height, self.grid[1], -1)


def _bicubic(old: int, new: Any, device: torch.device) -> Tensor:
    """(new, old): timm's antialiased resampling of positions, which ONNX has no operator for."""
    centres = torch.arange(new, device=device) + 0.5
    step = old / (centres[-1] + 0.5)
    offsets = torch.arange(old, device=device) + 0.5 - step * centres[:, None]
    x = offsets.abs() / step.clamp(min=1)
    near, far = (1.5 * x - 2.5) * x * x + 1, ((2.5 - 0.5 * x) * x - 4) * x + 2
    weights = torch.where(x < 1, near, far * (x < 2).float())
    return weights / weights.sum(dim=1, keepdim=True)


def _sequences(tokens: Tensor, prefix: int) -> Tensor:
    """To timm's (windows, prefix + h * w, C)."""
    each = tokens.flatten(0, 2)
    return torch.cat([each[:, :prefix, 0], each[:, prefix:].flatten(1, 2)], dim=1)


class _Chain(nn.ModuleList):
    def forward(self, x: Tensor, rope: Tensor | None = None) -> Tensor:
        for block in self:
            x = block(x) if rope is None else block(x, rope=rope)
        return x


class Blocks(nn.Module):
    """DINOv3 has no table of positions. Its blocks rotate queries and keys, at these `periods`."""

    heavy = ("blocks",)

    def __init__(self, model: Any, blocks: Sequence[nn.Module]) -> None:
        super().__init__()
        self.blocks, self.prefix = _Chain(blocks), model.num_prefix_tokens
        rope = getattr(model, "rope", None)
        self.periods = None if rope is None else rope.periods.tolist()

    def forward(self, tokens: Tensor) -> Tensor:
        prefix = self.prefix
        height, width, channels = tokens.shape[3:]
        x = _sequences(tokens, prefix)
        rope = [] if self.periods is None else [self._rope(height - prefix, width, x)]
        whole = torch.jit.is_tracing() or not x.is_cpu
        lots = [x] if whole else x.split(max(1, _TOKENS_AT_ONCE // x.shape[1]))
        x = torch.cat([self.blocks(lot, *rope) for lot in lots])
        grid = x[:, prefix:].reshape(-1, height - prefix, width, channels)
        rows = x[:, :prefix, None].expand(-1, -1, width, -1)
        return torch.cat([rows, grid], dim=1).reshape(tokens.shape)

    def _rope(self, height: Any, width: Any, like: Tensor) -> Tensor:
        """(h * w, sines and cosines), of coordinates from -1 to 1 along each side."""
        ys, xs = (torch.arange(side, device=like.device) + 0.5 for side in (height, width))
        ys, xs = (2 * centres / (centres[-1] + 0.5) - 1 for centres in (ys, xs))
        places = torch.stack([ys[:, None].expand(-1, width), xs[None].expand(height, -1)], dim=2)
        periods = send(torch.tensor(self.periods), like.device)
        angles = 2 * math.pi * places.reshape(-1, 2, 1) / periods
        angles = angles.flatten(1).repeat(1, 2)
        return torch.cat([angles.sin(), angles.cos()], dim=1).to(like.dtype)


class Reader(nn.Module):
    """To a map (B, C, H, W), through the final norm, as DINOv2's own evaluations read a block."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.norm, self.prefix = copy.deepcopy(model.norm), model.num_prefix_tokens

    def forward(self, tokens: Tensor) -> Tensor:
        return windows.blend(self.norm(tokens[:, :, :, self.prefix :])).permute(0, 3, 1, 2)


class Pool(nn.Module):
    """What the model's classifier reads, averaged over the windows."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.end = copy.copy(model)
        kept = ("norm", "attn_pool", "fc_norm", "head_drop")
        modules = {name: x for name, x in model.named_children() if name in kept}
        vars(self.end).update(_modules=modules, _parameters={}, _buffers={})

    def forward(self, tokens: Tensor) -> Tensor:
        x = self.end.norm(_sequences(tokens, self.end.num_prefix_tokens))
        return self.end.forward_head(x, pre_logits=True).unflatten(0, (len(tokens), -1)).mean(dim=1)
