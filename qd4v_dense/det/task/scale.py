"""Settles how an image of any size is seen at the scale that the detector learnt."""

import math
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np
from detectron2.config import CfgNode

from qd4v_core.data.roles import Parts
from qd4v_core.errors import InputError, require
from qd4v_core.progress import log
from qd4v_dense.data.boxes.records import GroundTruth
from qd4v_dense.data.sizing import are_whole_scenes
from qd4v_dense.det.config import tiling_of

LARGER = 1.5  # times the longest training image: from here on an image is cut into tiles
SIDE, WHOLE_SCENES = "QD4V.TILES.SIDE", "QD4V.TILES.WHOLE_SCENES"
_LEAST_TILE = 64


def usual_size(truths: Sequence[GroundTruth]) -> tuple[int, int]:
    return sorted((truth.size for truth in truths), key=math.prod)[len(truths) // 2]


def fit_scale(cfg: CfgNode, given: Collection[str], parts: Parts[GroundTruth]) -> None:
    """Once the ``INPUT`` sizes are settled. How the training images are seen does not change."""
    tiles, truths = cfg.QD4V.TILES, parts.fit
    usual = usual_size(truths)
    if SIDE not in given and not tiles.SIDE:
        longest = max(max(truth.size) for truth in truths)
        chosen = {"SIDE": max(usual), "ZOOM": _zoom(cfg, usual), "ABOVE": round(LARGER * longest)}
        tiles.update({key: x for key, x in chosen.items() if f"QD4V.TILES.{key}" not in given})
    whole = [truth for truth in truths if not tiling_of(cfg).cuts(truth.size)]
    if len(whole) == len(truths) and SIDE not in given and WHOLE_SCENES not in given:
        tiles.WHOLE_SCENES = _are_whole_scenes(parts.fit + parts.held_out)
    zooms = [_zoom(cfg, truth.size) for truth in whole]
    if len(whole) < len(truths):
        zooms.append(tiles.ZOOM)
    tiles.ZOOMS = (min(zooms), max(zooms))

    if tiles.WHOLE_SCENES:
        log.info(
            "The training images are taken as whole scenes, so an image of any size will be "
            "resized as they are. If they are crops at one scale, pass --no-whole-scenes."
        )
    elif tiles.SIDE:
        log.info(
            "Objects will be looked for at the training images' scale, so an image that is longer "
            f"than {max(tiles.SIDE, tiles.ABOVE)} pixels will be cut into tiles."
        )


def override_scale(
    cfg: CfgNode, record: Mapping[str, Any], tile: int | None, whole_scenes: bool | None
) -> None:
    """Changes a stored run's `cfg` by the flags of ``predict`` or ``export``."""
    tiles = cfg.QD4V.TILES
    if whole_scenes and tile:
        raise InputError("--whole-scenes resizes each image, and --tile cuts it. Leave out one.")
    if whole_scenes and record["fit"].get("in_tiles"):
        raise InputError(
            "This detector learnt from tiles, and has never seen a whole scene at once. Leave out "
            "--whole-scenes, and resize the images to the training images' size."
        )
    if whole_scenes is False and not (tiles.SIDE or tile):
        raise InputError(
            "This run does not record the size of its training images. Leave out "
            "--no-whole-scenes, and pass their shorter side as --tile to `qd4v predict`."
        )
    if whole_scenes is not None:
        tiles.WHOLE_SCENES = whole_scenes
    if tile is not None:
        valid = type(tile) is int and (tile == 0 or tile >= _LEAST_TILE)
        require(valid, "--tile", tile, f"{_LEAST_TILE} or more, or 0 for no tiles")
        if tile and not tiles.SIDE:  # the objects' size is unknown, so a tile is seen as an image
            tiles.ZOOM, tiles.ZOOMS = _zoom(cfg, (tile, tile)), ()
        tiles.update(SIDE=tile, ABOVE=0, WHOLE_SCENES=False)


def _zoom(cfg: CfgNode, size: tuple[int, int]) -> float:
    """By which the ``INPUT`` sizes enlarge an image of this size."""
    return min(cfg.INPUT.MIN_SIZE_TEST / min(size), cfg.INPUT.MAX_SIZE_TEST / max(size))


def _are_whole_scenes(truths: Sequence[GroundTruth]) -> bool:
    extents = []
    for truth in truths:
        boxes = truth.boxes[~truth.crowd]
        if len(boxes):
            sides = np.sqrt((boxes[:, 2:] - boxes[:, :2]).prod(axis=1))
            extents.append((max(truth.size), float(np.median(sides))))
    return are_whole_scenes([max(truth.size) for truth in truths], extents)
