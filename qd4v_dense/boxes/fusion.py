"""Fuses several detectors' boxes: calibrated scores, weights, and weighted boxes fusion.

That is the method of Solovyev et al. (2021). Boxes are taken in order of weighted score, and each
joins the cluster of its class whose mean box so far it overlaps most, or starts a new one.
"""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torchvision.ops import box_iou

from qd4v_dense.data.boxes.detections import Detections


class BoxFusion(nn.Module):
    """Until it is fitted, the weights are equal and the scores are left as they are."""

    weights: Tensor
    calibration: Tensor
    overlap: Tensor  # the IoU threshold, under the name that runs store

    def __init__(self, count: int, iou_threshold: float = 0.55, most: int = 100) -> None:
        super().__init__()
        self.most = most
        self.register_buffer("weights", torch.full((count,), 1 / count))
        # For each detector, the slope and the shift of its scores' logits.
        self.register_buffer("calibration", torch.tensor([[1.0, 0.0]]).repeat(count, 1))
        self.register_buffer("overlap", torch.tensor(iou_threshold, dtype=torch.float64))

    def calibrated(self, outputs: Sequence[Detections]) -> list[Detections]:
        return [
            found._replace(scores=torch.sigmoid(slope * logits_of(found.scores) + shift))
            for found, (slope, shift) in zip(outputs, self.calibration, strict=True)
        ]

    def forward(self, outputs: Sequence[Detections]) -> Detections:
        fused, _ = fuse_boxes(self.calibrated(outputs), self.weights, self.overlap)
        return fused.ranked().select(slice(self.most))


def logits_of(scores: Tensor) -> Tensor:
    return torch.logit(scores.double(), eps=1e-9)


def fuse_boxes(
    outputs: Sequence[Detections], weights: Tensor, iou_threshold: Tensor | float
) -> tuple[Detections, Tensor]:
    """The clusters, and each detector's unweighted part (detectors, clusters) of their scores."""
    corners, scores, classes = Detections.join([Detections(*x[:3]) for x in outputs])[:3]
    owners = torch.cat([torch.full_like(x.classes, i) for i, x in enumerate(outputs)])
    weights = weights.double() / weights.double().sum()
    votes = scores * weights[owners]
    order = torch.argsort(votes, descending=True, stable=True)
    order = order[votes[order] > 0]
    corners, scores, votes = corners[order].double(), scores[order].double(), votes[order]

    firsts = _first_of_cluster(corners, votes, classes[order], iou_threshold)
    firsts, cluster, sizes = firsts.unique(return_inverse=True, return_counts=True)
    inside = nn.functional.one_hot(cluster, max(1, len(firsts)))[:, : len(firsts)].double()
    means = inside.T @ (votes[:, None] * corners) / (inside.T @ votes)[:, None]
    contributions = nn.functional.one_hot(owners[order], len(outputs)).T * scores @ inside
    # A cluster with more boxes than there are detectors gains nothing by them.
    contributions = contributions * ((weights > 0).sum() / sizes.double()).clamp(max=1)
    fused = (weights @ contributions).clamp(max=1)
    return Detections(means.float(), fused.float(), classes[order][firsts]), contributions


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
