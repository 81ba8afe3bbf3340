"""Boosted trees on DINOv2's features, as Convpaint (Hinderling et al., 2024) segments.

A pixel has DINOv2-S's last map, upsampled, and its colour under several Gaussian blurs. CatBoost
learns from a sample of pixels until its time is up, or until the loss on a tenth of the images
stops falling.
"""

import math
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import timm
import torch
from catboost import CatBoostClassifier
from scipy.ndimage import gaussian_filter
from suite import Pairs, miou_of, read_pair
from torch import Tensor
from torch.nn import functional as F

from qd4v_core.devices import choose_dtype
from qd4v_core.models.defaults import DINOV2

_BLURS = (0, 1, 2, 4, 8)
_PIXELS = 100_000
_MOST_PREDICTED = 8_000_000  # pixels in all. Beyond that they lie on a grid, and are upsampled
_MOST_TREES, _PATIENCE, _DEPTH = 5000, 50, 5


class Features:
    def __init__(self, device: torch.device) -> None:
        self.model: Any = timm.create_model(DINOV2, pretrained=True, dynamic_img_size=True)
        self.model.eval().to(device)
        self.device = device

    @torch.no_grad()
    def at(self, image: np.ndarray, ys: np.ndarray, xs: np.ndarray) -> np.ndarray:
        """A row for each of these pixels."""
        height, width = image.shape[:2]
        places = np.stack([(2 * xs + 1) / width - 1, (2 * ys + 1) / height - 1], axis=1)
        points = torch.tensor(places[None, None], dtype=torch.float32)
        found = F.grid_sample(self._map(image), points, "bilinear", "border", False)[0, :, 0]
        blurred = [gaussian_filter(image.astype(np.float32), (x, x, 0))[ys, xs] for x in _BLURS]
        # An object's edge shows in the differences, which a tree cannot form by itself.
        colours = [blurred[0], *np.diff(blurred, axis=0)]
        return np.concatenate([found.numpy(), *(x.T for x in colours)]).T

    def _map(self, image: np.ndarray) -> Tensor:
        mean, std = (torch.tensor(self.model.pretrained_cfg[key]) for key in ("mean", "std"))
        x = ((torch.from_numpy(image) / 255 - mean) / std).permute(2, 0, 1)[None]
        x = F.interpolate(x, [14 * math.ceil(side / 14) for side in x.shape[2:]], mode="bilinear")
        half = choose_dtype("auto", self.device) == torch.bfloat16
        with torch.autocast(self.device.type, torch.bfloat16, half):
            (last,) = self.model.get_intermediate_layers(x.to(self.device), reshape=True, norm=True)
        return last.float().cpu()


class _Clock:
    def __init__(self, gone: Iterator[float]) -> None:
        self.gone = gone

    def after_iteration(self, _: object) -> bool:
        return next(self.gone, None) is not None


def _sample(
    features: Features, pairs: Pairs, classes: int, count: int
) -> tuple[np.ndarray, np.ndarray]:
    """`count` pixels of each image. A class is drawn by the root of its area."""
    chance, rows, labels = np.random.default_rng(0), [], []
    for image, mask in (read_pair(pair, classes) for pair in pairs):
        ys, xs = np.nonzero(mask < classes)
        weights = np.bincount(mask[ys, xs])[mask[ys, xs]] ** -0.5
        drawn = chance.choice(len(ys), count, p=weights / weights.sum())
        rows.append(features.at(image, ys[drawn], xs[drawn]))
        labels.append(mask[ys[drawn], xs[drawn]])
    return np.concatenate(rows), np.concatenate(labels)


def fit_and_score(
    train: Pairs,
    scored: Pairs,
    classes: int,
    lr: float,
    gone: Iterable[float],
    device: torch.device,
) -> dict[str, float]:
    """Adds a tree for each of `gone`, whose clock starts before the features. Scoring is free."""
    features, clock, count = Features(device), _Clock(iter(gone)), _PIXELS // len(train)
    clock.after_iteration(None)
    watched = train[::10]
    rows, labels = _sample(features, [x for x in train if x not in watched], classes, count)
    other_rows, others = _sample(features, watched, classes, count)
    known = np.isin(others, labels)
    trees = CatBoostClassifier(
        _MOST_TREES, lr, _DEPTH, border_count=32, allow_writing_files=False, verbose=False
    )
    trees.fit(
        rows,
        labels,
        eval_set=(other_rows[known], others[known]),
        early_stopping_rounds=_PATIENCE,
        callbacks=[clock],
    )
    # The sample favoured rare classes, and the best mIoU lies between that and the true shares.
    masks = [read_pair(pair, classes)[1] for pair in train]
    true = np.sum([np.bincount(mask.ravel(), minlength=256) for mask in masks], axis=0)
    prior = (true[trees.classes_] / np.bincount(labels)[trees.classes_]) ** 0.5

    images = [read_pair(pair, classes) for pair in scored]
    stride = math.ceil(math.sqrt(sum(mask.size for _, mask in images) / _MOST_PREDICTED))

    def predict(image: np.ndarray) -> np.ndarray:
        sides = image.shape[:2]
        counts = [math.ceil(side / stride) for side in sides]
        axes = (
            ((np.arange(n) + 0.5) * x / n).astype(int) for n, x in zip(counts, sides, strict=True)
        )
        ys, xs = (x.ravel() for x in np.meshgrid(*axes, indexing="ij"))
        chances = trees.predict_proba(features.at(image, ys, xs)) * prior
        maps = torch.from_numpy(chances.T.reshape(1, -1, *counts))
        return trees.classes_[F.interpolate(maps, sides, mode="bilinear")[0].max(dim=0).indices]

    found = ((mask, predict(image)) for image, mask in images)
    return {"score": miou_of(found, classes), "steps": trees.tree_count_}
