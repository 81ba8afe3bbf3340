"""Lets cells share a frozen backbone's maps. Every row has the same trunk and baseline, and a row's
two segmenters the same members, so most passes over CamVid would repeat an earlier one.
"""

from __future__ import annotations

import hashlib
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor, nn

from qd4v_dense.seg.backbone import QDBackbone


def _digest(tensors: Iterable[Tensor], text: str = "") -> bytes:
    digest = hashlib.sha256(text.encode())
    for x in tensors:
        digest.update(f"{x.shape}{x.dtype}".encode())
        digest.update(x.detach().cpu().flatten().view(torch.uint8).numpy())
    return digest.digest()


class SharedMaps:
    """By the layers' weights and their input. Beyond `gigabytes`, the least recently used go."""

    def __init__(self, gigabytes: float) -> None:
        self.room, self.hits = gigabytes * 1e9, 0
        self.kept: OrderedDict[bytes, Any] = OrderedDict()

    @contextmanager
    def in_segmenters(self) -> Iterator[None]:
        fold = QDBackbone.folded

        def folded(backbone: Any, parts: Sequence[Any], dtype: torch.dtype) -> tuple[Any, ...]:
            if not backbone._folded:
                trunk, *branches = fold(backbone, parts, dtype)
                pairs = zip(parts[1:], branches, strict=True)
                stages = [list(map(self._remembering, *pair)) for pair in pairs]
                backbone._folded = (self._remembering(parts[0], trunk), *stages)
            return backbone._folded

        with patch.object(QDBackbone, "folded", folded):
            yield

    def _remembering(self, layers: nn.Module, fast: nn.Module) -> Callable[[Tensor], Any]:
        name = _digest(layers.state_dict().values(), repr(layers))  # which shows the dilations

        def call(x: Tensor) -> Any:
            key = name + _digest([x.movedim(1, -1)])
            if key in self.kept:
                self.hits += 1
                self.kept.move_to_end(key)
                return self.kept[key]
            self.kept[key] = found = fast(x)
            self.room -= _bytes(found)
            while self.room < 0:
                self.room += _bytes(self.kept.popitem(last=False)[1])
            return found

        return call


def _bytes(maps: Tensor | Sequence[Tensor]) -> int:
    return sum(x.nbytes for x in ([maps] if isinstance(maps, Tensor) else maps))
