"""``qd4v suggest``: chooses the images to label next, for any task's model or for none."""

from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image

from qd4v_core.data.decoding.bands import Bands, in_range, renumbered
from qd4v_core.data.decoding.images import read_image
from qd4v_core.data.decoding.run_range import settle_range
from qd4v_core.data.decoding.survey import check_each, look_at
from qd4v_core.data.finding.tree import folder_of
from qd4v_core.data.learnt import names_under
from qd4v_core.data.relations import related_files
from qd4v_core.data.selection import find_splits
from qd4v_core.data.split_records import read_splits
from qd4v_core.data.unlabelled import evenly_spaced, images_in
from qd4v_core.errors import InputError
from qd4v_core.models.bank import Bank
from qd4v_core.models.defaults import DINOV2
from qd4v_core.models.loading import load_extractor
from qd4v_core.pipeline.coverage import Choice, Look, choose, look_without_heads
from qd4v_core.pipeline.ranking import write_ranking
from qd4v_core.pipeline.storing import data_of, load_model
from qd4v_core.pipeline.task import AnyTask
from qd4v_core.progress import log, progress, quietly, without_bars
from qd4v_core.reporting.reports import inline_image
from qd4v_core.reporting.verdicts import counted
from qd4v_core.storage.outputs import Outputs

_TABLE = "suggestions.csv"
_PAGE = "suggestions.html"
_MOST_LABELLED = 500
_MOST_UNLABELLED = 10_000  # each is compared with every other
_MOST_SHOWN = 100


class _Basis(NamedTuple):
    """What the choice rests on: the images to choose from, those that are labelled, and how to
    read and look at one.
    """

    pool: Sequence[Path]
    learnt: Sequence[Path]
    bands: Bands | None
    look: Callable[[Image.Image], Look]


def suggest_first(
    images: Path, out: Path, *, count: int, bands: Bands | None, device: torch.device
) -> list[dict[str, Any]]:
    """As `suggest`, before any image is labelled."""
    outputs = Outputs(out, [_TABLE, _PAGE])
    paths = _images_in(images)
    bands = in_range(bands, settle_range(paths, bands))
    pool = _unlabelled(images, paths, [], [], bands)
    look = partial(look_without_heads, load_extractor(DINOV2).to(device), device)
    return _write(_Basis(pool, [], bands, look), images, count, outputs, out, has_model=False)


def suggest(
    task: AnyTask,
    run: Path,
    images: Path,
    out: Path,
    *,
    count: int,
    data: Path | None,
    bands: Bands | None,
    device: torch.device,
) -> list[dict[str, Any]]:
    """Writes the table and its page to `out`, and gives the table's rows."""
    outputs = Outputs(out, [_TABLE, _PAGE])
    model = load_model(task, run)
    about, look = task.describe(model), task.looker(model, device, Bank())
    bands = renumbered(about.bands, bands)
    learnt, reported = _labelled(run, data_of(run, data) or about.data)
    if not learnt and data is not None:
        raise InputError(f"{data} holds none of the run's images. Pass the folder that it read.")
    if not learnt:
        log.warning(
            "The run's labelled images cannot be found, so some suggestions may resemble them. "
            "If they have moved, pass their folder as --data."
        )
    pool = _unlabelled(images, _images_in(images), learnt, reported, bands)
    return _write(_Basis(pool, learnt, bands, look), images, count, outputs, out, has_model=True)


def _write(
    basis: _Basis, images: Path, count: int, outputs: Outputs, out: Path, has_model: bool
) -> list[dict[str, Any]]:
    pool, learnt, bands, look = basis
    if len(pool) < count:
        log.warning(f"{images} has only {len(pool)} images that could be labelled.")

    with outputs as folder:
        some_learnt = learnt[:: len(learnt) // _MOST_LABELLED + 1]
        looks = []
        for path in progress([*pool, *some_learnt], "Looking at images"):
            with without_bars():
                looks.append(look(read_image(path, bands)))
        choices = choose(looks[: len(pool)], looks[len(pool) :], count)
        doubts = np.array([float(own.doubt.mean()) for own in looks[: len(pool)]])
        names = names_under(images, pool)
        rows = [_row(names[choice.image], choice, doubts) for choice in choices]
        if not has_model:
            rows = [{key: x for key, x in row.items() if key != "disagreement"} for row in rows]
        paths = [pool[choice.image] for choice in choices[:_MOST_SHOWN]]
        shown = [inline_image(read_image(path, bands), 320) for path in paths]
        counts = {"unlabelled": len(pool), "labelled": len(learnt)}
        write_ranking(folder, "suggestions", rows, shown=shown, has_model=has_model, **counts)
    log.info("\n".join(f"  {row['file_name']}" for row in rows[:_MOST_SHOWN]))
    log.info(f"Table: {out / _TABLE}\nPage: {out / _PAGE}")
    return rows


def _labelled(run: Path, data: Path | None) -> tuple[list[Path], list[Path]]:
    """The images that the run learnt from, and those that it reported on."""
    if data is None or not (root := folder_of(data)).is_dir():
        return [], []
    if (recorded := read_splits(run)) is None:
        with quietly():
            splits = find_splits(root)
        learnt = [path for split, paths in splits.items() if split != "test" for path in paths]
        return learnt, list(splits.get("test", ()))
    learnt = [root / name for name in recorded.learnt if (root / name).is_file()]
    return learnt, [root / name for name in recorded.report if (root / name).is_file()]


def _images_in(folder: Path) -> list[Path]:
    if len(paths := images_in(folder)) > _MOST_UNLABELLED:
        log.info(f"Choosing among {_MOST_UNLABELLED:,} of {len(paths):,} images, evenly spaced.")
    return evenly_spaced(paths, _MOST_UNLABELLED)


def _unlabelled(
    folder: Path,
    paths: Sequence[Path],
    learnt: Sequence[Path],
    reported: Sequence[Path],
    bands: Bands | None,
) -> list[Path]:
    """One of each image that is not labelled already, nor a near-duplicate of one that is.

    Where only near-duplicates of training images are left, as in a slow video, those will do.
    """
    labelled = [*learnt, *reported]
    every = list(dict.fromkeys([*labelled, *paths]))
    seen = dict(check_each(every, partial(look_at, bands=bands), "Checking images"))
    known = {seen[path].digest for path in labelled}
    new: dict[bytes, Path] = {}
    for path in paths:
        if seen[path].digest not in known:
            new.setdefault(seen[path].digest, path)
    barred = related_files(list(new.values()), reported)
    allowed = [path for path in new.values() if path not in barred]
    familiar = related_files(allowed, learnt)
    if not (pool := [path for path in allowed if path not in familiar] or allowed):
        raise InputError(f"Every image in {folder} is labelled already. Pass a folder of new ones.")
    if len(pool) < len(paths):
        log.info(f"Left out {len(paths) - len(pool)} images that are labelled, or are copies.")
    return pool


def _row(name: str, choice: Choice, doubts: np.ndarray) -> dict[str, Any]:
    """`doubts` has every unlabelled image's."""
    reason = "It shows something that the images above it do not"
    if choice.stands_for:
        reason = f"It stands for {counted(choice.stands_for, 'other unlabelled image')}"
    if (surer := float(np.mean(doubts < doubts[choice.image]))) >= 0.5:
        reason += f", and the model is less sure of it than of {surer:.0%} of the unlabelled images"
    return {
        "file_name": name,
        "score": round(100 * choice.gain, 3),
        "reason": f"{reason}.",
        "disagreement": round(float(doubts[choice.image]), 4),
        "novelty": round(float(choice.novelty), 4),
    }
