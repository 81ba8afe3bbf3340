"""A readout's results and ``predictions.csv``, whether a run or an ONNX file gives its values."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from qd4v_core.data.decoding.bands import Bands, bands_in
from qd4v_core.errors import some
from qd4v_core.exporting.runtime import ExportedFile
from qd4v_core.prediction.captions import draw_caption
from qd4v_core.prediction.model import Predicts
from qd4v_core.prediction.results import Legend, Marks, Result
from qd4v_core.prediction.writer import Encoded, Entries, Named, Request, Writer, read_table
from qd4v_core.progress import log
from qd4v_core.reporting.reports import as_csv

CROPS = "a close crop around one object"


@dataclass(frozen=True, eq=False, repr=False)
class ReadoutResult(Result):
    """A classifier has a `label`, which is a position in the model's `classes`, and the
    `probabilities` of all. A regressor has `values`, and for keypoints also `keypoints` (K, 2).
    """

    label: int | None = None
    probabilities: np.ndarray | None = None
    values: np.ndarray | None = None
    keypoints: np.ndarray | None = None

    def _lines(self) -> list[str]:
        names = self._legend.classes
        if self.label is not None and self.probabilities is not None:
            return [f"{names[self.label]} {self.probabilities.max():.2f}"]
        assert self.values is not None
        return [f"{name}: {x:.6g}" for name, x in zip(names, self.values, strict=True)]

    def _summary(self) -> str:
        return some(self._lines(), 4)

    def _marks(self) -> Marks:
        if self.keypoints is not None:
            return {"points": self.keypoints}
        return {"caption": np.array("\n".join(self._lines()))}

    @staticmethod
    def _draw(image: Image.Image, marks: Marks, legend: Legend) -> Image.Image:
        if "points" not in marks:
            return draw_caption(image, str(marks["caption"]))
        from qd4v_dense.boxes.drawing import draw_points  # which imports matplotlib

        return draw_points(image, marks["points"])


class Table(Writer):
    shared = "predictions.csv"

    def __init__(self, legend: Legend, classifies: bool) -> None:
        self.legend = legend
        columns = ["probability"] if classifies else legend.classes
        self.header = ["file_name", "prediction", *columns]

    def encode(self, named: Named, result: ReadoutResult) -> Encoded:
        if result.label is not None and result.probabilities is not None:
            name = self.legend.classes[result.label]
            return Encoded(entry=[name, result.probabilities.max().item()])
        assert result.values is not None
        values = result.values.tolist()
        return Encoded(entry=[values[0] if len(values) == 1 else str(values), *values])

    def finish(self, entries: Entries) -> Iterator[str]:
        yield as_csv([self.header])
        for name, cells in entries():
            yield as_csv([[name, *cells]])

    def read(self, path: Path) -> Iterator[tuple[str, Any]]:
        return ((name, cells) for name, *cells in islice(read_table(path), 1, None))

    def can_extend(self, path: Path) -> bool:
        return next(read_table(path), []) == self.header


class ReadingOut(Predicts):
    """`kind` is that of the targets, which have these `names`. It may have learnt from `crops`."""

    result = ReadoutResult

    def __init__(self, kind: str, names: Sequence[str], bands: Bands | None, crops: bool) -> None:
        if crops:
            warn_of_crops()
        self.kind = kind
        self.bands = bands
        self.crops = crops
        # A keypoint's two targets are named after it, as in `nose x` and `nose y`.
        points = [name[:-2] for name in names[::2]] if kind == "keypoints" else []
        self.legend = Legend(list(names), keypoints=points)

    def read_out(self, images: Sequence[Image.Image]) -> Iterable[np.ndarray]:
        """Each image's probabilities or values. Keypoints are in pixels."""
        raise NotImplementedError

    def __call__(self, images: Sequence[Image.Image]) -> list[ReadoutResult]:
        return [self._result(*pair) for pair in zip(images, self.read_out(images), strict=True)]

    def _result(self, image: Image.Image, values: np.ndarray) -> ReadoutResult:
        if self.kind == "classes":
            return ReadoutResult(image, self.legend, int(values.argmax()), values)
        points = values.reshape(-1, 2) if self.kind == "keypoints" else None
        return ReadoutResult(image, self.legend, values=values, keypoints=points)

    def writer(self, request: Request) -> Writer:
        return Table(self.legend, self.kind == "classes")

    def metadata(self) -> dict[str, Any]:
        metadata = {**super().metadata(), "targets": self.kind}
        if self.crops:
            metadata["expects"] = CROPS
        return metadata


class OnnxReadout(ReadingOut):
    def __init__(self, file: ExportedFile, flags: Mapping[str, Any]) -> None:
        self.file = file
        stored = file.metadata
        super().__init__(
            stored["targets"], stored["classes"], bands_in(stored), "expects" in stored
        )

    def read_out(self, images: Sequence[Image.Image]) -> Iterator[np.ndarray]:
        return (self.file(image)[self.file.outputs[0]][0] for image in images)


def warn_of_crops() -> None:
    log.warning(
        f"This model takes {CROPS}, since it learnt from such crops. On a whole scene its "
        "keypoints are wrong. Crop each object first, or use `qd4v train-det`, which finds "
        "the objects too."
    )
