"""What both frameworks' backbones share: choosing outputs, and fast copies of frozen layers."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import torch
from torch import nn

from qd4v_pretrain.models.accel.folding import folded_copy
from qd4v_pretrain.models.accel.packing import pack_convolutions
from qd4v_pretrain.models.accel.tiled_conv import kernel_bytes


def output_choices(num_members: int) -> dict[str | int, list[int]]:
    members = list(range(num_members))
    choices: dict[str | int, list[int]] = {
        "all": [*members, num_members],
        "baseline": [num_members],
    }
    choices["members"] = members or [0]  # so that one flag turns any config to a single backbone
    choices.update((index, [index]) for index in members)
    return choices


class Frozen(nn.Module):
    """Its batch-norm statistics never move. Its folded copies stay out of the state dict, and are
    dropped when the weights are loaded or moved.
    """

    _folded: tuple[Any, ...] = ()
    _tile = True

    def folded(
        self, parts: Iterable[nn.Module], dtype: torch.dtype = torch.float32
    ) -> tuple[Any, ...]:
        if not self._folded:
            copies = (folded_copy(part, dtype) for part in parts)
            self._folded = tuple(pack_convolutions(part, self._tile) for part in copies)
        return self._folded

    def limit_memory(self, spare_bytes: float) -> float:
        """The folded copies keep Winograd's kernels only if those fit. Gives the bytes left."""
        left = spare_bytes - kernel_bytes(self)
        if self._tile != (fits := left >= 0):
            self._folded, self._tile = (), fits
        return left if fits else spare_bytes

    def train(self, mode: bool = True) -> Any:
        super().train(False)
        self.training = mode
        return self

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_folded": ()}

    def _apply(self, *args: Any, **kwargs: Any) -> Any:
        before = [weight.data for weight in self.parameters()]
        super()._apply(*args, **kwargs)
        pairs = zip(before, self.parameters(), strict=True)
        if any((a.device, a.data_ptr()) != (b.device, b.data_ptr()) for a, b in pairs):
            self._folded = ()
        return self

    def _load_from_state_dict(self, *args: Any, **kwargs: Any) -> None:
        self._folded = ()
        super()._load_from_state_dict(*args, **kwargs)
