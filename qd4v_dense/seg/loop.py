"""The fast path as an mmengine training loop: one pass over the pictures, then a solver."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from mmengine.dataset import InfiniteSampler
from mmengine.runner import BaseLoop, Runner
from mmseg.registry import LOOPS
from torch import Tensor, nn
from torch.nn import functional as F

from qd4v_dense.cells import Cells, CellSampler
from qd4v_dense.fitting import SolverSettings, fit_heads
from qd4v_dense.grids import cell_grid, count_labels, read_cells
from qd4v_pretrain.errors import InputError
from qd4v_pretrain.progress import log, progress

FIT_RECORD = "qd4v_fit"


def require_finite(dataloader: Any) -> None:
    if isinstance(dataloader.sampler, InfiniteSampler):
        raise InputError("One pass over the pictures needs a DefaultSampler, not InfiniteSampler.")


def labelled_maps(model: Any, dataloader: Any, label: str) -> Iterator[tuple[list[Tensor], Tensor]]:
    """For each picture, the maps (1, C, h, w) that the heads read, and its cells' label counts."""
    require_finite(dataloader)
    head = model.decode_head
    for batch in progress(dataloader, label):
        for picture, sample in zip(batch["inputs"], batch["data_samples"], strict=True):
            data = model.data_preprocessor({"inputs": [picture], "data_samples": [sample]}, False)
            inputs, sample = data["inputs"], data["data_samples"][0]
            maps = head.select(model.extract_feat(inputs))
            mask = _on_input(sample, picture.shape[-2:], inputs.shape[-2:], head.ignore_index)
            yield maps, count_labels(mask, cell_grid(maps[0]), head.num_classes)


def _on_input(sample: Any, size: torch.Size, padded: torch.Size, ignore_index: int) -> Tensor:
    """A test pipeline resizes and pads the picture, but leaves its mask as it was."""
    mask = sample.gt_sem_seg.data[0]
    if mask.shape != size:
        mask = F.interpolate(mask[None, None].float(), size, mode="nearest-exact")[0, 0].long()
    return F.pad(mask, (0, padded[1] - size[1], 0, padded[0] - size[0]), value=ignore_index)


def budget(model: Any, settings: SolverSettings) -> tuple[int, int]:
    weight_bytes = sum(p.numel() * p.element_size() for p in model.backbone.parameters())
    return settings.capacities(model.decode_head.heads, weight_bytes)


@LOOPS.register_module()
class QDSolverLoop(BaseLoop):
    """Fits a `QDSegmentor`'s heads on the training pictures, and all else on ``val_dataloader``.

    It takes the fields of `SolverSettings`. To hooks it is one epoch of one iteration, with no
    batch, so the iteration hooks are not called.
    """

    max_epochs = max_iters = 1

    def __init__(self, runner: Runner, dataloader: Any, **settings: Any) -> None:
        super().__init__(runner, dataloader)
        self.settings = SolverSettings(**settings)
        self._epoch = self._iter = 0
        if runner.distributed:
            raise InputError("QDSolverLoop runs in one process. Start it without a launcher.")
        if runner.val_loop is None:
            raise InputError("QDSolverLoop needs a val_dataloader of held-out pictures.")

    @property
    def epoch(self) -> int:
        return self._epoch

    @property
    def iter(self) -> int:
        return self._iter

    @torch.no_grad()
    def run(self) -> nn.Module:
        runner = self.runner
        runner.call_hook("before_train")
        runner.call_hook("before_train_epoch")
        head = runner.model.eval().decode_head
        for_train, for_held_out = budget(runner.model, self.settings)
        train = self._sample(self.dataloader, for_train, "training")
        held_out = self._sample(runner.val_dataloader, for_held_out, "held-out")
        record = fit_heads(head.heads, train, held_out, self.settings, head.calibration())
        runner.message_hub.update_info(FIT_RECORD, {"method": "solver", **record})
        runner.call_hook("after_train_epoch")
        self._epoch = self._iter = 1
        runner.call_hook("after_train")
        return runner.model

    def _sample(self, dataloader: Any, capacity: int, part: str) -> Cells:
        heads = self.runner.model.decode_head.heads
        sampler = CellSampler(
            capacity, heads.width, heads.num_classes, heads.weights.device, self.runner.seed
        )
        for maps, counts in labelled_maps(
            self.runner.model, dataloader, f"Reading {part} pictures"
        ):
            sampler.offer(counts, partial(_read, maps))
        cells = sampler.finish()
        if not len(cells):
            raise InputError(f"Every pixel of the {part} pictures is ignored. Check the masks.")
        log.info(f"Kept {len(cells):,} of {sampler.seen:,} {part} cells.")
        return cells


def _read(maps: list[Tensor], cells: Tensor) -> list[Tensor]:
    return [read_cells(level[0], cells, cell_grid(maps[0])) for level in maps]
