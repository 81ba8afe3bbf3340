"""Reads labelled images as a config's data loader says, each process its share."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from qd4v_core.data.decoding.bands import bands_in
from qd4v_core.data.decoding.images import read_image
from qd4v_core.parallel.prefetching import ahead
from qd4v_core.parallel.processes import Processes
from qd4v_core.settings import checked
from qd4v_dense.data.masks.labels import Labels
from qd4v_dense.data.masks.layouts import Pair
from qd4v_dense.pixels.passes import LabelledViews
from qd4v_dense.pixels.task.config_files import Config
from qd4v_dense.pixels.task.plugin import is_plain_loader, plugin
from qd4v_dense.pixels.task.sizing import limit_in
from qd4v_dense.pixels.task.store import Configured
from qd4v_dense.pixels.views import View, view_of


class _Pairs(Dataset[tuple[View, Tensor]]):
    def __init__(self, pairs: Sequence[Pair], labels: Labels, steps: Sequence[Config]) -> None:
        self.pairs = pairs
        self.labels = labels
        self.bands = bands_in(steps[0])
        self.limit = limit_in(steps)

    def __len__(self) -> int:
        return len(self.pairs)

    def __getitem__(self, index: int) -> tuple[View, Tensor]:
        pair = self.pairs[index]
        view = view_of(read_image(pair.image, self.bands), self.limit)
        return view, torch.from_numpy(self.labels.read(pair))


def workers_of(cfg: Config, key: str) -> int:
    return checked(f"{key}.num_workers", cfg[key].get("num_workers", 0), int, ge=0)


def read_views(
    segmenter: Configured, pairs: Sequence[Pair], key: str = "test_dataloader"
) -> Iterator[tuple[View, Tensor]]:
    """For a plain loader: each image with its mask. The next are decoded meanwhile."""
    dataset = _Pairs(pairs, segmenter.labels, segmenter.cfg[key]["dataset"]["pipeline"])
    workers = workers_of(segmenter.cfg, key)
    return ahead(DataLoader(dataset, batch_size=None, num_workers=workers, collate_fn=tuple))


def labelled_views(
    segmenter: Configured, pairs: Sequence[Pair], processes: Processes, key: str = "test_dataloader"
) -> LabelledViews:
    if not is_plain_loader(segmenter.cfg[key]):
        return plugin().labelled_views(segmenter.cfg[key], pairs)

    def own() -> Iterator[tuple[Tensor, Tensor]]:
        for view, mask in read_views(segmenter, pairs[processes.rank :: processes.count], key):
            yield view.pixels, mask

    return LabelledViews(len(pairs), own)
