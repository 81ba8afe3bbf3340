"""One pass over labelled images, shared between the processes, to a sample of their locations."""

from collections.abc import Callable, Iterable, Sequence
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
from qd4v_dense.pixels.conv_fitting import ConvFit
from qd4v_dense.pixels.costs import count_flops, working_size
from qd4v_dense.pixels.fitting import SolverSettings, solving_bytes
from qd4v_dense.pixels.grids import read_locations, sampling_grid
from qd4v_dense.pixels.offers import Offer, both, by_tile, draw_pixels, some_pixels, whole_grid
from qd4v_dense.pixels.samples import FeatureSamples, Sample, bytes_per_location
from qd4v_dense.pixels.segmenter import ANEW, Record, Segmenter

_FUSION_LOCATIONS = 100_000
_SEEDS = 1_000_003  # for the images of one run
_FEWEST_PIXELS, _MOST_PIXELS = 200, 20_000  # offered by one image
_FEWEST_CROPS, _MOST_CROPS = 8, 600
_VALUES_SENT = 10_000_000  # between the processes at once


class _Plan(NamedTuple):
    """Of a sample: its rows, those that one image offers, and its columns."""

    capacity: int
    wanted: int
    width: int


class LabelledViews(NamedTuple):
    """`total` images, dealt out to the processes in turn. Each call of `own` gives this process's:
    each as the RGB (3, h, w) that the network is given, with its mask at any size.
    """

    total: int
    own: Callable[[], Iterable[tuple[Tensor, Tensor]]]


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
    return _offers_of(model, [wanted], flip, compute, pixels, mask, seed)[0]


@torch.no_grad()
def _offers_of(
    model: Segmenter,
    wanted: Sequence[int],
    flip: bool,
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
        wanted = [_MOST_PIXELS]
    if flip:
        wanted = [max(1, count // 2) for count in wanted]
    inputs, mask = _aligned(model, pixels, mask)
    offers = by_tile(view, inputs, mask, model.tiling, wanted, _for_tiles(seed))
    if not flip:
        return offers
    # Features know left from right, so it is the image that is mirrored, and not its maps.
    mirrored = by_tile(view, inputs.flip(3), mask.flip(1), model.tiling, wanted, generator)
    return list(map(both, offers, mirrored))


def _for_tiles(seed: int) -> torch.Generator:
    return torch.Generator().manual_seed(seed + _SEEDS // 2)


def _offers_of_decoders(
    model: Segmenter, wanted: int, compute: Compute, pixels: Tensor, mask: Tensor, seed: int
) -> list[Offer]:
    """The decoders' logits at the pixels that `_offers_of` draws with the same seed."""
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
    mask = mask.to(inputs.device).long()
    if mask.shape != size:
        mask = F.interpolate(mask[None, None].float(), size, mode="nearest-exact")[0, 0].long()
    padding = (0, inputs.shape[3] - size[1], 0, inputs.shape[2] - size[0])
    return inputs, F.pad(mask, padding, value=IGNORE)


def capacities_of(model: Segmenter, settings: SolverSettings) -> list[tuple[int, int]]:
    """How many training and held-out rows the budget allows: of locations, and of any crops."""
    width = crops.width if (crops := model.crops()) else 0
    return settings.capacities(model.columns(), model.num_classes, _weight_bytes(model), width)


def bytes_left(model: Segmenter, settings: SolverSettings) -> float:
    """Of the budget, beside the backbone and the samples."""
    locations, *cropped = map(sum, capacities_of(model, settings))
    needed = solving_bytes(model.columns(), model.num_classes, locations)
    if crops := model.crops():
        needed += cropped[0] * bytes_per_location(crops.width, model.num_classes)
    return settings.spare_bytes(_weight_bytes(model), crops is not None) - needed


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
    classes, crops = model.num_classes, model.crops()
    sizes: dict[int, torch.Size] = {}

    def plan(views: LabelledViews, capacities: Sequence[int]) -> list[_Plan]:
        """For the locations, and for the crops if any are kept."""
        locations, *cropped = capacities
        wanted = min(_MOST_PIXELS, max(_FEWEST_PIXELS, 6 * locations // (5 * views.total)))
        if not model.is_linear:
            locations = min(locations, 2 * wanted * views.total)
        plans = [_Plan(locations, wanted, model.columns().width)]
        if crops and cropped[0]:
            wanted = min(_MOST_CROPS, max(_FEWEST_CROPS, 6 * cropped[0] // (5 * views.total)))
            plans.append(_Plan(min(cropped[0], 2 * wanted * views.total), wanted, crops.width))
        return plans

    def sample(
        views: LabelledViews, plans: Sequence[_Plan], flip: bool, part: str
    ) -> list[FeatureSamples]:
        def read(pixels: Tensor, mask: Tensor, own_seed: int) -> list[Offer]:
            sizes.setdefault(own_seed, pixels.shape[1:])
            wanted = [own.wanted for own in plans]
            return _offers_of(model, wanted, flip, compute, pixels, mask, own_seed)

        empty = [Sample(x.capacity, x.width, classes, model.device, seed) for x in plans]
        filled = _fill(empty, views, read, seed, processes, part)
        log.info(f"Kept {len(filled[0]):,} of {empty[0].seen:,} {part} locations.")
        return filled

    def held_out_logits() -> dict[int, Tensor]:
        """A sample's choice rests on the labels and the seed, so this one has the same rows."""
        own, width = held_out_plans[0], len(model.convolutional) * classes
        empty = Sample(own.capacity, width, classes, model.device, seed, torch.float32)
        read = partial(_offers_of_decoders, model, own.wanted, compute)
        (found,) = _fill([empty], held_out, read, seed, processes, "held-out")
        if not torch.equal(found.counts, held_out_rows.counts):
            raise processes.mistake(
                "val_dataloader gave other images the second time, and a decoder reads them twice. "
                "Take its shuffling and its random steps out."
            )
        return dict(zip(model.convolutional, found.features.split(classes, dim=1), strict=True))

    to_fit, to_hold_out = zip(*capacities_of(model, settings), strict=True)
    held_out_plans = plan(held_out, to_hold_out)
    rows, *parts = sample(training, plan(training, to_fit), settings.flip, "training")
    held_out_rows, *more = sample(held_out, held_out_plans, False, "held-out")
    cost = decoders = None
    if model.fuser.settings.price and len(model.fuser.used) > 1:
        first_size = processes.collect(sizes)[0][seed * _SEEDS]
        cost = count_flops(model, working_size(model, first_size))
    if crops:
        heads = {i: decoder.layers for i, decoder in model.convolutional.items()}
        decoders = ConvFit(heads, crops, [*parts, *more], held_out_logits)
    record = model.fit_rows(
        rows, held_out_rows, settings, seed, cost=cost, brief=brief, decoders=decoders
    )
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
    read = partial(_offers_of_logits, model)
    (rows,) = _fill([empty], held_out, read, seed, processes, "held-out")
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
    return by_tile(view, inputs, mask, model.tiling, [_MOST_PIXELS], _for_tiles(seed))


@torch.no_grad()
def _fill(
    samples: Sequence[Sample],
    views: LabelledViews,
    read: Callable[[Tensor, Tensor, int], list[Offer]],
    seed: int,
    processes: Processes,
    part: str,
) -> list[FeatureSamples]:
    """Each process reads its own images, and all end with the rows that one alone would."""

    def offer(numbered: tuple[int, tuple[Tensor, Tensor]]) -> list[Offer]:
        number, (pixels, mask) = numbered
        return read(pixels, mask, seed * _SEEDS + number)

    numbers = range(processes.rank, views.total, processes.count)
    own = zip(numbers, views.own(), strict=False)
    turns = range(0, views.total, processes.count)
    with side_by_side(offer, own, processes.device, lambda x: x[1][0][0].numel()) as each:
        for first in progress(turns, f"Reading {part} images"):
            offers = next(each, [])
            for rank, offered in enumerate(processes.collect([counts for counts, _ in offers])):
                for index, counts in enumerate(offered):
                    reader = offers[index][1] if rank == processes.rank else None
                    samples[index].put(first + rank, counts, reader)
    filled = [sample.rows() for sample in samples]
    for rows in filled:  # one process has each row, and the others zeros
        for some in rows.features.split(max(1, _VALUES_SENT // rows.features.shape[1])):
            processes.all_reduce(some.view(torch.uint8))
    if not len(filled[0]):
        raise processes.mistake(f"Every pixel of the {part} images is ignored. Check the masks.")
    return filled
