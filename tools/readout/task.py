"""Classification and regression, as a task of the driver in `qd4v_core.pipeline`."""

from collections import Counter
from collections.abc import Callable, Collection, Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import torch
import yaml
from PIL import Image
from torch import Tensor

from qd4v_core import runs
from qd4v_core.data.decoding.survey import check_images
from qd4v_core.data.parts import Parts
from qd4v_core.data.roles import Scored
from qd4v_core.errors import InputError, require, some
from qd4v_core.exporting.job import Exportable
from qd4v_core.models.bank import Bank
from qd4v_core.models.loading import files_of_sources
from qd4v_core.parallel.processes import Processes
from qd4v_core.pipeline.coverage import Look, disagreement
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
from qd4v_core.progress import log
from qd4v_core.reporting.reports import headline
from qd4v_core.reporting.verdicts import as_matrix, show_confusion
from qd4v_core.setting_files import read_settings
from qd4v_core.storage.tensor_files import checksum, read_tensors
from qd4v_tools.console import shipped_configs
from qd4v_tools.readout.cache import FeatureCache, files_of
from qd4v_tools.readout.data.requirements import require_trainable
from qd4v_tools.readout.data.sources import Source
from qd4v_tools.readout.examples import (
    Examples,
    labels_digest,
    open_examples,
    read_shifted,
    reopen_examples,
    task_of,
)
from qd4v_tools.readout.export import ExportedReadout
from qd4v_tools.readout.features import POOLED, seconds_alone
from qd4v_tools.readout.finetuning import STATE_KIND
from qd4v_tools.readout.fitting import fit_readout
from qd4v_tools.readout.model import (
    Readout,
    backbone_of,
    restore_readout,
    store_readout,
    unfitted_readout,
)
from qd4v_tools.readout.prediction import Predictor
from qd4v_tools.readout.report import PACKAGE, PAGE, suspects_in, worst_images
from qd4v_tools.readout.results import warn_of_crops
from qd4v_tools.readout.scoring import ReadoutScores, among_present, score_all, widened
from qd4v_tools.readout.settings import Settings

_DATA_DIGEST = "the digest of the images and labels"
_READING = ("images", "groups", "drawn_on", "bands", "targets", "task")


class Readouts(Task[Settings, int, Examples, Readout, Tensor]):
    """An image's output is each branch's prediction and then the fusion's, (branches + 1, K)."""

    kind = "readout"
    command = "linear-eval"
    keeps_checkpoints = False

    def configure(self, config: Path | None, options: Options, device: torch.device) -> Settings:
        return read_settings(Settings, config, options, shipped_configs() / "readout")

    def inputs(self, settings: Settings) -> Inputs:
        data = [Source.parse(text).path for text in (settings.named("data"), *settings.shift)]
        return Inputs(data, files_of_sources(backbone_of(settings)))

    def open(self, settings: Settings, resumed: Resumed | None) -> Examples:
        return open_examples(settings, resumed)

    def check(
        self, settings: Settings, data: Examples, parts: Parts[int], processes: Processes
    ) -> Examples:
        whole, method = data.whole, settings.method
        require_trainable(whole, parts, data.metric, data.where)
        if method != "probe":
            require(whole.kind == "classes", "method", method, f"probe for {whole.kind}")
            require(processes.count == 1, "method", method, "probe with --launcher")
            if not parts.held_out:
                raise InputError(
                    f"{data.where} has too few images to hold any out. Use method=probe."
                )
        if whole.kind == "classes":
            known = set(whole.targets[parts.fit + parts.held_out].tolist())
            if unseen := [name for label, name in enumerate(whole.names) if label not in known]:
                log.warning(f"Never predicted, as no training image shows them: {some(unseen)}.")
        shifted = read_shifted(data, whole)
        reported_labels = labels_digest(whole.take(parts.report or parts.out_of_fold), shifted)
        data = replace(data, settings=replace(data.settings, folds=data.splitter.folds))
        # The backbone is loaded here, since images whose features are kept need no decoding.
        readout = unfitted_readout(data.settings, data.source, whole, data.metric)
        data = replace(data, shifted=shifted, reported_labels=reported_labels, unfitted=readout)
        if processes.main:
            cache = FeatureCache(readout.ensemble, readout.view, data.settings, processes)
            cache.check(whole, data.contents, parts.kept_apart())
            others = [file for other in shifted.values() for file in files_of(other.whole.images)]
            check_images(others, data.settings.bands_in_range)
        return data

    def build(
        self, settings: Settings, data: Examples, parts: Parts[int], processes: Processes
    ) -> Readout:
        assert data.unfitted is not None
        return data.unfitted

    def identify(self, model: Readout, data: Examples, parts: Parts[int]) -> dict[str, Any]:
        weights = checksum(model.ensemble.state_dict(), {})
        return {_DATA_DIGEST: data.digest, "the backbone's checksum": weights}

    def resume(self, model: Readout, identity: Options, resumed: Resumed) -> Readout:
        """A probe goes on from the cache of features, and fine-tuning from its last whole epoch."""
        if (state := resumed.checkpoints.state()) is not None:
            resumed.require_same(read_tensors(state, STATE_KIND)[1]["identity"], identity)
        finished = resumed.finished
        if finished is not None and finished.header["config"] == asdict(model.settings):
            return self.restore(finished, Path(runs.MODEL))
        return model

    def config_files(self, model: Readout) -> Files:
        text = yaml.safe_dump(asdict(model.settings), sort_keys=False, allow_unicode=True)
        return {"config.yaml": text}

    def announce(
        self, model: Readout, data: Examples, parts: Parts[int], processes: Processes
    ) -> None:
        count = len(model.names) // 2 if model.kind == "keypoints" else len(model.names)
        frame = "the centre of each image" if model.view.frame == "centre" else "whole images"
        log.info(
            f"{count} {model.kind}. {parts} "
            f"The backbone sees {frame} at {model.view.size} px, on {processes.device}."
        )

    def fit(
        self, model: Readout, data: Examples, parts: Parts[int], resources: Resources[Tensor]
    ) -> Readout:
        return fit_readout(model, data, parts, resources)

    def predict(
        self, model: Readout, data: Examples, items: Sequence[int], resources: Resources[Tensor]
    ) -> Sequence[Tensor]:
        return data.predictions(model, items, resources.processes).unbind(dim=1)

    def score(
        self, model: Readout, data: Examples, items: Sequence[int], outputs: Sequence[Tensor]
    ) -> ReadoutScores:
        scored = data.whole.take(items)
        predictions = torch.stack(list(outputs), dim=1)
        if data.is_shift:
            return ReadoutScores(among_present(predictions, scored), scored, model.metric)
        return ReadoutScores(widened(predictions, scored), scored, model.metric)

    def describe(self, model: Readout) -> Description:
        source = Source.parse(model.settings.named("data"))
        return Description(
            task=task_of(model.kind),
            metric=model.metric,
            classes=model.names,
            branches=model.ensemble.names,
            sources=model.ensemble.sources,
            weights=model.heads.weights.tolist(),
            data=source.path,
            bands=model.settings.bands_in_range,
            data_name=source.name,
            licences=model.ensemble.licences,
        )

    def report(
        self,
        model: Readout,
        data: Examples,
        items: Sequence[int],
        outputs: Sequence[Tensor],
        scores: ReadoutScores,
        resources: Resources[Tensor],
    ) -> Report:
        if model.crops:
            warn_of_crops()
        scored, fused, device = scores.data, scores.predictions[-1], resources.device
        metrics: dict[str, Any] = {
            "classes": scored.names,  # with any that the model does not know
            "backbone": model.ensemble.spec.origin,
            "ensemble": model.ensemble.spec.label,
            "shift": _scores_under_shift(model, data, device),
            "confusion": None,
        }
        dtype = model.settings.dtype_on(device)
        values: dict[str, Any] = {
            "examples": worst_images(scored, fused),
            "seconds": seconds_alone(model.ensemble.to(device), model.view, dtype),
            "confusion": None,
        }
        if model.kind == "classes":
            guesses = fused.argmax(dim=1).tolist()
            confusion = Counter(zip(scored.targets.tolist(), guesses, strict=True))
            metrics["confusion"] = as_matrix(confusion, len(scored.names))
            values["confusion"] = show_confusion(confusion, scored.names)
        return Report(metrics, PACKAGE, PAGE, values)

    def store(self, model: Readout) -> Stored:
        return store_readout(model)

    def restore(self, stored: Stored, path: Path) -> Readout:
        return restore_readout(stored, path)

    def reopen(
        self, model: Readout, folder: Path | None, flags: Options
    ) -> tuple[Readout, Examples]:
        return model, reopen_examples(model, folder, flags)

    def examine(
        self, model: Readout, data: Examples, chosen: Scored[int]
    ) -> Examined[Readout, Examples]:
        """Every image counts and every class may be predicted, unless the data is a shift."""
        scored = data.for_scoring(chosen.items, model)
        if chosen.own and not data.is_shift:
            scored = replace(scored, shifted=read_shifted(data, model))
        labels = labels_digest(scored.whole, scored.shifted)
        stored = asdict(model.settings)
        changed = {key: x for key, x in asdict(data.settings).items() if x != stored[key]}
        if chosen.own and not (changed or data.is_shift) and _has_own_labels(model, data, labels):
            return Examined(model, scored, items=scored.rows)
        variant = "-shift" if data.is_shift else ""
        return Examined(model, scored, {"labels": labels, **changed}, variant, scored.rows)

    def predictor(self, model: Readout, device: torch.device, flags: Options) -> Predicts:
        return Predictor(model, device)

    def data_options(self, stored: Stored, given: Collection[str]) -> Options:
        config = stored.header["config"]
        return {key: config[key] for key in _READING if config.get(key)}

    def audit(
        self, model: Readout, data: Examples, items: Sequence[int], seen: Sequence[Tensor]
    ) -> Audit:
        fused = torch.stack([output[-1] for output in seen])
        return Audit(suspects_in(data.whole.take(items), data.splitter.names(items), fused))

    def looker(
        self, model: Readout, device: torch.device, bank: Bank
    ) -> Callable[[Image.Image], Look]:
        model.ensemble.eval().to(device)
        parts = list(dict.fromkeys([POOLED, *model.pooling.parts]))

        def look(image: Image.Image) -> Look:
            features = model.features_of(model.view(image)[None], parts)
            each = model.predict(features)[:-1, 0].float()
            if model.kind == "classes":
                return Look(features[POOLED][-1], disagreement(each)[None])
            return Look(features[POOLED][-1], each.std(dim=0, correction=0).nanmean()[None])

        return look

    def exportable(self, model: Readout, flags: Options) -> Exportable:
        return ExportedReadout(model)


def _has_own_labels(readout: Readout, data: Examples, labels: str) -> bool:
    """`labels` is the digest of the reported images'. A run without one has that of all."""
    if readout.record["report_labels"] is not None:
        return labels == readout.record["report_labels"]
    same_names = data.whole.names == readout.names
    return same_names and data.digest == readout.record["identity"][_DATA_DIGEST]


def _scores_under_shift(readout: Readout, data: Examples, device: torch.device) -> dict[str, Any]:
    found = {}
    for name, other in data.shifted.items():
        predictions = other.predictions(readout, other.rows, Processes(device))
        scores = score_all(among_present(predictions, other.whole), other.whole)
        found[name] = {**headline(scores, readout.metric), "images": len(other.rows)}
        log.info(f"On {name}, the model scores {found[name]['fused']:.1f}.")
    return found
