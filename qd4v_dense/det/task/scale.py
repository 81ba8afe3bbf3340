"""The scale at which a detector learns, and how an image of any size is then seen at it."""

import math
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np
from detectron2.config import CfgNode

from qd4v_core.data.parts import Parts
from qd4v_core.errors import InputError, require
from qd4v_core.progress import log
from qd4v_dense.data.boxes.records import GroundTruth
from qd4v_dense.data.sizing import are_whole_scenes
from qd4v_dense.det.config import tiling_of
from qd4v_dense.det.task.settings import Values, variant

LARGER = 1.5  # times the longest training image: from here on an image is cut into tiles
SIDE = "QD4V.TILES.SIDE"
WHOLE_SCENES = "QD4V.TILES.WHOLE_SCENES"
_ABOVE = "QD4V.TILES.ABOVE"
_ZOOM = "QD4V.TILES.ZOOM"
_ZOOMS = "QD4V.TILES.ZOOMS"
_LEAST_TILE = 64
_LARGEST = 800  # pixels on the shorter side, to which small boxes may raise a plain detector


def usual_size(truths: Sequence[GroundTruth]) -> tuple[int, int]:
    return sorted((truth.size for truth in truths), key=math.prod)[len(truths) // 2]


def usual_tiles(cfg: CfgNode, given: Collection[str], truths: Sequence[GroundTruth]) -> Values:
    """Where nothing has set their side: tiles like the usual training image, for larger images."""
    if SIDE in given or cfg.QD4V.TILES.SIDE:
        return {}
    usual = usual_size(truths)
    longest = max(max(truth.size) for truth in truths)
    chosen = {SIDE: max(usual), _ZOOM: _zoom(cfg, usual), _ABOVE: round(LARGER * longest)}
    return {key: value for key, value in chosen.items() if key not in given}


def learnt_scale(cfg: CfgNode, given: Collection[str], parts: Parts[GroundTruth]) -> Values:
    """Once sizes and tiles are settled. How the training images are seen does not change."""
    whole = [truth for truth in parts.fit if not tiling_of(cfg).cuts(truth.size)]
    zooms = [_zoom(cfg, truth.size) for truth in whole]
    values: Values = {}
    if len(whole) < len(parts.fit):
        zooms.append(cfg.QD4V.TILES.ZOOM)
    elif SIDE not in given and WHOLE_SCENES not in given:
        values[WHOLE_SCENES] = _are_whole_scenes(parts.fit + parts.held_out)
    return {**values, _ZOOMS: (min(zooms), max(zooms))}


def log_scale(cfg: CfgNode) -> None:
    tiles = cfg.QD4V.TILES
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


def at_scale(
    cfg: CfgNode, record: Mapping[str, Any], tile: int | None, whole_scenes: bool | None
) -> CfgNode:
    """A stored run's config, with the flags of ``predict`` or ``export``."""
    has_tiles = bool(cfg.QD4V.TILES.SIDE)
    if whole_scenes and tile:
        raise InputError("--whole-scenes resizes each image, and --tile cuts it. Leave out one.")
    if whole_scenes and record["fit"].get("in_tiles"):
        raise InputError(
            "This detector learnt from tiles, and has never seen a whole scene at once. Leave out "
            "--whole-scenes, and resize the images to the training images' size."
        )
    if whole_scenes is False and not (has_tiles or tile):
        raise InputError(
            "This run does not record the size of its training images. Leave out "
            "--no-whole-scenes, and pass their shorter side as --tile to `qd4v predict`."
        )
    values: Values = {}
    if whole_scenes is not None:
        values[WHOLE_SCENES] = bool(whole_scenes)
    if tile is not None:
        valid = type(tile) is int and (tile == 0 or tile >= _LEAST_TILE)
        require(valid, "--tile", tile, f"{_LEAST_TILE} or more, or 0 for no tiles")
        if tile and not has_tiles:  # the objects' size is unknown, so a tile is seen as an image
            values.update({_ZOOM: _zoom(cfg, (tile, tile)), _ZOOMS: ()})
        values.update({SIDE: tile, _ABOVE: 0, WHOLE_SCENES: False})
    return variant(cfg, values)


def _zoom(cfg: CfgNode, size: tuple[int, int]) -> float:
    """By which the ``INPUT`` sizes enlarge an image of this size."""
    return min(cfg.INPUT.MIN_SIZE_TEST / min(size), cfg.INPUT.MAX_SIZE_TEST / max(size))


def _sides(boxes: np.ndarray) -> np.ndarray:
    return np.sqrt((boxes[:, 2:] - boxes[:, :2]).prod(axis=1))


def _are_whole_scenes(truths: Sequence[GroundTruth]) -> bool:
    extents = [
        (max(truth.size), float(np.median(_sides(truth.boxes[~truth.crowd]))))
        for truth in truths
        if not truth.crowd.all()
    ]
    return are_whole_scenes([max(truth.size) for truth in truths], extents)


def sizes_for_boxes(cfg: CfgNode, truths: Sequence[GroundTruth]) -> Values:
    """The config's sizes, enlarged until three boxes in four reach its smallest anchor."""
    sizes = cfg.INPUT
    anchor = np.min(cfg.MODEL.ANCHOR_GENERATOR.SIZES)
    sides = np.concatenate([_sides(x.boxes) * _zoom(cfg, x.size) for x in truths])
    small = float(np.quantile(sides, 0.25))
    own = float(np.median([min(x.size) for x in truths]))
    wanted = min(sizes.MIN_SIZE_TEST * anchor / small, own, _LARGEST)
    factor = max(1, 32 * round(wanted / 32) / sizes.MIN_SIZE_TEST)
    seen_at = round(factor * sizes.MIN_SIZE_TEST)
    log.info(
        f"Images are seen at {seen_at} pixels on the shorter side, where a quarter of the boxes "
        f"are under {factor * small:.0f}. The four INPUT sizes override this."
    )
    if factor * small < anchor / 2 and own > seen_at:
        log.warning("Boxes that small are hard to find. With no config, train-det tiles them.")
    return {
        "INPUT.MIN_SIZE_TRAIN": tuple(round(factor * side) for side in sizes.MIN_SIZE_TRAIN),
        "INPUT.MIN_SIZE_TEST": seen_at,
        "INPUT.MAX_SIZE_TRAIN": round(factor * sizes.MAX_SIZE_TRAIN),
        "INPUT.MAX_SIZE_TEST": round(factor * sizes.MAX_SIZE_TEST),
    }
