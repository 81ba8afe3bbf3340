"""Draws boxes on images, and precision-recall curves."""

from collections.abc import Mapping, Sequence
from functools import cache

import numpy as np
from matplotlib import font_manager
from matplotlib.figure import Figure
from PIL import Image, ImageDraw, ImageFont

from qd4v_dense.boxes.precision import Ranking
from qd4v_dense.data.boxes.records import Detections, GroundTruth
from qd4v_dense.data.masks.files import default_palette
from qd4v_pretrain.measure.plots import as_png

_MOST_PANELS = 24


def draw_detections(
    image: Image.Image, found: Detections, names: Sequence[str], threshold: float
) -> Image.Image:
    corners, scores, classes = (x.tolist() for x in found.select(found.scores >= threshold))
    texts = [f"{names[n]} {score:.2f}" for n, score in zip(classes, scores, strict=True)]
    return _draw(image, corners[::-1], classes[::-1], texts[::-1], len(names))


def draw_truth(image: Image.Image, truth: GroundTruth, names: Sequence[str]) -> Image.Image:
    pairs = zip(truth.classes, truth.wanted, strict=True)
    texts = [names[n] if wanted else f"({names[n]})" for n, wanted in pairs]
    return _draw(image, truth.boxes.tolist(), truth.classes.tolist(), texts, len(names))


def precision_curves(rankings: Mapping[str, Ranking], names: Sequence[str]) -> bytes:
    """A panel for each of the commonest classes, at IoU 0.5."""
    recalls = np.linspace(0, 1, 101)
    curves = {name: ranking.curves(recalls=recalls)[:, 0] for name, ranking in rankings.items()}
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
            axes.plot(100 * recalls, curve[number], c=colour, lw=width, ls=dashes, label=name)
        axes.set_title(f"{names[number]} ({counts[number]})", parse_math=False, fontsize=10)
        axes.set(xlabel="recall", ylabel="" if place % columns else "precision")
    figure.legend(*axes.get_legend_handles_labels(), loc="outside lower center", ncols=6)
    return as_png(figure)


def _draw(
    image: Image.Image,
    corners: Sequence[Sequence[float]],
    classes: Sequence[int],
    texts: Sequence[str],
    num_classes: int,
) -> Image.Image:
    drawn, palette, side = image.copy(), default_palette(num_classes), max(image.size)
    pen, font = ImageDraw.Draw(drawn), _font(max(9, side // 48))
    for box, number, text in zip(corners, classes, texts, strict=True):
        colour = tuple(palette[number])
        pen.rectangle(box, outline=colour, width=max(1, side // 300))
        pen.rectangle(pen.textbbox((box[0] + 1, box[1]), text, font), fill=colour)
        light = np.dot(colour, (0.3, 0.59, 0.11)) > 130
        pen.text((box[0] + 1, box[1]), text, "black" if light else "white", font)
    return drawn


@cache
def _font(size: int) -> ImageFont.FreeTypeFont:
    return ImageFont.truetype(str(font_manager.findfont("DejaVu Sans")), size)
