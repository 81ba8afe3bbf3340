"""Chooses members, scales and a schedule from the data's size and its labels.

Nothing here is timed, so the same data gets the same choices on every device.
"""

import math
import statistics
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np

from qd4v_core.models.defaults import CONVNEXT, DINOV2, DINOV2_B, DINOV2_L, FAMILIES, RESNET, SAM2
from qd4v_dense.data.masks.files import IGNORE
from qd4v_dense.data.sizing import Sizing

_PATCH_AREA = 14**2
_MOST_ENLARGED = 4
_THIN = 0.2  # of a class's pixels lie on its edge: a line 10 pixels wide has this fraction
_FEW_IMAGES = 16
_MANY_IMAGES = 128  # from here the ViT's passes are nearly all of a run


@dataclass(frozen=True)
class Profile:
    """Of the images that are learnt from: their number, their usual size as the network is given
    them, and the fraction of a class's pixels that lie on its edge, as a median over the classes
    other than the commonest. `sizing` is how they are resized, if the config leaves that open.
    """

    images: int
    size: tuple[int, int]
    thinness: float
    sizing: Sizing | None = None

    @property
    def thin(self) -> bool:
        return self.thinness > _THIN


def on_edges(mask: np.ndarray) -> np.ndarray:
    """Whether each pixel touches one of another class."""
    edge = np.zeros(mask.shape, bool)
    for own, marks in ((mask, edge), (mask.T, edge.T)):
        differs = (own[1:] != own[:-1]) & (own[1:] != IGNORE) & (own[:-1] != IGNORE)
        marks[1:] |= differs
        marks[:-1] |= differs
    return edge


def thinness(masks: Iterable[np.ndarray], num_classes: int) -> float:
    pixels, edges = np.zeros(IGNORE + 1), np.zeros(IGNORE + 1)
    for mask in masks:
        pixels += np.bincount(mask.ravel(), minlength=IGNORE + 1)
        edges += np.bincount(mask[on_edges(mask)], minlength=IGNORE + 1)
    others = [i for i in np.argsort(pixels[:num_classes])[:-1] if pixels[i]]
    return float(statistics.median(edges[others] / pixels[others])) if others else 0.0


def choose(
    preset: str, data: Profile, named: bool = False, decoders: bool = True
) -> dict[str, Any]:
    """Settings by their dotted keys. Backbones that are `named` get no others beside them."""
    stride = 1 if data.thin or math.prod(data.size) < 50_000 else 2
    steps = 1000 if data.thin else min(1000, 350 + 3 * data.images // 2)
    decoder_steps = 900 if data.thin else min(2000, 450 + 4 * data.images)
    if preset == "fast":
        steps, decoder_steps = 300, 400 if data.thin else min(1100, 300 + 2 * data.images)
    elif preset == "best":
        decoder_steps = 8 * decoder_steps // 5
    chosen: dict[str, Any] = {
        "model.decode_head.stride": stride,
        "train_cfg.steps": 2 * steps // 5 if data.thin and decoders else steps,
        "train_cfg.memory_gb": 10.0 if preset == "best" and not (named or data.thin) else 5.5,
    }
    few = preset != "fast" and data.images <= _FEW_IMAGES
    if few and not data.thin:  # thin structures gain nothing by other views than the mirrored one
        chosen |= {f"train_cfg.{name}": "auto" for name in FAMILIES}
    else:
        more_time = preset == "best" and data.thin and data.images < _MANY_IMAGES
        chosen["train_cfg.flip"] = few or more_time
    if decoders:
        chosen["model.second_head.stride"] = stride
        chosen["train_cfg.decoder_steps"] = decoder_steps
    if not named:
        chosen["model.backbone.source"], chosen["model.backbone.twice"] = _members(preset, data)
        chosen["model.backbone.detail"] = RESNET
        chosen["model.backbone.context"] = not data.thin
    return chosen


def _members(preset: str, data: Profile) -> tuple[list[str], Any]:
    """The sources, and which of them get a decoder beside their pixel head."""
    area = math.prod(data.size)

    def at(name: str, pixels: float) -> str:
        scale = min(_MOST_ENLARGED, max(0.1, round(20 * math.sqrt(pixels / area)) / 20))
        return name if scale == 1 else f"{name}@{scale:g}"

    def vit(name: str, tokens: float) -> str:
        return at(name, tokens * _PATCH_AREA)

    def convolutional(name: str, least: int) -> str:
        """It sees an image at its own size, unless that is small."""
        return at(name, max(area, min(4 * area, least)))

    if preset == "fast":
        return [vit(DINOV2, min(600, max(256, area // 324)))], "baseline"
    convnext = [convolutional(CONVNEXT, 120_000)] if data.images < _MANY_IMAGES else []
    # A larger ViT recognises more, but finds a thin structure no better.
    if data.thin and preset == "best":
        return [vit(DINOV2, 1280), *convnext, convolutional(SAM2, 350_000)], "all"
    if data.thin:
        return [vit(DINOV2, 800), *convnext], "all" if convnext else "baseline"
    tokens = min(1200, max(600, area // 256))
    if preset == "best":
        vits = [vit(DINOV2_B, max(900, tokens)), vit(DINOV2_L, 0.75 * tokens)]
        return [*vits, *convnext], ["baseline", 0]
    return [vit(DINOV2_B, tokens), *convnext], "baseline"
