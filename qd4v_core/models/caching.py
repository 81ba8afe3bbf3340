"""Keeps each image's frozen maps between runs, under a key of all that they depend on."""

import hashlib
from collections.abc import Collection, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from types import ModuleType
from weakref import WeakKeyDictionary

import timm
import torch
import xxhash
from torch import Tensor, nn

from qd4v_core import __version__, models
from qd4v_core.models.features import ExtractorHost, FeatureExtractor, Maps
from qd4v_core.storage.feature_store import KEY_LENGTH, FeatureStore

_PLAIN = (bool, int, float, str, type(None))
# One for each model, so that a run's later steps do not evict what its earlier ones kept.
_stores: WeakKeyDictionary[ExtractorHost, FeatureStore] = WeakKeyDictionary()


class StageKeys:
    """A map's key follows from its input's and from the layers between, whatever those are called.
    So two runs that share a member share its maps. The weights must not change meanwhile.
    """

    def __init__(self, extractor: FeatureExtractor) -> None:
        self.stages = {stage.name: stage for stage in extractor.stages()}
        self._digests: dict[nn.Module, str] = {}

    def path_to(self, name: str) -> tuple[str, str]:
        """The input that a stage's map comes from, and a digest of the layers on the way."""
        digests = []
        while name in self.stages:
            digests.append(self.of_module(self.stages[name].module))
            name = self.stages[name].source
        return name, key_of(*digests)

    def of_module(self, module: nn.Module) -> str:
        if module not in self._digests:
            layers = [(type(x).__name__, _settings(x)) for x in module.modules()]
            self._digests[module] = key_of(layers, *map(digest_of, module.state_dict().values()))
        return self._digests[module]


class MapCache:
    """Maps that need not be exact are rounded to bfloat16, which halves the cache. They are rounded
    whether or not they are kept, so the cache never changes a result.
    """

    def __init__(self, host: ExtractorHost, store: FeatureStore | None = None) -> None:
        self.host, self.store = host, store or _stores.setdefault(host, FeatureStore.named())
        self.keys = StageKeys(host.extractor)

    @contextmanager
    def in_use(self, exact: bool = False) -> Iterator[None]:
        """Inside, the host's maps are kept. Those that are `exact` are just what it would give."""
        before, self.host.kept_maps = self.host.kept_maps, partial(self._maps, exact)
        try:
            yield
        finally:
            self.host.kept_maps = before

    def _maps(
        self, exact: bool, inputs: Mapping[str, Tensor], wanted: Collection[str], dtype: torch.dtype
    ) -> Maps:
        extractor, image = self.host.extractor, next(iter(inputs.values()))
        if len(image) > 1 or not extractor.is_frozen(wanted):
            return extractor.compute(inputs, wanted, dtype)
        stored, keys = dtype if exact else torch.bfloat16, {}
        if self.store.folder is not None:
            paths = {name: self.keys.path_to(name) for name in wanted}
            seen = {x: digest_of(inputs[x]) for x in {source for source, _ in paths.values()}}
            made = (made_by(image.device, dtype), stored)
            keys = {name: key_of(seen[x], layers, *made) for name, (x, layers) in paths.items()}
        with ThreadPoolExecutor(torch.get_num_threads()) as threads:  # checksums take the time
            kept = zip(keys, threads.map(self.store.get, keys.values()), strict=True)
            found = {name: own["map"] for name, own in kept if own}
        # From the image and never from a kept map, which may have been rounded.
        missing = [name for name in wanted if name not in found]
        for name, x in extractor.compute(inputs, missing, dtype).items():
            found[name] = x.movedim(1, -1).to(stored).contiguous()
            if keys:
                self.store.put(keys[name], {"map": found[name]})
        return {name: found[name].to(image.device).float().movedim(-1, 1) for name in wanted}


def made_by(device: torch.device, dtype: torch.dtype) -> str:
    """The code that runs the layers, and what may make it round in another way."""
    return f"{_CODE} {device.type} {dtype}"


def digest_of_code(*modules: ModuleType) -> str:
    """Of the source of modules and whole packages, which may change while the version does not."""
    files: list[Path] = []
    for module in modules:
        path = Path(str(module.__file__))
        files += sorted(path.parent.rglob("*.py")) if path.stem == "__init__" else [path]
    # An editor's hidden lock file may be a link to nowhere.
    return key_of(*(file.read_bytes() for file in files if not file.name.startswith(".")))


def key_of(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:KEY_LENGTH]


def digest_of(tensor: Tensor) -> str:
    values = tensor.movedim(1, -1) if tensor.ndim == 4 else tensor  # as images lie in memory
    flat = values.detach().cpu().contiguous().view(-1).view(torch.uint8)
    return key_of(xxhash.xxh3_128_hexdigest(flat.numpy().data), tuple(tensor.shape), tensor.dtype)


def _settings(layer: nn.Module) -> list[tuple[str, object]]:
    """Such as a convolution's dilation, or the scale of a resizing."""

    def is_plain(value: object) -> bool:
        listed = isinstance(value, list | tuple)
        return all(map(is_plain, value)) if listed else isinstance(value, _PLAIN)  # type: ignore[call-overload]

    own = sorted(vars(layer).items())
    return [(k, x) for k, x in own if k != "training" and not k.startswith("_") and is_plain(x)]


# Taken on import, so that it describes the code that runs, even if a file is edited meanwhile.
_CODE = key_of(__version__, digest_of_code(models), torch.__version__, timm.__version__)
