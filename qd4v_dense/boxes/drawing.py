"""Draws boxes, masks and keypoints on images, and precision-recall curves."""

import colorsys
from collections.abc import Mapping, Sequence

import numpy as np
from matplotlib.figure import Figure
from PIL import Image, ImageDraw

from qd4v_core.prediction.captions import LARGEST_MARKED, font_of
from qd4v_core.reporting.figures import as_png
from qd4v_dense.boxes.masks import paste
from qd4v_dense.boxes.mistakes import Judged
from qd4v_dense.boxes.precision import Ranking
from qd4v_dense.data.boxes.detections import Detections
from qd4v_dense.data.boxes.records import GroundTruth
from qd4v_dense.data.boxes.run_lengths import Bitmap
from qd4v_dense.data.masks.drawing import CONFUSED, FALSE, MISSED, RIGHT, default_palette

_MOST_PANELS = _MOST_NAMED = 24
_SURE = 0.1  # the score above which a keypoint is drawn


def draw_detections(
    image: Image.Image, found: Detections, names: Sequence[str], threshold: float
) -> Image.Image:
    shown = found.select((found.scores >= threshold).nonzero()[:, 0].flip(0))  # the best on top
    classes, scores = shown.classes.tolist(), shown.scores.tolist()
    texts = [f"{names[n]} {score:.2f}" for n, score in zip(classes, scores, strict=True)]
    drawn = _fill(image, () if shown.masks is None else paste(shown, image.size), image.size)
    _frame(drawn, shown.boxes.tolist(), classes, texts, len(names))
    if shown.keypoints is not None:
        _mark(drawn, shown.keypoints.numpy(), _SURE)
    return drawn


def draw_truth(image: Image.Image, truth: GroundTruth, names: Sequence[str]) -> Image.Image:
    """`image` may be a smaller copy."""
    pairs, scale = zip(truth.classes, truth.wanted, strict=True), image.width / truth.size[0]
    texts = [names[n] if wanted else f"({names[n]})" for n, wanted in pairs]
    drawn = _fill(image, truth.masks or (), truth.size)
    _frame(drawn, (scale * truth.boxes).tolist(), truth.classes.tolist(), texts, len(names))
    if truth.keypoints is not None:
        _mark(drawn, truth.keypoints * (scale, scale, 1), 0)
    return drawn


def draw_mistakes(
    image: Image.Image, truth: GroundTruth, found: Detections, judged: Judged
) -> Image.Image:
    boxes, paired = found.boxes.numpy(), judged.pairs[:, 1]
    kinds = (paired[judged.right], judged.false, paired[~judged.right])
    own = dict(zip((RIGHT, FALSE, CONFUSED), (boxes[rows] for rows in kinds), strict=True))
    dim = image.convert("L").point(lambda value: value * 2 // 3).convert("RGB")
    return draw_plain(dim, {**own, MISSED: truth.boxes[judged.missed]})


def draw_plain(image: Image.Image, boxes: Mapping[str, np.ndarray]) -> Image.Image:
    """A copy, with the boxes (n, 4) of each colour."""
    drawn, width = image.copy(), max(2, max(image.size) // 220)
    for colour, own in boxes.items():
        for box in own.tolist():
            ImageDraw.Draw(drawn).rectangle(box, outline=colour, width=width)
    return drawn


def draw_points(image: Image.Image, points: np.ndarray) -> Image.Image:
    """A copy, with the keypoints (K, 2)."""
    drawn = image.copy()
    _mark(drawn, np.c_[points, np.ones(len(points))][None], 0)
    return drawn


def precision_curves(
    rankings: Mapping[str, Ranking],
    titles: Mapping[str, str],
    names: Sequence[str],
    threshold: float,
) -> bytes:
    """A panel for each of the commonest classes, at IoU 0.5, with a dot at the `threshold`.
    `titles` are the branches'.
    """
    labels = {**titles, "fused": "fused"}
    if len(titles) == 1:
        labels = {"fused": next(iter(titles.values()))}
    recalls = np.linspace(0, 1, 101)
    curves = {name: rankings[name].curves(recalls=recalls)[:, 0] for name in labels}
    counts = rankings["fused"].wanted.sum(axis=0)
    shown = sorted(n for n in np.argsort(-counts, kind="stable")[:_MOST_PANELS] if counts[n])
    columns = min(4, len(shown))
    rows = -(-len(shown) // columns)
    figure = Figure(figsize=(max(6, 2.8 * columns), 0.5 + 2.6 * rows), layout="constrained")
    for place, number in enumerate(shown):
        axes = figure.add_subplot(rows, columns, place + 1, xlim=(0, 100), ylim=(0, 102))
        for name, curve in curves.items():
            style = {"fused": ("k", 2, "-"), "baseline": ("grey", 1.2, "--")}
            colour, width, dashes = style.get(name, (None, 1, "-"))
            axes.plot(
                100 * recalls, curve[number], c=colour, lw=width, ls=dashes, label=labels[name]
            )
        fused = rankings["fused"]
        kept = fused.rows[number][fused.scores[fused.rows[number]] >= threshold]
        tp, fp = (100 * x[kept, 0].sum() for x in (fused.tp, fused.fp))
        point = (tp / counts[number], 100 * tp / max(1, tp + fp))
        axes.plot(*point, "o", c="crimson", clip_on=False, label=f"score {threshold:.2f}")
        axes.set_title(f"{names[number]} ({counts[number]})", parse_math=False, fontsize=10)
        axes.set(xlabel="recall", ylabel="" if place % columns else "precision")
    figure.legend(
        *axes.get_legend_handles_labels(), loc="outside lower center", ncols=max(2, columns)
    )
    return as_png(figure)


def _fill(image: Image.Image, masks: Sequence[Bitmap], size: tuple[int, int]) -> Image.Image:
    """A copy. Each object has a colour of its own, so that those which touch can be told apart."""
    if not masks:
        return image.copy()
    layer = Image.new("RGBA", size)
    for index, mask in enumerate(x for x in masks if x.width):
        layer.paste((*_colour(index), 100), mask[:2], Image.fromarray(mask.patch()))
    return Image.alpha_composite(image.convert("RGBA"), layer.resize(image.size)).convert("RGB")


def _mark(drawn: Image.Image, keypoints: np.ndarray, above: float) -> None:
    """Each of the (n, K, 3) has the colour of its place in the list."""
    pen, radius = ImageDraw.Draw(drawn), max(2, min(max(drawn.size), LARGEST_MARKED) // 130)
    for points in keypoints.tolist():
        for index, (x, y, score) in enumerate(points):
            if score > above:
                around = (x - radius, y - radius, x + radius, y + radius)
                pen.ellipse(around, _colour(index), "black")


def _colour(index: int) -> tuple[int, ...]:
    return tuple(round(255 * x) for x in colorsys.hsv_to_rgb(0.382 * index % 1, 0.85, 1))


def _frame(
    drawn: Image.Image,
    corners: Sequence[Sequence[float]],
    classes: Sequence[int],
    texts: Sequence[str],
    num_classes: int,
) -> None:
    """Where there are many, their names would hide them."""
    palette, side = default_palette(num_classes), min(max(drawn.size), LARGEST_MARKED)
    pen, font = ImageDraw.Draw(drawn), font_of(max(9, side // 48))
    for box, number, text in zip(corners, classes, texts, strict=True):
        colour = tuple(palette[number])
        pen.rectangle(box, outline=colour, width=max(1, side // 300))
        if len(texts) > _MOST_NAMED:
            continue
        pen.rectangle(pen.textbbox((box[0] + 1, box[1]), text, font), fill=colour)
        light = np.dot(colour, (0.3, 0.59, 0.11)) > 130
        pen.text((box[0] + 1, box[1]), text, "black" if light else "white", font)
