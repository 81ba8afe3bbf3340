"""What `linear-eval` and `few-shot` both read and decide before they touch the run."""

from dataclasses import dataclass, replace
from pathlib import Path

import torch
import yaml

from qd4v_core import runs
from qd4v_core.data import groups
from qd4v_core.data.decoding.run_range import deep_among, settle_range
from qd4v_core.data.finding.patterns import Patterns
from qd4v_core.data.placement import require_apart
from qd4v_core.data.sides import has_sides
from qd4v_core.data.split_records import began_with
from qd4v_core.devices import choose_device
from qd4v_core.errors import require
from qd4v_core.models.defaults import CONVNEXT, DINOV2
from qd4v_core.models.features import FeatureExtractor
from qd4v_core.models.loading import absolute_sources, files_of_sources, load_extractor
from qd4v_core.progress import log, quietly
from qd4v_core.setting_files import read_settings
from qd4v_core.settings import as_stored
from qd4v_tools.readout.cache import files_of
from qd4v_tools.readout.data.dataset import METRICS, Data
from qd4v_tools.readout.data.sources import Source
from qd4v_tools.readout.data.views import View
from qd4v_tools.readout.settings import Settings

_DEFAULT = (DINOV2, CONVNEXT)
# These say where things are or how to do the work.
_FREE = ("data", "backbone", "shift", "cache")


@dataclass(frozen=True)
class ReadoutSetup:
    settings: Settings
    device: torch.device
    source: Source
    data: Data
    metric: str
    ensemble: FeatureExtractor
    view: View


def prepare(
    settings: Settings, run: Path, command: str, device: str, *, overwrite: bool, resume: bool
) -> ReadoutSetup:
    chosen_device = choose_device(device)
    backbone = list(_DEFAULT) if settings.backbone is None else settings.backbone
    runs.check_free(
        run, command, overwrite=overwrite, resume=resume, inputs=files_of_sources(backbone)
    )
    settings = replace(settings, groups=groups.as_stored(settings.groups))
    crops_classes = False
    if resume and (run / "config.yaml").is_file():
        earlier = as_stored(read_settings(Settings, run / "config.yaml", {}, run))
        crops_classes = earlier["view"] == "auto"  # only the first release left the view open
        if settings.view == "auto":
            settings.view = earlier["view"]
        if split_by := began_with(run):
            settings.split_by = earlier["split_by"] = split_by
        if settings.folds is None:
            settings.folds = earlier["folds"]
        settings.value_range = settings.value_range or earlier["value_range"]
        now = {key: value for key, value in as_stored(settings).items() if key not in _FREE}
        runs.require_same(run, earlier, now, may_change=())
    source = Source.parse(settings.named("data"))
    require_apart(run, [source.path, *(Source.parse(x).path for x in settings.shift)], resume)
    patterns = Patterns(settings.images)
    data = source.read(
        settings.targets, settings.task, settings.drawn_on, settings.bands, patterns=patterns
    )
    training = _training_files(data, source, settings)
    settings.value_range = settle_range(training, settings.bands_in_range, run if resume else None)
    bands = settings.bands_in_range
    data = replace(data, images=[image._replace(bands=bands) for image in data.images])
    task = "classification" if data.kind == "classes" else "regression"
    require(settings.task in ("auto", task), "task", settings.task, f"{task} for {source.path}")
    metrics = METRICS[data.kind]
    metric = data.metric or metrics[0] if settings.metric == "auto" else settings.metric
    require(metric in metrics, "metric", metric, f"{' or '.join(metrics)} for {data.kind}")

    ensemble = load_extractor(backbone)
    if settings.backbone is None:
        log.info("No backbone is named, so the default members are used.")
    for member in (x for x in ensemble.feature_info if x.source):
        log.info(f"  {member.source}")
    centre = settings.published or (crops_classes and data.kind == "classes")
    frame = settings.view if settings.view != "auto" else "centre" if centre else "whole"
    size = settings.size or (224 if settings.published else ensemble.spec.preprocessing.size)
    resolved = replace(
        settings,
        data=str(source),
        view=frame,
        shift=[str(Source.parse(text)) for text in settings.shift],
        backbone=absolute_sources(backbone),
    )
    view = View(size, frame, settings.views, settings.published or not has_sides(data.names))
    return ReadoutSetup(resolved, chosen_device, source, data, metric, ensemble, view)


def _training_files(data: Data, source: Source, settings: Settings) -> list[Path]:
    """Those that a range is measured on. Few-shot learning may have no train split."""
    files = files_of(data.take(data.rows("train")).images) or files_of(data.images)
    if set(data.splits) == {"train"} and deep_among(files):  # some will be reported on
        with quietly():
            return files_of(data.take(data.parts(source.path, settings).fit).images)
    return files


def write_config(settings: Settings, run: Path) -> None:
    text = yaml.safe_dump(as_stored(settings), sort_keys=False, allow_unicode=True)
    runs.write_text(run / "config.yaml", text)
