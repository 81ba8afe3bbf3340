"""Fuses several detectors' boxes: calibrated scores, weights, and weighted boxes fusion.

That is the method of Solovyev et al. (2021). Boxes are taken in order of weighted score, and each
joins the cluster of its class whose mean box so far it overlaps most, or starts a new one.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torchvision.ops import box_iou

from qd4v_dense.data.boxes.detections import Detections

SHAPES = ("mask", "keypoint")


class BoxFusion(nn.Module):
    """Until it is fitted, the weights are equal and the scores are left as they are.

    It also holds the weights with which the detectors' masks and keypoints are averaged.
    """

    weights: Tensor
    mask_weights: Tensor  # all zero, to take the boxes' weights
    keypoint_weights: Tensor
    calibration: Tensor  # for each detector, the slope and the shift of its scores' logits
    class_calibration: Tensor  # the same for each class's fused scores, or one row for all
    overlap: Tensor  # the IoU threshold, under the name that runs store

    def __init__(
        self, count: int, iou_threshold: float = 0.55, most: int = 100, classes: int = 1
    ) -> None:
        super().__init__()
        self.most = most
        for name in ("weights", "mask_weights", "keypoint_weights"):
            self.register_buffer(name, torch.empty(count))
        self.register_buffer("calibration", torch.empty(count, 2))
        self.register_buffer("class_calibration", torch.empty(classes, 2))
        self.register_buffer("overlap", torch.tensor(iou_threshold, dtype=torch.float64))
        self.reset()

    def reset(self) -> None:
        self.weights.fill_(1 / len(self.weights))
        self.mask_weights.zero_()
        self.keypoint_weights.zero_()
        for calibration in (self.calibration, self.class_calibration):
            calibration.copy_(torch.tensor([1.0, 0.0]))

    def weights_for(self, kind: str) -> Tensor:
        """Of ``box``, ``mask`` or ``keypoint``, with a sum of 1."""
        own = self.get_buffer(f"{kind}_weights") if kind in SHAPES else self.weights
        weights = own if own.any() else self.weights
        return weights / weights.sum()

    def calibrated(self, outputs: Sequence[Detections]) -> list[Detections]:
        return [
            found._replace(scores=torch.sigmoid(slope * logits_of(found.scores) + shift))
            for found, (slope, shift) in zip(outputs, self.calibration, strict=True)
        ]

    def clustered(self, outputs: Sequence[Detections]) -> Detections:
        """A score is still a sum of votes."""
        return fuse_boxes(self.calibrated(outputs), self.weights, self.overlap)[0]

    def as_probabilities(self, fused: Detections) -> Detections:
        """Each class's boxes keep their order."""
        rows = fused.classes.clamp(max=len(self.class_calibration) - 1)
        slopes, shifts = self.class_calibration[rows].unbind(dim=1)
        scores = torch.sigmoid(slopes * logits_of(fused.scores) + shifts)
        return fused._replace(scores=scores.float())

    def forward(self, outputs: Sequence[Detections]) -> Detections:
        best = self.clustered(outputs).ranked().select(slice(self.most))
        return self.as_probabilities(best).ranked()


class Clusters(NamedTuple):
    """Sums over each detector's boxes in each cluster: of `corners` times scores (detectors,
    clusters, 4), of `scores`, and of the `counts` of boxes.
    """

    corners: Tensor
    scores: Tensor
    counts: Tensor
    classes: Tensor

    def fused(self, weights: Tensor) -> Detections:
        """The weights have a sum of 1. A cluster that gets no vote has a score of 0."""
        voting = (weights > 0).double()
        votes = weights @ self.scores
        boxes = torch.tensordot(weights, self.corners, dims=1) / votes[:, None]
        # A cluster with more boxes than there are detectors gains nothing by them.
        scores = votes * (voting.sum() / (voting @ self.counts)).clamp(max=1)
        return Detections(boxes.float(), scores.clamp(max=1).float(), self.classes)


def logits_of(scores: Tensor) -> Tensor:
    return torch.logit(scores.double(), eps=1e-9)


def fuse_boxes(
    outputs: Sequence[Detections], weights: Tensor, iou_threshold: Tensor | float
) -> tuple[Detections, Clusters]:
    """The fused boxes, and the clusters that they are the weighted means of."""
    corners, scores, classes = Detections.join([Detections(*x[:3]) for x in outputs])[:3]
    owners = torch.cat([torch.full_like(x.classes, i) for i, x in enumerate(outputs)])
    weights = weights.double() / weights.double().sum()
    votes = scores * weights[owners]
    order = torch.argsort(votes, descending=True, stable=True)
    order = order[votes[order] > 0]
    corners, scores, votes = corners[order].double(), scores[order].double(), votes[order]

    firsts = _first_of_cluster(corners, votes, classes[order], iou_threshold)
    firsts, cluster = firsts.unique(return_inverse=True)
    inside = nn.functional.one_hot(cluster, max(1, len(firsts)))[:, : len(firsts)].double()
    owned = nn.functional.one_hot(owners[order], len(outputs)).double()
    terms = torch.column_stack([scores[:, None] * corners, scores, torch.ones_like(scores)])
    sums = inside.T @ (owned[:, :, None] * terms[:, None]).flatten(1)
    sums = sums.view(len(firsts), len(outputs), 6).transpose(0, 1)
    clusters = Clusters(sums[..., :4], sums[..., 4], sums[..., 5], classes[order][firsts])
    return clusters.fused(weights), clusters


def _first_of_cluster(
    corners: Tensor, votes: Tensor, classes: Tensor, iou_threshold: Tensor | float
) -> Tensor:
    """For each of n ranked boxes, the first box of its cluster.

    All boxes choose at once, from the clusters that the last round's choices imply, until none
    changes. A box's choice depends only on earlier ones', so this ends with the choices that taking
    them one by one would give: within n rounds, and in practice a handful.
    """
    firsts = place = torch.arange(len(votes), device=votes.device)
    earlier = place[:, None] < place
    allowed = earlier & (classes[:, None] == classes)
    weighted = votes[:, None] * torch.cat([corners, torch.ones_like(corners[:, :1])], dim=1)
    for _ in range(len(votes)):
        together = firsts[:, None] == firsts
        sums = (together & ~earlier).double() @ weighted
        # Row i is its cluster just after box i joined, and holds until the next one does.
        following = torch.where(together & earlier, place, len(place)).amin(dim=1)
        current = allowed & (place <= following[:, None])
        best, row = (box_iou(sums[:, :4] / sums[:, 4:], corners).nan_to_num() * current).max(dim=0)
        chosen = torch.where(best > iou_threshold, row, place)
        for _ in range(len(votes).bit_length()):
            chosen = chosen[chosen]
        if torch.equal(chosen, firsts):
            break
        firsts = chosen
    return firsts
