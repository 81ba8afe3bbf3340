"""A readout's labelled images as the driver takes them: for training, or for a stored model."""

from __future__ import annotations

import zlib
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from qd4v_core.data import groups
from qd4v_core.data.decoding.run_range import deep_among, settle_range
from qd4v_core.data.finding.patterns import Patterns
from qd4v_core.data.finding.tree import folder_of
from qd4v_core.data.fingerprints import fingerprint
from qd4v_core.errors import InputError, require
from qd4v_core.parallel.processes import Processes
from qd4v_core.pipeline.task import Labelled, Options, Resumed
from qd4v_core.progress import quietly
from qd4v_tools.readout.cache import (
    Contents,
    FeatureCache,
    contents_of,
    files_of,
    fingerprint_images,
)
from qd4v_tools.readout.data.dataset import METRICS, Data
from qd4v_tools.readout.data.sources import Source
from qd4v_tools.readout.features import Part
from qd4v_tools.readout.model import Readout
from qd4v_tools.readout.scoring import align, require_scorable
from qd4v_tools.readout.settings import Settings, stored_settings

# These say where things are or how to do the work, so they may change when a run is resumed.
_FREE = ("data", "backbone", "shift", "cache")


@dataclass(frozen=True)
class Examples(Labelled[int]):
    """An item is a row of `whole`, which was read from `source` with these `settings`.

    `shifted` has the other data sets to test on. Each of those `is_shift`, and is scored only among
    the classes that it shares with the model. Checking them for training gives `reported_labels`,
    which is a `labels_digest`, and the `unfitted` model. `features` are its frozen backbone's for
    every row, once they have been extracted.
    """

    source: Source
    whole: Data
    settings: Settings
    metric: str
    shifted: Mapping[str, Examples] = field(default_factory=dict)
    is_shift: bool = False
    reported_labels: str = ""
    unfitted: Readout | None = None
    features: dict[Part, Tensor] = field(default_factory=dict)

    @classmethod
    def of(
        cls, source: Source, whole: Data, settings: Settings, metric: str, is_shift: bool = False
    ) -> Examples:
        splits, splitter = whole.by_split(), whole.splitter(source.path, settings)
        return cls(
            source.name, splits, splitter, source, whole, settings, metric, is_shift=is_shift
        )

    @property
    def rows(self) -> range:
        return range(len(self.whole.images))

    @property
    def where(self) -> str:
        return str(self.source.path)

    @cached_property
    def contents(self) -> Contents:
        return contents_of(self.whole)

    @property
    def digest(self) -> int:
        """Of every image and label."""
        splits = str(sorted(self.contents.splits.items()))
        return zlib.crc32(self.whole.targets.tobytes() + splits.encode())

    def fingerprint(self, items: Sequence[int]) -> str:
        return fingerprint_images([self.whole.images[row] for row in items])

    def can_learn_from(self, items: Sequence[int]) -> bool:
        return self.whole.labels_differ(items)

    def predictions(self, readout: Readout, rows: Sequence[int], processes: Processes) -> Tensor:
        """(branches + 1, rows, K). All processes but the first get no rows."""
        if not self.features:
            cache = FeatureCache(readout.ensemble, readout.view, self.settings, processes)
            return readout.predict(cache.of(self.whole.take(rows), readout.pooling.parts))
        return readout.predict(self.features, rows) if processes.main else torch.empty(0, 0, 0)

    def for_scoring(self, rows: Sequence[int], known: Data | Readout) -> Examples:
        """Only these `rows`, with their classes or targets numbered as the `known` ones are."""
        scored = align(self.whole.take(rows), known.kind, known.names, self.where, self.is_shift)
        require_scorable(scored, self.metric, self.where)
        return Examples.of(self.source, scored, self.settings, self.metric, self.is_shift)


def open_examples(settings: Settings, resumed: Resumed | None) -> Examples:
    """Their settings are those of a `resumed` run, and have the range of deep images."""
    settings = replace(settings, groups=groups.as_stored(settings.groups))
    if resumed is not None:
        settings = _as_it_began(settings, resumed)
    source = Source.parse(settings.named("data"))
    patterns = Patterns(settings.images)
    whole = source.read(
        settings.targets, settings.task, settings.drawn_on, settings.bands, patterns=patterns
    )
    training = _training_files(whole, source, settings)
    earlier = None if resumed is None else resumed.settings
    value_range = settle_range(training, settings.bands_in_range, earlier)
    settings = replace(settings, value_range=value_range)
    whole = whole.with_bands(settings.bands_in_range)

    task = task_of(whole.kind)
    require(settings.task in ("auto", task), "task", settings.task, f"{task} for {source.path}")
    metrics = METRICS[whole.kind]
    metric = settings.metric
    if metric == "auto":
        metric = whole.metric or metrics[0]
    require(metric in metrics, "metric", metric, f"{' or '.join(metrics)} for {whole.kind}")
    # A probe's folds are cheap, as they share its features.
    may_choose_folds = settings.folds is None and settings.method == "probe"
    return replace(Examples.of(source, whole, settings, metric), may_choose_folds=may_choose_folds)


def reopen_examples(readout: Readout, folder: Path | None, flags: Options) -> Examples:
    """The readout's own data, or that in `folder`. `flags` change how it is read."""
    reading = {key: flags[key] for key in ("drawn_on", "bands", "images") if key in flags}
    settings = replace(readout.settings, **reading)
    source = Source.parse(str(folder or settings.named("data")))
    whole = _read_like(readout, source, settings, flags.get("images"))
    return Examples.of(source, whole, settings, readout.metric, is_shift="shift" in flags)


def read_shifted(own: Examples, known: Data | Readout) -> dict[str, Examples]:
    """Each other data set's test split, else its val split, else all of it."""
    found = {}
    for source in map(Source.parse, own.settings.shift):
        if source.name in found:
            raise InputError(f"Two data sets in --shift are called {source.name}. Rename one.")
        whole = _read_like(known, source, own.settings)
        other = Examples.of(source, whole, own.settings, own.metric, is_shift=True)
        found[source.name] = other.for_scoring(other.splits[whole.last_split], known)
    return found


def labels_digest(reported: Data, shifted: Mapping[str, Examples]) -> str:
    """Of all that the scores depend on, besides the model and the reported images."""
    others = [other.whole for other in shifted.values()]
    labels = []
    for data in (reported, *others):
        labels.append(np.asarray(data.targets, float))
        if data.units is not None:
            labels.append(np.asarray(data.units, float))
    return fingerprint([*labels, *(fingerprint_images(data.images) for data in others)])


def task_of(kind: str) -> str:
    return "classification" if kind == "classes" else "regression"


def _as_it_began(settings: Settings, resumed: Resumed) -> Settings:
    """Fills in what the run had chosen, and refuses any other change."""
    stored = resumed.settings if resumed.finished is None else resumed.finished.header["config"]
    if stored is None:
        return settings
    earlier = stored_settings(stored)
    if resumed.split_by:
        earlier = replace(earlier, split_by=resumed.split_by)
        settings = replace(settings, split_by=resumed.split_by)
    if settings.view == "auto":
        settings = replace(settings, view=earlier.view)
    if settings.folds is None:
        settings = replace(settings, folds=earlier.folds)
    settings = replace(settings, value_range=settings.value_range or earlier.value_range)
    fixed = {key: value for key, value in asdict(settings).items() if key not in _FREE}
    resumed.require_same(asdict(earlier), fixed)
    return settings


def _training_files(data: Data, source: Source, settings: Settings) -> list[Path]:
    """Those that a range is measured on. Few-shot learning may have no train split."""
    files = files_of(data.take(data.rows("train")).images) or files_of(data.images)
    if set(data.splits) == {"train"} and deep_among(files):  # some will be reported on
        with quietly():
            return files_of(data.take(data.parts(source.path, settings).fit).images)
    return files


def _read_like(
    known: Data | Readout, source: Source, settings: Settings, images: str | None = None
) -> Data:
    """Other data may be laid out another way, so the run's pattern holds only where it fits."""
    patterns = Patterns(images or (None if source.known_as else settings.images))
    if images is None:
        patterns = patterns.if_found(folder_of(source.path))
    return source.read(
        settings.targets,
        task_of(known.kind),
        settings.drawn_on,
        settings.bands_in_range,
        crops=known.crops,
        patterns=patterns,
    )
