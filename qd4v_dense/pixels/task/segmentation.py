"""Segmentation as a `Task`. It is in plain torch, and leaves to `plugin` what is not."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from PIL import Image
from torch import Tensor

from qd4v_core import runs
from qd4v_core.data import groups
from qd4v_core.data.decoding.bands import bands_in
from qd4v_core.data.decoding.run_range import settle_range
from qd4v_core.data.parts import Parts, last_split
from qd4v_core.data.roles import Scored
from qd4v_core.data.split_records import runs_among
from qd4v_core.errors import InputError
from qd4v_core.exporting.job import Exportable
from qd4v_core.models.bank import Bank
from qd4v_core.models.loading import files_of_sources
from qd4v_core.parallel.lanes import side_by_side
from qd4v_core.parallel.processes import Processes
from qd4v_core.pipeline.coverage import Look
from qd4v_core.pipeline.task import (
    Audit,
    Description,
    Examined,
    Files,
    Inputs,
    Options,
    Report,
    Resources,
    Resumed,
    Stored,
    Task,
)
from qd4v_core.progress import log, progress, quietly
from qd4v_core.reporting.reports import CARVED
from qd4v_dense.data.masks.data import SETTINGS, examine, layout_of, require_labelled
from qd4v_dense.data.masks.layouts import Pair
from qd4v_dense.pixels.outcomes import MaskScores, Outcome
from qd4v_dense.pixels.task import building, fitting, store
from qd4v_dense.pixels.task.branches import keep_branches
from qd4v_dense.pixels.task.building import Written
from qd4v_dense.pixels.task.config import on_trial, read_config, with_data
from qd4v_dense.pixels.task.config_files import value_at, with_value
from qd4v_dense.pixels.task.data import Masks, open_data, reopen_data, survey_data
from qd4v_dense.pixels.task.plugin import needs_plugin, plugin, uses_solver
from qd4v_dense.pixels.task.predictor import Predictor
from qd4v_dense.pixels.task.reading import read_views
from qd4v_dense.pixels.task.store import Configured
from qd4v_dense.pixels.task.unlabelled import folder_in
from qd4v_dense.pixels.views import View, every_mask

_SLOW_TO_CHECK = 1000  # images
_OF_THE_RUN = {"root", "registered", "folds", "held_out", "seed", "split_by", "earlier_runs"}
_OF_THE_CLASSES = {"classes", "palette", "mask_values"}


class Segmentation(Task[Written, Pair, Masks, Configured, Outcome]):
    """What only a report, a review or an export needs is imported there, so `load` starts soon."""

    kind = store.KIND
    command = "train-seg"

    def configure(self, config: Path | None, options: Options, device: torch.device) -> Written:
        path = config or building.default_config(options)
        cfg = read_config(path, options, device)
        if needs_plugin(cfg):
            plugin()  # so that a missing framework is named before the data is read
        if folder := folder_in(cfg):
            cfg = with_value(cfg, "unlabelled", str(folder.resolve()))
        return Written(path, cfg)

    def inputs(self, settings: Written) -> Inputs:
        cfg = settings.cfg
        data = [layout_of(cfg.get("dataset") or {}).root, folder_in(cfg)]
        if cfg.get("load_from"):
            return Inputs(data, [cfg["load_from"]])
        return Inputs(data, files_of_sources(value_at(cfg, "model.backbone.source")))

    def open(self, settings: Written, resumed: Resumed | None) -> Masks:
        cfg, inputs = settings.cfg, self.inputs(settings)
        dataset = {"seed": cfg["randomness"]["seed"], **cfg["dataset"]}
        if resumed is not None and resumed.split_by:
            dataset.setdefault("split_by", resumed.split_by)
        dataset["root"] = str(Path(layout_of(dataset).root).resolve())
        dataset["earlier_runs"] = runs_among([*inputs.weights, *dataset.get("earlier_runs", ())])
        dataset["groups"] = groups.as_stored(dataset.get("groups"))
        if dataset.get("folds") and not uses_solver(cfg):
            raise InputError(
                f"--folds refits heads on kept features, and {settings.path} trains by SGD. "
                "Leave out one of the two."
            )
        return replace(
            open_data(dataset),
            may_choose_folds=dataset.get("folds") is None and uses_solver(cfg),
            resumed=None if resumed is None else resumed.settings,
        )

    def check(
        self, settings: Written, data: Masks, parts: Parts[Pair], processes: Processes
    ) -> Masks:
        cfg, training = settings.cfg, [pair.image for pair in parts.fit]
        value_range = settle_range(training, bands_in(data.dataset), data.resumed)
        data = replace(data, dataset={**data.dataset, "value_range": value_range})
        knows_its_backbone = value_at(cfg, "model.backbone.source") or not cfg.get("preset")
        if len(training) > _SLOW_TO_CHECK and knows_its_backbone and not cfg.get("load_from"):
            with quietly():
                trial = replace(settings, cfg=on_trial(cfg, data.layout))
                building.build_and_try(trial, parts, processes)
        return replace(data, survey=survey_data(cfg, data, parts)) if processes.main else data

    def build(
        self, settings: Written, data: Masks, parts: Parts[Pair], processes: Processes
    ) -> Configured:
        survey = processes.collect(data.survey)[0]
        assert survey is not None
        return building.build_for_training(settings, data, survey, parts, processes)

    def identify(self, model: Configured, data: Masks, parts: Parts[Pair]) -> dict[str, Any]:
        return building.identify(model)

    def resume(self, model: Configured, identity: Options, resumed: Resumed) -> Configured:
        return building.resume(model, identity, resumed)

    def config_files(self, model: Configured) -> Files:
        return store.config_files(model)

    def announce(
        self, model: Configured, data: Masks, parts: Parts[Pair], processes: Processes
    ) -> None:
        fitting.announce(model, parts, processes)

    def fit(
        self, model: Configured, data: Masks, parts: Parts[Pair], resources: Resources[Outcome]
    ) -> Configured:
        fit = fitting.fit_fold if resources.fold else fitting.fit_to_keep
        return fit(model, data, parts, resources)

    def predict(
        self, model: Configured, data: Masks, items: Sequence[Pair], resources: Resources[Outcome]
    ) -> Sequence[Outcome]:
        network, processes = model.model.to(resources.device).eval(), resources.processes
        bank = resources.bank
        compute = fitting.fitting_maps(network, bank) if resources.fold else bank.exact
        if data.tta or needs_plugin(model.cfg):
            return plugin().score(model, items, resources, compute, data.tta)
        own = items[processes.rank :: processes.count]

        def score(labelled: tuple[View, Tensor]) -> Outcome:
            view, truth = labelled
            return Outcome.of(every_mask(network, view, compute), truth, network.num_classes)

        views = read_views(model, own)
        with side_by_side(score, views, resources.device, lambda x: x[0].area) as scored:
            outcomes = list(progress(scored, "Scoring", len(own)))
        shares = processes.send_to_first(outcomes)
        if not processes.main:
            return []
        return [shares[i % len(shares)][i // len(shares)] for i in range(len(items))]

    def score(
        self, model: Configured, data: Masks, items: Sequence[Pair], outputs: Sequence[Outcome]
    ) -> MaskScores:
        return MaskScores(outputs, model.model.fuser.names, model.labels.classes)

    def describe(self, model: Configured) -> Description:
        fuser = model.model.fuser
        teachers = model.record.get("fit", {}).get("distilled", {}).get("licences", {})
        return Description(
            task="segmentation",
            metric="mIoU",
            classes=model.labels.classes,
            branches=fuser.names,
            sources=model.model.backbone.sources,
            weights=fuser.branch_weights(),
            data=Path(model.cfg["dataset"]["root"]),
            bands=model.bands,
            licences={**teachers, **model.model.backbone.extractor.licences},
        )

    def report(
        self,
        model: Configured,
        data: Masks,
        items: Sequence[Pair],
        outputs: Sequence[Outcome],
        scores: MaskScores,
        resources: Resources[Outcome],
    ) -> Report:
        from qd4v_dense.pixels.task.report import report_on

        is_ensemble = fitting.titles_of(model.model).get("baseline") == "baseline"
        if model.model.backbone.fine_tuned and is_ensemble:
            log.info(
                "This baseline was fine-tuned with the members. One backbone is a run of its own."
            )
        return report_on(model, items, outputs, scores, data.tta)

    def store(self, model: Configured) -> Stored:
        return store.store(model)

    def restore(self, stored: Stored, path: Path) -> Configured:
        return store.restore(stored, path)

    def reopen(
        self, model: Configured, folder: Path | None, flags: Options
    ) -> tuple[Configured, Masks]:
        if "tta" in flags:
            if not model.cfg["tta_pipeline"]:
                raise InputError("This run's config had no tta_pipeline. Leave out --tta.")
            plugin()  # so that a missing framework is named before the data is read
        data = reopen_data(model.cfg["dataset"], folder, flags)
        return replace(model, cfg=with_data(model.cfg, data.dataset)), data

    def examine(
        self, model: Configured, data: Masks, chosen: Scored[Pair]
    ) -> Examined[Configured, Masks]:
        reported = {"reported": chosen.items}
        require_labelled(*examine(data.found, reported, data.dataset, images=True))
        is_part = chosen.split == CARVED and not model.record.get("folds")
        part = "report" if is_part else last_split(data.splits)
        cfg = with_value(model.cfg, "test_dataloader.dataset.part", part)
        return Examined(replace(model, cfg=cfg), data, data.differences, "-tta" if data.tta else "")

    def predictor(self, model: Configured, device: torch.device, flags: Options) -> Predictor:
        model.model.to(device)
        return Predictor(model, flags.get("tile"), flags.get("whole_scenes"))

    def data_options(self, stored: Stored, given: Collection[str]) -> Options:
        dataset = store.config_in(stored, Path(runs.MODEL))["dataset"]
        keys = [key for key in SETTINGS if key not in _OF_THE_RUN]
        if "dataset.classes" in given or "dataset.ignore_index" in given:
            keys = [key for key in keys if key not in _OF_THE_CLASSES]
        return {
            f"dataset.{x}": dataset[x] for x in keys if dataset.get(x) not in (None, "", [], {})
        }

    def inspect(
        self, model: Configured, data: Masks, items: Sequence[Pair], resources: Resources[Outcome]
    ) -> Sequence[Any]:
        from qd4v_dense.pixels.task.review import compare

        return compare(model, items, fitting.fitting_maps(model.model, resources.bank))

    def audit(
        self, model: Configured, data: Masks, items: Sequence[Pair], seen: Sequence[Any]
    ) -> Audit:
        from qd4v_dense.pixels.task.review import audit_masks

        return audit_masks(model, data.splitter.names(items), items, seen)

    def looker(
        self, model: Configured, device: torch.device, bank: Bank
    ) -> Callable[[Image.Image], Look]:
        from qd4v_dense.pixels.task.review import look

        compute = fitting.fitting_maps(model.model.to(device), bank)
        return partial(look, Predictor(model, compute=compute))

    def keep(self, model: Configured, subset: Options) -> Configured:
        return keep_branches(model, subset)

    def exportable(self, model: Configured, flags: Options) -> Exportable:
        from qd4v_dense.pixels.task.export import ExportedSegmenter

        return ExportedSegmenter(model, flags)
