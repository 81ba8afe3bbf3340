"""A sample of locations, of a fixed size, drawn from a stream of images."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

# Half the memory of float32, and unlike float16 it cannot overflow.
STORAGE = torch.bfloat16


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

    def __getitem__(self, rows: slice) -> FeatureSamples:
        return FeatureSamples(self.features[rows], self.counts[rows], self.images[rows])

    def growing(self) -> list[tuple[int, FeatureSamples]]:
        """A quarter, a half and all of the images, by their number. Others' rows count for none."""
        images, place = self.images.unique(return_inverse=True)
        steps = {-(-len(images) // step): step for step in (4, 2, 1)}
        return [
            (count, replace(self, counts=self.counts * (place % step == 0)[:, None]))
            for count, step in steps.items()
        ]


def bytes_per_location(width: int, num_classes: int) -> int:
    # Its features; its counts, and the solver's weighted copies of them; its key, stratum, image.
    return 2 * width + 16 * num_classes + 32


class FeatureSampler:
    """Keeps at most `capacity` locations, shared as evenly between the classes as they allow.

    A location belongs to the stratum of its most over-represented class, and draws a uniform key.
    It is kept while that key is below its stratum's threshold. Thresholds only fall, so each one
    of a stratum ends with the same chance, whenever it came; a rare class keeps all its locations.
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
        self._features = torch.empty(capacity, width, dtype=dtype, device=device)
        # The bookkeeping is many small steps, so it stays on the CPU.
        self._counts = torch.zeros(capacity, num_classes)
        self._keys = torch.full((capacity,), torch.inf)
        self._strata = torch.zeros(capacity, dtype=torch.long)
        self._images, self._offered = torch.zeros(capacity, dtype=torch.long), 0
        self._thresholds = torch.ones(num_classes)
        self._seen = torch.zeros(num_classes, dtype=torch.float64)
        self._pixels = torch.zeros(num_classes, dtype=torch.float64)
        self._generator = torch.Generator().manual_seed(seed)

    @property
    def seen(self) -> int:
        return int(self._seen.sum())

    def offer(self, counts: Tensor, read: Callable[[Tensor], Sequence[Tensor]] | None) -> None:
        """Offer an image's locations (n, classes). `read` gives the features of those chosen.

        Without it they are zero. The choice rests on the counts alone, so processes that each
        read some of the images make one choice, and their samples' features add up.
        """
        image, self._offered = self._offered, self._offered + 1
        counts = counts.cpu()
        labelled = counts.sum(dim=1).nonzero()[:, 0]
        counts = counts[labelled]
        self._pixels += counts.sum(dim=0)
        strata = (counts / self._pixels.clamp(min=1).float()).argmax(dim=1)
        self._seen += torch.bincount(strata, minlength=len(self._seen))
        keys = torch.rand(len(labelled), generator=self._generator)

        rates = (self._quota() / self._seen.clamp(min=1)).float()
        self._thresholds = torch.minimum(self._thresholds, rates)
        while True:
            free = (self._keys >= self._thresholds.index_select(0, self._strata)).nonzero()[:, 0]
            chosen = (keys < self._thresholds[strata]).nonzero()[:, 0]
            if len(chosen) <= len(free):
                break
            expected = self._thresholds * self._seen
            self._thresholds[expected >= 0.9 * expected.max()] *= 0.99
        if not len(chosen):
            return

        slots, device = free[: len(chosen)], self._features.device
        self._keys[slots], self._strata[slots] = keys[chosen], strata[chosen]
        self._counts[slots], self._images[slots] = counts[chosen], image
        if read is None:
            self._features[slots.to(device)] = 0
        else:
            blocks = [x.to(self._features.dtype) for x in read(labelled[chosen].to(device))]
            self._features.index_copy_(0, slots.to(device), torch.cat(blocks, dim=1))

    def finish(self) -> FeatureSamples:
        """The sample. It takes over the sampler's memory, so nothing more may be offered."""
        kept = self._keys < self._thresholds[self._strata]
        total, device = int(kept.sum()), self._features.device
        holes, late = (~kept[:total]).nonzero()[:, 0], kept[total:].nonzero()[:, 0] + total
        for to, source in zip(holes.split(4096), late.split(4096), strict=True):
            self._features[to.to(device)] = self._features[source.to(device)]
            for column in (self._counts, self._strata, self._images):
                column[to] = column[source]
        strata = self._strata[:total]
        stands_for = self._seen / torch.bincount(strata, minlength=len(self._seen)).clamp(min=1)
        counts = self._counts[:total].mul_(stands_for.float()[strata, None])
        return FeatureSamples(
            self._features[:total], counts.to(device), self._images[:total].to(device)
        )

    def _quota(self) -> float:
        """The largest q with sum(min(seen, q)) within the capacity."""
        room = float(len(self._keys))
        sizes = sorted(self._seen.tolist())
        for position, size in enumerate(sizes):
            if size * (len(sizes) - position) > room:
                return room / (len(sizes) - position)
            room -= size
        return torch.inf
