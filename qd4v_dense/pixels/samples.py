"""A sample of locations, of a fixed size, in which any one image can be replaced."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

# Half the memory of float32, and unlike float16 it cannot overflow.
STORAGE = torch.bfloat16
_VALUES_AT_ONCE = 5_000_000  # on a CPU, so that they stay in its cache


@dataclass(frozen=True)
class FeatureSamples:
    """`features` is (n, D), and `images` (n,) the number of the image that each came from.

    `counts` is (n, classes): the pixels of each class that a location stands for, its own and those
    of the locations like it that were not kept. So its sums estimate sums over all pixels.
    """

    features: Tensor
    counts: Tensor
    images: Tensor

    def __len__(self) -> int:
        return len(self.features)

    def __getitem__(self, rows: slice | Tensor) -> FeatureSamples:
        return FeatureSamples(self.features[rows], self.counts[rows], self.images[rows])

    def growing(self) -> list[tuple[int, FeatureSamples]]:
        """A quarter, a half and all of the images, by their number. Others' rows count for none."""
        images, place = self.images.unique(return_inverse=True)
        steps = {-(-len(images) // step): step for step in (4, 2, 1)}
        return [(count, self.only(place % step == 0)) for count, step in steps.items()]

    def only(self, rows: Tensor) -> FeatureSamples:
        """Where `rows` is False, a row counts for nothing. No feature is copied."""
        return replace(self, counts=self.counts * rows[:, None])


class Training(NamedTuple):
    """The rows to learn from. Those that are `late` are of views of the held-out images."""

    rows: FeatureSamples
    late: Tensor | None = None

    @property
    def first(self) -> FeatureSamples:
        """What may be learnt before the held-out images have made their choices."""
        return self.rows if self.late is None else self.rows.only(~self.late)

    def rounds(self, held_out: FeatureSamples | None) -> list[list[FeatureSamples]]:
        """The parts to learn from at first, and then in a refit, if `held_out` rows join one."""
        return [[self.first]] if held_out is None else [[self.first], [self.rows, held_out]]


def bytes_per_location(width: int, num_classes: int) -> int:
    # Its features; its counts, and the solver's weighted copies; and what a `Sample` notes of it.
    return 2 * width + 16 * num_classes + 32


def _empty_rows(count: int, width: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    """NumPy asks Linux for huge pages, which are several times as fast to fill."""
    if device.type != "cpu":
        return torch.empty(count, width, dtype=dtype, device=device)
    return torch.from_numpy(np.empty((count, width * dtype.itemsize), np.uint8)).view(dtype)


class _Image(NamedTuple):
    """What one image added to the totals: its locations by stratum, and its pixels by class."""

    number: int
    seen: Tensor
    pixels: Tensor


class Sample:
    """Keeps at most `capacity` locations, shared as evenly between the classes as they allow.

    A location belongs to the stratum of its most over-represented class, and draws a uniform
    number. It is kept while that draw is below its stratum's threshold. Adding images only lowers
    the thresholds, so each location of a stratum ends with the same chance, whenever it came, and
    a rare class keeps all its locations.

    Replacing or dropping an image never changes the features of another image's rows, and never
    brings back one that was evicted. If the new labels need more room, other rows are evicted as
    they would be for a new image. If they need less, the room goes to images that are put later,
    whose chance is then higher. Rows are weighted by the inverse of their chance, so sums over
    the sample still estimate sums over the images that it holds.
    """

    def __init__(
        self,
        capacity: int,
        width: int,
        num_classes: int,
        device: torch.device,
        seed: int = 0,
        dtype: torch.dtype = STORAGE,
    ) -> None:
        self._features = _empty_rows(capacity, width, dtype, device)
        # The bookkeeping is many small steps, so it stays on the CPU.
        self._counts = torch.zeros(capacity, num_classes)
        self._draws = torch.full((capacity,), torch.inf)
        self._lowest = torch.ones(capacity)  # each row's lowest threshold, up to the last drop
        self._strata = torch.zeros(capacity, dtype=torch.long)
        self._numbers = torch.zeros(capacity, dtype=torch.long)
        self._thresholds = torch.ones(num_classes)
        self._seen = torch.zeros(num_classes, dtype=torch.float64)
        self._pixels = torch.zeros(num_classes, dtype=torch.float64)
        self._images: dict[Hashable, _Image] = {}
        self._next_number = 0
        self._generator = torch.Generator().manual_seed(seed)

    @property
    def seen(self) -> int:
        """How many labelled locations its images have."""
        return int(self._seen.sum())

    def put(
        self, key: Hashable, counts: Tensor, read: Callable[[Tensor], Sequence[Tensor]] | None
    ) -> None:
        """Adds an image, or replaces the one under `key`. `counts` is (locations, classes), and
        `read` gives the features of the locations that are chosen, in blocks of columns.

        Without `read` they are zero. The choice rests on the counts alone, so processes that each
        read some of the images make one choice, and their samples' features add up.
        """
        if key in self._images:
            number = self._images[key].number
            self.drop(key)
        else:
            number = self._next_number
            self._next_number += 1
        counts = counts.cpu()
        labelled = counts.sum(dim=1).nonzero()[:, 0]
        counts = counts[labelled]
        pixels = counts.sum(dim=0)
        self._pixels += pixels
        strata = (counts / self._pixels.clamp(min=1).float()).argmax(dim=1)
        seen = torch.bincount(strata, minlength=len(self._seen)).int()
        self._seen += seen
        self._images[key] = _Image(number, seen, pixels)

        draws = torch.rand(len(labelled), generator=self._generator)
        chosen, slots = self._make_room(draws, strata)
        if not len(chosen):
            return
        device = self._features.device
        if read is None:
            self._features[slots.to(device)] = 0
        else:
            self._write(slots, labelled[chosen], read)
        self._counts[slots] = counts[chosen]
        self._draws[slots] = draws[chosen]
        self._lowest[slots] = 1
        self._strata[slots] = strata[chosen]
        self._numbers[slots] = number

    def _write(
        self, slots: Tensor, locations: Tensor, read: Callable[[Tensor], Sequence[Tensor]]
    ) -> None:
        features = self._features
        most = _VALUES_AT_ONCE * (1 if features.is_cpu else 16)
        size = max(1, most // features.shape[1])
        for own, some in zip(slots.split(size), locations.split(size), strict=True):
            rows = torch.cat([x.to(features.dtype) for x in read(some.to(features.device))], dim=1)
            if features.is_cpu:  # NumPy copies whole rows, and torch one element at a time
                features.view(torch.uint8).numpy()[own.numpy()] = rows.view(torch.uint8).numpy()
            else:
                features.index_copy_(0, own.to(features.device), rows)

    def drop(self, key: Hashable) -> None:
        """Raises a KeyError if there is no such image."""
        image = self._images.pop(key)
        self._seen -= image.seen
        self._pixels -= image.pixels
        self._draws[~self._kept() | (self._numbers == image.number)] = torch.inf
        self._lowest = self._chances()
        self._thresholds.fill_(1)

    def rows(self) -> FeatureSamples:
        """Its features are a view of the sample's own memory, valid until the next `put`."""
        total = self._compact()
        strata, chances = self._strata[:total], self._chances()[:total]
        highest = torch.zeros(len(self._seen)).scatter_reduce(0, strata, chances, "amax")
        weights = highest[strata] / chances
        # Scaled, so that a stratum's rows stand for exactly as many locations as it has.
        sums = torch.zeros_like(self._seen).index_add_(0, strata, weights.double())
        weights *= (self._seen / sums.clamp(min=1)).float()[strata]
        counts = self._counts[:total] * weights[:, None]
        device = self._features.device
        numbers = self._numbers[:total].to(device, copy=True)
        return FeatureSamples(self._features[:total], counts.to(device), numbers)

    def _kept(self) -> Tensor:
        return self._draws < self._thresholds.index_select(0, self._strata)

    def _chances(self) -> Tensor:
        return torch.minimum(self._lowest, self._thresholds[self._strata])

    def _make_room(self, draws: Tensor, strata: Tensor) -> tuple[Tensor, Tensor]:
        """Lowers the thresholds until the new locations below them fit. Gives those locations,
        and a free slot for each.
        """
        rates = (self._quota() / self._seen.clamp(min=1)).float()
        self._thresholds = torch.minimum(self._thresholds, rates)
        while True:
            free = (~self._kept()).nonzero()[:, 0]
            chosen = (draws < self._thresholds[strata]).nonzero()[:, 0]
            if len(chosen) <= len(free):
                return chosen, free[: len(chosen)]
            expected = self._thresholds * self._seen
            self._thresholds[expected >= 0.9 * expected.max()] *= 0.99

    def _compact(self) -> int:
        """Moves the rows that are kept to the front, and gives their number."""
        kept, device = self._kept(), self._features.device
        total = int(kept.sum())
        holes = (~kept[:total]).nonzero()[:, 0]
        late = kept[total:].nonzero()[:, 0] + total
        for to, source in zip(holes.split(4096), late.split(4096), strict=True):
            self._features[to.to(device)] = self._features[source.to(device)]
            for column in (self._counts, self._draws, self._lowest, self._strata, self._numbers):
                column[to] = column[source]
        self._draws[total:] = torch.inf
        return total

    def _quota(self) -> float:
        """The largest q with sum(min(seen, q)) within the capacity."""
        room = float(len(self._draws))
        sizes = sorted(self._seen.tolist())
        for position, size in enumerate(sizes):
            if size * (len(sizes) - position) > room:
                return room / (len(sizes) - position)
            room -= size
        return torch.inf
