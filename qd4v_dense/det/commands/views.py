"""Which views each iteration takes, as a function of its number, and how a view is read."""

from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
import torch
from detectron2.config import CfgNode
from detectron2.data import transforms
from detectron2.structures import Boxes, Instances
from PIL import Image
from torch.utils.data import DataLoader, Dataset

from qd4v_dense.data.boxes.records import GroundTruth
from qd4v_dense.det.config import bands_of
from qd4v_pretrain.core.errors import InputError
from qd4v_pretrain.data.decoding.images import read_image

Input = dict[str, Any]


class View(NamedTuple):
    """`crop` is left, top, width and height. It is what gets resized to `short_side`."""

    image: int
    short_side: int
    mirrored: bool = False
    upside_down: bool = False
    crop: tuple[int, ...] | None = None


class ViewSchedule:
    """Draws as Detectron2's sampler and augmentations do, but can start at any iteration."""

    def __init__(self, cfg: CfgNode, truths: Sequence[GroundTruth]) -> None:
        self.cfg, self.truths, self.batch_size = cfg, truths, cfg.SOLVER.IMS_PER_BATCH
        sides, flip = cfg.INPUT.MIN_SIZE_TRAIN, cfg.INPUT.RANDOM_FLIP
        ranged = cfg.INPUT.MIN_SIZE_TRAIN_SAMPLING == "range"
        self.sides = list(range(sides[0], sides[1] + 1) if ranged else sides)
        self.flips = (flip == "horizontal", flip == "vertical" or cfg.QD4V.VERTICAL_FLIP)
        self.per_epoch = -(-len(truths) // self.batch_size)
        self._epoch = lru_cache(maxsize=2)(self._shuffle)

    @property
    def repeats(self) -> float:
        """How often the run will show each view, on average."""
        views = len(self.truths) * len(set(self.sides)) * 2 ** sum(self.flips)
        shown = self.cfg.SOLVER.MAX_ITER * self.batch_size
        return 0 if self.cfg.INPUT.CROP.ENABLED else shown / views

    def views(self, iteration: int) -> list[View]:
        epoch, place = divmod(iteration, self.per_epoch)
        generator = np.random.default_rng([self.cfg.SEED, 1, iteration])
        return [self._draw(index, generator) for index in self._epoch(epoch)[place].tolist()]

    def _shuffle(self, epoch: int) -> np.ndarray:
        generator = np.random.default_rng([self.cfg.SEED, 0, epoch])
        order = np.resize(generator.permutation(len(self.truths)), self.per_epoch * self.batch_size)
        if self.cfg.DATALOADER.ASPECT_RATIO_GROUPING:
            wide = np.array([truth.size[0] > truth.size[1] for truth in self.truths])
            order = order[np.argsort(wide[order], kind="stable")]
        return generator.permutation(order.reshape(self.per_epoch, self.batch_size))

    def _draw(self, index: int, generator: np.random.Generator) -> View:
        side = int(generator.choice(self.sides))
        mirrored, upside_down = (bool(on and generator.integers(2)) for on in self.flips)
        crop, (width, height) = self.cfg.INPUT.CROP, self.truths[index].size
        if not crop.ENABLED:
            return View(index, side, mirrored, upside_down)
        state = np.random.get_state()  # Detectron2 draws from NumPy's global generator
        np.random.seed(generator.integers(2**32))
        shape_only = np.empty((height, width, 0))
        cut = transforms.RandomCrop(crop.TYPE, crop.SIZE).get_transform(shape_only)
        np.random.set_state(state)
        return View(index, side, mirrored, upside_down, (cut.x0, cut.y0, cut.w, cut.h))


def model_input(image: Image.Image, short_side: int, longest: int, channels: str) -> Input:
    """Resized as DefaultPredictor does. Predictions come back at the image's own size."""
    shape = transforms.ResizeShortestEdge.get_output_shape(*image.size[::-1], short_side, longest)
    size = max(1, shape[1]), max(1, shape[0])
    pixels = np.array(image.resize(size, Image.Resampling.BILINEAR))
    tensor = torch.from_numpy(pixels).permute(2, 0, 1)
    tensor = tensor.flip(0) if channels == "BGR" else tensor
    return {"image": tensor, "height": image.height, "width": image.width}


class ViewReader(Dataset[Any]):
    def __init__(self, cfg: CfgNode, truths: Sequence[GroundTruth]) -> None:
        self.truths, self.longest = truths, cfg.INPUT.MAX_SIZE_TRAIN
        self.channels, self.bands = cfg.INPUT.FORMAT, bands_of(cfg)

    def __getitem__(self, view: View) -> Input | InputError:
        truth = self.truths[view.image]
        try:
            image = read_image(truth.image, self.bands)
        except InputError as error:
            return error  # raised in a worker, it would come back wrapped in a traceback
        corners = truth.boxes[~truth.crowd]
        if view.crop is not None:
            left, top, width, height = view.crop
            image = image.crop((left, top, left + width, top + height))
            corners = (corners - (left, top) * 2).clip(0, image.size * 2)
        entry = model_input(image, view.short_side, self.longest, self.channels)
        _, height, width = entry["image"].shape
        corners = corners * ((width / image.width, height / image.height) * 2)
        for axis, side, flipped in ((0, width, view.mirrored), (1, height, view.upside_down)):
            if flipped:
                entry["image"] = entry["image"].flip(2 - axis)
                corners[:, [axis, axis + 2]] = side - corners[:, [axis + 2, axis]]
        boxes = Boxes(torch.from_numpy(corners).float())
        classes = torch.from_numpy(truth.classes[~truth.crowd])
        instances = Instances((height, width), gt_boxes=boxes, gt_classes=classes)
        return {**entry, "instances": instances[boxes.nonempty(threshold=1e-5)]}

    def read(self, views: Iterable[View], workers: int) -> Iterator[Input]:
        sampler: Any = views
        loader = DataLoader(
            self,
            None,
            sampler=sampler,
            num_workers=workers,
            collate_fn=_same,
            generator=torch.Generator(),
        )
        for entry in loader:
            if isinstance(entry, InputError):
                raise entry
            yield entry


def _same(entry: Any) -> Any:
    return entry
