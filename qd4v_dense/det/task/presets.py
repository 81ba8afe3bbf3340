"""Chooses members, sizes, anchors, views and a schedule from the data.

Nothing here is timed, so the same data gets the same choices on every device.
"""

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

import numpy as np
from detectron2.config import CfgNode

from qd4v_core.models.defaults import CONVNEXT, DINOV2, DINOV2_B, RESNET, SAM2
from qd4v_core.progress import log
from qd4v_dense.boxes.sam import NEEDS, can_run_sam
from qd4v_dense.data.boxes.records import GroundTruth
from qd4v_dense.det.config import sources_of, tiling_of
from qd4v_dense.det.refining import SOURCE
from qd4v_dense.det.task.scale import LARGER, SIDE, usual_size
from qd4v_dense.det.task.settings import Values

_PATCH_AREA, _FULL_SCALE = 14**2, 14 / 16  # at this scale a patch lies on each location of res4
_LEAST_PIXELS, _MOST_ENLARGED = 100_000, 2.0
_SMALL, _SMALL_MASK = 28, 36  # pixels: the side that three objects in four should reach
_TOO_SMALL = 12  # where they fall short of this, and the image has more to give, it is tiled
_MORE_FOR_MASKS = 1.3  # times the pixels
_JITTER = np.linspace(0.77, 1.17, 9)
_VIEWS, _MOST_VIEWS = 0.95, 12  # in all, for each iteration, and of one whole image
_MOST_ITERATIONS = 15  # for each whole image
_WITH_SHAPES = 0.7  # of the iterations, since masks and keypoints make each one slower
# With this share of a preset's effort or more, heads are still learning when they stop. The time of
# one convolutional member is then better spent on further iterations.
_PLENTY, _LONGER = 0.85, 1.25
_MOST_REFINED = 2.0  # times the detector's own input
_SHAPES = (0.5, 1.0, 2.0)


@dataclass(frozen=True)
class Effort:
    """The most `pixels` in a view and ViT `tokens` for it, the most `iterations`, and the pixels
    of the image that is `refined`. The ViT is `larger` where there are classes to tell apart, and
    is fused with at most so many `convolutional` members. Kept maps may take `gigabytes`.
    """

    larger: bool
    convolutional: int
    pixels: int
    tokens: int
    iterations: int
    refined: int
    gigabytes: float = 5.0


EFFORTS = {
    "fast": Effort(False, 0, 170_000, 650, 700, 200_000),
    "default": Effort(True, 1, 200_000, 800, 1200, 450_000),
    "best": Effort(True, 2, 300_000, 1200, 1500, 700_000, 9.0),
}


@dataclass(frozen=True)
class Profile:
    """Of the training images: their number, the usual one's width and height, the longest side of
    any, and each box's width and height as they would be in an image of the usual size.

    `upright` is false if keypoints show that the objects lie in all directions. The objects
    are `outlined` if the refiner alone will give them masks.
    """

    images: int
    size: tuple[int, int]
    longest: int
    boxes: np.ndarray
    kinds: Sequence[str] = ("box",)
    upright: bool = True
    classes: int = 1
    outlined: bool = False

    @classmethod
    def of(cls, truths: Sequence[GroundTruth]) -> "Profile":
        size = usual_size(truths)
        boxes = [
            (x.boxes[:, 2:] - x.boxes[:, :2])[~x.crowd] * (min(size) / min(x.size)) for x in truths
        ]
        longest, kinds = max(max(truth.size) for truth in truths), truths[0].kinds
        classes = len(np.unique(np.concatenate([truth.classes for truth in truths])))
        upright = _are_upright(truths)
        return cls(len(truths), size, longest, np.concatenate(boxes), kinds, upright, classes)

    @property
    def sides(self) -> np.ndarray:
        return np.sqrt(self.boxes.prod(axis=1))


def preset_values(cfg: CfgNode, given: Collection[str], truths: Sequence[GroundTruth]) -> Values:
    """For all but the `given` keys. Named backbones get no others beside them."""
    side = 0
    if "INPUT.MIN_SIZE_TEST" in given:
        side = cfg.INPUT.MIN_SIZE_TEST
    elif "INPUT.MIN_SIZE_TRAIN" in given:
        side = max(cfg.INPUT.MIN_SIZE_TRAIN)
    no_tiles = cfg.QD4V.TILES.WHOLE_SCENES or (SIDE in given and not cfg.QD4V.TILES.SIDE)
    profile = Profile.of(truths)
    if cfg.QD4V.REFINER.MASKS:  # which need as many pixels as learnt ones
        profile = replace(profile, outlined=True)
    chosen = choose(cfg.QD4V.PRESET, profile, side, may_tile=not no_tiles)
    taken = set(given)
    if sources_of(cfg) or cfg.QD4V.REFINER.MASKS:
        taken.add(SOURCE)
    elif SOURCE not in given and not can_run_sam():
        log.warning(f"SAM 2 needs {NEEDS}, so it will not refine the boxes.")
        taken.add(SOURCE)
    if sources_of(cfg):
        taken |= {"QD4V.BACKBONES", "QD4V.DETAIL"}
    return {key: value for key, value in chosen.items() if key not in taken}


def log_preset(cfg: CfgNode, truths: Sequence[GroundTruth]) -> None:
    seen = f"Images are seen at {cfg.INPUT.MIN_SIZE_TEST} pixels on the shorter side"
    tiling = tiling_of(cfg)
    if any(tiling.cuts(truth.size) for truth in truths):
        seen = f"The objects are small, so images are seen in tiles of {tiling.side} pixels"
    anchors = np.concatenate(cfg.MODEL.ANCHOR_GENERATOR.SIZES)
    turned = ", also rotated" if cfg.QD4V.ROTATE else ""
    log.info(
        f"{seen}, each in {cfg.QD4V.VIEWS or 'ever new'} views{turned}. The anchors are from "
        f"{anchors.min()} to {anchors.max()} pixels."
    )


def choose(preset: str, data: Profile, given_side: int = 0, may_tile: bool = True) -> Values:
    """Settings by their dotted keys. `given_side` is the shorter side at which the user wants whole
    images seen.
    """
    effort = EFFORTS[preset]
    area, small = math.prod(data.size), float(np.quantile(data.sides, 0.25))
    masks = "mask" in data.kinds or data.outlined
    most_pixels = effort.pixels * (_MORE_FOR_MASKS if masks else 1)
    wanted = min(_MOST_ENLARGED, (_SMALL_MASK if masks else _SMALL) / small)
    whole = math.sqrt(most_pixels / area)
    too_small = whole * small < _TOO_SMALL and 1.5 * whole < min(1, wanted)
    tiled = too_small and may_tile and not given_side
    if tiled:
        zoom = min(1, wanted)
        tile = round(math.sqrt(most_pixels) / zoom)
        short = long = _multiple(tile * zoom)
    else:
        zoom = min(whole, max(wanted, math.sqrt(_LEAST_PIXELS / area)))
        tile, short = max(data.size), given_side or _multiple(zoom * min(data.size))
        long = round(short * max(data.size) / min(data.size))
        zoom = short / min(data.size)
    pixels = short * long
    scale = min(_FULL_SCALE, round(math.sqrt(effort.tokens * _PATCH_AREA / pixels), 2))
    share = min(_share(len(data.boxes), 1000, 0.5), 1 if tiled else _share(data.images, 400, 0.7))
    iterations = effort.iterations * share
    iterations *= _WITH_SHAPES if len(data.kinds) > 1 else 1
    iterations = iterations if tiled else min(iterations, _MOST_ITERATIONS * data.images)
    iterations = max(100, int(round(iterations, -2)))
    views = int(_VIEWS * iterations / data.images)
    convolutional = effort.convolutional
    if convolutional and share >= _PLENTY:
        convolutional, iterations = convolutional - 1, round(_LONGER * iterations)
    refined = effort.refined * (2 if data.outlined else 1)
    larger = effort.larger and data.classes > 1
    vit = f"{DINOV2_B if larger else DINOV2}@{scale:g}"
    return {
        "QD4V.BACKBONES": (vit, *(CONVNEXT, RESNET)[2 - convolutional :]),
        "QD4V.DETAIL": "" if convolutional else RESNET,
        "QD4V.CONTEXT": True,
        "MODEL.FPN.OUT_CHANNELS": 128 if larger else 96,
        "MODEL.ROI_HEADS.IN_FEATURES": ["p2", "p3", "p4"] if masks else ["p3", "p4"],
        SOURCE: SAM2,
        "QD4V.REFINER.SCALE": min(_MOST_REFINED, round(math.sqrt(refined / pixels), 2)),
        "INPUT.MIN_SIZE_TRAIN": tuple(dict.fromkeys(round(x * short) for x in _JITTER)),
        "INPUT.MIN_SIZE_TEST": short,
        "INPUT.MAX_SIZE_TRAIN": _multiple(1.3 * long),
        "INPUT.MAX_SIZE_TEST": _multiple(1.3 * long),
        "QD4V.TILES.SIDE": tile,
        "QD4V.TILES.ZOOM": round(zoom, 3),
        "QD4V.TILES.ABOVE": round(1.25 * tile if tiled else LARGER * data.longest),
        **anchors_for(zoom * data.boxes),
        "QD4V.VIEWS": max(1, views if tiled else min(views, _MOST_VIEWS)),
        "QD4V.ROTATE": not data.upright,
        "QD4V.KEEP_GB": effort.gigabytes,
        "SOLVER.MAX_ITER": iterations,
    }


def anchors_for(boxes: np.ndarray) -> Values:
    """Two sizes for each of three levels, in equal steps across the boxes' (n, 2) own range."""
    sides, shapes = np.sqrt(boxes.prod(axis=1)), boxes[:, 1] / boxes[:, 0]
    least, most = np.quantile(sides, (0.05, 0.97))
    least = max(12, least)
    sizes = np.geomspace(least, max(most, 4 * least), 6).round().astype(int).reshape(3, 2)
    widest, tallest = np.quantile(shapes, (0.1, 0.9)).clip(0.2, 5).round(2).tolist()
    ratios = [min(widest, _SHAPES[0]), _SHAPES[1], max(tallest, _SHAPES[2])]
    return {
        "MODEL.ANCHOR_GENERATOR.SIZES": sizes.tolist(),
        "MODEL.ANCHOR_GENERATOR.ASPECT_RATIOS": [ratios],
    }


def _share(count: int, enough: int, least: float) -> float:
    """Of a preset's effort, for data that has fewer than `enough` of something."""
    return min(1.0, max(least, math.sqrt(count / enough)))


def _multiple(side: float) -> int:
    return 32 * max(1, round(side / 32))


def _are_upright(truths: Sequence[GroundTruth]) -> bool:
    """Whether some two keypoints of an object mostly point one way."""
    each = [x.keypoints for x in truths if x.keypoints is not None]
    points = np.concatenate(each)[:2000] if each else np.zeros((0, 0, 3))
    places = np.where(points[..., 2] > 0, points[..., 0] + 1j * points[..., 1], np.nan)
    lines = places[:, :, None] - places[:, None, :16]
    known = np.abs(lines) > 0
    counts = known.sum(axis=0)
    sums = np.where(known, np.exp(1j * np.angle(lines)), 0).sum(axis=0)
    often = counts >= 10
    return not often.any() or bool((np.abs(sums[often]) / counts[often]).max() > 0.5)
