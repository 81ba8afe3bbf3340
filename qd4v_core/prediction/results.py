"""What a loaded model gives for one image, whatever its task."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from qd4v_core.prediction.captions import draw_caption
from qd4v_core.storage.ownership import encode_image

Marks = Mapping[str, np.ndarray]  # all that is drawn on an image, which a video's journal keeps

_NOTEBOOK_SIDE = 1024


class Legend(NamedTuple):
    """What a model's numbers stand for. A detector's boxes are drawn from `threshold` on."""

    classes: list[str]
    palette: Sequence[Sequence[int]] = ()
    keypoints: Sequence[str] = ()
    masks: bool = False  # whether each object has one
    threshold: float = 0


@dataclass(frozen=True, eq=False, repr=False)
class Result:
    """`image` is the upright RGB image that the model saw.

    A subclass adds its own fields. By default they are drawn as a caption.
    """

    image: Image.Image = field(repr=False)
    _legend: Legend = field(repr=False)
    _remark: str = field(default="", repr=False, kw_only=True)  # follows "3 of the images"

    def plot(self) -> Image.Image:
        """A copy of the image, with the result drawn on it."""
        return self._draw(self.image, self._marks(), self._legend)

    def __repr__(self) -> str:
        width, height = self.image.size
        return f"<{type(self).__name__} of a {width}x{height} image: {self._summary()}>"

    def _repr_jpeg_(self) -> bytes:
        """A notebook shows this. With no chroma subsampling, thin lines keep their colour."""
        drawn = self.plot()
        drawn.thumbnail((_NOTEBOOK_SIDE, _NOTEBOOK_SIDE))
        return encode_image(drawn, "JPEG", quality=90, subsampling=0)

    def _values(self) -> dict[str, Any]:
        """The subclass's public fields, as plain data."""
        names = [x.name for x in fields(self) if x.name != "image" and not x.name.startswith("_")]
        return {name: np.asarray(getattr(self, name)).tolist() for name in names}

    def _summary(self) -> str:
        return ", ".join(f"{name} {value}" for name, value in self._values().items())

    def _marks(self) -> Marks:
        return {"caption": np.array(self._summary())}

    @staticmethod
    def _draw(image: Image.Image, marks: Marks, legend: Legend) -> Image.Image:
        return draw_caption(image, str(marks["caption"]))
