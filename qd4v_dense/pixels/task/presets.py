"""Chooses members, scales and a schedule from the data's size and its labels.

Nothing here is timed, so the same data gets the same choices on every device.
"""

import math
import statistics
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np

from qd4v_core.models.defaults import CONVNEXT, DINOV2, RESNET
from qd4v_dense.data.masks.files import IGNORE
from qd4v_dense.data.sizing import Sizing

_PATCH_AREA = 14**2
_MOST_ENLARGED = 4
_THIN = 0.2  # of a class's pixels lie on its edge: a line 10 pixels wide has this fraction
_FEW_IMAGES, _MANY_IMAGES = 16, 300
# Costs are in seconds of two cores with bfloat16, here for one pixel. Only their ratios matter.
_CONVNEXT_COST, _RESNET_COST = 8.5e-7, 5e-7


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


def choose(preset: str, data: Profile) -> dict[str, Any]:
    """Settings by their dotted keys."""
    area, thin = math.prod(data.size), data.thin
    best = preset == "best"
    flip = preset != "fast" and (best or data.images <= _FEW_IMAGES)

    def at(name: str, pixels: float) -> str:
        scale = min(_MOST_ENLARGED, max(0.1, round(20 * math.sqrt(pixels / area)) / 20))
        return name if scale == 1 else f"{name}@{scale:g}"

    # Convolutional members see an image at its own size, unless that is small.
    plain, fine = max(area, min(4 * area, 120_000)), max(area, min(4 * area, 600_000))
    if preset == "fast":
        tokens, others = [min(700, max(256, area // _PATCH_AREA))], []
    elif best:
        tokens, others = [2200, 1000], [at(CONVNEXT, plain), at(RESNET, fine)]
    else:
        spare = _allowance(data) - _CONVNEXT_COST * plain
        # With many images their passes are nearly all of a run, and leave no room for overheads.
        others = [at(CONVNEXT if data.images <= _MANY_IMAGES else RESNET, plain)]
        most = 800 if thin else 1600
        tokens = [max([400, *(n for n in range(400, most + 1, 50) if _vit_cost(n) <= spare)])]
        spare -= _vit_cost(tokens[0])
        if not thin and spare >= _vit_cost(700):
            tokens.append(700)
    members = [*(at(DINOV2, count * _PATCH_AREA) for count in tokens), *others]
    steps = 1000 if thin else min(1000, 350 + 3 * data.images // 2)
    return {
        "model.backbone.source": list(dict.fromkeys(members)),
        "model.backbone.detail": RESNET,
        "model.backbone.context": not thin,
        "model.decode_head.stride": 1 if thin or area < 50_000 else 2,
        "train_cfg.steps": 300 if preset == "fast" else steps * (2 if best and thin else 1),
        "train_cfg.flip": flip,
    }


def _allowance(data: Profile) -> float:
    """For the backbones on one image: a multiple of what ResNet-18 at stride 16 takes, and a part
    of what any run spends on starting and on fitting.
    """
    return 3.4 * _RESNET_COST * math.prod(data.size) + 25 / _roughly(data.images)


def _roughly(images: int) -> int:
    """The power of two below, so that a few more images seldom change the members, whose features
    are in the cache.
    """
    return 1 << (images.bit_length() - 1)


def _vit_cost(tokens: int) -> float:
    return tokens * (1.4e-4 + 8.5e-8 * tokens)
