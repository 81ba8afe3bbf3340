"""Takes each step's images through all that is frozen, and keeps what will be needed again."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from qd4v_core.devices import choose_dtype, default_workers
from qd4v_core.models.accel.ensembles import faster_ensemble
from qd4v_core.models.ensemble import Branch, Ensemble
from qd4v_core.parallel.processes import Processes
from qd4v_pretrain.augment.transforms import read_transforms
from qd4v_pretrain.augment.views import CropReader, Crops, Key
from qd4v_pretrain.data.folders import ImageFiles
from qd4v_pretrain.measure.phenotypes import dense_agreement
from qd4v_pretrain.train.order import Order
from qd4v_pretrain.train.recipe import Recipe

# On a CPU the trunk takes about this many pixels at a time, so that its maps stay in the cache.
_CPU_PIXELS = 4 * 224 * 224


Move = Callable[[Tensor], Tensor]


class Outputs(NamedTuple):
    """One branch's: the clean view's map (B, D, h, w), logits and `pooled` features (B, D).

    Phenotypes are made of `features`. Those are every view's pooled ones (views, B, D), or for the
    dense phenotype each transform's agreement (K, B, 1).
    """

    maps: Tensor
    features: Tensor
    logits: Tensor
    pooled: Tensor


def run_branch(
    branch: Branch,
    shared: Tensor,
    images: int,
    moves: Sequence[Move] = (),
    as_map: nn.Module | None = None,
) -> Outputs:
    """`as_map` is for a branch whose stages give tokens."""
    last = branch(shared)
    pooled = branch.pool(last).unflatten(0, (-1, images))
    logits = branch.classifier(pooled[0]).float()
    maps = (last if moves else last[:images]).float()
    maps = maps if as_map is None else as_map(maps)
    features = pooled = pooled.float()
    if moves:
        with torch.autocast(last.device.type, enabled=False):
            clean, *others = maps.split(images)
            views = zip(others, moves, strict=True)
            features = torch.stack([dense_agreement(clean, *view) for view in views])[..., None]
    return Outputs(maps[:images], features, logits, pooled[0])


@dataclass(frozen=True)
class Pass:
    """The images that go through the members at once. A step is `accumulate` of these.

    `shared` is the trunk's last map for the clean view and then each of `transforms`, view by
    view. `second` is the same for MoCo's other weak view, and `second_baseline` its projection.
    For the dense phenotype, `moves` has each transform's geometry.
    """

    shared: Tensor
    transforms: list[int]
    baseline: Outputs
    labels: Tensor
    indices: Tensor
    second: Tensor | None = None
    second_baseline: Tensor | None = None
    moves: Sequence[Move] = ()

    def __len__(self) -> int:
        return len(self.indices)

    @property
    def bytes(self) -> int:
        tensors = (self.shared, *self.baseline, self.second, self.second_baseline)
        return sum(t.untyped_storage().nbytes() for t in tensors if t is not None)


class Batches:
    def __init__(
        self, ensemble: Ensemble, images: ImageFiles, recipe: Recipe, processes: Processes
    ) -> None:
        self.recipe = recipe
        self.processes = processes
        self.normalise = ensemble.normalise
        self.order = Order(len(images.paths), recipe)
        self.transforms = read_transforms(recipe.transforms)
        self.pass_size = recipe.batch_size // (processes.count * recipe.accumulate)
        self.reader = CropReader(
            images,
            ensemble.spec.preprocessing,
            recipe.size,
            self.transforms,
            recipe.min_crop,
            crops=2 if recipe.objective == "moco" else 1,
        )
        self.dtype = choose_dtype(recipe.precision, processes.device)
        frozen = faster_ensemble(
            ensemble, self.dtype, processes.device, members=False, convert=not recipe.compile
        )
        self.trunk: Any = torch.compile(frozen.trunk) if recipe.compile else frozen.trunk
        self.baseline = frozen.baseline
        self.as_map = ensemble.readers[-1] if ensemble.readers else None
        self.kept: dict[int, list[Pass]] = {}

    def from_step(self, first: int) -> Iterator[list[Pass]]:
        """This process's share of each step. A kept batch is exactly what would be made again."""
        order, room = self.order, self.room()

        def to_load() -> Iterator[Sequence[Key]]:
            # The workers run ahead of the loop below, so this foresees what will have been kept.
            kept = set(self.kept)
            for batch in map(order.batch_at, range(first, order.steps)):
                if batch not in kept:
                    yield from self._divide(order.keys(batch))
                if batch < room:
                    kept.add(batch)

        loaded = self.read(to_load())
        for batch in map(order.batch_at, range(first, order.steps)):
            passes = self.kept.get(batch) or [
                self.prepare(next(loaded), order.transforms(batch))
                for _ in range(self.recipe.accumulate)
            ]
            if batch < room:
                self.kept[batch] = passes
            yield passes

    def autocast(self) -> AbstractContextManager[Any]:
        if self.dtype == torch.float32:
            return nullcontext()
        return torch.autocast(self.processes.device.type, self.dtype)

    def room(self) -> int:
        """How many batches are kept."""
        order = self.order
        if order.distinct == order.steps:
            return 0
        (crops,) = self.reader.read([order.keys(0)[:1]], self.processes.device)
        images = self.pass_size * self.recipe.accumulate
        size = self.prepare(crops, order.transforms(0)).bytes * images
        return min(order.distinct, int(self.recipe.keep_gb * 1e9 / size))

    def read(self, batches: Iterable[Sequence[Key]]) -> Iterator[Crops]:
        device = self.processes.device
        workers = self.recipe.workers
        count = default_workers(device) if workers is None else workers
        return self.reader.read(batches, device, count)

    @torch.no_grad()
    def prepare(self, crops: Crops, transforms: list[int]) -> Pass:
        count = len(crops.indices)
        shared = self._shared(crops.views(self.transforms, transforms).flatten(0, 1))
        moves = [
            partial(self.transforms[k].move, draws=crops.draws[:, k])
            for k in (transforms if self.recipe.phenotype == "dense" else ())
        ]
        # Only targets ask what the baseline makes of the transformed views.
        if self.recipe.diversity == "targets":
            baseline = run_branch(self.baseline, shared, count, moves, self.as_map)
        else:
            baseline = run_branch(self.baseline, shared[:count], count, (), self.as_map)
        baseline = baseline._replace(maps=baseline.maps.clone())  # a view keeps every map alive
        second = projected = None
        if self.recipe.objective == "moco":
            second = self._shared(crops.clean(1))
            projected = run_branch(self.baseline, second, count).logits
        return Pass(
            shared, transforms, baseline, crops.labels, crops.indices, second, projected, moves
        )

    def _shared(self, views: Tensor) -> Tensor:
        images = self.normalise(views).to(dtype=self.dtype, memory_format=torch.channels_last)
        if images.device.type != "cpu":
            return self.trunk(images)[-1]
        parts = images.split(max(1, _CPU_PIXELS // self.recipe.size**2))
        return torch.cat([self.trunk(part)[-1] for part in parts])

    def _divide(self, keys: Sequence[Key]) -> list[Sequence[Key]]:
        size, count = self.pass_size, self.recipe.accumulate
        starts = range(self.processes.rank * count * size, len(keys), size)[:count]
        return [keys[start : start + size] for start in starts]
