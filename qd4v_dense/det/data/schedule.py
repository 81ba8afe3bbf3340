"""Which views of which images each iteration takes, as a function of its number."""

import os
import zlib
from collections.abc import Sequence
from functools import lru_cache
from itertools import product
from typing import NamedTuple

import numpy as np
from detectron2.config import CfgNode
from detectron2.data import transforms

from qd4v_dense.boxes.tiles import Tiling
from qd4v_dense.data.boxes.records import GroundTruth
from qd4v_dense.det.config import tiling_of

_ON_AN_OBJECT = 0.85  # of the tiles; the rest lie anywhere, and show what background is
_LATE_SHOWINGS = 2  # in an epoch


class View(NamedTuple):
    """`crop` is left, top, width and height. It is what gets resized to `short_side`, then
    `transposed`, and then flipped. A `tile` has no limit on its longer side.
    """

    image: int
    short_side: int
    mirrored: bool = False
    upside_down: bool = False
    crop: tuple[int, ...] | None = None
    transposed: bool = False
    tile: bool = False

    @property
    def reflected(self) -> bool:
        """Left has become right. Two reflections are a rotation."""
        return self.mirrored ^ self.upside_down ^ self.transposed


class Late(NamedTuple):
    """Images that join the others at an iteration. They are then shown more often, to catch up."""

    truths: Sequence[GroundTruth]
    iteration: int


NONE_LATE = Late((), 0)


class ViewSchedule:
    """Draws as Detectron2's sampler and augmentations do, but can start at any iteration.

    With ``QD4V.VIEWS``, each image has that many views, which epochs take in turn.
    """

    def __init__(self, cfg: CfgNode, truths: Sequence[GroundTruth], late: Late = NONE_LATE) -> None:
        self.cfg, self.batch_size = cfg, cfg.SOLVER.IMS_PER_BATCH
        self.truths, self.late, self._early = [*truths, *late.truths], late, len(truths)
        sides, flip = cfg.INPUT.MIN_SIZE_TRAIN, cfg.INPUT.RANDOM_FLIP
        ranged = cfg.INPUT.MIN_SIZE_TRAIN_SAMPLING == "range"
        self.sides = list(range(sides[0], sides[1] + 1) if ranged else sides)
        self.flips = (flip == "horizontal", flip == "vertical" or cfg.QD4V.VERTICAL_FLIP)
        self.each, self.tiling = cfg.QD4V.VIEWS, tiling_of(cfg)
        self._epoch = lru_cache(maxsize=2)(self._shuffle)
        self._fixed = lru_cache(maxsize=None)(self._fix)
        # Mirrored, upside down and transposed, in the order in which an image's views take them.
        allowed = [(False, True)[: 1 + on] for on in self.flips[::-1]]
        self.poses = [(across, down, False) for down, across in product(*allowed)]
        if cfg.QD4V.ROTATE:
            turns = [(False, False, False), (True, False, True), (True, True, False)]
            turns.append((False, True, True))
            flipped = [(not across, down, turned) for across, down, turned in turns]
            self.poses = [*turns, *flipped] if any(self.flips) else turns

    @property
    def repeats(self) -> float:
        """How often the run will show each view, on average."""
        each = self.each or len(set(self.sides)) * len(self.poses)
        shown = self.cfg.SOLVER.MAX_ITER * self.batch_size
        cropped = self.cfg.INPUT.CROP.ENABLED or any(self.tiling.cuts(x.size) for x in self.truths)
        return 0 if cropped and not self.each else shown / (each * len(self.truths))

    def views_of(self, index: int) -> list[View]:
        """All that the image can have, where they recur."""
        if self.each:
            return [self._fixed(index, number) for number in range(self.each)]
        every = product(dict.fromkeys(self.sides), self.poses)
        return [View(index, side, a, b, None, turned) for side, (a, b, turned) in every]

    def first_view(self, index: int) -> View:
        return self._fixed(index, 0)

    def size_of(self, view: View) -> tuple[int, int]:
        """The width and height that it is resized to, before it is transposed."""
        width, height = view.crop[2:] if view.crop else self.truths[view.image].size
        longest = 10**6 if view.tile else self.cfg.INPUT.MAX_SIZE_TRAIN
        return resized((width, height), view.short_side, longest)

    def views(self, iteration: int) -> list[View]:
        joined = bool(self.late.truths) and iteration >= self.late.iteration
        showings = self._early + joined * _LATE_SHOWINGS * len(self.late.truths)
        since = iteration - joined * self.late.iteration
        epoch, place = divmod(since, -(-showings // self.batch_size))
        places = self._epoch(epoch, showings)[place].tolist()
        if self.each:
            return [self._in_epoch(place, epoch) for place in places]
        indices = map(self._image_at, places)
        generator = np.random.default_rng([self.cfg.SEED, 1, iteration])
        return [self._draw(index, generator) for index in indices]

    def _image_at(self, place: int) -> int:
        """An epoch has a place for each image, and then further ones for the late images."""
        if place < len(self.truths):
            return place
        return self._early + (place - self._early) % len(self.late.truths)

    def _in_epoch(self, place: int, epoch: int) -> View:
        index = self._image_at(place)
        return self._fixed(index, (index + epoch + (place != index)) % self.each)

    def _shuffle(self, epoch: int, showings: int) -> np.ndarray:
        generator = np.random.default_rng([self.cfg.SEED, 0, epoch])
        batches = -(-showings // self.batch_size)
        order = np.resize(generator.permutation(showings), batches * self.batch_size)
        if self.cfg.DATALOADER.ASPECT_RATIO_GROUPING:
            sizes = (self.truths[self._image_at(place)].size for place in range(showings))
            wide = np.array([width > height for width, height in sizes])
            if self.each:
                wide ^= [self._in_epoch(place, epoch).transposed for place in range(showings)]
            order = order[np.argsort(wide[order], kind="stable")]
        return generator.permutation(order.reshape(batches, self.batch_size))

    def _fix(self, index: int, number: int) -> View:
        """By the image's name and not its place, so that its views outlast new images. A late
        image's first view is the one that is predicted, whose maps then serve twice.
        """
        key = zlib.crc32(os.fsencode(self.truths[index].image.stem))
        view = self._draw(index, np.random.default_rng([self.cfg.SEED, 3, key, number]))
        if index >= self._early and view.crop is None:
            if number == 0:
                return View(index, self.cfg.INPUT.MIN_SIZE_TEST)
            key = 0
        across, down, turned = self.poses[(key + number) % len(self.poses)]
        return view._replace(mirrored=across, upside_down=down, transposed=turned)

    def _draw(self, index: int, generator: np.random.Generator) -> View:
        side, truth = int(generator.choice(self.sides)), self.truths[index]
        across, down = (bool(on and generator.integers(2)) for on in self.flips)
        view = View(index, side, across, down)
        if self.cfg.QD4V.ROTATE:
            across, down, turned = self.poses[generator.integers(len(self.poses))]
            view = View(index, side, across, down, None, turned)
        if self.tiling.cuts(truth.size):
            crop, zoom = _place_tile(truth, self.tiling, generator)
            short_side = min(crop[2:]) * zoom * side / self.cfg.INPUT.MIN_SIZE_TEST
            return view._replace(short_side=max(1, round(short_side)), crop=crop, tile=True)
        if not (crop := self.cfg.INPUT.CROP).ENABLED:
            return view
        state = np.random.get_state()  # Detectron2 draws from NumPy's global generator
        np.random.seed(generator.integers(2**32))
        shape_only = np.empty((*truth.size[::-1], 0))
        cut = transforms.RandomCrop(crop.TYPE, crop.SIZE).get_transform(shape_only)
        np.random.set_state(state)
        return view._replace(crop=(cut.x0, cut.y0, cut.w, cut.h))


def resized(size: tuple[int, int], short_side: int, longest: int) -> tuple[int, int]:
    """The width and height, as DefaultPredictor has them."""
    shape = transforms.ResizeShortestEdge.get_output_shape(*size[::-1], short_side, longest)
    return max(1, shape[1]), max(1, shape[0])


def _place_tile(
    truth: GroundTruth, tiling: Tiling, generator: np.random.Generator
) -> tuple[tuple[int, ...], float]:
    """A crop and its zoom: around an object, at a level at which prediction would look for it."""
    size, boxes = np.array(truth.size), truth.boxes[~truth.crowd]
    if len(boxes) and generator.random() < _ON_AN_OBJECT:
        start, end = boxes[generator.integers(len(boxes))].reshape(2, 2)
        level = tiling.level_for(float(max(end - start)), truth.size)
    else:
        start = end = generator.random(2) * size
        level = 0
    sides = np.minimum(size, tiling.side << level)
    corner = end - sides + generator.random(2) * (sides - (end - start))
    crop = (*corner.clip(0, size - sides).astype(int).tolist(), *sides.tolist())
    return crop, tiling.zoom_at(level, truth.size)
