"""Reads images, and views of them with their labels, as a detector's inputs."""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from detectron2.config import CfgNode
from detectron2.data.build import trivial_batch_collator
from PIL import Image
from torch.utils.data import DataLoader, Dataset

from qd4v_core.data.decoding.images import read_image
from qd4v_core.errors import InputError
from qd4v_dense.det.config import bands_of, mirror_of
from qd4v_dense.det.data.schedule import View, ViewSchedule
from qd4v_dense.det.data.targets import targets_of

Input = dict[str, Any]


def model_input(image: Image.Image, size: tuple[int, int], channels: str) -> Input:
    """Resized to this width and height. Predictions come back at the image's own size."""
    pixels = np.array(image.resize(size, Image.Resampling.BILINEAR))
    tensor = torch.from_numpy(pixels).permute(2, 0, 1)
    tensor = tensor.flip(0) if channels == "BGR" else tensor
    return {"image": tensor, "height": image.height, "width": image.width}


class ViewReader(Dataset[Any]):
    """Views of one image that follow each other decode it once."""

    def __init__(self, cfg: CfgNode, schedule: ViewSchedule) -> None:
        self.schedule, self.mirror = schedule, mirror_of(cfg)
        self.channels, self.bands = cfg.INPUT.FORMAT, bands_of(cfg)
        self._last: dict[Path, Image.Image] = {}

    def __getitem__(self, view: View) -> Input | InputError:
        truth, size = self.schedule.truths[view.image], self.schedule.size_of(view)
        try:
            image = self._last.get(truth.image) or read_image(truth.image, self.bands)
        except InputError as error:
            return error  # raised in a worker, it would come back wrapped in a traceback
        self._last = {truth.image: image}
        if view.crop is not None:
            left, top, width, height = view.crop
            image = image.crop((left, top, left + width, top + height))
        entry = model_input(image, size, self.channels)
        pixels = entry["image"].transpose(1, 2) if view.transposed else entry["image"]
        axes = [axis for axis, on in ((2, view.mirrored), (1, view.upside_down)) if on]
        instances = targets_of(truth, view, size, self.mirror)
        return {**entry, "image": pixels.flip(axes), "instances": instances}

    def read(self, views: Iterable[View], workers: int) -> Iterator[Input]:
        sampler: Any = views
        loader = DataLoader(
            self,
            None,
            sampler=sampler,
            num_workers=workers,
            collate_fn=trivial_batch_collator,
            generator=torch.Generator(),
        )
        for entry in loader:
            if isinstance(entry, InputError):
                raise entry
            yield entry
