"""One pass over labelled images, shared between the processes, to a sample of their locations."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from qd4v_core.models.features import Compute
from qd4v_core.parallel.lanes import side_by_side
from qd4v_core.parallel.processes import Processes
from qd4v_core.progress import log, progress
from qd4v_dense.data.masks.files import IGNORE
from qd4v_dense.pixels.calibration import Calibration
from qd4v_dense.pixels.costs import count_flops, working_size
from qd4v_dense.pixels.fitting import SolverSettings, solving_bytes
from qd4v_dense.pixels.grids import sampling_grid
from qd4v_dense.pixels.offers import Offer, both, by_tile, draw_pixels, some_pixels, whole_grid
from qd4v_dense.pixels.samples import FeatureSamples, Sample
from qd4v_dense.pixels.segmenter import ANEW, Record, Segmenter

_FUSION_LOCATIONS = 100_000
_SEEDS = 1_000_003  # for the images of one run
_FEWEST_PIXELS, _MOST_PIXELS = 200, 20_000  # offered by one image


class LabelledViews(NamedTuple):
    """`total` images, dealt out to the processes in turn. `own` gives this process's: each as the
    RGB (3, h, w) that the network is given, with its mask at any size.
    """

    total: int
    own: Iterable[tuple[Tensor, Tensor]]


@torch.no_grad()
def offer_of(
    model: Segmenter,
    pixels: Tensor,
    mask: Tensor,
    wanted: int = _MOST_PIXELS,
    seed: int = 0,
    flip: bool = False,
    compute: Compute = ANEW,
) -> Offer:
    """The costly step: one image through the backbone, for ``sample.put(key, *offer)``.

    Non-linear heads get about `wanted` pixels. With `flip`, half are of the mirrored image.
    """
    columns, generator = model.columns(), torch.Generator().manual_seed(seed)

    def view(inputs: Tensor, mask: Tensor, wanted: int) -> Offer:
        maps = columns.select(model.backbone.pyramids(inputs, compute=compute))
        if model.is_linear:
            return whole_grid(maps, sampling_grid(maps[0]), mask, model.num_classes)
        drawn = draw_pixels(mask, model.num_classes, wanted, generator)
        return some_pixels(maps, model.decoders[0].layers.stride, mask, drawn)

    if model.is_linear:
        wanted = _MOST_PIXELS
    if flip:
        wanted //= 2
    inputs, mask = _aligned(model, pixels, mask)
    offer = by_tile(view, inputs, mask, model.tiling, wanted, generator)
    if not flip:
        return offer
    # Features know left from right, so it is the image that is mirrored, and not its maps.
    return both(offer, by_tile(view, inputs.flip(3), mask.flip(1), model.tiling, wanted, generator))


def _aligned(model: Segmenter, pixels: Tensor, mask: Tensor) -> tuple[Tensor, Tensor]:
    """The network's inputs, and the mask resized and padded as they are."""
    inputs, size = model.normalise(pixels[None]), pixels.shape[1:]
    mask = mask.to(inputs.device).long()
    if mask.shape != size:
        mask = F.interpolate(mask[None, None].float(), size, mode="nearest-exact")[0, 0].long()
    padding = (0, inputs.shape[3] - size[1], 0, inputs.shape[2] - size[0])
    return inputs, F.pad(mask, padding, value=IGNORE)


def capacities_of(model: Segmenter, settings: SolverSettings) -> tuple[int, int]:
    """How many training and held-out locations the budget allows."""
    return settings.capacities(model.columns(), model.num_classes, _weight_bytes(model))


def bytes_left(model: Segmenter, settings: SolverSettings) -> float:
    """Of the budget, beside the backbone and the samples."""
    locations = sum(capacities_of(model, settings))
    needed = solving_bytes(model.columns(), model.num_classes, locations)
    return settings.spare_bytes(_weight_bytes(model)) - needed


def _weight_bytes(model: Segmenter) -> int:
    return sum(weight.nbytes for weight in model.backbone.parameters())


def solve_heads(
    model: Segmenter,
    training: LabelledViews,
    held_out: LabelledViews,
    settings: SolverSettings,
    seed: int,
    brief: bool = False,
    compute: Compute = ANEW,
) -> Record:
    """Samples both parts within the budget, and fits the heads and the fusion."""
    processes = Processes.current(model.eval().device)
    sizes: dict[int, torch.Size] = {}

    def sample(views: LabelledViews, capacity: int, flip: bool, part: str) -> FeatureSamples:
        wanted = min(_MOST_PIXELS, max(_FEWEST_PIXELS, 6 * capacity // (5 * views.total)))
        if not model.is_linear:
            capacity = min(capacity, 2 * wanted * views.total)

        def read(pixels: Tensor, mask: Tensor, own_seed: int) -> Offer:
            sizes.setdefault(own_seed, pixels.shape[1:])
            return offer_of(model, pixels, mask, wanted, own_seed, flip, compute)

        empty = Sample(capacity, model.columns().width, model.num_classes, model.device, seed)
        return _fill(empty, views, read, seed, processes, part)

    to_fit, to_hold_out = capacities_of(model, settings)
    rows = sample(training, to_fit, settings.flip, "training")
    held_out_rows = sample(held_out, to_hold_out, False, "held-out")
    cost = None
    if model.fuser.settings.price and len(model.fuser.used) > 1:
        first_size = processes.collect(sizes)[0][seed * _SEEDS]
        cost = count_flops(model, working_size(model, first_size))
    record = model.fit_rows(rows, held_out_rows, settings, seed, cost=cost, brief=brief)
    # Every process has solved the same problem, but perhaps not to the last bit.
    for part in (model.decoders, model.fuser):
        processes.broadcast(part.state_dict().values())
    return record


@torch.no_grad()
def fit_fusion(model: Segmenter, held_out: LabelledViews, seed: int) -> Record:
    """For heads that were trained in some other way."""
    processes, classes = Processes.current(model.eval().device), model.num_classes
    width = len(model.decoders) * classes
    empty = Sample(_FUSION_LOCATIONS, width, classes, model.device, seed, torch.float32)
    rows = _fill(empty, held_out, partial(_offer_of_logits, model), seed, processes, "held-out")
    if not rows.features.isfinite().all():
        raise processes.mistake(
            "The trained heads give values that are not finite. Lower optim_wrapper.optimizer.lr."
        )
    calibration = Calibration(model.fuser, rows.counts, rows.images)
    record = calibration.apply(rows.features.split(classes, dim=1))
    processes.broadcast(model.fuser.state_dict().values())
    return record


def _offer_of_logits(model: Segmenter, pixels: Tensor, mask: Tensor, seed: int) -> Offer:
    def view(inputs: Tensor, mask: Tensor, _: int) -> Offer:
        pyramids = model.extract_feat(inputs)
        grid = sampling_grid(pyramids[0][1])
        logits = [model.decoders[i].logits(maps, grid) for i, maps in pyramids.items()]
        return whole_grid(logits, grid, mask, model.num_classes)

    generator = torch.Generator().manual_seed(seed)
    return by_tile(view, *_aligned(model, pixels, mask), model.tiling, _MOST_PIXELS, generator)


@torch.no_grad()
def _fill(
    sample: Sample,
    views: LabelledViews,
    read: Callable[[Tensor, Tensor, int], Offer],
    seed: int,
    processes: Processes,
    part: str,
) -> FeatureSamples:
    """Each process reads its own images, and all end with the rows that one alone would."""

    def offer(numbered: tuple[int, tuple[Tensor, Tensor]]) -> Offer:
        number, (pixels, mask) = numbered
        return read(pixels, mask, seed * _SEEDS + number)

    numbers = range(processes.rank, views.total, processes.count)
    own = zip(numbers, views.own, strict=False)
    turns = range(0, views.total, processes.count)
    with side_by_side(offer, own, processes.device, lambda x: x[1][0][0].numel()) as offers:
        for first in progress(turns, f"Reading {part} images"):
            counts, reader = next(offers, (None, None))
            for rank, offered in enumerate(processes.collect(counts)):
                if offered is not None:
                    sample.put(first + rank, offered, reader if rank == processes.rank else None)
    rows = sample.rows()
    for some in rows.features.split(4096):  # one process has each row, and the others zeros
        processes.all_reduce(some.view(torch.uint8))
    if not len(rows):
        raise processes.mistake(f"Every pixel of the {part} images is ignored. Check the masks.")
    log.info(f"Kept {len(rows):,} of {sample.seen:,} {part} locations.")
    return rows
