"""A video's overlay. It is drawn from what the journal keeps, so it is whole after resuming too."""

import base64
import io
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from qd4v_core.prediction.model import Predicts
from qd4v_core.prediction.results import Result
from qd4v_core.prediction.sources import Frames
from qd4v_core.prediction.videos import writing_video
from qd4v_core.storage.ownership import Folder


def marks_as_text(result: Result) -> str:
    marks: Any = result._marks()
    np.savez_compressed(packed := io.BytesIO(), **marks)
    return base64.b64encode(packed.getvalue()).decode()


@contextmanager
def overlay_video(
    folder: Folder, name: str, source: Frames, predictor: Predicts
) -> Iterator[Callable[[str], None]]:
    """Gives a function that takes each frame's `marks_as_text` in turn."""
    frames = source.items()

    def add(text: str) -> None:
        named, read = next(frames)
        marks = dict(np.load(io.BytesIO(base64.b64decode(text))))
        add_frame(predictor.result._draw(read(), marks, predictor.legend), named.seconds or 0)

    with writing_video(folder.writing(name), source.video, source.size) as add_frame:
        yield add
