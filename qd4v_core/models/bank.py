"""Keeps images' frozen maps: in memory within a budget, and in the cache that all runs share."""

import threading
from collections.abc import Collection, Mapping
from concurrent.futures import ThreadPoolExecutor

import torch
from torch import Tensor

from qd4v_core.models.digests import digest_of, key_of, made_by
from qd4v_core.models.features import FeatureExtractor, Maps
from qd4v_core.storage.feature_store import FeatureStore


class Bank:
    """`exact` and `rounded` each stand in for `FeatureExtractor.compute`, and give the same maps
    whether or not they were kept. Batches and stages that train are only passed through.

    A map's key follows from its input and the layers on the way, so models that share a member
    share its maps. Memory holds the first maps that fit: training goes round its images, and
    would evict each one just before it came again. Threads may share a bank.
    """

    def __init__(self, store: FeatureStore | None = None, memory_bytes: float = 0) -> None:
        self.store = store or FeatureStore.named()
        self._budget = memory_bytes
        self._held: dict[str, Tensor] = {}
        self._held_bytes = 0
        self._lock = threading.Lock()

    def limit_memory(self, spare_bytes: float) -> None:
        """Sets the budget, and lets go of the latest maps if they no longer fit."""
        with self._lock:
            self._budget = max(0, spare_bytes)
            while self._held_bytes > self._budget:
                _, latest = self._held.popitem()
                self._held_bytes -= latest.nbytes

    def exact(
        self,
        extractor: FeatureExtractor,
        inputs: Mapping[str, Tensor],
        wanted: Collection[str],
        dtype: torch.dtype = torch.float32,
    ) -> Maps:
        """Just what the extractor would give."""
        return self._maps(extractor, inputs, wanted, dtype, stored_as=dtype)

    def rounded(
        self,
        extractor: FeatureExtractor,
        inputs: Mapping[str, Tensor],
        wanted: Collection[str],
        dtype: torch.dtype = torch.float32,
    ) -> Maps:
        """In float32, but rounded to bfloat16, which takes half the room."""
        return self._maps(extractor, inputs, wanted, dtype, stored_as=torch.bfloat16)

    def _maps(
        self,
        extractor: FeatureExtractor,
        inputs: Mapping[str, Tensor],
        wanted: Collection[str],
        dtype: torch.dtype,
        stored_as: torch.dtype,
    ) -> Maps:
        image = next(iter(inputs.values()))
        if len(image) > 1 or not extractor.is_frozen(wanted):
            return extractor.compute(inputs, wanted, dtype)
        in_memory = self._budget > 0
        keys = {}
        if in_memory or self.store.folder is not None:
            keys = _keys(extractor, inputs, wanted, (made_by(image.device, dtype), stored_as))
        with ThreadPoolExecutor(torch.get_num_threads()) as threads:  # checksums take the time
            kept = zip(keys, threads.map(self._get, keys.values()), strict=True)
            found = {name: own for name, own in kept if own is not None}
        # From the image and never from a kept map, which may have been rounded.
        missing = [name for name in wanted if name not in found]
        for name, computed in extractor.compute(inputs, missing, dtype).items():
            found[name] = computed.movedim(1, -1).to(stored_as).contiguous()
            if keys:
                on_cpu = found[name].cpu()
                self._hold(keys[name], on_cpu)
                self.store.put(keys[name], {"map": on_cpu})
        # A caller may write into what it is given, so it never gets the tensor that is held.
        return {
            name: found[name].to(image.device, copy=in_memory).float().movedim(-1, 1)
            for name in wanted
        }

    def _get(self, key: str) -> Tensor | None:
        found = self._held.get(key)
        if found is None:
            found = self.store.get(key).get("map")
            if found is not None:
                self._hold(key, found)
        return found

    def _hold(self, key: str, values: Tensor) -> None:
        with self._lock:
            if key not in self._held and self._held_bytes + values.nbytes <= self._budget:
                self._held[key] = values
                self._held_bytes += values.nbytes


def _keys(
    extractor: FeatureExtractor, inputs: Mapping[str, Tensor], wanted: Collection[str], how: object
) -> dict[str, str]:
    paths = {name: extractor.path_to(name) for name in wanted}
    seen = {source: digest_of(inputs[source]) for source in {x for x, _ in paths.values()}}
    return {name: key_of(seen[source], layers, how) for name, (source, layers) in paths.items()}
