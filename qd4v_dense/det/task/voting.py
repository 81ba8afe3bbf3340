"""Runs every branch's mask and keypoint heads on objects that were found in held-out images."""

from collections import Counter
from collections.abc import Iterator, Sequence

import torch
from detectron2.config import CfgNode
from detectron2.evaluation import inference_context

from qd4v_core.data.decoding.images import read_image
from qd4v_core.models.caching import MapCache
from qd4v_core.progress import progress
from qd4v_dense.boxes.fitting import MOST_IMAGES
from qd4v_dense.boxes.shape_votes import Vote, objects_found
from qd4v_dense.data.boxes.detections import Detections
from qd4v_dense.data.boxes.records import GroundTruth
from qd4v_dense.det.config import bands_of, tiling_of
from qd4v_dense.det.data.views import model_input
from qd4v_dense.det.rcnn import QDRCNN
from qd4v_dense.det.task.inference import Detected, detect_all, working_size

_MOST_MAPS = 4000  # of each branch: one for each mask, or for each keypoint
_MOST_TILES = 8  # of an image


def detect_for_fitting(model: QDRCNN, cfg: CfgNode, truths: Sequence[GroundTruth]) -> Detected:
    """All that the fusion is fitted on. Any earlier fit is forgotten, and so plays no part."""
    model.fusion.reset()
    found = detect_all(model, cfg, [truth.image for truth in truths], False)
    return found._replace(votes=collect_votes(model, cfg, truths, found.fused))


def collect_votes(
    model: QDRCNN, cfg: CfgNode, truths: Sequence[GroundTruth], fused: Sequence[Detections]
) -> list[Vote]:
    """On a sample of the objects, of a size that keeps their probabilities in memory."""
    if len(model.detectors) == 1 or not model.detectors[0].shapes:
        return []
    objects = max(1, _MOST_MAPS // max(1, len(cfg.QD4V.DATA.KEYPOINTS)))
    pairs = list(zip(truths, fused, strict=True))
    pairs = pairs[:: -(-len(pairs) // min(objects, MOST_IMAGES))]
    votes: list[Vote] = []
    with inference_context(model), MapCache(model.backbone).in_use(exact=True):
        for truth, found in progress(pairs, "Comparing the branches"):
            votes += _votes_in(model, cfg, truth, found, objects // len(pairs))
    return votes


def _votes_in(
    model: QDRCNN, cfg: CfgNode, truth: GroundTruth, found: Detections, most: int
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
        for kind, chances in model.each_chances(entry, own).items():
            labelled = truth.wanted_for(kind)
            for row, each in zip(rows.tolist(), chances.cpu().half(), strict=True):
                if labelled[places[row]]:
                    yield Vote(kind, truth, places[row], found.boxes[row], each)
        if not most:
            return
