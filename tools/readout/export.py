"""A readout as one graph: its view of an image, the members, their heads and the fusion."""

import copy
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn

from qd4v_core.exporting.job import Exportable
from qd4v_core.exporting.resizing import bicubic
from qd4v_core.exporting.runtime import INPUT, Outputs
from qd4v_tools.readout.data.views import View, random_crop
from qd4v_tools.readout.examples import Examples
from qd4v_tools.readout.features import features_of
from qd4v_tools.readout.model import Readout
from qd4v_tools.readout.prediction import Predictor
from qd4v_tools.readout.scoring import align, score_one, widened

_TOLERANCE = 0.02


class ExportedReadout(Exportable):
    def __init__(self, readout: Readout) -> None:
        readout = replace(readout, settings=replace(readout.settings, precision="float32"))
        self.readout = readout
        self.module = _Whole(copy.deepcopy(readout))
        self.output = "probabilities" if readout.kind == "classes" else "values"
        self.axes = {INPUT: {0: "batch", 1: "height", 2: "width"}, self.output: {0: "batch"}}
        self.predictor = Predictor(readout, torch.device("cpu"))
        self.metadata = self.predictor.metadata()

    def agrees(self, image: Image.Image, outputs: Outputs) -> bool:
        (result,) = self.predictor([image])
        wanted = getattr(result, self.output)
        error = np.abs(outputs[self.output][0] - wanted).mean()
        return bool(error <= _TOLERANCE * max(1e-3, np.abs(wanted).max()))

    def read(self, data: Examples, row: int) -> Image.Image:
        return data.whole.images[row].read()

    def score(self, data: Examples, rows: Sequence[int], each: Iterable[Outputs]) -> float:
        readout = self.readout
        own = align(data.whole.take(rows), readout.kind, readout.names, data.where)
        values = np.concatenate([x[self.output] for x in each])
        if readout.kind == "keypoints":  # which are scored as fractions of the image
            sizes = [image.read().size * (len(readout.names) // 2) for image in own.images]
            values = values / np.array(sizes)
        return score_one(widened(torch.from_numpy(values), own), own)[readout.metric] or 0


class _Whole(nn.Module):
    def __init__(self, readout: Readout) -> None:
        super().__init__()
        self.readout = readout
        self.network = readout.ensemble

    def forward(self, image: Tensor) -> Tensor:
        readout = self.readout
        sides: list[Any] = [image.shape[2], image.shape[1]]  # which in a trace are tensors
        size = torch.stack(sides).double()
        x = image.permute(0, 3, 1, 2).float()
        views = [bicubic(x, _clean_box(readout.view, size), readout.view.size)]
        for seed in range(1, readout.view.count):
            *box, mirrored = random_crop(size[0], size[1], seed, torch.minimum)
            view = bicubic(x, box, readout.view.size)
            views.append(view.flip(3) if mirrored and readout.view.mirrors else view)
        features = features_of(
            self.network, torch.stack(views, 1), readout.pooling.parts, torch.float32
        )
        values = readout.predict(features)[-1]
        if readout.kind == "keypoints":
            return values * size.repeat(len(readout.names) // 2).to(values.dtype)
        return values.float() if readout.kind == "classes" else values


def _clean_box(view: View, size: Tensor) -> list[Tensor]:
    """The whole image, or what resizing its shorter side and cropping the centre leave of it."""
    start, sides = torch.zeros_like(size), size
    if view.frame != "whole":
        resized = (view.size * size / size.min()).floor()
        start = ((resized - view.size) / 2).float().round() * size / resized
        sides = view.size * size / resized
    return [start[0], start[1], start[0] + sides[0], start[1] + sides[1]]
