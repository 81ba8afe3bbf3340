"""What every detector says of held-out objects' masks or keypoints, and how a mixture scores."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torchvision.ops import roi_align

from qd4v_dense.boxes.keypoints import read_heatmaps, similarities
from qd4v_dense.boxes.matching import IOU_THRESHOLDS, box_ious
from qd4v_dense.boxes.weighting import Score
from qd4v_dense.data.boxes.detections import Detections
from qd4v_dense.data.boxes.records import GroundTruth


class Vote(NamedTuple):
    """On the object at `place` in `truth`, which was found in `box`. `chances` are each detector's
    probabilities over that box: (detectors, S, S) of a mask, or (detectors, K, S, S) of keypoints.
    """

    kind: str
    truth: GroundTruth
    place: int
    box: Tensor
    chances: Tensor


def objects_found(found: Detections, truth: GroundTruth) -> tuple[list[int], Detections]:
    """The places of the labelled objects that were found, and the surest detection of each."""
    if not len(found.scores):
        return [], found
    ious = box_ious(found.boxes.double().numpy(), truth.boxes, truth.crowd)
    hits = (ious >= IOU_THRESHOLDS[0]) & (found.classes.numpy()[:, None] == truth.classes)
    rows = (hits * found.scores.numpy()[:, None]).argmax(axis=0)
    places = np.flatnonzero(hits.any(axis=0) & truth.wanted)
    return places.tolist(), found.select(torch.from_numpy(rows[places]))


def score_of(votes: Sequence[Vote], sigmas: Sequence[float]) -> Score:
    """For votes of one kind: the fraction of AP's thresholds that an object's IoU or OKS passes,
    made continuous, and averaged over each class and then over the classes.
    """
    chances = torch.stack([vote.chances for vote in votes], dim=-1).float()
    classes = np.array([vote.truth.classes[vote.place] for vote in votes])
    importance = 1 / np.bincount(classes)[classes]
    covered = torch.stack([_covered(vote) for vote in votes]) if votes[0].kind == "mask" else None

    def score(weights: Tensor) -> float:
        mixed = torch.tensordot(weights.float(), chances, dims=1).movedim(-1, 0)
        if covered is None:
            similar = _keypoint_similarities(votes, mixed, sigmas)
        else:
            similar = _mask_ious(votes, mixed >= 0.5, covered)
        passed = np.interp(similar, (0.45, IOU_THRESHOLDS[-1]), (0, 100))
        return float(np.average(passed, weights=importance))

    return score


def _covered(vote: Vote) -> Tensor:
    """(S, S): how much of each part of the box the labelled mask covers."""
    assert vote.truth.masks is not None
    mask = vote.truth.masks[vote.place]
    patch = torch.from_numpy(np.pad(mask.patch(), 1)).float()
    box = vote.box - torch.tensor([mask.left - 1, mask.top - 1]).repeat(2)
    return roi_align(patch[None, None], [box[None]], vote.chances.shape[-1], aligned=True)[0, 0]


def _mask_ious(votes: Sequence[Vote], found: Tensor, covered: Tensor) -> np.ndarray:
    boxes = torch.stack([vote.box for vote in votes])
    box_areas = (boxes[:, 2:] - boxes[:, :2]).prod(dim=1)
    labelled = torch.tensor([(vote.truth.masks or ())[vote.place].area for vote in votes])
    shared = box_areas * (found * covered).mean(dim=(1, 2))
    own = box_areas * found.float().mean(dim=(1, 2))
    return (shared / (own + labelled - shared)).numpy()


def _keypoint_similarities(
    votes: Sequence[Vote], heatmaps: Tensor, sigmas: Sequence[float]
) -> np.ndarray:
    boxes = torch.stack([vote.box for vote in votes])
    found = read_heatmaps(heatmaps.contiguous(), boxes).double().numpy()
    each = []
    for points, (_, truth, place, *_) in zip(found, votes, strict=True):
        assert truth.keypoints is not None and truth.areas is not None
        labelled = (truth.keypoints[[place]], truth.boxes[[place]], truth.areas[[place]])
        each.append(similarities(points[None], *labelled, sigmas).item())
    return np.array(each)
