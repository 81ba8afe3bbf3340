"""Makes the fastest copy of a frozen stage on a CPU: converts it, checks it, and keeps it."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from qd4v_core.devices import has_avx512
from qd4v_core.models.accel.folding import folded_copy
from qd4v_core.models.accel.generated import generated_images
from qd4v_core.models.accel.int8 import Seen, calibrating, quantised_layers
from qd4v_core.models.accel.runtime import Converted, NotConverted, Program, convert
from qd4v_core.models.digests import digest_of_module, key_of, made_by
from qd4v_core.progress import log
from qd4v_core.storage.feature_store import FeatureStore

# The first is traced. The second differs in every axis, and is what int8 is calibrated on.
_SMALL, _LARGE = (1, 96, 160), (2, 224, 224)
_CALIBRATION_IMAGES = 4
# The error that a program may have against torch in float32, as a fraction of a location's norm.
_TOLERANCES = {torch.float32: 1e-3, torch.bfloat16: 0.05, torch.int8: 0.15}
_REFUSED = "refused"  # is kept in place of a program, so that later runs do not try again


class _Call(NamedTuple):
    inputs: tuple[Tensor, ...]
    output: Any


class _Trial(NamedTuple):
    """A module on each batch of generated images. `calls` and `seen` are by its heavy parts."""

    outputs: list[Any]
    calls: dict[str, list[_Call]]
    seen: dict[str, dict[str, Seen]]


def heavy_parts(module: nn.Module, name: str = "") -> Iterator[str]:
    """The submodules that are converted, each as one program.

    A module that computes places or sizes would lose them to rounding. It names its children that
    do not as `heavy`.
    """
    prefix = f"{name}." if name else ""
    if hasattr(module, "heavy"):
        own: Any = module.heavy
        yield from (prefix + child for child in own)
    elif any(hasattr(layer, "heavy") for layer in module.modules()):
        for child, layer in module.named_children():
            yield from heavy_parts(layer, prefix + child)
    elif any(isinstance(layer, nn.Conv2d | nn.Linear) for layer in module.modules()):
        yield name


class Converter:
    """For the modules of one network, each of which reads what the one before it gave.

    `normalise` makes the network's input from RGB in [0, 1].
    """

    def __init__(
        self, normalise: Callable[[Tensor], Tensor], dtype: torch.dtype, int8: bool = False
    ) -> None:
        self._normalise = normalise
        self._dtype = dtype
        self._int8 = int8
        self._store = FeatureStore.named()
        self._digests: dict[nn.Module, str] = {}
        self._trials: dict[tuple[nn.Module, ...], _Trial] = {}

    @torch.no_grad()
    @torch.autocast("cpu", enabled=False)
    def fastest(self, chain: Sequence[nn.Module]) -> nn.Module:
        """A copy of the chain's last module. Any part that fails its check stays in torch."""
        module = chain[-1]
        stand_ins: dict[nn.Module, nn.Module] = {}
        for name in heavy_parts(module):
            key = self._key(chain, name)
            program = self._store.get(key)
            converted = None
            if not program:
                program, converted = self._convert(chain, name)
                self._store.put(key, program)
            if _REFUSED not in program:
                stand_ins[module.get_submodule(name)] = converted or Converted(program, self._dtype)
        return folded_copy(module, self._dtype, stand_ins)

    def _key(self, chain: Sequence[nn.Module], name: str) -> str:
        for module in chain:
            if module not in self._digests:
                self._digests[module] = digest_of_module(module)
        how = (made_by(torch.device("cpu"), self._dtype), self._int8, has_avx512())
        return key_of("program", [self._digests[module] for module in chain], name, how)

    def _convert(self, chain: Sequence[nn.Module], name: str) -> tuple[Program, Converted | None]:
        trial = self._trial(tuple(chain))
        part = chain[-1].get_submodule(name)
        attempts: list[dict[nn.Module, nn.Module]] = [{}]
        if self._int8:
            attempts.insert(0, quantised_layers(part, trial.seen[name], self._is_first(chain)))
        for layers in attempts:
            try:
                return self._checked(part, layers, trial.calls[name])
            except NotConverted as error:
                log.debug(f"A {type(part).__name__} was not converted for OpenVINO: {error}.")
        return {_REFUSED: torch.ones(1)}, None

    def _is_first(self, chain: Sequence[nn.Module]) -> bool:
        earlier = (layer for module in chain[:-1] for layer in module.modules())
        return not any(isinstance(layer, nn.Linear) for layer in earlier)

    def _checked(
        self, part: nn.Module, int8_layers: dict[nn.Module, nn.Module], calls: Sequence[_Call]
    ) -> tuple[Program, Converted]:
        examples = [[x.to(self._dtype) for x in call.inputs] for call in calls]
        # Casts around each int8 layer would keep OpenVINO from fusing it with its neighbours.
        traced_as = torch.float32 if int8_layers else self._dtype
        program = convert(folded_copy(part, traced_as, int8_layers), examples)
        converted = Converted(program, self._dtype)
        for inputs, call in zip(examples, calls, strict=True):
            try:
                error = relative_error(converted(*inputs), call.output)
            except RuntimeError as failure:
                raise NotConverted(str(failure).strip().rpartition("\n")[2]) from failure
            if not error <= _TOLERANCES[torch.int8 if int8_layers else self._dtype]:
                raise NotConverted(f"its result differs from torch's by {error:.2%}")
        return program, converted

    def _trial(self, chain: tuple[nn.Module, ...]) -> _Trial:
        """On a copy, as other threads may be running the module itself."""
        if chain in self._trials:
            return self._trials[chain]
        inputs = self._trial(chain[:-1]).outputs if len(chain) > 1 else self._images()
        module = folded_copy(chain[-1])
        calls: dict[str, list[_Call]] = {name: [] for name in heavy_parts(module)}
        seen = {}
        with ExitStack() as stack:
            for name, own in calls.items():
                part = module.get_submodule(name)
                part.register_forward_hook(lambda _, *call, own=own: own.append(_Call(*call)))
                if self._int8:
                    seen[name] = stack.enter_context(calibrating(part))
            outputs = [module(x) for x in inputs]
        self._trials[chain] = _Trial(outputs, calls, seen)
        return self._trials[chain]

    def _images(self) -> list[Tensor]:
        large = (_CALIBRATION_IMAGES, *_LARGE[1:]) if self._int8 else _LARGE
        return [self._normalise(generated_images(*size)) for size in (_SMALL, large)]


def relative_error(found: Any, expected: Any) -> float:
    """The worst over a module's outputs. Of each it is the mean over locations, since a few huge
    tokens would hide the errors of all the others.
    """
    if isinstance(expected, tuple):
        return max(map(relative_error, found, expected))
    if found.shape != expected.shape:
        return torch.inf
    channels = 1 if expected.dim() == 4 else -1
    norms = expected.norm(dim=channels)
    errors = (found.float() - expected).norm(dim=channels) / (norms + 0.01 * norms.mean() + 1e-30)
    return float(errors.mean().nan_to_num(torch.inf))
