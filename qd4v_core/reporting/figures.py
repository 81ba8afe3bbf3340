"""Turns a Matplotlib figure into a file's bytes."""

import io
from typing import Any

from matplotlib.figure import Figure


def as_png(figure: Figure, **options: Any) -> bytes:
    encoded = io.BytesIO()
    figure.savefig(encoded, format="png", dpi=110, **options)
    return encoded.getvalue()
