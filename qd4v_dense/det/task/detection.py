"""Detection as a task: what the driver needs to train, score, prune and audit a detector."""

import warnings
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from detectron2.config import CfgNode
from PIL import Image

from qd4v_core import runs
from qd4v_core.data.decoding.survey import warn_about
from qd4v_core.data.parts import Parts
from qd4v_core.data.roles import Scored
from qd4v_core.errors import require, some
from qd4v_core.exporting.job import Exportable
from qd4v_core.models.bank import Bank
from qd4v_core.models.loading import files_of_sources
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
from qd4v_core.prediction.model import Predicts
from qd4v_core.progress import in_words, log, quietly
from qd4v_core.reporting.score_tables import branch_titles
from qd4v_core.storage.upgrades import subsets_by_weight
from qd4v_dense.boxes.scores import BoxScores
from qd4v_dense.data.boxes.data import require_boxes, require_trainable
from qd4v_dense.data.boxes.records import GroundTruth
from qd4v_dense.det.config import bands_of, sources_of
from qd4v_dense.det.data.batches import Batches
from qd4v_dense.det.rcnn import Detected
from qd4v_dense.det.task import preparation
from qd4v_dense.det.task.costs import seconds_needed
from qd4v_dense.det.task.fitting import fit_final, fit_fold
from qd4v_dense.det.task.fusing import detect_out_of_fold
from qd4v_dense.det.task.inference import detect_all
from qd4v_dense.det.task.predictor import Predictor
from qd4v_dense.det.task.reading import (
    BoxSet,
    data_name,
    list_for_scoring,
    list_for_training,
    read_for_training,
)
from qd4v_dense.det.task.refit import Refit
from qd4v_dense.det.task.settings import (
    DEFAULT_CONFIG,
    configure,
    keys_given,
    variant,
)
from qd4v_dense.det.task.store import (
    Detector,
    config_files,
    keep_detectors,
    read_checkpoint,
    restore_detector,
    store_detector,
    without_refiner,
)

_WORTH_TIMING = 50  # iterations
_FOLDS = "QD4V.DATA.FOLDS"
_READ_BY = ("IMAGES", "SPLITS", "LAYOUT", "GROUPS", "DRAWN_ON", "BANDS")


@dataclass(frozen=True)
class Settings:
    """`cfg` came from the file `config`, and the keys that the user has `given` are not chosen from
    the data. `data` is there if another process has opened it already.
    """

    cfg: CfgNode
    config: Path
    given: frozenset[str]
    data: BoxSet | None = None


class Detection(Task[Settings, GroundTruth, BoxSet, Detector, Detected]):
    """What only a report, a review or an export needs is imported there, so `load` starts soon."""

    kind = "detector"
    command = "train-det"
    pruned_run = runs.PRUNE_A_DETECTOR
    may_change = preparation.MAY_CHANGE
    keeps_checkpoints = False  # model_final.pth takes their place

    def configure(
        self, config: Path | None, options: Options, device: torch.device, processes: int = 1
    ) -> Settings:
        config = config or DEFAULT_CONFIG
        cfg = configure(config, options, device, processes)
        return Settings(cfg, config, keys_given(config, options))

    def inputs(self, settings: Settings) -> Inputs:
        cfg = settings.cfg
        weights = [*files_of_sources(sources_of(cfg)), *filter(None, [cfg.MODEL.WEIGHTS])]
        return Inputs([cfg.QD4V.DATA.ROOT or None], weights)

    def open(self, settings: Settings, resumed: Resumed | None) -> BoxSet:
        if settings.data is not None:
            return settings.data
        cfg, listed = list_for_training(settings.cfg, settings.given, resumed)
        if not cfg.QD4V.PRESET:  # its mistakes can be found before the wait for the images
            with quietly():
                preparation.starting_model(cfg, settings.config)
        may_choose_folds = bool(cfg.QD4V.PRESET) and _FOLDS not in settings.given
        return replace(read_for_training(cfg, listed), may_choose_folds=may_choose_folds)

    def check(
        self, settings: Settings, data: BoxSet, parts: Parts[GroundTruth], processes: Processes
    ) -> BoxSet:
        roles = parts.kept_apart()
        warn_about({role: [data.seen[x.image] for x in truths] for role, truths in roles.items()})
        require_trainable(parts, data_name(settings.cfg))
        seen = {number for truth in parts.fit for number in truth.classes[~truth.crowd].tolist()}
        classes = data.cfg.QD4V.DATA.CLASSES
        if unseen := [name for number, name in enumerate(classes) if number not in seen]:
            log.warning(f"No training image shows {some(unseen)}.")
        return data

    def build(
        self, settings: Settings, data: BoxSet, parts: Parts[GroundTruth], processes: Processes
    ) -> Detector:
        cfg = preparation.with_choices(data.cfg, settings.given, parts)
        cfg = variant(cfg, {_FOLDS: data.splitter.folds})
        model = preparation.starting_model(cfg, settings.config).to(processes.device)
        preparation.try_a_step(cfg, settings.config, model, parts.fit)
        return Detector(model, variant(cfg, preparation.backbone_values(cfg, model)))

    def identify(self, model: Detector, data: BoxSet, parts: Parts[GroundTruth]) -> dict[str, Any]:
        return preparation.identify(model.cfg, model.model, parts)

    def resume(self, model: Detector, identity: Options, resumed: Resumed) -> Detector:
        """A finished run goes on too, if it is given more iterations."""
        path = resumed.checkpoints.last()
        if path is None:
            return model
        checkpoint = read_checkpoint(path)
        resumed.require_same(checkpoint["qd4v"]["identity"], identity, self.may_change)
        done = checkpoint["iteration"] + 1
        most = model.cfg.SOLVER.MAX_ITER
        require(done <= most, "SOLVER.MAX_ITER", most, f"at least the {done} that are done")
        return replace(model, resume_from=path, done=done)

    def config_files(self, model: Detector) -> Files:
        return config_files(model)

    def announce(
        self, model: Detector, data: BoxSet, parts: Parts[GroundTruth], processes: Processes
    ) -> None:
        cfg, about = model.cfg, self.describe(model)
        titles = branch_titles(about.branches, about.sources).values()
        log.info(
            f"{len(about.classes)} class{'es' * (len(about.classes) > 1)}. {parts} "
            f"Branches: {', '.join(titles)}. Training for "
            f"{cfg.SOLVER.MAX_ITER} iterations of {cfg.SOLVER.IMS_PER_BATCH} on {processes}."
        )
        if model.done:
            log.info(f"Resuming after iteration {model.done}.")
        if cfg.QD4V.PRESET and cfg.SOLVER.MAX_ITER - model.done >= _WORTH_TIMING:
            with preparation.on_trial(model.model), warnings.catch_warnings():
                warnings.filterwarnings("ignore", "torch.meshgrid")
                late = Refit.of(cfg, dict, None).late(parts.held_out)
                batches = Batches(cfg, model.model, parts.fit, model.done, late=late)
                seconds = seconds_needed(batches, parts, processes.count)
            log.info(f"This will take about {in_words(seconds)}, or less if maps are in the cache.")

    def fit(
        self,
        model: Detector,
        data: BoxSet,
        parts: Parts[GroundTruth],
        resources: Resources[Detected],
    ) -> Detector:
        if resources.fold:
            return fit_fold(model, parts, resources)
        return fit_final(model, data, parts, resources)

    def predict(
        self,
        model: Detector,
        data: BoxSet,
        items: Sequence[GroundTruth],
        resources: Resources[Detected],
    ) -> list[Detected]:
        network = model.model.to(resources.device)
        if resources.fold:
            return detect_out_of_fold(model.cfg, network, items, resources)
        return detect_all(network, model.cfg, items, resources)

    def score(
        self,
        model: Detector,
        data: BoxSet,
        items: Sequence[GroundTruth],
        outputs: Sequence[Detected],
    ) -> BoxScores:
        names = model.model.backbone.branch_names
        found = {name: [own.branches[i] for own in outputs] for i, name in enumerate(names)}
        found["fused"] = [own.fused for own in outputs]
        rule, sigmas = model.cfg.QD4V.DATA.RULE, model.cfg.TEST.KEYPOINT_OKS_SIGMAS
        return BoxScores(found, items, model.classes, rule, sigmas)

    def describe(self, model: Detector) -> Description:
        backbone, root = model.model.backbone, model.cfg.QD4V.DATA.ROOT
        refiner = model.model.refiner
        return Description(
            task="detection",
            metric="AP",
            classes=model.classes,
            branches=backbone.branch_names,
            sources=backbone.extractor.sources,
            weights=model.model.fusion.weights.tolist(),
            data=Path(root) if root else None,
            bands=bands_of(model.cfg),
            licences={
                **backbone.extractor.licences,
                **(refiner.sam.encoder.licences if refiner else {}),
            },
        )

    def report(
        self,
        model: Detector,
        data: BoxSet,
        items: Sequence[GroundTruth],
        outputs: Sequence[Detected],
        scores: BoxScores,
        resources: Resources[Detected],
    ) -> Report:
        from qd4v_dense.det.task.report import report_on

        return report_on(model, items, [own.fused for own in outputs], scores)

    def store(self, model: Detector) -> Stored:
        return store_detector(model)

    def restore(self, stored: Stored, path: Path) -> Detector:
        return restore_detector(stored, path)

    def reopen(
        self, model: Detector, folder: Path | None, flags: Options
    ) -> tuple[Detector, BoxSet]:
        data = list_for_scoring(model.cfg, folder, flags)
        return replace(model, cfg=data.cfg), data

    def examine(
        self, model: Detector, data: BoxSet, chosen: Scored[GroundTruth]
    ) -> Examined[Detector, BoxSet]:
        require_boxes(chosen.items, f"The reported images of {data_name(data.cfg)}")
        cfg = data.cfg if chosen.own else variant(data.cfg, {"QD4V.DATA.RULE": data.rule})
        return Examined(replace(model, cfg=cfg), data, data.differences)

    def predictor(self, model: Detector, device: torch.device, flags: Options) -> Predicts:
        return Predictor(model, device, flags)

    def data_options(self, stored: Stored, given: Collection[str]) -> Options:
        config = stored.header["config"]
        keys = (f"QD4V.DATA.{name}" for name in _READ_BY)
        return {key: config[key] for key in keys if config.get(key)}

    def audit(
        self,
        model: Detector,
        data: BoxSet,
        items: Sequence[GroundTruth],
        seen: Sequence[Detected],
    ) -> Audit:
        from qd4v_dense.det.task.review import audit_boxes

        return audit_boxes(model, data.splitter.names(items), items, [own.fused for own in seen])

    def looker(
        self, model: Detector, device: torch.device, bank: Bank
    ) -> Callable[[Image.Image], Look]:
        from qd4v_dense.det.task.review import look_at

        model.model.refiner = None  # the doubt is among the branches
        model.model.to(device)
        return partial(look_at, model, bank)

    def subsets(self, model: Detector) -> Sequence[Options]:
        about = self.describe(model)
        if len(about.branches) == 1:
            return ()
        return model.record["fit"].get("subsets") or subsets_by_weight(
            about.branches, about.weights
        )

    def keep(self, model: Detector, subset: Options) -> Detector:
        return keep_detectors(model, subset)

    def smallest(self, model: Detector) -> Detector:
        subsets = self.subsets(model)
        return without_refiner(keep_detectors(model, subsets[0]) if subsets else model)

    def exportable(self, model: Detector, flags: Options) -> Exportable:
        from qd4v_dense.det.task.export import ExportedDetector

        return ExportedDetector(model, flags)
