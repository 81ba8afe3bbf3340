"""Passes over labelled images, shared between the processes, to a sample of their locations."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from qd4v_core.models.features import Compute
from qd4v_core.parallel.lanes import side_by_side
from qd4v_core.parallel.processes import Processes
from qd4v_core.progress import bar
from qd4v_dense.data.masks.files import IGNORE
from qd4v_dense.pixels.calibration import Calibration
from qd4v_dense.pixels.grids import read_locations, sampling_grid
from qd4v_dense.pixels.offers import Offer, by_tile, draw_pixels, some_pixels, whole_grid
from qd4v_dense.pixels.samples import FeatureSamples, Sample
from qd4v_dense.pixels.segmenter import ANEW, Record, Segmenter

MOST_PIXELS = 20_000  # offered by one image
_FUSION_LOCATIONS = 100_000
_SEEDS = 1_000_003  # for the images of one run
_VALUES_SENT = 10_000_000  # between the processes at once


class LabelledViews(NamedTuple):
    """`total` images, dealt out to the processes in turn. Each call of `own` gives this process's:
    each as the RGB (3, h, w) that the network is given, with its mask at any size.
    """

    total: int
    own: Callable[[], Iterable[tuple[Tensor, Tensor]]]


class Pass(NamedTuple):
    """`read` gives what an image offers to each sample, from its pixels, its mask and a seed."""

    views: LabelledViews
    read: Callable[[Tensor, Tensor, int], list[Offer]]


def offer_of(
    model: Segmenter,
    pixels: Tensor,
    mask: Tensor,
    wanted: int = MOST_PIXELS,
    seed: int = 0,
    compute: Compute = ANEW,
) -> Offer:
    """The costly step: one image through the backbone, for ``sample.put(key, *offer)``.

    Non-linear heads get about `wanted` pixels.
    """
    return offers_of(model, [wanted], compute, pixels, mask, seed)[0]


@torch.no_grad()
def offers_of(
    model: Segmenter,
    wanted: Sequence[int],
    compute: Compute,
    pixels: Tensor,
    mask: Tensor,
    seed: int,
) -> list[Offer]:
    """Of pixels, and of crops if a second number is `wanted`."""
    columns, crops = model.columns(), model.crops()
    # Crops draw from their own, so that the pixels do not depend on them.
    generator, for_crops = (torch.Generator().manual_seed(own) for own in (seed, ~seed))

    def view(inputs: Tensor, mask: Tensor, wanted: Sequence[int]) -> list[Offer]:
        pyramids = model.backbone.pyramids(inputs, compute=compute)
        maps = columns.select(pyramids)
        if model.is_linear:
            return [whole_grid(maps, sampling_grid(maps[0]), mask, model.num_classes)]
        drawn = draw_pixels(mask, model.num_classes, wanted[0], generator)
        offer = some_pixels(maps, model.decoders[0].layers.stride, mask, drawn)
        if crops is None or len(wanted) == 1:
            return [offer]
        return [offer, crops.offer(pyramids, mask, wanted[1], for_crops)]

    if model.is_linear:
        wanted = [MOST_PIXELS]
    inputs, mask = _aligned(model, pixels, mask)
    return by_tile(view, inputs, mask, model.tiling, wanted, _for_tiles(seed))


def _for_tiles(seed: int) -> torch.Generator:
    return torch.Generator().manual_seed(seed + _SEEDS // 2)


def offers_of_decoders(
    model: Segmenter, wanted: int, compute: Compute, pixels: Tensor, mask: Tensor, seed: int
) -> list[Offer]:
    """The decoders' logits at the pixels that `offers_of` draws with the same seed."""
    generator = torch.Generator().manual_seed(seed)

    def view(inputs: Tensor, mask: Tensor, wanted: Sequence[int]) -> list[Offer]:
        pyramids = model.extract_feat(inputs, list(model.convolutional), compute)
        logits = [model.decoders[i].coarse_logits(maps)[0] for i, maps in pyramids.items()]
        drawn, counts = draw_pixels(mask, model.num_classes, wanted[0], generator)
        found = [read_locations(x, drawn.to(x.device), mask.shape) for x in logits]
        return [(counts, lambda chosen: [x[chosen] for x in found])]

    inputs, mask = _aligned(model, pixels, mask)
    return by_tile(view, inputs, mask, model.tiling, [wanted], _for_tiles(seed))


def _aligned(model: Segmenter, pixels: Tensor, mask: Tensor) -> tuple[Tensor, Tensor]:
    """The network's inputs, and the mask resized and padded as they are."""
    inputs, size = model.normalise(pixels[None]), pixels.shape[1:]
    mask = mask_at(mask.to(inputs.device), size).long()
    padding = (0, inputs.shape[3] - size[1], 0, inputs.shape[2] - size[0])
    return inputs, F.pad(mask, padding, value=IGNORE)


def mask_at(mask: Tensor, size: Sequence[int]) -> Tensor:
    if mask.shape == tuple(size):
        return mask
    return F.interpolate(mask[None, None].float(), size, mode="nearest-exact")[0, 0].to(mask.dtype)


@torch.no_grad()
def fit_fusion(model: Segmenter, held_out: LabelledViews, seed: int) -> Record:
    """For heads that were trained in some other way."""
    processes, classes = Processes.current(model.eval().device), model.num_classes
    width = len(model.decoders) * classes
    empty = Sample(_FUSION_LOCATIONS, width, classes, model.device, seed, torch.float32)
    read = partial(_offers_of_logits, model)
    (rows,) = fill([empty], [Pass(held_out, read)], seed, processes, "held-out")
    if not rows.features.isfinite().all():
        raise processes.mistake(
            "The trained heads give values that are not finite. Lower optim_wrapper.optimizer.lr."
        )
    calibration = Calibration(model.fuser, rows.counts, rows.images)
    record = calibration.apply(rows.features.split(classes, dim=1))
    processes.broadcast(model.fuser.state_dict().values())
    return record


def _offers_of_logits(model: Segmenter, pixels: Tensor, mask: Tensor, seed: int) -> list[Offer]:
    def view(inputs: Tensor, mask: Tensor, _: Sequence[int]) -> list[Offer]:
        pyramids = model.extract_feat(inputs)
        grid = sampling_grid(pyramids[0][1])
        logits = [model.decoders[i].logits(maps, grid) for i, maps in pyramids.items()]
        return [whole_grid(logits, grid, mask, model.num_classes)]

    inputs, mask = _aligned(model, pixels, mask)
    return by_tile(view, inputs, mask, model.tiling, [MOST_PIXELS], _for_tiles(seed))


@torch.no_grad()
def fill(
    samples: Sequence[Sample], passes: Sequence[Pass], seed: int, processes: Processes, part: str
) -> list[FeatureSamples]:
    """Each process reads its own images, and all end with the rows that one alone would. The
    images are numbered through the passes.
    """

    def offer(read: Callable[..., list[Offer]], job: tuple[int, tuple[Tensor, ...]]) -> list[Offer]:
        number, labelled = job
        return read(*labelled, seed * _SEEDS + number)

    start, device = 0, processes.device
    with bar(f"Reading {part} images", sum(x.views.total for x in passes)) as shown:
        for views, read in passes:
            end = start + views.total
            numbers = range(start + processes.rank, end, processes.count)
            own = zip(numbers, views.own(), strict=False)
            work = partial(offer, read)
            with side_by_side(work, own, device, lambda x: x[1][0][0].numel()) as each:
                for first in range(start, end, processes.count):
                    _put(samples, first, next(each, []), processes)
                    shown.update(min(processes.count, end - first))
            start = end
    filled = [sample.rows() for sample in samples]
    for rows in filled:  # one process has each row, and the others zeros
        for some in rows.features.split(max(1, _VALUES_SENT // rows.features.shape[1])):
            processes.all_reduce(some.view(torch.uint8))
    if not len(filled[0]):
        raise processes.mistake(f"Every pixel of the {part} images is ignored. Check the masks.")
    return filled


def _put(samples: Sequence[Sample], first: int, own: list[Offer], processes: Processes) -> None:
    """One image from each process, of which this one's has made its `own` offers."""
    for rank, offered in enumerate(processes.collect([counts for counts, _ in own])):
        for index, counts in enumerate(offered):
            reader = own[index][1] if rank == processes.rank else None
            samples[index].put(first + rank, counts, reader)
