"""The transforms that a recipe can name, and the ranges from which they draw."""

import ast
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torchvision.transforms import v2

from qd4v_core.errors import InputError, did_you_mean
from qd4v_pretrain.augment import pixels

PUBLISHED = ("crop", "flip", "jitter", "grey", "blur")
RADAR = ("blur", "brightness", "grey", "contrast", "crop", "flip", "rotation", "scale")
DRAWS = 22  # as many uniform numbers as a crop needs for one image


@dataclass(frozen=True)
class Transform:
    """`apply` takes images (B, 3, S, S) and uniform numbers (B, DRAWS), its only randomness.

    It always applies, or it would measure half an invariance.
    """

    name: str
    kind: str
    apply: Callable[[Tensor, Tensor], Tensor]

    def move(self, maps: Tensor, draws: Tensor) -> Tensor:
        """Only the geometry, on maps of any channels and resolution."""
        return self.apply(maps, draws) if self.kind in ("position", "surround") else maps


def crop_boxes(draws: Tensor, low: float, high: float) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """As RandomResizedCrop: the first of ten tries that fits, or else the whole image."""
    area = _between(draws[:, :10], low, high)
    ratio = _between(draws[:, 10:20], math.log(3 / 4), math.log(4 / 3)).exp()
    sides = torch.stack([area * ratio, area / ratio]).sqrt()
    first = (sides <= 1).all(dim=0).int().argmax(dim=1)
    width, height = sides[:, torch.arange(len(draws), device=draws.device), first].clamp(max=1)
    return draws[:, 20] * (1 - width), draws[:, 21] * (1 - height), width, height


def _between(draws: Tensor, low: float, high: float) -> Tensor:
    return low + (high - low) * draws


def _ranged(change: Callable[[Tensor, Tensor], Tensor]) -> Callable[..., Tensor]:
    return lambda x, draws, low, high: change(x, _between(draws[:, 0], low, high))


def _crop(x: Tensor, draws: Tensor, low: float, high: float) -> Tensor:
    return pixels.crop(x, *crop_boxes(draws, low, high))


def _context(x: Tensor, draws: Tensor, low: float, high: float) -> Tensor:
    return pixels.keep_box(x, *crop_boxes(draws, low, high))


def _shift(x: Tensor, draws: Tensor, low: float, high: float) -> Tensor:
    return pixels.shift(x, *_between(draws[:, :2], low, high).T)


def _jitter(x: Tensor, draws: Tensor, *widths: float) -> Tensor:
    amounts = [c + w * (2 * u - 1) for c, w, u in zip((1, 1, 1, 0), widths, draws.T, strict=False)]
    return pixels.jitter(x, torch.stack(amounts, dim=1), draws[:, 4:8].argsort(dim=1))


def _blur(x: Tensor, draws: Tensor, low: float, high: float) -> Tensor:
    radius = min(math.ceil(3 * high), x.shape[-1] - 1)
    return pixels.blur(x, _between(draws[:, 0], low, high), radius)


@dataclass(frozen=True)
class _Entry:
    kind: str
    change: Callable[..., Tensor]
    defaults: tuple[float, ...] = ()
    limits: tuple[float, float] = (0, 100)


_CATALOGUE = {
    "crop": _Entry("position", _crop, (0.08, 1), (0.001, 1)),
    "flip": _Entry("position", lambda x, _: x.flip(-1)),
    "vflip": _Entry("position", lambda x, _: x.flip(-2)),
    "rotation": _Entry("position", _ranged(pixels.rotate), (-45, 45), (-360, 360)),
    "scale": _Entry("position", _ranged(pixels.zoom), (0.5, 1.5), (0.01, 100)),
    "shift": _Entry("position", _shift, (-0.25, 0.25), (-1, 1)),
    "context": _Entry("surround", _context, (0.15, 0.5), (0.001, 1)),
    "jitter": _Entry("colour", _jitter, (0.4, 0.4, 0.2, 0.1), (0, 1)),
    "grey": _Entry("colour", lambda x, _: pixels.grey(x)),
    "brightness": _Entry("colour", _ranged(pixels.brightness), (0.4, 1.6)),
    "contrast": _Entry("colour", _ranged(pixels.contrast), (0.4, 1.6)),
    "saturation": _Entry("colour", _ranged(pixels.saturation), (0, 2)),
    "hue": _Entry("colour", _ranged(pixels.hue), (-0.5, 0.5), (-1, 1)),
    "blur": _Entry("detail", _blur, (0.1, 2), (0.01, 100)),
}

KINDS = {name: entry.kind for name, entry in _CATALOGUE.items()}


def read_transforms(texts: Sequence[str]) -> list[Transform]:
    """Each is ``grey``, ``rotation(-10, 10)``, or torchvision's, as ``RandomInvert(p=1)``."""
    transforms = [_read(text) for text in texts]
    names = [transform.name for transform in transforms]
    if not names or len(set(names)) < len(names):
        raise InputError(f"The setting transforms is {list(texts)}. Name one or more, each once.")
    return transforms


def _read(text: str) -> Transform:
    def wrong(cause: str) -> InputError:
        return InputError(f"The setting transforms has '{text}', which {cause}")

    try:
        node: Any = ast.parse(text.strip(), mode="eval").body
        call: Any = node if isinstance(node, ast.Call) else ast.Call(node, [], [])
        name = call.func.id
        values = [ast.literal_eval(argument) for argument in call.args]
        keywords = {word.arg: ast.literal_eval(word.value) for word in call.keywords}
    except (SyntaxError, ValueError, TypeError, AttributeError, RecursionError):
        raise wrong(
            "is not a name with plain values, such as 'rotation(-10, 10)'. "
            "Inside [...] in YAML, put quotes around it."
        ) from None

    if name in _CATALOGUE:
        entry = _CATALOGUE[name]
        values = values or list(entry.defaults)
        least, most = entry.limits
        fits = all(isinstance(v, int | float) and least <= v <= most for v in values)
        if keywords or len(values) != len(entry.defaults) or not fits or _falls(values):
            wanted = f"numbers like {entry.defaults}, from {least} to {most}"
            raise wrong(f"must have {wanted if entry.defaults else 'no values'}.")
        return Transform(name, entry.kind, lambda x, draws: entry.change(x, draws, *values))

    maker = getattr(v2, name, None)
    if not (isinstance(maker, type) and issubclass(maker, v2.Transform)):
        raise wrong(
            f"is unknown.{did_you_mean(name, [*_CATALOGUE, *dir(v2)])} Name a class of "
            f"torchvision.transforms.v2, or one of {', '.join(_CATALOGUE)}."
        )
    try:
        apply = partial(_one_by_one, maker(*values, **keywords))
        probe = torch.linspace(0, 1, 3 * 65 * 65).view(1, 3, 65, 65)
        shape = apply(probe, torch.zeros(1, DRAWS)).shape
    except Exception as error:  # any of torchvision's classes, with any values
        raise wrong(f"fails on a float image: {error}") from None
    if shape != probe.shape:
        raise wrong("changes an image's shape. Use one that keeps it.")
    return Transform(name, "other", apply)


def _falls(values: Sequence[float]) -> bool:
    return len(values) == 2 and values[0] > values[1]


def _one_by_one(change: Callable[[Tensor], Tensor], images: Tensor, draws: Tensor) -> Tensor:
    changed = []
    with torch.random.fork_rng(devices=[]):
        for image, draw in zip(images.cpu(), draws[:, 0].tolist(), strict=True):
            torch.default_generator.manual_seed(int(draw * 2**31))
            changed.append(change(image.clone()))
    return torch.stack(changed).to(images)
