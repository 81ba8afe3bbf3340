"""Settles a detector's config from its data, and builds and tries the detector."""

import json
import warnings
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
from detectron2.config import CfgNode
from detectron2.solver import build_lr_scheduler
from detectron2.utils.events import EventStorage

from qd4v_core.data.parts import Parts
from qd4v_core.devices import seed_torch
from qd4v_core.errors import InputError
from qd4v_core.models.loading import absolute_backbone, absolute_sources
from qd4v_core.progress import log
from qd4v_core.settings import flatten
from qd4v_core.storage.tensor_files import checksum
from qd4v_dense.boxes.refiner import doing
from qd4v_dense.data.boxes.data import fingerprint_boxes
from qd4v_dense.data.boxes.records import GroundTruth
from qd4v_dense.det.backbone import SPEC_PREFIX
from qd4v_dense.det.config import tiling_of
from qd4v_dense.det.data.batches import Batches
from qd4v_dense.det.rcnn import QDRCNN
from qd4v_dense.det.refining import SOURCE, SPEC
from qd4v_dense.det.task.crowding import CAP, most_at_once, raised_cap
from qd4v_dense.det.task.presets import log_preset, preset_values
from qd4v_dense.det.task.scale import learnt_scale, log_scale, sizes_for_boxes, usual_tiles
from qd4v_dense.det.task.settings import Values, variant
from qd4v_dense.det.task.store import load_weights, read_checkpoint
from qd4v_dense.det.task.trainer import build_optimiser

# These say where things are, or what happens after training, or how other keys were chosen.
_FREE = (
    *("OUTPUT_DIR", "MODEL.DEVICE", "MODEL.WEIGHTS", "DATALOADER.NUM_WORKERS", "DATASETS."),
    *("TEST.", "QD4V.BACKBONE", "QD4V.SPEC", "QD4V.DATA.ROOT", "QD4V.DATA.LAYOUT"),
    *("QD4V.DETAIL", "QD4V.KEEP_GB", "QD4V.DATA.GROUPS", "QD4V.TILES.ZOOMS"),
    *("QD4V.FIT_SIZE", SOURCE, SPEC),
    *("SOLVER.CHECKPOINT_PERIOD", "INPUT.MIN_SIZE_TEST", "INPUT.MAX_SIZE_TEST"),
    *("MODEL.RPN.PRE_NMS_TOPK_TEST", "MODEL.RPN.POST_NMS_TOPK_TEST"),
)
MAY_CHANGE = (
    *("SOLVER.BASE_LR", "SOLVER.MAX_ITER", "SOLVER.STEPS", "SOLVER.WARMUP_ITERS"),
    *("SOLVER.AMP.ENABLED", "SOLVER.CLIP_GRADIENTS.ENABLED", "SOLVER.CLIP_GRADIENTS.CLIP_VALUE"),
)


def with_choices(cfg: CfgNode, given: Collection[str], parts: Parts[GroundTruth]) -> CfgNode:
    """Each choice sees those before it, and the `given` keys stay as they are."""
    if cfg.QD4V.FIT_SIZE:
        cfg = variant(cfg, sizes_for_boxes(cfg, parts.fit))
    if cfg.QD4V.PRESET:
        cfg = variant(cfg, preset_values(cfg, given, parts.fit))
        log_preset(cfg, parts.fit)
    cfg = variant(cfg, usual_tiles(cfg, given, parts.fit))
    cfg = variant(cfg, learnt_scale(cfg, given, parts))
    log_scale(cfg)
    if CAP not in given:
        truths = parts.fit + parts.held_out
        if cfg.QD4V.PRESET:
            most = max(most_at_once(cfg, truth) for truth in truths)
        else:
            most = max(len(truth.boxes) for truth in truths)
        cfg = variant(cfg, raised_cap(cfg, most))
    if cfg.SOLVER.WARMUP_ITERS >= cfg.SOLVER.MAX_ITER:  # which Detectron2's schedules cannot build
        cfg = variant(cfg, {"SOLVER.WARMUP_ITERS": cfg.SOLVER.MAX_ITER // 2})
        log.info(f"The warm-up is cut to {cfg.SOLVER.WARMUP_ITERS} iterations, half of the run.")
    return cfg


def starting_model(cfg: CfgNode, config: Path) -> QDRCNN:
    """`config` is the file to blame."""
    seed_torch(cfg.SEED)
    with _as_mistake(config):
        model = QDRCNN(cfg)
        if cfg.MODEL.WEIGHTS:
            path = Path(cfg.MODEL.WEIGHTS)
            load_weights(model, read_checkpoint(path)["model"], path)
    return model


def backbone_values(cfg: CfgNode, model: QDRCNN) -> Values:
    """So that the config builds the same network from any folder, and where its files are not."""
    values = {"QD4V.SPEC": SPEC_PREFIX + json.dumps(asdict(model.backbone.spec))}
    if model.refiner is not None:
        values[SPEC] = SPEC_PREFIX + json.dumps(model.refiner.sam.spec)
        values[SOURCE] = cfg.QD4V.REFINER.SOURCE and absolute_backbone(cfg.QD4V.REFINER.SOURCE)
    for key in ("BACKBONE", "BACKBONES", "DETAIL"):
        if named := cfg.QD4V[key]:
            values[f"QD4V.{key}"] = absolute_sources(named)
    return values


def try_a_step(cfg: CfgNode, config: Path, model: QDRCNN, truths: Sequence[GroundTruth]) -> None:
    """Detectron2 finds most mistakes in a config only when it runs."""
    with _as_mistake(config), EventStorage(), torch.no_grad(), on_trial(model):
        build_lr_scheduler(cfg, build_optimiser(cfg, model))
        batches = Batches(cfg, model, truths)
        entries = list(batches.reader.read(batches.schedule.views(0)[:1], 0))
        model.train()(entries)
        with doing(model.refiner, "nothing"):
            model.eval().detect(entries)


@contextmanager
def on_trial(model: QDRCNN) -> Iterator[None]:
    """The statistics that steps inside gather are forgotten."""
    buffers = [x for own in (model.detectors, model.quantiser) if own for x in own.buffers()]
    state = [x.clone() for x in buffers]
    yield
    for buffer, before in zip(buffers, state, strict=True):
        buffer.copy_(before)


def identify(cfg: CfgNode, model: QDRCNN, parts: Parts[GroundTruth]) -> dict[str, Any]:
    """What a resumed run must share with the one that it continues, wherever the files now lie."""
    settings = json.loads(json.dumps(flatten(cfg)))  # YAML turns inner tuples into lists
    in_tiles = any(tiling_of(cfg).cuts(truth.size) for truth in parts.fit)
    free: tuple[str, ...] = _FREE if in_tiles else (*_FREE, "QD4V.TILES.")
    if cfg.QD4V.REFIT:  # it learns from the held-out images, so it cannot be fused again
        settings["the held-out images' digest"] = fingerprint_boxes(parts.held_out)[:16]
    else:
        free += ("QD4V.FUSION.", "QD4V.REFINER.")
    return {
        **{key: value for key, value in settings.items() if not key.startswith(free)},
        "the training images' digest": fingerprint_boxes(parts.fit)[:16],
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
