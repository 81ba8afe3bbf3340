"""Which images and seeds each step takes: a function of the step, so resuming replays nothing."""

import math
from functools import lru_cache

import numpy as np

from qd4v_pretrain.augment.views import Key
from qd4v_pretrain.train.recipe import Recipe


class Order:
    """Batches are numbered. With `reuse` above 1 later epochs repeat earlier ones' batches, views
    and all, in a new order, so that what the frozen layers made of them can be kept.
    """

    def __init__(self, images: int, recipe: Recipe) -> None:
        self.images, self.recipe = images, recipe
        self.per_epoch = max(1, images // recipe.batch_size)
        self.steps = recipe.steps or max(1, round((recipe.epochs or 0) * self.per_epoch))
        self.fresh_epochs = math.ceil(self.steps / self.per_epoch / recipe.reuse)
        self.distinct = min(self.steps, self.fresh_epochs * self.per_epoch)

    def batch_at(self, step: int) -> int:
        epoch, place = divmod(step, self.per_epoch)
        if epoch >= self.fresh_epochs:
            place = int(_shuffled(self.per_epoch, self.recipe.seed, 1, epoch)[place])
        return epoch % self.fresh_epochs * self.per_epoch + place

    def keys(self, batch: int) -> list[Key]:
        size, seed = self.recipe.batch_size, self.recipe.seed
        epoch, place = divmod(batch, self.per_epoch)
        shuffled = _shuffled(self.images, seed, 0, epoch)
        indices = shuffled.take(range(place * size, (place + 1) * size), mode="wrap")
        seeds = np.random.default_rng([seed, 2, batch]).integers(2**32, size=size)
        return list(zip(indices.tolist(), seeds.tolist(), strict=True))

    def transforms(self, batch: int) -> list[int]:
        """Batches take the transforms in turn, `transforms_per_step` at a time."""
        total = len(self.recipe.transforms) if self.recipe.needs_phenotypes else 0
        count = min(total, self.recipe.transforms_per_step or total)
        return [(batch * count + offset) % total for offset in range(count)]


@lru_cache(maxsize=4)
def _shuffled(count: int, *seeds: int) -> np.ndarray:
    return np.random.default_rng(seeds).permutation(count)
