"""Shows a readout's images, with their labels and predictions, on its pages."""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
from PIL import Image, ImageDraw
from torch import Tensor

from qd4v_core.pipeline.ranking import NOTHING, STANDS_OUT, Finding, Suspect, unusual
from qd4v_core.reporting.reports import inline_image
from qd4v_tools.readout.data.dataset import Data
from qd4v_tools.readout.scoring import errors_of, spreads_of

PACKAGE = "qd4v_tools.readout"
PAGE = "readout"
_EXAMPLES = 12
_SIDE = 320
_OUTVOTED = 0.5  # the error above which another class is likelier than the labelled one


def worst_images(data: Data, predictions: Tensor) -> list[dict[str, str]]:
    found = []
    for row in np.argsort(-errors_of(predictions, data), kind="stable")[:_EXAMPLES]:
        guess = predictions[row].numpy()
        shown = {"text": describe(data, row, guess), "src": inline_image(draw(data, row, guess))}
        found.append({"name": data.images[row].name, **shown})
    return found


def suspects_in(data: Data, names: Sequence[str], fused: Tensor) -> list[Suspect]:
    """`fused` has each image's prediction out of fold."""
    errors = errors_of(fused, data)
    if data.kind == "classes":
        scores, threshold = errors, _OUTVOTED
    else:
        scores, threshold = unusual(errors, 0.01), STANDS_OUT
    found = []
    for row, guess in enumerate(fused.numpy()):
        if scores[row] <= threshold:
            reason = NOTHING
        elif data.kind == "keypoints":
            reason = "The keypoints (green) are far from where they are predicted (red)."
        else:
            reason = f"The label may be wrong: {describe(data, row, guess)}."
        finding = Finding(float(scores[row]), reason)
        found.append(Suspect(names[row], finding, partial(draw, data, row, guess)))
    return found


def describe(data: Data, row: int, guess: np.ndarray) -> str:
    """An image's labels, beside what was predicted. Of many numbers, those that differ most."""
    truth = data.targets[row]
    if data.kind == "classes":
        return f"{data.names[truth]}; predicted {data.names[guess.argmax()]} ({guess.max():.0%})"
    if data.kind == "keypoints":
        return "Labels are green, and predictions red."
    worst = sorted(np.argsort(-np.nan_to_num(np.abs(truth - guess) / spreads_of(data)))[:3])
    each = ((data.names[i], _shown(truth[i]), _shown(guess[i])) for i in worst)
    return "; ".join(f"{name} {a}, predicted {b}" for name, a, b in each)


def draw(data: Data, row: int, guess: np.ndarray | None = None) -> Image.Image:
    image = data.images[row].read()
    image.thumbnail((_SIDE, _SIDE))
    if data.kind == "keypoints":
        _draw_points(image, data.targets[row], guess)
    return image


def draw_labels(data: Data, row: int) -> tuple[str, Callable[[], Image.Image]]:
    """A caption, and how to draw the image with its keypoints."""
    truth = data.targets[row]
    caption = [data.images[row].name]
    if data.kind == "classes":
        caption.append(data.names[truth])
    elif data.kind == "numbers":
        caption += [f"{name} {_shown(x)}" for name, x in zip(data.names[:3], truth, strict=False)]
    return "; ".join(caption), partial(draw, data, row)


def _shown(value: float) -> str:
    """Four digits, or all the whole ones, without which two timestamps would look the same."""
    return f"{value:.0f}" if 1e3 <= abs(value) < 1e16 else f"{value:.4g}"


def _draw_points(image: Image.Image, truth: np.ndarray, guess: np.ndarray | None) -> None:
    pen = ImageDraw.Draw(image)
    ends = (truth, truth if guess is None else guess)
    for a, b in zip(*(x.reshape(-1, 2) * image.size for x in ends), strict=True):
        if np.isfinite(a).all():
            pen.line([*a, *b], "white")
            for point, colour in ((b, "red"), (a, "lime")):
                pen.ellipse([*(point - 2), *(point + 2)], colour)
