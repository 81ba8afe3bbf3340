"""One pass over a data loader's images, shared between the processes, to a sample of locations."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from mmengine.dataset import InfiniteSampler
from mmengine.model import is_model_wrapper
from torch import Tensor
from torch.nn import functional as F

from qd4v_core.errors import InputError
from qd4v_core.parallel.prefetching import ahead
from qd4v_core.parallel.processes import Processes
from qd4v_core.progress import log, progress
from qd4v_dense.data.masks.files import IGNORE
from qd4v_dense.pixels.detail_head import on_grid, read_patches
from qd4v_dense.pixels.grids import count_labels, read_locations
from qd4v_dense.pixels.pixels import locations_of
from qd4v_dense.pixels.samples import FeatureSampler, FeatureSamples
from qd4v_dense.pixels.tiles import Tiling

# Some locations' class counts, and what gives the features of those that are chosen.
Offer = tuple[Tensor, Callable[[Tensor], Sequence[Tensor]]]
# From one preprocessed image, its mask, and its number in the data set.
Reader = Callable[[Tensor, Tensor, int], Offer]


def unwrapped(model: Any) -> Any:
    return model.module if is_model_wrapper(model) else model


def require_one_pass(dataloader: Any) -> None:
    if isinstance(dataloader.sampler, InfiniteSampler):
        name = type(dataloader.sampler).__name__
        raise InputError(f"One pass over the images needs a DefaultSampler, not {name}.")


def sample_features(
    model: Any, dataloader: Any, read: Reader, sampler: FeatureSampler, part: str
) -> FeatureSamples:
    """Each process reads its own images, and all end with the sample that one alone would."""
    require_one_pass(dataloader)
    processes = Processes.current(model.fuser.weights.device)
    total, own = len(dataloader.dataset), _images(model, dataloader)
    for first in progress(range(0, total, processes.count), f"Reading {part} images"):
        number = first + processes.rank
        # The sampler deals images out in turn, and may repeat some to fill the last round.
        counts, reader = read(*next(own), number) if number < total else (None, None)
        for rank, offered in enumerate(processes.collect(counts)):
            if offered is not None:
                sampler.offer(offered, reader if rank == processes.rank else None)
    sampled = sampler.finish()
    for rows in sampled.features.split(4096):  # one process has each row, and the others zeros
        processes.all_reduce(rows.view(torch.uint8))
    if not len(sampled):
        raise processes.mistake(f"Every pixel of the {part} images is ignored. Check the masks.")
    log.info(f"Kept {len(sampled):,} of {sampler.seen:,} {part} locations.")
    return sampled


def _images(model: Any, dataloader: Any) -> Iterator[tuple[Tensor, Tensor]]:
    for batch in ahead(dataloader):
        for image, sample in zip(batch["inputs"], batch["data_samples"], strict=True):
            data = model.data_preprocessor({"inputs": [image], "data_samples": [sample]}, False)
            inputs, sample = data["inputs"], data["data_samples"][0]
            yield inputs, _on_input(sample, image.shape[-2:], inputs.shape[-2:])


def _on_input(sample: Any, size: torch.Size, padded: torch.Size) -> Tensor:
    """A test pipeline resizes and pads the image, but leaves its mask as it was."""
    mask = sample.gt_sem_seg.data[0]
    if mask.shape != size:
        mask = F.interpolate(mask[None, None].float(), size, mode="nearest-exact")[0, 0].long()
    return F.pad(mask, (0, padded[1] - size[1], 0, padded[0] - size[0]), value=IGNORE)


def whole_grid(maps: Sequence[Tensor], grid: tuple[int, int], mask: Tensor, classes: int) -> Offer:
    """Every location of `grid`, with the maps (1, C, h, w) interpolated there."""

    def read(chosen: Tensor) -> list[Tensor]:
        return [read_locations(level[0], chosen, grid) for level in maps]

    return count_labels(mask, grid, classes).cpu(), read


def some_pixels(
    maps: Sequence[Tensor], stride: int, mask: Tensor, drawn: tuple[Tensor, Tensor]
) -> Offer:
    """The pixels that were `drawn`, as a `DetailHead` sees them. The image is among `maps`."""
    image, grid = on_grid(next(x for x in maps if x.shape[1] == 3), stride)
    locations = locations_of(drawn[0], (len(mask), mask.shape[1]), grid).to(image.device)

    def read(chosen: Tensor) -> list[Tensor]:
        own = locations[chosen]
        return [
            read_patches(image[0], own) if x.shape[1] == 3 else read_locations(x[0], own, grid)
            for x in maps
        ]

    return drawn[1], read


def by_tile(
    view: Callable[[Tensor, Tensor, int], Offer],
    inputs: Tensor,
    mask: Tensor,
    tiling: Tiling,
    wanted: int,
    generator: torch.Generator,
) -> Offer:
    """What `view` offers of an image, its mask and the number of locations that are wanted.

    A large image is viewed tile by tile. Only the features of about `wanted` locations are then
    held, with rare classes favoured, so that memory does not grow with the image.
    """
    if not tiling.cuts(mask.shape):
        return view(inputs, mask, wanted)
    counts, features = [], []
    labelled = max(1, int((mask != IGNORE).sum()))
    for window, core in tiling.tiles(mask.shape):
        own = torch.full_like(mask[window], IGNORE)
        pairs = zip(core, window, strict=True)
        own[tuple(slice(a.start - b.start, a.stop - b.start) for a, b in pairs)] = mask[core]
        share = -(-wanted * int((own != IGNORE).sum()) // labelled)
        if not share:
            continue
        offered, read = view(inputs[..., window[0], window[1]], own, share)
        worth = offered @ offered.sum(dim=0).clamp(min=1).rsqrt()
        chances = (share * worth / worth.sum()).clamp(max=1)
        if len(offered) <= 2 * share:
            chances = torch.ones_like(chances)
        chosen = (torch.rand(len(chances), generator=generator) < chances).nonzero()[:, 0]
        counts.append(offered[chosen] / chances[chosen, None])
        features.append(torch.cat(list(read(chosen.to(inputs.device))), dim=1))
    if not counts:
        return torch.zeros(0, tiling.num_classes), lambda chosen: []
    kept = torch.cat(features)
    return torch.cat(counts), lambda chosen: [kept[chosen]]


def both(first: Offer, second: Offer) -> Offer:
    """Two views of one image, each of which stands for half of it."""

    def read(chosen: Tensor) -> list[Tensor]:
        later = chosen >= len(first[0])
        pairs = zip(first[1](chosen[~later]), second[1](chosen[later] - len(first[0])), strict=True)
        return [torch.cat(pair) for pair in pairs]

    return torch.cat([first[0], second[0]]) / 2, read
