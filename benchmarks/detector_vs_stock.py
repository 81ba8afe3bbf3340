"""Times training all of a frozen ensemble's detectors against one stock run for each branch.

Stock is Detectron2's own ResNet, GeneralizedRCNN, loader and loop, with the same weights, config
and optimiser. `--fraction` cuts the images and the iterations alike, so views recur as in a full
run of the config.
"""

from __future__ import annotations

import argparse
import json
import re
import resource
import statistics
import time
import warnings
from collections.abc import Sequence
from typing import Any

import torch
from detectron2.config import CfgNode
from detectron2.data import DatasetMapper, build_detection_train_loader, detection_utils
from detectron2.data import transforms as T
from detectron2.engine import SimpleTrainer, hooks
from detectron2.modeling import GeneralizedRCNN
from detectron2.solver import build_lr_scheduler
from detectron2.structures import BoxMode
from machine import cold_cache, count_flops, describe_machine, matrix_rates

from qd4v_core.data.parts import Parts
from qd4v_core.devices import choose_device
from qd4v_core.models.bank import Bank
from qd4v_core.parallel.processes import Processes
from qd4v_core.pipeline.task import Resources
from qd4v_core.pipeline.training import prepare
from qd4v_core.storage.checkpoints import Checkpoints
from qd4v_dense.data.boxes.records import GroundTruth
from qd4v_dense.det.backbone import QDBackbone
from qd4v_dense.det.task.detection import Detection
from qd4v_dense.det.task.settings import variant
from qd4v_dense.det.task.trainer import build_optimiser, train
from qd4v_tools.console import find_config, run_command, split_options


def stock_model(cfg: CfgNode, ours: QDBackbone, output: int) -> GeneralizedRCNN:
    levels, (stem, *stages) = ours.levels[output], ours.extractor.select([output]).stages()
    resnet = {
        "MODEL.BACKBONE.NAME": "build_resnet_fpn_backbone",
        "MODEL.RESNETS.DEPTH": int(ours.spec.architecture.removeprefix("resnet")),
        "MODEL.RESNETS.STRIDE_IN_1X1": False,
        "MODEL.RESNETS.OUT_FEATURES": list(levels),
        "MODEL.RESNETS.RES2_OUT_CHANNELS": levels["res2"].channels,
    }
    cfg = variant(cfg, resnet)
    model, tensors = GeneralizedRCNN(cfg), stem.module.state_dict(prefix="stem.")
    for level, stage in zip(levels, stages, strict=True):
        tensors.update(stage.module.state_dict(prefix=f"{level}."))
    names = {r"bn(\d)": r"conv\1.norm", "downsample.0": "shortcut", "downsample.1": "shortcut.norm"}
    for old, new in names.items():
        tensors = {re.sub(old, new, k): v for k, v in tensors.items() if "num_batches" not in k}
    model.backbone.bottom_up.load_state_dict(tensors)
    return model.to(cfg.MODEL.DEVICE)


def train_stock(cfg: CfgNode, model: GeneralizedRCNN, truths: Sequence[GroundTruth]) -> None:
    records = [
        {
            "file_name": str(truth.image),
            "annotations": [
                {"bbox": corners, "bbox_mode": BoxMode.XYXY_ABS, "category_id": number}
                for corners, number in zip(truth.boxes.tolist(), truth.classes, strict=True)
            ],
        }
        for truth in truths
    ]
    steps = detection_utils.build_augmentation(cfg, True)
    steps += [T.RandomFlip(horizontal=False, vertical=True)] * cfg.QD4V.VERTICAL_FLIP
    loader = build_detection_train_loader(
        records,
        mapper=DatasetMapper(True, augmentations=steps, image_format=cfg.INPUT.FORMAT),
        total_batch_size=cfg.SOLVER.IMS_PER_BATCH,
        num_workers=0 if cfg.MODEL.DEVICE == "cpu" else cfg.DATALOADER.NUM_WORKERS,
    )
    trainer = SimpleTrainer(model, loader, build_optimiser(cfg, model))
    trainer.register_hooks(
        [hooks.LRScheduler(scheduler=build_lr_scheduler(cfg, trainer.optimizer))]
    )
    trainer.train(0, cfg.SOLVER.MAX_ITER)


def compare(args: argparse.Namespace) -> None:
    config, device = find_config(args.config), choose_device(args.device)
    named = {"QD4V.DATA.ROOT": args.data, "QD4V.BACKBONE": args.backbone}
    task, processes = Detection(), Processes(device)
    settings = task.configure(config, {**split_options(args.cfg_options), **named}, device)
    prepared = prepare(task, settings, processes)
    built: Any = prepared.model
    model, cfg, fit = built.model, built.cfg, prepared.parts.fit
    truths = fit[: max(cfg.SOLVER.IMS_PER_BATCH, round(args.fraction * len(fit)))]
    iterations = max(2, round(args.fraction * cfg.SOLVER.MAX_ITER))
    schedule = {
        "SOLVER.MAX_ITER": iterations,
        "SOLVER.WARMUP_ITERS": min(cfg.SOLVER.WARMUP_ITERS, iterations // 2),
        "SOLVER.STEPS": (),
    }
    cfg = variant(cfg, schedule)

    def now() -> float:
        if device.type == "cuda":
            torch.cuda.synchronize()
        return time.perf_counter()

    @cold_cache()
    def train_ours() -> None:
        with Checkpoints.temporary() as checkpoints:
            train(cfg, model, Parts(truths, [], [], ""), Resources(processes, Bank(), checkpoints))

    start = now()
    train_ours()
    ours, best = now() - start, statistics.median(matrix_rates(device, torch.float32))
    peak, stock = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6, []
    for output in range(len(model.detectors)):
        single, start = stock_model(cfg, model.backbone, output), now()
        train_stock(cfg, single, truths)
        stock.append(now() - start)
    flops = count_flops(train_ours)
    result = {
        "machine": describe_machine(),
        "images": len(truths),
        "iterations": cfg.SOLVER.MAX_ITER,
        "seconds": round(ours, 1),
        "peak_gb": round(peak, 2),
        "stock_seconds": [round(seconds, 1) for seconds in stock],
        "GFLOP/s": round(flops / ours / 1e9),
        "matrix": round(best / 1e9),
        "ratios": {
            "Times as fast as a stock run for each": round(sum(stock) / ours, 2),
            "Fraction of the matrix-multiply rate, float32": round(flops / ours / best, 2),
        },
    }
    print(json.dumps(result))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", required=True)
    parser.add_argument("--backbone", required=True, help="an ensemble of a plain ResNet")
    parser.add_argument("--config", default="bccd_qd.yaml")
    parser.add_argument("--fraction", type=float, default=0.03)
    parser.add_argument("--device", default="auto")
    parser.add_argument("--cfg-options", nargs="+", default=[], metavar="KEY=VALUE")
    args = parser.parse_args()
    warnings.filterwarnings("ignore", "torch.meshgrid")
    return run_command(lambda: compare(args))


if __name__ == "__main__":
    raise SystemExit(main())
