"""Finds the scale at which a segmenter sees images, and profiles them for its preset."""

import math
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from qd4v_core.errors import InputError
from qd4v_core.progress import log
from qd4v_dense.data.masks.files import IGNORE
from qd4v_dense.data.masks.labels import Labels
from qd4v_dense.data.masks.layouts import Pair
from qd4v_dense.data.sizing import Sizing, are_whole_scenes, have_one_size
from qd4v_dense.pixels.task.config_files import Config
from qd4v_dense.pixels.task.presets import Profile, on_edges, thinness
from qd4v_dense.pixels.views import SizeLimit

Sizes = Mapping[Path, tuple[int, int]]  # each image's width and height

_PROFILED, _MEASURED = 16, 32  # masks
_CHEAP_SIDE = 512  # whole scenes are not shrunk below this to match smaller ones
_UNEVEN = 1.5  # times the median area


def size_step(pipeline: Sequence[Any] | None) -> Any:
    """Its `QDLimitSize`, if it has one."""
    return next((step for step in pipeline or () if step["type"] == "QDLimitSize"), None)


def limit_in(pipeline: Sequence[Config]) -> SizeLimit | None:
    if (step := size_step(pipeline)) is None:
        return None
    return SizeLimit(step["max_side"], Sizing(**step["learnt"]) if step.get("learnt") else None)


def override(pipeline: Sequence[Any], whole_scenes: bool | None) -> list[Any]:
    """A stored run's steps, with the user's word on whether the images are whole scenes."""
    step = size_step(pipeline)
    if whole_scenes is None:
        return list(pipeline)
    if step is None or not step.get("learnt"):
        raise InputError(
            "This run does not record the size of its training images. Leave out --whole-scenes, "
            "or train again with one of the folder_ configs."
        )
    changed = {**step, "learnt": {**step["learnt"], "whole_scenes": whole_scenes}}
    return [changed if own is step else own for own in pipeline]


def profile_images(
    cfg: Config, pairs: Sequence[Pair], sizes: Sizes, labels: Labels, images: int
) -> Profile:
    """From the training `pairs`. `images` is the number that the run learns from."""
    sizing = _choose_sizing(cfg, pairs, sizes, labels)

    def factor(size: Sequence[int]) -> float:
        return sizing.factor(max(size)) if sizing else 1

    def masks() -> Iterator[np.ndarray]:
        for pair in pairs[:: max(1, len(pairs) // _PROFILED)]:
            step = max(1, round(1 / factor(sizes[pair.image])))
            yield labels.read(pair)[::step, ::step]

    seen = [np.multiply(sizes[x.image], factor(sizes[x.image])) for x in pairs]
    seen = sorted(seen, key=math.prod) or [np.ones(2)]
    usual, mean_area = seen[len(seen) // 2], np.prod(seen, axis=1).mean()
    if mean_area > _UNEVEN * usual.prod():  # a few large images take most of the time
        usual = usual * math.sqrt(mean_area / usual.prod())
    width, height = (max(1, round(float(side))) for side in usual)
    thin = thinness(masks() if cfg.get("preset") else (), len(labels.classes))
    return Profile(images, (height, width), thin, sizing)


def _choose_sizing(
    cfg: Config, pairs: Sequence[Pair], sizes: Sizes, labels: Labels
) -> Sizing | None:
    step = size_step(cfg["test_dataloader"]["dataset"].get("pipeline"))
    if step is None or not pairs:
        return None
    pairs = sorted(pairs, key=lambda pair: max(sizes[pair.image]))
    sides = [max(sizes[pair.image]) for pair in pairs]
    if (whole_scenes := cfg.get("whole_scenes")) is None:
        places = np.linspace(0, len(pairs) - 1, 0 if have_one_size(sides) else _MEASURED)
        masks = (labels.read(pairs[place]) for place in np.unique(places.round().astype(int)))
        whole_scenes = are_whole_scenes(sides, list(filter(None, map(_extent, masks))))
    usual = sides[len(sides) // 2]
    seen = max(usual, min(sides[-1], _CHEAP_SIDE)) if whole_scenes else usual
    sizing = Sizing(usual, min(seen, step["max_side"]), whole_scenes)
    _announce(sizing, sides, shrunk=seen > step["max_side"])
    return sizing


def _extent(mask: np.ndarray) -> tuple[int, float] | None:
    """A mask's longer side, and its labelled pixels for each one that lies on an edge."""
    edges = on_edges(mask).sum()
    return (max(mask.shape), float((mask != IGNORE).sum() / edges)) if edges else None


def _announce(sizing: Sizing, sides: Sequence[int], shrunk: bool) -> None:
    if sizing.whole_scenes:
        log.info(
            f"The training images, of {sides[0]} to {sides[-1]} pixels on the longer side, are "
            f"taken as whole scenes: every image is resized to {sizing.seen_side}. If they are "
            "crops at one scale, pass --no-whole-scenes."
        )
    else:
        log.info(
            f"The training images, of about {sizing.usual_side} pixels on the longer side, are "
            "taken to have one scale: a larger image shows more, and is predicted in tiles. If "
            "each shows a whole scene whatever its size, pass --whole-scenes."
        )
    if shrunk:
        log.info(
            f"An image of {sizing.usual_side} pixels is seen at {sizing.seen_side}, and scored at "
            "full size. --max-side overrides this."
        )
