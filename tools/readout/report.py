"""A readout's ``report.html``."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageDraw
from torch import Tensor

from qd4v_pretrain.augment.views import evenly_spaced
from qd4v_pretrain.core.reports import inline_image, report
from qd4v_tools.readout.data.dataset import Data

_EXAMPLES = 12
_SIDE = 320


def write_report(folder: Path, metrics: Mapping[str, Any], shown: Sequence[Any] = ()) -> None:
    report(folder, metrics, "qd4v_tools.readout", "readout", examples=shown)


def examples(data: Data, predictions: Tensor) -> list[dict[str, str]]:
    found = []
    for row in evenly_spaced(len(data.images), _EXAMPLES):
        image = data.images[row].read()
        truth = data.targets[row]
        guess = predictions[row].numpy()
        image.thumbnail((_SIDE, _SIDE))
        if data.kind == "classes":
            text = (
                f"{data.names[truth]}; predicted {data.names[guess.argmax()]} ({guess.max():.0%})"
            )
        elif data.kind == "numbers":
            values = list(zip(data.names, truth, guess, strict=True))[:3]
            text = "; ".join(f"{name} {_shown(a)}, predicted {_shown(b)}" for name, a, b in values)
        else:
            text = "Labels are green, and predictions red."
            _draw_points(image, truth, guess)
        found.append({"name": data.images[row].name, "text": text, "src": inline_image(image)})
    return found


def draw_labels(data: Data, row: int) -> tuple[str, Callable[[], Image.Image]]:
    """A caption, and how to draw the image with its keypoints."""
    truth = data.targets[row]

    def draw() -> Image.Image:
        image = data.images[row].read()
        image.thumbnail((_SIDE, _SIDE))
        if data.kind == "keypoints":
            _draw_points(image, truth, None)
        return image

    labels = [data.names[truth]] if data.kind == "classes" else []
    if data.kind == "numbers":
        labels = [
            f"{name} {_shown(value)}" for name, value in zip(data.names[:3], truth, strict=False)
        ]
    return "; ".join([data.images[row].name, *labels]), draw


def _shown(value: float) -> str:
    """Four digits, or all the whole ones, without which two timestamps would look the same."""
    return f"{value:.0f}" if 1e3 <= abs(value) < 1e16 else f"{value:.4g}"


def _draw_points(image: Image.Image, truth: np.ndarray, guess: np.ndarray | None) -> None:
    pen, ends = ImageDraw.Draw(image), (truth, truth if guess is None else guess)
    for a, b in zip(*(x.reshape(-1, 2) * image.size for x in ends), strict=True):
        if np.isfinite(a).all():
            pen.line([*a, *b], "white")
            for point, colour in ((b, "red"), (a, "lime")):
                pen.ellipse([*(point - 2), *(point + 2)], colour)
