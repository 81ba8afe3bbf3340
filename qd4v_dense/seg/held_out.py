"""Holds images out of a stock config's training set, where its val split is what it reports on."""

import copy
import os
from pathlib import Path
from typing import Any, NamedTuple

from mmengine.runner import Runner
from mmseg.registry import DATASETS

from qd4v_core.data.roles import HELD_OUT, Splitter
from qd4v_dense.pixels.task.config_files import datasets_in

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
    sections, entries = list(datasets_in(training.dataset)), []
    for number, section in enumerate(sections):
        dataset = DATASETS.build({**section, "indices": None})
        for place in _places(section, len(dataset)):
            entries.append(_Entry(Path(dataset.get_data_info(place)["img_path"]), number, place))
    root = Path(os.path.commonpath([entry.image.absolute().parent for entry in entries]))
    splitter = Splitter[_Entry](root, min(HELD_OUT, _ENOUGH / len(entries)))
    fit, unseen = splitter.hold_out(entries)

    pipeline, parts = next(datasets_in(held_out.dataset)).pipeline, []
    for number, section in enumerate(sections):
        if own := [entry.place for entry in unseen if entry.section == number]:
            parts.append({**section, "pipeline": pipeline, "indices": own})
        if own := [entry.place for entry in fit if entry.section == number]:
            section["indices"] = own
    held_out.dataset = parts[0] if len(parts) == 1 else {"type": "ConcatDataset", "datasets": parts}
    return Loaders(training, held_out)


def _places(section: Any, count: int) -> list[int]:
    """Those that its own ``indices`` name: the first or last so many, or a list."""
    places, indices = list(range(count)), section.get("indices")
    if isinstance(indices, int):
        return places[:indices] if indices >= 0 else places[indices:]
    return places if indices is None else list(indices)


def _files_of(loader: Any) -> list[dict[str, Any]]:
    """What says which images it reads."""
    sections = datasets_in(loader.dataset)
    return [{key: x for key, x in own.items() if key != "pipeline"} for own in sections]
