"""A video's overlay. It is drawn from what the journal keeps, so it is whole after resuming too."""

import base64
import io
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from qd4v_core.prediction.sources import Frames
from qd4v_core.prediction.videos import writing_video
from qd4v_dense.inference.results import Legend, Result, draw


def marks_as_text(result: Result) -> str:
    marks: Any = result._marks()
    np.savez_compressed(packed := io.BytesIO(), **marks)
    return base64.b64encode(packed.getvalue()).decode()


@contextmanager
def overlay_video(path: Path, source: Frames, legend: Legend) -> Iterator[Callable[[str], None]]:
    """Gives a function that takes each frame's `marks_as_text` in turn."""
    frames = source.items()

    def add(text: str) -> None:
        named, read = next(frames)
        marks = dict(np.load(io.BytesIO(base64.b64decode(text))))
        add_frame(draw(read(), marks, legend), named.seconds or 0)

    with writing_video(path, source.video, source.size) as add_frame:
        yield add
