"""Reads and checks all that a detector's training needs, before its directory is touched."""

import json
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from detectron2.config import CfgNode
from detectron2.solver import build_lr_scheduler
from detectron2.utils.events import EventStorage

from qd4v_dense.data.boxes.data import check_boxes, fingerprint_boxes, read_boxes, require_trainable
from qd4v_dense.data.boxes.records import GroundTruth
from qd4v_dense.det.commands.batches import Batches
from qd4v_dense.det.commands.crowding import fit_cap
from qd4v_dense.det.commands.inference import detect_all
from qd4v_dense.det.commands.settings import flatten
from qd4v_dense.det.commands.sizing import fit_size
from qd4v_dense.det.commands.store import describe_backbone, starting_model
from qd4v_dense.det.commands.trainer import build_optimiser
from qd4v_dense.det.config import bands_of
from qd4v_dense.det.rcnn import QDRCNN
from qd4v_pretrain.core.errors import InputError, all_at_once, some
from qd4v_pretrain.core.progress import log, quietly
from qd4v_pretrain.core.storage.tensor_files import checksum
from qd4v_pretrain.data.decoding.survey import warn_about
from qd4v_pretrain.data.roles import Parts, at_random, divide
from qd4v_pretrain.models.loading import absolute_backbone

# These say where things are, or what happens after training.
_FREE = (
    *("OUTPUT_DIR", "MODEL.DEVICE", "MODEL.WEIGHTS", "DATALOADER.NUM_WORKERS", "DATASETS."),
    *("TEST.", "QD4V.BACKBONE", "QD4V.SPEC", "QD4V.DATA.ROOT", "QD4V.DATA.LAYOUT"),
    *("QD4V.KEEP_GB", "QD4V.FUSION."),
    *("SOLVER.CHECKPOINT_PERIOD", "INPUT.MIN_SIZE_TEST", "INPUT.MAX_SIZE_TEST"),
    *("MODEL.RPN.PRE_NMS_TOPK_TEST", "MODEL.RPN.POST_NMS_TOPK_TEST"),
)
MAY_CHANGE = (
    *("SOLVER.BASE_LR", "SOLVER.MAX_ITER", "SOLVER.STEPS", "SOLVER.WARMUP_ITERS"),
    *("SOLVER.AMP.ENABLED", "SOLVER.CLIP_GRADIENTS.ENABLED", "SOLVER.CLIP_GRADIENTS.CLIP_VALUE"),
)


def prepare(
    cfg: CfgNode, config: Path, choose_size: bool, choose_cap: bool = False
) -> tuple[QDRCNN, Parts[GroundTruth]]:
    """Completes `cfg` with what the data and the backbone say."""
    settings, root = cfg.QD4V.DATA, Path(cfg.QD4V.DATA.ROOT)
    with all_at_once():
        data = read_boxes(root, settings.SPLITS, settings.LAYOUT)
        with quietly():  # it is done again with the images that pass
            listed = divide(data.splits, at_random(settings.HELD_OUT, cfg.SEED), root)
        if choose_cap:
            fit_cap(cfg, listed.fit + listed.held_out)
        settings.CLASSES = settings.CLASSES or tuple(data.class_names())
        if not settings.CLASSES:
            raise InputError(f"No image in {root} has a box. Add images that have some.")
        settings.ROOT = str(root.resolve())
        settings.RULE = data.rule if settings.RULE == "auto" else settings.RULE
        cfg.MODEL.ROI_HEADS.NUM_CLASSES = len(settings.CLASSES)
        cfg.DATASETS.TRAIN = cfg.DATASETS.TEST = ()
        cfg.QD4V.SPEC = ""
        with _as_mistake(config):
            model = starting_model(cfg)
        checked = check_boxes(data.splits, settings.CLASSES, settings.DRAWN_ON, bands_of(cfg))
    describe_backbone(cfg, model)
    cfg.QD4V.BACKBONE = cfg.QD4V.BACKBONE and absolute_backbone(cfg.QD4V.BACKBONE)

    parts = divide(checked.truths, at_random(settings.HELD_OUT, cfg.SEED), root)
    roles = parts.by_role()
    looked_at = {x.path: x for split in checked.seen.values() for x in split}
    warn_about({role: [looked_at[x.image] for x in truths] for role, truths in roles.items()})
    require_trainable(parts, root)
    seen = {number for truth in parts.fit for number in truth.classes[~truth.crowd].tolist()}
    if unseen := [name for number, name in enumerate(settings.CLASSES) if number not in seen]:
        log.warning(f"No training image shows {some(unseen)}.")
    if cfg.DATALOADER.FILTER_EMPTY_ANNOTATIONS:
        parts.fit[:] = [truth for truth in parts.fit if not truth.crowd.all()]
    if choose_size:
        fit_size(cfg, parts.fit)
    return model, parts


def try_a_step(cfg: CfgNode, config: Path, model: QDRCNN, truths: Sequence[GroundTruth]) -> None:
    """Detectron2 finds most mistakes in a config only when it runs."""
    with _as_mistake(config), EventStorage(), torch.no_grad():
        build_lr_scheduler(cfg, build_optimiser(cfg, model))
        batches = Batches(cfg, model, truths)
        state = {name: x.clone() for name, x in model.detectors.named_buffers()}
        model.train()(list(batches.reader.read(batches.schedule.views(0)[:1], 0)))
        model.detectors.load_state_dict(state, strict=False)
        detect_all(model, cfg, [truths[0].image])


def identify(cfg: CfgNode, model: QDRCNN, parts: Parts[GroundTruth]) -> dict[str, Any]:
    """What a resumed run must share with the one that it continues, wherever the files now lie."""
    settings = json.loads(json.dumps(flatten(cfg)))  # YAML turns inner tuples into lists
    return {
        **{key: value for key, value in settings.items() if not key.startswith(_FREE)},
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
