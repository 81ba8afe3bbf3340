"""Fits a segmenter's heads and fusion to labelled images, within a budget of memory."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from qd4v_core.models.features import Compute
from qd4v_core.parallel.processes import Processes
from qd4v_core.progress import log
from qd4v_dense.pixels.conv_fitting import ConvFit
from qd4v_dense.pixels.costs import count_flops, working_size
from qd4v_dense.pixels.families import views_of
from qd4v_dense.pixels.fitting import SolverSettings, solving_bytes
from qd4v_dense.pixels.offers import Offer
from qd4v_dense.pixels.passes import (
    MOST_PIXELS,
    LabelledViews,
    Pass,
    fill,
    offers_of,
    offers_of_decoders,
)
from qd4v_dense.pixels.samples import FeatureSamples, Sample, Training, bytes_per_location
from qd4v_dense.pixels.segmenter import ANEW, Record, Segmenter

# The fewest and the most rows that one image offers: of pixels, and of crops.
_OFFERED = ((200, MOST_PIXELS), (8, 600))
PSEUDO_SHARE = 0.5  # of the rows and of their weight, where there are pseudo-labels


class _Source(NamedTuple):
    """Of a sample's rows. It has this `share` of them. What is `late` only joins for the refit."""

    views: LabelledViews
    share: float = 1
    late: bool = False
    pseudo: bool = False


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
    pseudo: LabelledViews | None = None,
) -> Record:
    """Samples both parts within the budget, and fits the heads and the fusion. The heads also
    learn from views of those images, and from any that have `pseudo` labels.
    """
    processes = Processes.current(model.eval().device)
    classes, crops = model.num_classes, model.crops()
    sizes: dict[int, torch.Size] = {}

    def read(wanted: Sequence[int], pixels: Tensor, mask: Tensor, own_seed: int) -> list[Offer]:
        sizes.setdefault(own_seed, pixels.shape[1:])
        return offers_of(model, wanted, compute, pixels, mask, own_seed)

    def sample(sources: Sequence[_Source], room: Sequence[int], part: str) -> list[FeatureSamples]:
        wanted, room = _plan(model, sources, room)
        widths = [model.columns().width, crops.width if crops else 0]
        empty = [Sample(*x, classes, model.device, seed) for x in zip(room, widths, strict=False)]
        passes = [Pass(x.views, partial(read, own)) for x, own in zip(sources, wanted, strict=True)]
        filled = fill(empty, passes, seed, processes, part)
        log.info(f"Kept {len(filled[0]):,} of {empty[0].seen:,} {part} locations.")
        return filled

    def held_out_logits() -> dict[int, Tensor]:
        """A sample's choice rests on the labels and the seed, so this one has the same rows."""
        (wanted,), room = _plan(model, [_Source(held_out)], to_hold_out)
        width = len(model.convolutional) * classes
        empty = Sample(room[0], width, classes, model.device, seed, torch.float32)
        again = Pass(held_out, partial(offers_of_decoders, model, wanted[0], compute))
        (found,) = fill([empty], [again], seed, processes, "held-out")
        if not torch.equal(found.counts, held_out_rows.counts):
            raise processes.mistake(
                "val_dataloader gave other images the second time, and a decoder reads them twice. "
                "Take its shuffling and its random steps out."
            )
        return dict(zip(model.convolutional, found.features.split(classes, dim=1), strict=True))

    to_fit, to_hold_out = zip(*capacities_of(model, settings), strict=True)
    sources = _sources(training, held_out, settings, pseudo)
    rows, *cropped = (_weighed(x, sources) for x in sample(sources, to_fit, "training"))
    held_out_rows, *held_out_crops = sample([_Source(held_out)], to_hold_out, "held-out")
    cost = decoders = None
    if model.fuser.settings.price and len(model.fuser.used) > 1:
        first_size = min(processes.collect(sizes)[0].items())[1]
        cost = count_flops(model, working_size(model, first_size))
    if crops:
        heads = {i: decoder.layers for i, decoder in model.convolutional.items()}
        rounds = cropped[0].rounds(held_out_crops[0] if held_out_crops else None)
        decoders = ConvFit(heads, crops, rounds, held_out_logits)
    record = model.fit_rows(
        rows, held_out_rows, settings, seed, cost=cost, brief=brief, decoders=decoders
    )
    # Every process has solved the same problem, but perhaps not to the last bit.
    for part in (model.decoders, model.fuser):
        processes.broadcast(part.state_dict().values())
    return {**record, "families": settings.families(True) if settings.views else []}


def _sources(
    training: LabelledViews,
    held_out: LabelledViews,
    settings: SolverSettings,
    pseudo: LabelledViews | None,
) -> list[_Source]:
    families = settings.families(True)
    sources = [_Source(x) for x in (training, *views_of(training, families, settings.views))]
    if settings.refit:
        sources += [_Source(x, late=True) for x in views_of(held_out, families, settings.views)]
    share = (1 - PSEUDO_SHARE if pseudo else 1) / sum(x.views.total for x in sources)
    sources = [x._replace(share=share * x.views.total) for x in sources]
    return [*sources, _Source(pseudo, PSEUDO_SHARE, pseudo=True)] if pseudo else sources


def _plan(
    model: Segmenter, sources: Sequence[_Source], capacities: Sequence[int]
) -> tuple[list[list[int]], list[int]]:
    """For the locations, and for the crops if any are kept: the rows that an image of each source
    offers, and those that the sample needs room for.
    """
    kinds = [(room, *own) for room, own in zip(capacities, _OFFERED, strict=False) if room]
    wanted = [
        [
            min(most, max(fewest, int(6 * room * x.share) // (5 * x.views.total)))
            for room, fewest, most in kinds
        ]
        for x in sources
    ]
    needed = [
        min(room, sum(2 * own[i] * x.views.total for own, x in zip(wanted, sources, strict=True)))
        for i, (room, _, _) in enumerate(kinds)
    ]
    return wanted, [capacities[0]] if model.is_linear else needed


def _weighed(rows: FeatureSamples, sources: Sequence[_Source]) -> Training:
    """A view counts as much as its image, and has its image's number."""
    device, totals = rows.counts.device, [x.views.total for x in sources]

    def by_row(values: Sequence[object]) -> Tensor:
        return torch.tensor(values).repeat_interleave(torch.tensor(totals)).to(device)[rows.images]

    late, pseudo = by_row([x.late for x in sources]), by_row([x.pseudo for x in sources])
    images = torch.cat([torch.arange(total) for total in totals]).to(device)[rows.images]
    images *= ~late  # so that they are not counted among the training images
    counts = rows.counts
    if pseudo.any():
        factor = counts[~pseudo].sum() / counts[pseudo].sum() * PSEUDO_SHARE / (1 - PSEUDO_SHARE)
        counts = torch.where(pseudo[:, None], factor * counts, counts)
    return Training(replace(rows, counts=counts, images=images), late)
