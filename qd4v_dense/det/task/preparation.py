"""Reads and checks all that a detector's training needs, before its directory is touched."""

import json
import warnings
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import torch
from detectron2.config import CfgNode
from detectron2.solver import build_lr_scheduler
from detectron2.utils.events import EventStorage

from qd4v_core.data import groups
from qd4v_core.data.decoding.run_range import settle_range
from qd4v_core.data.decoding.survey import warn_about
from qd4v_core.data.roles import Parts, Splitter, last_split
from qd4v_core.data.sides import has_sides
from qd4v_core.errors import InputError, all_at_once, some
from qd4v_core.progress import log, quietly
from qd4v_core.settings import flatten
from qd4v_core.storage.tensor_files import checksum
from qd4v_dense.data.boxes.data import fingerprint_boxes, require_trainable
from qd4v_dense.data.boxes.records import GroundTruth
from qd4v_dense.data.prelabels.origin import class_numbers
from qd4v_dense.det.config import bands_of, sources_of, tiling_of
from qd4v_dense.det.data.batches import Batches
from qd4v_dense.det.rcnn import QDRCNN
from qd4v_dense.det.task.crowding import CAP, fit_cap, most_at_once
from qd4v_dense.det.task.presets import apply_preset
from qd4v_dense.det.task.reading import (
    check_labels,
    data_name,
    describe_labels,
    open_data,
    splitter_of,
)
from qd4v_dense.det.task.scale import fit_scale
from qd4v_dense.det.task.sizing import fit_size
from qd4v_dense.det.task.store import describe_backbone, starting_model
from qd4v_dense.det.task.trainer import build_optimiser

# These say where things are, or what happens after training.
_FREE = (
    *("OUTPUT_DIR", "MODEL.DEVICE", "MODEL.WEIGHTS", "DATALOADER.NUM_WORKERS", "DATASETS."),
    *("TEST.", "QD4V.BACKBONE", "QD4V.SPEC", "QD4V.DATA.ROOT", "QD4V.DATA.LAYOUT"),
    *("QD4V.DETAIL", "QD4V.KEEP_GB", "QD4V.DATA.GROUPS", "QD4V.FUSION.", "QD4V.TILES.ZOOMS"),
    *("SOLVER.CHECKPOINT_PERIOD", "INPUT.MIN_SIZE_TEST", "INPUT.MAX_SIZE_TEST"),
    *("MODEL.RPN.PRE_NMS_TOPK_TEST", "MODEL.RPN.POST_NMS_TOPK_TEST"),
)
MAY_CHANGE = (
    *("SOLVER.BASE_LR", "SOLVER.MAX_ITER", "SOLVER.STEPS", "SOLVER.WARMUP_ITERS"),
    *("SOLVER.AMP.ENABLED", "SOLVER.CLIP_GRADIENTS.ENABLED", "SOLVER.CLIP_GRADIENTS.CLIP_VALUE"),
)


@dataclass(frozen=True)
class Choices:
    """The keys that the user has `given` stay as they are. With `size`, the plain detectors' image
    size is found from the data.
    """

    given: Collection[str] = ()
    size: bool = False


class Prepared(NamedTuple):
    """By the images in `known_by`, `evaluate` tells the run's own data."""

    model: QDRCNN
    parts: Parts[GroundTruth]
    splitter: Splitter[GroundTruth]
    known_by: list[GroundTruth]
    class_numbers: dict[str, str]


def prepare(cfg: CfgNode, config: Path, choices: Choices, resumed: Path | None = None) -> Prepared:
    """Completes `cfg` with what the data and the backbone say.

    With folds nothing is held out at the end, since the fusion is fitted on what they find.
    """
    settings, root, model = cfg.QD4V.DATA, data_name(cfg), None
    if settings.ROOT and (named := [*cfg.DATASETS.TRAIN, *cfg.DATASETS.TEST]):
        log.warning(f"The data is {root}, so DATASETS ({some(list(map(str, named)))}) is not used.")
        cfg.DATASETS.TRAIN = cfg.DATASETS.TEST = ()
    settings.GROUPS = groups.as_stored(settings.GROUPS) or ""
    if sources_of(cfg) or not cfg.MODEL.WEIGHTS:  # a pruned run's config only describes its own
        cfg.QD4V.SPEC = ""
    with all_at_once():
        data = open_data(cfg)
        with quietly():  # it is done again with the images that pass
            listed = (splitter := splitter_of(cfg, data.splits)).divide(data.splits)
        describe_labels(cfg, data)
        _keep_sides(cfg, choices.given)
        value_range = settle_range([item.image for item in listed.fit], bands_of(cfg), resumed)
        settings.VALUE_RANGE = tuple(value_range or ())
        if not cfg.QD4V.PRESET:  # nothing waits for the images, so find its mistakes at once
            if CAP not in choices.given:
                fit_cap(cfg, max(len(item.boxes) for item in listed.fit + listed.held_out))
            with _as_mistake(config):
                model = starting_model(cfg)
        checked = check_labels(cfg, data.splits)
    settings.ROOT = settings.ROOT and str(Path(settings.ROOT).resolve())

    parts = splitter.divide(checked.truths)
    if parts.folds:
        parts = replace(parts, fit=parts.fit + parts.held_out, held_out=[])
    roles = parts.kept_apart()
    looked_at = {x.path: x for split in checked.seen.values() for x in split}
    warn_about({role: [looked_at[x.image] for x in truths] for role, truths in roles.items()})
    require_trainable(parts, root)
    seen = {number for truth in parts.fit for number in truth.classes[~truth.crowd].tolist()}
    if unseen := [name for number, name in enumerate(settings.CLASSES) if number not in seen]:
        log.warning(f"No training image shows {some(unseen)}.")
    if cfg.DATALOADER.FILTER_EMPTY_ANNOTATIONS:
        for own in (parts, *parts.folds):
            own.fit[:] = [truth for truth in own.fit if not truth.crowd.all()]
    if choices.size:
        fit_size(cfg, parts.fit)
    if cfg.QD4V.PRESET:
        apply_preset(cfg, choices.given, parts.fit)
    fit_scale(cfg, choices.given, parts)
    if model is None:
        if CAP not in choices.given:
            fit_cap(cfg, max(most_at_once(cfg, truth) for truth in parts.fit + parts.held_out))
        with _as_mistake(config):
            model = starting_model(cfg)
    describe_backbone(cfg, model)
    last = checked.truths[last_split(checked.truths)]
    return Prepared(model, parts, splitter, parts.report or last, class_numbers(data.items))


def _keep_sides(cfg: CfgNode, given: Collection[str]) -> None:
    """A mirrored left hand would be taught as a left one. Only the user's own flips stay."""
    if not has_sides(cfg.QD4V.DATA.CLASSES):
        return
    cause = "A mirror would exchange classes whose names say left or right"
    if "INPUT.RANDOM_FLIP" not in given and cfg.INPUT.RANDOM_FLIP != "none":
        cfg.INPUT.RANDOM_FLIP = "none"
        log.info(f"{cause}, so images are not mirrored. INPUT.RANDOM_FLIP overrides this.")
    if cfg.INPUT.RANDOM_FLIP != "none" or cfg.QD4V.VERTICAL_FLIP:
        log.warning(f"{cause}, and yet the config sets INPUT.RANDOM_FLIP or QD4V.VERTICAL_FLIP.")


def try_a_step(cfg: CfgNode, config: Path, model: QDRCNN, truths: Sequence[GroundTruth]) -> None:
    """Detectron2 finds most mistakes in a config only when it runs."""
    with _as_mistake(config), EventStorage(), torch.no_grad(), on_trial(model):
        build_lr_scheduler(cfg, build_optimiser(cfg, model))
        batches = Batches(cfg, model, truths)
        entries = list(batches.reader.read(batches.schedule.views(0)[:1], 0))
        model.train()(entries)
        model.eval().detect(entries)


@contextmanager
def on_trial(model: QDRCNN) -> Iterator[None]:
    """The statistics that steps inside gather are this process's own, and are forgotten."""
    buffers = [x for own in (model.detectors, model.quantiser) if own for x in own.buffers()]
    state = [x.clone() for x in buffers]
    if model.quantiser:
        model.quantiser.shared = False
    yield
    if model.quantiser:
        model.quantiser.shared = True
    for buffer, before in zip(buffers, state, strict=True):
        buffer.copy_(before)


def identify(cfg: CfgNode, model: QDRCNN, parts: Parts[GroundTruth]) -> dict[str, Any]:
    """What a resumed run must share with the one that it continues, wherever the files now lie."""
    settings = json.loads(json.dumps(flatten(cfg)))  # YAML turns inner tuples into lists
    in_tiles = any(tiling_of(cfg).cuts(truth.size) for truth in parts.fit)
    free = _FREE if in_tiles else (*_FREE, "QD4V.TILES.")
    return {
        **{key: value for key, value in settings.items() if not key.startswith(free)},
        "the training pictures' digest": fingerprint_boxes(parts.fit)[:16],
        "the backbone's checksum": checksum(model.backbone.state_dict(), {}),
    }


@contextmanager
def _as_mistake(config: Path) -> Iterator[None]:
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "torch.meshgrid")
            yield
    except (AssertionError, LookupError, TypeError, ValueError, ArithmeticError) as error:
        raise InputError(
            f"{config}: Detectron2 cannot build or run this detector ({error!r}). Correct it."
        ) from None
