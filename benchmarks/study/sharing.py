"""Lets cells share a frozen backbone's maps. Every method has the same trunk and baseline, so most
passes over a data set would repeat an earlier one.
"""

import hashlib
import threading
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor, nn

from qd4v_core.models.features import FeatureExtractor, Stage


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
        self._lock = threading.Lock()  # images pass side by side

    @contextmanager
    def in_extractors(self) -> Iterator[None]:
        plain = FeatureExtractor.faster

        def faster(extractor: FeatureExtractor, stages: Sequence[Stage], dtype: torch.dtype) -> Any:
            copies: Any = plain(extractor, stages, dtype)
            for stage in stages:
                if not hasattr(fast := copies[stage.name], "remembering"):
                    fast.remembering = self._remembering(stage.module, fast)
            return {name: fast.remembering for name, fast in copies.items()}

        with patch.object(FeatureExtractor, "faster", faster):
            yield

    def _remembering(self, layers: nn.Module, fast: nn.Module) -> Callable[[Tensor], Any]:
        # A module's repr may leave out settings, such as a scale.
        settings = [{k: x for k, x in vars(m).items() if k[0] != "_"} for m in layers.modules()]
        name = _digest(layers.state_dict().values(), f"{layers!r}{settings}")

        def call(x: Tensor) -> Any:
            key = name + _digest([x.movedim(1, -1)])
            with self._lock:
                if key in self.kept:
                    self.hits += 1
                    self.kept.move_to_end(key)
                    return self.kept[key]
            found = fast(x)
            with self._lock:
                self.kept[key] = found
                self.room -= found.nbytes
                while self.room < 0 and self.kept:
                    self.room += self.kept.popitem(last=False)[1].nbytes
            return found

        return call
