"""What a task supplies, so that the rest of this package can give it a whole life cycle.

A task holds no state, and never sees a run. docs/architecture.md shows how to add one.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, Generic, NamedTuple, Protocol, TypeVar

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from qd4v_core.data.decoding.bands import Bands
from qd4v_core.data.parts import Parts
from qd4v_core.data.roles import Scored, Splitter
from qd4v_core.errors import InputError
from qd4v_core.models.bank import Bank
from qd4v_core.models.licences import Licences
from qd4v_core.parallel.processes import Processes
from qd4v_core.reporting.resampling import Interval, Resampler
from qd4v_core.storage.checkpoints import Checkpoints

if TYPE_CHECKING:
    from qd4v_core.exporting.job import Exportable
    from qd4v_core.pipeline.coverage import Look
    from qd4v_core.pipeline.ranking import Suspect
    from qd4v_core.prediction.model import Predicts

Record = dict[str, Any]  # how a model was fitted, as plain data that is stored with it
Options = Mapping[str, Any]
Files = Mapping[str, str | bytes]  # by their names in a run
_NONE: Mapping[str, Any] = MappingProxyType({})


class HasRecord(Protocol):
    @property
    def record(self) -> Record:
        """Empty until the model is fitted. It then has at least ``fit``."""


Settings = TypeVar("Settings")
Item = TypeVar("Item")  # an image with its labels
Data = TypeVar("Data", bound="Labelled[Any]")
Model = TypeVar("Model", bound=HasRecord)
Output = TypeVar("Output")  # what every branch and the fusion gave for one item


class Inputs(NamedTuple):
    """What a command reads, and its work directory therefore must not replace."""

    data: Sequence[Path | str | None]
    weights: Sequence[Path | str] = ()


@dataclass(frozen=True)
class Labelled(Generic[Item]):
    """A data set that has been listed. A task's own subclass may hold more.

    With `may_choose_folds`, the user named no folds and they are cheap, so a small set gets some.
    """

    name: str
    splits: Mapping[str, Sequence[Item]]
    splitter: Splitter[Item]
    may_choose_folds: bool = field(default=False, kw_only=True)

    def fingerprint(self, items: Sequence[Item]) -> str:
        """Of these images and their labels, wherever the files lie."""
        raise NotImplementedError

    def unlabelled(self) -> Sequence[Path]:
        """The images with no labels that are learnt from too, once the data is checked."""
        return ()

    def divide(self) -> Parts[Item]:
        return self.splitter.divide(self.splits)

    def usual_folds(self) -> int:
        return self.splitter.usual_folds(self.splits)

    def can_learn_from(self, items: Sequence[Item]) -> bool:
        return True

    def read(self, candidates: Mapping[str, Sequence[Item]]) -> Mapping[str, Sequence[Item]]:
        """The splits to choose scored images from, with at least the `candidates` fully read."""
        return self.splits


@dataclass(frozen=True)
class Resumed:
    """What an interrupted run had settled. `settings` has dotted keys, and is None if it had not
    begun. `finished` is its stored model, if it got that far.
    """

    split_by: str | None
    folds: int | None
    settings: Options | None
    checkpoints: Checkpoints
    finished: Stored | None

    def require_same(self, earlier: Options, now: Options, may_change: Sequence[str] = ()) -> None:
        self.checkpoints.require_same(earlier, now, may_change)


@dataclass(frozen=True)
class Resources(Generic[Output]):
    """What fitting and predicting may use.

    `fold` counts from 1, and is 0 for the model that is kept. That one's fit also gets the outputs
    for `Parts.out_of_fold`. Checkpoints carry the `identity`.
    """

    processes: Processes
    bank: Bank
    checkpoints: Checkpoints
    identity: Options = field(default_factory=dict)
    fold: int = 0
    out_of_fold: Sequence[Output] = ()

    @property
    def device(self) -> torch.device:
        return self.processes.device


class Scores(Protocol):
    """Each image's statistics, from which any weighting of the images can be scored.

    `by_branch` has all the scores of each branch and then of ``fused``, and `metric` is the key of
    the one that leads. `absent` names the classes that are left out of the means.
    """

    metric: str
    by_branch: dict[str, dict[str, Any]]
    absent: Sequence[str] = ()

    def resampled(self, branch: str, times: np.ndarray) -> dict[str, np.ndarray]:
        """By metric, the score for each row of `times` (rows, images): how often each counts."""

    def interval(self, resampler: Resampler, scores: np.ndarray, metric: str) -> Interval:
        return resampler.of_percentage(scores)


class Description(NamedTuple):
    """What the driver says of any model. `sources` and `weights` have each branch's, and `data` is
    where its labelled images were. `data_name` is their name, if it is not that path's. `licences`
    are those of the pre-trained weights that it is made from.
    """

    task: str
    metric: str
    classes: Sequence[str]
    branches: Sequence[str]
    sources: Sequence[str]
    weights: Sequence[float]
    data: Path | None
    bands: Bands | None = None
    data_name: str | None = None
    licences: Licences = MappingProxyType({})


class Stored(NamedTuple):
    """The contents of ``model.safetensors``, and any other `files` of a finished run."""

    tensors: Mapping[str, Tensor]
    header: Mapping[str, Any]
    files: Files = _NONE


@dataclass(frozen=True)
class Examined(Generic[Model, Data]):
    """For scoring a stored model. If it has `differences` from how its run scored these images, or
    a `variant` such as ``-tta``, the run's own results are kept. `items` takes the place of
    those that were chosen, if the task has left some out or `data` numbers them anew.
    """

    model: Model
    data: Data
    differences: Options = field(default_factory=dict)
    variant: str = ""
    items: Sequence[Any] | None = None


class Report(NamedTuple):
    """A task's own keys of ``metrics.json``, its page with that page's values, and other files."""

    metrics: Options = _NONE
    package: str = "qd4v_core"
    page: str = "scores"
    values: Options = _NONE
    files: Files = _NONE


class Audit(NamedTuple):
    """`titles` are those of an overlay's panels, and `legend` has the classes' colours."""

    suspects: Sequence[Suspect]
    titles: Sequence[str] = ()
    legend: Mapping[str, str | None] = _NONE


class Task(Protocol[Settings, Item, Data, Model, Output]):
    """`kind` names its stored models, and `command` its runs. The methods that have a body may be
    left as they are.
    """

    kind: str
    command: str
    pruned_run: str = "prune"
    may_change: Sequence[str] = ()  # the keys of the identity that resuming only warns about
    keeps_checkpoints: bool = True  # once the run is finished

    def configure(self, config: Path | None, options: Options, device: torch.device) -> Settings:
        """Frozen settings, from a config file or the task's default, and dotted keys."""

    def inputs(self, settings: Settings) -> Inputs: ...

    def open(self, settings: Settings, resumed: Resumed | None) -> Data: ...

    def check(
        self, settings: Settings, data: Data, parts: Parts[Item], processes: Processes
    ) -> Data:
        """Refuses data that cannot be trained on, and gives it with what was found in it.

        Its problems are named in one message with those of `open`. Processes exchange nothing
        here, so one that is not the first may skip the work, and get the result in `build`.
        """
        return data

    def build(
        self, settings: Settings, data: Data, parts: Parts[Item], processes: Processes
    ) -> Model:
        """A model that is not yet fitted, with every setting resolved."""

    def identify(self, model: Model, data: Data, parts: Parts[Item]) -> dict[str, Any]:
        """What has to be the same for a run to be resumed, as plain data."""

    def resume(self, model: Model, identity: Options, resumed: Resumed) -> Model:
        """Refuses a checkpoint that does not fit. It may give the model that is `finished`."""
        return model

    def config_files(self, model: Model) -> Files:
        """What a run holds from its start."""
        return {}

    def announce(self, model: Model, data: Data, parts: Parts[Item], processes: Processes) -> None:
        """Says what was chosen, and how long it will take."""

    def fit(
        self, model: Model, data: Data, parts: Parts[Item], resources: Resources[Output]
    ) -> Model:
        """Learns from `parts.fit` and chooses on `parts.held_out`, starting from the model as it
        was built. What an earlier call gave need not stay usable.
        """

    def predict(
        self, model: Model, data: Data, items: Sequence[Item], resources: Resources[Output]
    ) -> Sequence[Output]:
        """In order. Among several processes, only the first needs to get them."""

    def score(
        self, model: Model, data: Data, items: Sequence[Item], outputs: Sequence[Output]
    ) -> Scores: ...

    def describe(self, model: Model) -> Description: ...

    def report(
        self,
        model: Model,
        data: Data,
        items: Sequence[Item],
        outputs: Sequence[Output],
        scores: Any,
        resources: Resources[Output],
    ) -> Report:
        """`scores` is what `score` gave."""
        return Report()

    def store(self, model: Model) -> Stored:
        """The driver adds the record to the header."""

    def restore(self, stored: Stored, path: Path) -> Model:
        """`path` is for messages alone."""

    def reopen(self, model: Model, folder: Path | None, flags: Options) -> tuple[Model, Data]:
        """The model's own data, or that in `folder`, read as it was but for `flags`."""

    def examine(self, model: Model, data: Data, chosen: Scored[Item]) -> Examined[Model, Data]:
        """Refuses images that cannot be scored."""
        return Examined(model, data)

    def predictor(self, model: Model, device: torch.device, flags: Options) -> Predicts:
        """For `qd4v.load` and ``qd4v predict``."""

    def data_options(self, stored: Stored, given: Collection[str]) -> Options:
        """The settings by which a run read and grouped its images, less any that depend on the
        keys that are `given`. ``qd4v audit`` reads that data in the same way.
        """
        return {}

    def inspect(
        self, model: Model, data: Data, items: Sequence[Item], resources: Resources[Output]
    ) -> Sequence[Any]:
        """What `audit` needs of a fold's images."""
        return self.predict(model, data, items, resources)

    def audit(self, model: Model, data: Data, items: Sequence[Item], seen: Sequence[Any]) -> Audit:
        raise InputError(f"The labels of a {self.kind} cannot be audited.")

    def looker(
        self, model: Model, device: torch.device, bank: Bank
    ) -> Callable[[Image.Image], Look]:
        raise InputError(f"A {self.kind} cannot suggest images.")

    def subsets(self, model: Model) -> Sequence[Options]:
        """For ``qd4v prune``. Each has its ``branches``, and the best of each size comes first."""
        return model.record["fit"].get("subsets") or ()

    def keep(self, model: Model, subset: Options) -> Model:
        raise InputError(f"A {self.kind} cannot be pruned.")

    def smallest(self, model: Model) -> Model:
        """For ``export --small``."""
        raise InputError(f"A {self.kind} has no small file.")

    def exportable(self, model: Model, flags: Options) -> Exportable:
        raise InputError(f"A {self.kind} cannot be exported.")


AnyTask = Task[Any, Any, Any, Any, Any]
