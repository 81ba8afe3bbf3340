"""Detectron2's own Faster R-CNN with an FPN, fine-tuned from timm's ResNet-18.

Its heads, sampling, optimiser and steps of the learning rate are those of Detectron2's COCO
configs. To suit a CPU, batches are of two images, seen at about their own size.
"""

import re
import statistics
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import timm
import torch
from detectors import pycocotools_scores
from detectron2.config import CfgNode, get_cfg
from detectron2.data import DatasetMapper, build_detection_train_loader
from detectron2.modeling import build_model
from detectron2.solver import build_optimizer
from detectron2.structures import BoxMode
from detectron2.utils.env import seed_all_rng
from detectron2.utils.events import EventStorage
from torch import Tensor

from qd4v_core.models.defaults import RESNET
from qd4v_dense.data.boxes.records import GroundTruth

_WARM_UP, _DROPS = 0.1, (2 / 3, 8 / 9)  # as fractions of the time
_RENAMED = {
    r"^(conv1|bn1)": r"stem.\1",
    r"^layer(\d)": lambda found: f"res{int(found[1]) + 1}",
    r"bn(\d)": r"conv\1.norm",
    "downsample.0": "shortcut",
    "downsample.1": "shortcut.norm",
}


def as_detectron2(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """A timm ResNet's weights, under the names of Detectron2's."""
    kept = {k: x for k, x in tensors.items() if not re.search(r"num_batches|^fc\.", k)}
    for old, new in _RENAMED.items():
        kept = {re.sub(old, new, name): x for name, x in kept.items()}  # type: ignore[call-overload]
    return kept


def stock_detector(classes: int, side: int, device: torch.device) -> tuple[CfgNode, Any]:
    cfg, resnet = get_cfg(), timm.create_model(RESNET, pretrained=True)
    model, known, levels = cfg.MODEL, resnet.pretrained_cfg, [f"res{i}" for i in range(2, 6)]
    model.update(DEVICE=str(device), PIXEL_MEAN=[255 * x for x in known["mean"]])
    model.PIXEL_STD = [255 * x for x in known["std"]]
    model.BACKBONE.NAME, model.FPN.IN_FEATURES = "build_resnet_fpn_backbone", levels
    model.RESNETS.update(DEPTH=18, RES2_OUT_CHANNELS=64, STRIDE_IN_1X1=False, OUT_FEATURES=levels)
    model.ANCHOR_GENERATOR.SIZES = [[32 << i] for i in range(5)]
    model.RPN.update(IN_FEATURES=[f"p{i}" for i in range(2, 7)], PRE_NMS_TOPK_TRAIN=2000)
    model.RPN.update(PRE_NMS_TOPK_TEST=1000, POST_NMS_TOPK_TRAIN=1000)
    model.ROI_HEADS.update(NAME="StandardROIHeads", IN_FEATURES=model.RPN.IN_FEATURES[:4])
    model.ROI_HEADS.NUM_CLASSES = classes
    model.ROI_BOX_HEAD.update(NAME="FastRCNNConvFCHead", NUM_FC=2, POOLER_RESOLUTION=7)
    sides = tuple(round(side * x / 25) for x in range(20, 26))  # as 640 to 800 are of 800
    cfg.INPUT.update(FORMAT="RGB", MIN_SIZE_TRAIN=sides, MIN_SIZE_TEST=side)
    detector = build_model(cfg)
    detector.backbone.bottom_up.load_state_dict(as_detectron2(resnet.state_dict()))
    return cfg, detector.to(memory_format=torch.channels_last)


def _record(truth: GroundTruth) -> dict[str, Any]:
    objects = zip(truth.boxes.tolist(), truth.classes.tolist(), strict=True)
    boxes = [{"bbox": x, "bbox_mode": BoxMode.XYXY_ABS, "category_id": n} for x, n in objects]
    return {"file_name": str(truth.image), "annotations": boxes}


def fit_and_score(
    train: Sequence[GroundTruth],
    scored: tuple[Sequence[Any], Any],
    lr: float,
    gone: Iterable[float],
    device: torch.device,
) -> dict[str, float]:
    """Takes a step for each of `gone`. `scored` is some images, and their labels as COCO's JSON
    has them. Scoring costs it no time, and a run that diverges scores 0.
    """
    seed_all_rng(0)
    (paths, labels), steps = scored, 0
    side = statistics.median_low(min(truth.size) for truth in train)
    cfg, model = stock_detector(len(labels["categories"]), side, device)
    records = [_record(truth) for truth in train if len(truth.boxes)]
    loader = build_detection_train_loader(
        records, mapper=DatasetMapper(cfg, True), total_batch_size=2
    )
    optimiser = build_optimizer(cfg, model.train())
    with EventStorage():
        for fraction, batch in zip(gone, loader, strict=False):
            factor = min(1, 0.001 + fraction / _WARM_UP) * 0.1 ** sum(fraction > x for x in _DROPS)
            for group in optimiser.param_groups:
                group["lr"] = lr * factor
            try:
                torch.stack(list(model(batch).values())).sum().backward()
            except FloatingPointError:
                return {"score": 0, "steps": steps}
            optimiser.step()
            optimiser.zero_grad()
            steps += 1

    read, found = DatasetMapper(cfg, False), []
    for image, path in zip(labels["images"], paths, strict=True):
        with torch.no_grad():
            own = model.eval()([read({"file_name": str(path)})])[0]["instances"].to("cpu")
        boxes = BoxMode.convert(own.pred_boxes.tensor, BoxMode.XYXY_ABS, BoxMode.XYWH_ABS)
        found += [
            {"image_id": image["id"], "category_id": int(n), "bbox": x.tolist(), "score": float(s)}
            for x, n, s in zip(boxes, own.pred_classes, own.scores, strict=True)
        ]
    score = pycocotools_scores(labels, {**labels, "annotations": found}, "bbox")[0] if found else 0
    return {"score": score, "steps": steps}
