"""A readout's ``report.html``."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageDraw
from torch import Tensor

from qd4v_pretrain.augment.views import evenly_spaced
from qd4v_pretrain.core.reports import inline_picture, report
from qd4v_tools.readout.data.dataset import Data

_EXAMPLES = 12
_SIDE = 320


def write_report(folder: Path, metrics: Mapping[str, Any], shown: Sequence[Any] = ()) -> None:
    report(folder, metrics, "qd4v_tools.readout", "readout", examples=shown)


def examples(data: Data, predictions: Tensor) -> list[dict[str, str]]:
    found = []
    for row in evenly_spaced(len(data.pictures), _EXAMPLES):
        picture, truth, guess = (
            data.pictures[row].read(),
            data.targets[row],
            predictions[row].numpy(),
        )
        picture.thumbnail((_SIDE, _SIDE))
        if data.kind == "classes":
            text = (
                f"{data.names[truth]}; predicted {data.names[guess.argmax()]} ({guess.max():.0%})"
            )
        elif data.kind == "numbers":
            values = list(zip(data.names, truth, guess, strict=True))[:3]
            text = "; ".join(f"{name} {_shown(a)}, predicted {_shown(b)}" for name, a, b in values)
        else:
            text = "Labels are green, and predictions red."
            _draw_points(picture, truth, guess)
        found.append(
            {"name": data.pictures[row].name, "text": text, "src": inline_picture(picture)}
        )
    return found


def draw_labels(data: Data, row: int) -> tuple[str, Callable[[], Image.Image]]:
    """A caption, and how to draw the picture with its keypoints."""
    truth = data.targets[row]

    def draw() -> Image.Image:
        picture = data.pictures[row].read()
        picture.thumbnail((_SIDE, _SIDE))
        if data.kind == "keypoints":
            _draw_points(picture, truth, None)
        return picture

    labels = [data.names[truth]] if data.kind == "classes" else []
    if data.kind == "numbers":
        labels = [
            f"{name} {_shown(value)}" for name, value in zip(data.names[:3], truth, strict=False)
        ]
    return "; ".join([data.pictures[row].name, *labels]), draw


def _shown(value: float) -> str:
    """Four digits, or all the whole ones, without which two timestamps would look the same."""
    return f"{value:.0f}" if 1e3 <= abs(value) < 1e16 else f"{value:.4g}"


def _draw_points(picture: Image.Image, truth: np.ndarray, guess: np.ndarray | None) -> None:
    pen, ends = ImageDraw.Draw(picture), (truth, truth if guess is None else guess)
    for a, b in zip(*(x.reshape(-1, 2) * picture.size for x in ends), strict=True):
        if np.isfinite(a).all():
            pen.line([*a, *b], "white")
            for point, colour in ((b, "red"), (a, "lime")):
                pen.ellipse([*(point - 2), *(point + 2)], colour)
