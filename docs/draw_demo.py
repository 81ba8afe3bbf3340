"""Draws the README's image from a finished demo: ``python docs/draw_demo.py runs/demo``."""

from __future__ import annotations

import sys
import tempfile
from pathlib import Path

from matplotlib.figure import Figure
from PIL import Image

import qd4v

SHOWN = 2


def draw(demo: Path, target: Path) -> None:
    figure = Figure(figsize=(9, 1.42), dpi=110, layout="constrained")
    panels = iter(figure.subplots(1, 3 * SHOWN))
    for path in sorted((demo / "scenes/images/test").iterdir())[:SHOWN]:
        with tempfile.TemporaryDirectory() as out:
            predicted = Image.open(qd4v.predict(demo / "segmenter", path, out=out)[0]).copy()
        labels = Image.open(demo / "scenes/masks/test" / f"{path.stem}.png")
        labels.putpalette(predicted.getpalette() or [])
        shown = {"generated scene": Image.open(path), "labels": labels, "prediction": predicted}
        for title, image in shown.items():
            panel = next(panels)
            panel.imshow(image.convert("RGB"))
            panel.set_title(title, fontsize=9)
            panel.axis("off")
    figure.savefig(target)


if __name__ == "__main__":
    draw(Path(sys.argv[1]), Path(__file__).parent / "figures" / "demo.png")
