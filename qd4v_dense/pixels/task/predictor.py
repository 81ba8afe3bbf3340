"""Runs a stored segmenter on decoded images, which it prepares as it did when it was scored."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import chain, groupby, islice

import torch
from PIL import Image

from qd4v_core.devices import images_at_once
from qd4v_core.errors import require
from qd4v_core.models.features import Compute
from qd4v_core.parallel.lanes import images_per_turn, side_by_side
from qd4v_dense.data.prelabels.origin import origin_of
from qd4v_dense.inference.segmenters import Segmenting
from qd4v_dense.pixels.probabilities import Calibrator
from qd4v_dense.pixels.segmenter import ANEW
from qd4v_dense.pixels.task.plugin import is_plain_pipeline, plugin
from qd4v_dense.pixels.task.sizing import limit_in, override
from qd4v_dense.pixels.task.store import Configured
from qd4v_dense.pixels.tiles import MARGIN, STEP, Segmented
from qd4v_dense.pixels.views import View, segment_alike, segment_in_tiles, view_of

_LOADING = ("QDLoadImage", "LoadImageFromFile", "QDLoadMask", "LoadAnnotations")


class Predictor(Segmenting):
    """`view` prepares an image, by the pipeline's `steps` between loading and packing."""

    def __init__(
        self,
        segmenter: Configured,
        tile: int | None = None,
        whole_scenes: bool | None = None,
        compute: Compute = ANEW,
    ) -> None:
        valid = tile is None or (tile % STEP == 0 and tile >= 3 * MARGIN)
        require(valid, "--tile", tile, f"a multiple of {STEP}, and {3 * MARGIN} or more")
        pipeline = override(segmenter.cfg["test_dataloader"]["dataset"]["pipeline"], whole_scenes)
        limit = limit_in(pipeline)
        max_side, sizing = limit or (None, None)
        origin = origin_of(segmenter.cfg["dataset"].get("root"), segmenter.record)
        super().__init__(segmenter.labels, segmenter.bands, origin, sizing, max_side)
        self.model = segmenter.model.eval()
        self.compute = compute
        self.tiling = replace(self.model.tiling, forced=tile)
        self.calibrator = Calibrator.of(segmenter.record.get("fit", {}))
        after_loading = [step for step in pipeline if step["type"] not in _LOADING]
        self.steps = [step for step in after_loading if step["type"] != "PackSegInputs"]
        self.view: Callable[[Image.Image], View] = partial(view_of, limit=limit)
        if not is_plain_pipeline(pipeline):
            self.view = plugin().viewer(after_loading)

    def batch_size(self, size: tuple[int, int]) -> int:
        return images_per_turn(size[0] * size[1], self.model.device)

    def segment(
        self, images: Sequence[Image.Image], keep_probabilities: bool = False
    ) -> Iterator[Segmented]:
        model, calibrator = self.model, self.calibrator

        def work(batch: list[View]) -> list[Segmented]:
            if not self._is_tiled(batch[0]):
                return list(segment_alike(model, batch, calibrator, self.compute))
            how = (self.tiling, calibrator, keep_probabilities, self.compute)
            return [segment_in_tiles(model, view, *how) for view in batch]

        def area(batch: list[View]) -> int:
            return sum(view.area for view in batch)

        with side_by_side(work, self._batches(images), model.device, area) as batches:
            yield from chain.from_iterable(batches)

    def _is_tiled(self, view: View) -> bool:
        return self.tiling.cuts(view.pixels.shape[1:], view.size)

    def _batches(self, images: Sequence[Image.Image]) -> Iterator[list[View]]:
        """Neighbours of one size. An image that is cut into tiles is a batch by itself."""

        def kind(view: View) -> tuple[torch.Size, bool]:
            return view.pixels.shape[1:], self._is_tiled(view)

        for (size, tiled), alike in groupby(map(self.view, images), key=kind):
            count = 1 if tiled else images_at_once(size.numel(), self.model.device)
            while batch := list(islice(alike, count)):
                yield batch
