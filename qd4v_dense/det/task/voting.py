"""Runs every branch's mask and keypoint heads on objects that were found in held-out images."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence

import torch
from detectron2.config import CfgNode
from detectron2.evaluation import inference_context

from qd4v_core.data.decoding.images import read_image
from qd4v_core.models.bank import Bank
from qd4v_core.progress import progress
from qd4v_dense.boxes.fitting import MOST_IMAGES
from qd4v_dense.boxes.shape_votes import Vote, objects_found
from qd4v_dense.data.boxes.detections import Detections
from qd4v_dense.data.boxes.records import GroundTruth
from qd4v_dense.det.config import bands_of, tiling_of
from qd4v_dense.det.data.views import model_input
from qd4v_dense.det.rcnn import QDRCNN, Detected
from qd4v_dense.det.task.inference import working_size

_MOST_MAPS = 4000  # of each branch: one for each mask, or for each keypoint
_MOST_TILES = 8  # of an image


def with_votes(
    model: QDRCNN,
    cfg: CfgNode,
    truths: Sequence[GroundTruth],
    found: Sequence[Detected],
    bank: Bank,
) -> list[Detected]:
    """On a sample of the objects, of a size that keeps their probabilities in memory."""
    voted = list(found)
    if not found or len(model.detectors) == 1 or not model.detectors[0].shapes:
        return voted
    objects = max(1, _MOST_MAPS // max(1, len(cfg.QD4V.DATA.KEYPOINTS)))
    sample = range(0, len(found), math.ceil(len(found) / min(objects, MOST_IMAGES)))
    most = objects // len(sample)
    with inference_context(model):
        for index in progress(sample, "Comparing the branches"):
            votes = _votes_in(model, cfg, truths[index], found[index].fused, most, bank)
            voted[index] = found[index]._replace(votes=list(votes))
    return voted


def _votes_in(
    model: QDRCNN, cfg: CfgNode, truth: GroundTruth, found: Detections, most: int, bank: Bank
) -> Iterator[Vote]:
    """Each object is seen in the finest tile that holds it, and the fullest tiles are taken."""
    image = read_image(truth.image, bands_of(cfg))
    views = [((0, 0, *truth.size), working_size(cfg, truth.size))]
    if (tiling := tiling_of(cfg)).cuts(truth.size):
        views = [(tile.box, tile.seen_at) for tile in tiling.tiles(truth.size)]
    places, found = objects_found(found, truth)
    frames = torch.tensor([frame for frame, _ in views])[:, None]
    outside = torch.cat(
        [frames[..., :2] - found.boxes[:, :2], found.boxes[:, 2:] - frames[..., 2:]], 2
    )
    # How far each box passes each tile's edges. The first of the least is the finest tile.
    homes = outside.clamp(min=0).sum(dim=2).argmin(dim=0)
    for view, _ in Counter(homes.tolist()).most_common(_MOST_TILES):
        frame, seen_at = views[view]
        rows = (homes == view).nonzero()[:most, 0]
        most -= len(rows)
        own = found.select(rows).moved(-frame[0], -frame[1])
        entry = model_input(image.crop(frame), seen_at, cfg.INPUT.FORMAT)
        for kind, chances in model.each_chances(entry, own, bank.exact).items():
            labelled = truth.wanted_for(kind)
            for row, each in zip(rows.tolist(), chances.cpu().half(), strict=True):
                if labelled[places[row]]:
                    yield Vote(kind, truth, places[row], found.boxes[row], each)
        if not most:
            return
