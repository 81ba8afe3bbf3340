"""Holds images out of a stock config's training set, where its val split is what it reports on."""

import copy
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from mmengine.runner import Runner
from mmseg.registry import DATASETS

from qd4v_core.data.roles import HELD_OUT, Splitter

_ENOUGH = 200  # held-out images


class Loaders(NamedTuple):
    """The configs of two data loaders."""

    training: Any
    held_out: Any


class _Entry(NamedTuple):
    image: Path
    section: int
    place: int


def carved_loaders(runner: Runner) -> Loaders | None:
    """None if ``val_dataloader`` has images of its own, which the test loader does not."""
    cfg = runner.cfg
    val, test = (cfg.get(key) for key in ("val_dataloader", "test_dataloader"))
    if not (val or test) or (val and test and _files_of(val) != _files_of(test)):
        return None
    training, held_out = copy.deepcopy(cfg.train_dataloader), copy.deepcopy(val or test)
    sections, entries = list(_sections(training.dataset)), []
    for number, section in enumerate(sections):
        dataset = DATASETS.build({**section, "indices": None})
        for place in _places(section, len(dataset)):
            entries.append(_Entry(Path(dataset.get_data_info(place)["img_path"]), number, place))
    root = Path(os.path.commonpath([entry.image.absolute().parent for entry in entries]))
    splitter = Splitter[_Entry](root, min(HELD_OUT, _ENOUGH / len(entries)))
    fit, unseen = splitter.hold_out(entries)

    pipeline, parts = next(_sections(held_out.dataset)).pipeline, []
    for number, section in enumerate(sections):
        if own := [entry.place for entry in unseen if entry.section == number]:
            parts.append({**section, "pipeline": pipeline, "indices": own})
        if own := [entry.place for entry in fit if entry.section == number]:
            section["indices"] = own
    held_out.dataset = parts[0] if len(parts) == 1 else {"type": "ConcatDataset", "datasets": parts}
    return Loaders(training, held_out)


def _sections(dataset: Any) -> Iterator[Any]:
    """Those inside wrappers, such as ``RepeatDataset`` and ``ConcatDataset``."""
    inner = dataset.get("datasets") or [dataset.get("dataset")]
    if inner[0] is None:
        yield dataset
        return
    for own in inner:
        yield from _sections(own)


def _places(section: Any, count: int) -> list[int]:
    """Those that its own ``indices`` name: the first or last so many, or a list."""
    places, indices = list(range(count)), section.get("indices")
    if isinstance(indices, int):
        return places[:indices] if indices >= 0 else places[indices:]
    return places if indices is None else list(indices)


def _files_of(loader: Any) -> list[dict[str, Any]]:
    """What says which images it reads."""
    sections = _sections(loader.dataset)
    return [{key: x for key, x in own.items() if key != "pipeline"} for own in sections]
