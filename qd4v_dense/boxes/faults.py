"""Finds boxes that look wrong, from predictions that were made without them.

An image is doubted if sure predictions have no labels, if labels have no predictions, or if its
labels would fit much better once they were moved, resized or renamed. The last tells wrong labels
from a hard image, on which no such change helps.
"""

from collections.abc import Iterator, Sequence
from itertools import product
from typing import NamedTuple

import numpy as np
import torch
from scipy.special import logit
from sklearn.linear_model import LogisticRegression
from torch import Tensor
from torchvision.ops import box_iou, nms

from qd4v_core.pipeline.ranking import Finding, combined
from qd4v_core.progress import progress
from qd4v_dense.boxes.matching import box_ious
from qd4v_dense.data.boxes.detections import Detections
from qd4v_dense.data.boxes.records import GroundTruth

SHOWN = 0.3  # the score from which a prediction is drawn
_LEAST_SCORE, _MOST_BOXES = 0.05, 300
_IOU_RANGE = (0.3, 0.8)  # over which a box goes from no fit to a whole one
_FACTORS = (0.55, 0.67, 0.8, 1.25, 1.5, 1.8)
_LEAST_SPREADS, _PRECEDENCE = (0.3, 0.8, 0.04, 0.04, 0.08), (0, 0, 12, 12, 6)
_SUREST, _KEPT = 0.98, (0.8, 0.5)
_POWER, _PRIOR = 0.75, 0.5


class Faults(NamedTuple):
    """With the `labelled` and the `predicted` boxes (n, 4) that nothing bears out."""

    finding: Finding
    labelled: np.ndarray
    predicted: np.ndarray


class _Image:
    """Its labels that are to be found, and its predictions less those that others excuse."""

    def __init__(self, found: Detections, truth: GroundTruth) -> None:
        found = found.ranked().select(slice(_MOST_BOXES))
        boxes, scores, classes = (x.numpy() for x in found[:3])
        excused = box_ious(boxes, truth.boxes[~truth.wanted], truth.crowd[~truth.wanted])
        kept = (scores >= _LEAST_SCORE) & ~(excused > 0.5).any(axis=1)
        self.found, self.scores, self.classes = boxes[kept], scores[kept], classes[kept]
        self.boxes, self.labels = truth.boxes[truth.wanted], truth.classes[truth.wanted]
        self.size, self.alike = np.array(truth.size), self.classes[:, None] == self.labels
        self.fits = self.fit(self.boxes)
        self.borne = (self.fits * self.alike).max(axis=1, initial=0)
        # Several predictions of one object are one piece of evidence.
        self.single = nms(*map(torch.from_numpy, (self.found, self.scores)), 0.4).numpy()
        self.labelled, self.supported = self.fits.any(axis=1), self.fits.any(axis=0)

    def figures(self, boxes: np.ndarray, classes: np.ndarray, count: int) -> np.ndarray:
        areas = (boxes[:, 2:] - boxes[:, :2]).prod(axis=1) / self.size.prod()
        return np.c_[np.log(areas + 1e-6) / 2, np.eye(count)[classes]]

    def fit(self, boxes: np.ndarray) -> np.ndarray:
        """(predictions, labels), from 0 to 1, whatever their classes."""
        ious, (low, high) = box_ious(self.found, boxes, np.zeros(len(boxes), bool)), _IOU_RANGE
        return ((ious - low) / (high - low)).clip(0, 1)


def find_faults(
    found: Sequence[Detections], truths: Sequence[GroundTruth], names: Sequence[str]
) -> list[Faults]:
    images = [_Image(*pair) for pair in zip(found, truths, strict=True)]
    count = len(names)
    of_found = [
        np.c_[logit(x.scores.clip(max=0.999)), x.figures(x.found, x.classes, count)] for x in images
    ]
    of_labels = [x.figures(x.boxes, x.labels, count) for x in images]
    chances = (
        _chances(
            [(own[x.single], x.labelled[x.single]) for own, x in zip(of_found, images, strict=True)]
        ),
        _chances([(own, x.supported) for own, x in zip(of_labels, images, strict=True)]),
        _chances([(own, x.borne > 0.5) for own, x in zip(of_found, images, strict=True)]),
    )
    each = zip(progress(images, "Comparing"), *chances, strict=True)
    signs, faults = [_signs(*own, names) for own in each], []
    for own, finding in zip(images, combined(signs, _LEAST_SPREADS, _PRECEDENCE), strict=True):
        unborne = (own.scores >= SHOWN) & (own.borne < 0.5)
        doubted = ~((own.fits * own.alike)[own.scores >= SHOWN] >= 0.5).any(axis=0)
        faults.append(Faults(finding, own.boxes[doubted], own.found[unborne]))
    return faults


def _chances(each: Sequence[tuple[np.ndarray, np.ndarray]]) -> list[np.ndarray]:
    """From each image's boxes' figures and outcomes, how likely each outcome was to be true."""
    figures, outcomes = (np.concatenate(x) for x in zip(*each, strict=True))
    chances = np.full(len(outcomes), (outcomes.sum() + 1) / (len(outcomes) + 2))
    if 0 < outcomes.sum() < len(outcomes):
        chances = (
            LogisticRegression(max_iter=500).fit(figures, outcomes).predict_proba(figures)[:, 1]
        )
    return np.split(chances.clip(max=_SUREST), np.cumsum([len(x) for _, x in each])[:-1])


def _evidence(chances: np.ndarray, met: np.ndarray) -> float:
    """The log-likelihood ratio that a few of these boxes, or many, have lost their partners. It
    grows only with the root of their number, since an image's mistakes are not independent.
    """
    kept = np.array(_KEPT)[:, None]
    each = np.log(np.where(met, kept, (1 - kept * chances) / (1 - chances)))
    ratio = float(each.sum(axis=1).max() / np.sqrt(1 + chances.sum()))
    return max(ratio, ratio / 100)  # evidence that all is well only breaks ties


def _signs(
    own: _Image,
    labelled: np.ndarray,
    supported: np.ndarray,
    right: np.ndarray,
    names: Sequence[str],
) -> list[tuple[float, str]]:
    """Each is a figure that grows with the doubt, and its words. The arrays are chances: that a
    prediction has any label, that a label has any prediction, and that a prediction is right.
    """
    weights = right**2
    scale, met = (weights.sum() + _PRIOR) ** -_POWER, own.labelled[own.single]

    def best(changes: Iterator[tuple[np.ndarray, str]]) -> tuple[float, str]:
        fits = (((own.fit(x) * own.alike).max(axis=1, initial=0), words) for x, words in changes)
        return max([(0.0, ""), *((scale * weights @ (x - own.borne), words) for x, words in fits)])

    lone = own.single[~met]
    count = max(1, int((own.scores[lone] >= SHOWN).sum()))
    name = names[own.classes[lone[0]]] if len(lone) else ""
    missing = f"Boxes look missing: {count} of the predictions, such as '{name}', have no label."
    invented = (
        f"Nothing is predicted at {(~own.supported).sum()} of {len(own.boxes)} labelled boxes."
    )
    renamed, words = _renamed(own, weights, names)
    return [
        (_evidence(labelled, met), missing),
        (_evidence(supported, own.supported), invented),
        best(_resized(own)),
        best(_moved(own)),
        (scale * renamed, words),
    ]


def _renamed(own: _Image, weights: np.ndarray, names: Sequence[str]) -> tuple[float, str]:
    """A label counts if the surest prediction that fits it is of another class."""
    if not own.fits.size:
        return 0.0, ""
    votes = own.fits * weights[:, None]
    other = (votes * ~own.alike).max(axis=0) - (votes * own.alike).max(axis=0)
    label = int(other.argmax())
    name = names[own.classes[(votes * ~own.alike)[:, label].argmax()]]
    words = f"A class looks wrong: what is labelled {names[own.labels[label]]} looks like {name}."
    return float(other.clip(min=0).sum()), words


def _resized(own: _Image) -> Iterator[tuple[np.ndarray, str]]:
    centres = np.tile((own.boxes[:, :2] + own.boxes[:, 2:]) / 2, 2)
    for factor in _FACTORS:
        fault = "loose" if factor < 1 else "tight"
        words = f"The boxes look {fault}: they fit at {factor:.0%} of their size."
        yield centres + factor * (own.boxes - centres), words


def _moved(own: _Image) -> Iterator[tuple[np.ndarray, str]]:
    if not own.fits.size:
        return
    boxes, (width, height) = own.boxes, own.size
    across = boxes[:, [2, 1, 0, 3]] * [-1, 1, -1, 1] + [width, 0, width, 0]
    yield across, "The boxes look mirrored left to right."
    down = boxes[:, [0, 3, 2, 1]] * [1, -1, 1, -1] + [0, height, 0, height]
    yield down, "The boxes look upside down."
    step = np.median(boxes[:, 2:] - boxes[:, :2], axis=0) / 5
    for move in (step * x for x in product(range(-3, 4), repeat=2)):
        x, y = (-move).round().astype(int).tolist()
        words = f"The boxes look shifted, by about {x} pixels in x and {y} in y."
        yield boxes + np.tile(move, 2), words


def doubt_by_region(outputs: Sequence[Detections], size: tuple[int, int], grid: int) -> Tensor:
    """(grid * grid,), from each member's objects. An object adds to its centre's region how unsure
    its member is of it, and how far the other members' scores for it are from that.
    """
    doubt = torch.zeros(grid * grid)
    for own in outputs:
        scores, apart = own.scores.float(), torch.zeros(len(own.scores))
        for other in outputs:
            same = (box_iou(own.boxes, other.boxes) > 0.5) & (own.classes[:, None] == other.classes)
            theirs = torch.cat([same * other.scores.float(), apart[:, None] * 0], dim=1).amax(dim=1)
            apart += (scores - theirs).clamp(min=0) / len(outputs)
        centres = (own.boxes[:, :2] + own.boxes[:, 2:]) / 2 / torch.tensor(size)
        x, y = (centres * grid).long().clamp(0, grid - 1).T
        doubt.index_add_(0, y * grid + x, (scores * (1 - scores) + apart) / len(outputs))
    return doubt.clamp(max=1)
