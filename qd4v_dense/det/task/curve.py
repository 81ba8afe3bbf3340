"""A detector's learning curve. Training it again would take too long, so a linear probe on the
same frozen maps stands in: it must tell each class's boxes from other and misplaced ones.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from detectron2.structures import ImageList
from torch import Tensor
from torch.nn import functional as F
from torchvision.ops import box_iou, roi_align

from qd4v_core.data.roles import Splitter
from qd4v_core.progress import progress
from qd4v_core.reporting.learning_curves import as_curve
from qd4v_core.reporting.resampling import Resampler
from qd4v_dense.data.boxes.records import GroundTruth
from qd4v_dense.det.data.batches import Batches

_TURNS, _MOST_IMAGES = 4, 1000
_BOXES, _WIDTH = 4000, 768  # labelled boxes in all, and features of each
_MISPLACED = 3  # for each labelled box
_PENALTY = 0.1


@torch.no_grad()
def learning_curve(
    batches: Batches, truths: Sequence[GroundTruth], splitter: Splitter[GroundTruth]
) -> dict[str, Any] | None:
    """`truths` are the first of the images of the `batches`. Each quarter of their groups is
    scored in turn.
    """
    cfg, model = batches.cfg, batches.model
    if not model.backbone.frozen or len(truths) > _MOST_IMAGES:
        return None
    groups = splitter.groups_of(truths)
    numbers = {group: number for number, group in enumerate(dict.fromkeys(groups))}
    if len(numbers) < _TURNS:
        return None
    turns = torch.tensor([numbers[group] % _TURNS for group in groups])
    each = _examples(batches, len(truths))
    classes = len(cfg.QD4V.DATA.CLASSES)
    x, labels = (torch.cat(column) for column in zip(*each, strict=True))
    images = torch.arange(len(each)).repeat_interleave(torch.tensor([len(own) for own, _ in each]))
    if not len(x):
        return None
    x = F.pad((x - x.mean(dim=0)) / (x.std(dim=0, correction=0) + 1e-6), (0, 1), value=1)
    targets, points = F.one_hot(labels, classes + 1).float(), {}
    resampler = Resampler(groups)
    for step in (4, 2, 1):
        guesses, counts = torch.zeros_like(targets), []
        for turn in range(_TURNS):
            chosen = (turns != turn).nonzero()[::step, 0]
            rows, scored = torch.isin(images, chosen), turns[images] == turn
            gram = x[rows].T @ x[rows] + (1 + _PENALTY * rows.sum()) * torch.eye(x.shape[1])
            guesses[scored] = x[scored] @ torch.linalg.solve(gram, x[rows].T @ targets[rows])
            counts.append(len(chosen))
        scores = mean_precision(guesses[:, :-1], labels, images, resampler.times)
        points[round(float(np.mean(counts)))] = scores
    learner = "a linear probe that tells labelled boxes from misplaced ones on the same features"
    return as_curve(points, resampler, "The probe's AP", learner)


def mean_precision(
    guesses: Tensor, labels: Tensor, images: Tensor, times: np.ndarray
) -> np.ndarray:
    """The mean over classes of the average precision of `guesses` (boxes, classes), for each row
    of `times`, which says how often each image's boxes count.
    """
    totals, present = np.zeros(len(times)), np.zeros(len(times))
    for number in labels[labels < guesses.shape[1]].unique().tolist():
        order = guesses[:, number].argsort(descending=True)
        ranked, hits = images[order].numpy(), np.flatnonzero(labels[order].numpy() == number)
        # For each hit, how many of each image's boxes rank as high.
        ahead = np.zeros((len(hits) + 1, times.shape[1]))
        np.add.at(ahead, (hits.searchsorted(np.arange(len(ranked))), ranked), 1)
        boxes = times @ ahead[:-1].cumsum(axis=0).T
        weights = times[:, ranked[hits]]
        precision = weights.cumsum(axis=1) / np.maximum(boxes, 1)
        totals += (weights * precision).sum(axis=1) / np.maximum(weights.sum(axis=1), 1)
        present += weights.any(axis=1)
    return 100 * totals / np.where(present > 0, present, np.nan)


def _examples(batches: Batches, count: int) -> list[tuple[Tensor, Tensor]]:
    """For the first view of each image, its boxes' features and classes. The last class is none."""
    cfg, model = batches.cfg, batches.model
    generator = torch.Generator().manual_seed(0)
    branch = int(model.fusion.weights.argmax())
    reads = model.reads[branch]
    name, most = reads.get("res4", reads["res5"]), max(2, _BOXES // count)
    found, projection = [], None
    for entry in progress(batches.first_views(count), "Learning curve", count):
        size, labelled = entry["image"].shape[1:], entry["instances"]
        padded = [-(-side // model.size_divisor) * model.size_divisor for side in size]
        images = ImageList(model.pixel_mean.expand(1, 3, *padded), [tuple(size)])
        maps = model.maps_of(images, entry["maps"], [branch])[name].float().cpu()
        chosen = torch.randperm(len(labelled), generator=generator)[:most]
        right = labelled.gt_boxes.tensor[chosen]
        wrong = _misplaced(right, labelled.gt_boxes.tensor, generator)
        pooled = roi_align(maps, [torch.cat([right, wrong])], 2, maps.shape[3] / padded[1], 2, True)
        if projection is None:
            projection = torch.randn(4 * maps.shape[1], _WIDTH, generator=generator)
        none = torch.full((len(wrong),), len(cfg.QD4V.DATA.CLASSES))
        found.append(
            (pooled.flatten(1) @ projection, torch.cat([labelled.gt_classes[chosen], none]))
        )
    return found


def _misplaced(boxes: Tensor, labelled: Tensor, generator: torch.Generator) -> Tensor:
    """Moved by about their own size, and overlapping no labelled box as a detection must."""
    copies = boxes.repeat(_MISPLACED, 1)
    moves = torch.randn(len(copies), 2, generator=generator) * (copies[:, 2:] - copies[:, :2])
    moved = copies + 0.7 * moves.repeat(1, 2)
    return moved[(box_iou(moved, labelled) < 0.4).all(dim=1)]
