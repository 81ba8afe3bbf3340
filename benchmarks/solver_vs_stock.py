"""Times the fast path against stock mmsegmentation training one linear probe for each branch.

Ours is `train_seg` with the published head, from the call until the model is saved: checking the
data, the pass over train and val, choosing L2, solving and fusing. It is timed in float32 like
the peer, and in bfloat16 where the hardware has it.

The peer trains each branch's probe until it is within 0.5 mIoU of ours for that branch. It is
given, free of charge, its best learning rate for that branch, and a look at the test score every
100 images to know when to stop. The rates race on kept features; the winner is then timed.
"""

from __future__ import annotations

import argparse
import json
import sys
import tempfile
import time
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

import qd4v_dense.seg  # noqa: F401

# isort: split
from machine import cold_cache, describe_machine
from mmengine.dataset import InfiniteSampler
from mmengine.hooks import Hook
from mmengine.runner import Runner
from stock_probe import CLASSES, SGD, NormLinearHead, copy_branch, probe_config

from qd4v_core.data.decoding.images import read_image
from qd4v_core.data.finding.files import find_images
from qd4v_core.devices import choose_device, has_bfloat16
from qd4v_core.models.accel.folding import folded_copy
from qd4v_core.models.ensemble import Ensemble
from qd4v_core.models.loading import load_ensemble
from qd4v_core.progress import progress
from qd4v_dense.data.masks.files import read_mask
from qd4v_dense.pixels.grids import resize
from qd4v_dense.pixels.scores import summarise, tally
from qd4v_tools.train_seg import train_seg

MARGIN = 0.5
IMAGES_BETWEEN_LOOKS = 100


@dataclass
class Kept:
    """One split's last maps (branches, images, C, h, w) and masks (images, H, W)."""

    maps: Tensor
    masks: Tensor

    @torch.no_grad()
    def score(self, head: NormLinearHead, output: int) -> float:
        head.eval()
        total = torch.zeros(3, CLASSES, device=self.maps.device)
        for features, mask in zip(self.maps[output], self.masks, strict=True):
            guess = resize(head([features[None]]), mask.shape).max(dim=1).indices
            total += tally(guess, mask, CLASSES)
        head.train()
        return summarise(total)["mIoU"]


@torch.no_grad()
def keep(ensemble: Ensemble, data: Path, split: str, device: torch.device) -> Kept:
    network: Any = folded_copy(ensemble).to(device)
    maps, masks = [], []
    for path in progress(find_images(data / split), f"Keeping {split} features"):
        pixels = torch.from_numpy(np.array(read_image(path))).to(device).permute(2, 0, 1)
        maps.append(torch.cat(network(network.normalise(pixels[None] / 255))[1]))
        mask = read_mask(data / f"{split}annot" / f"{path.stem}.png", path).codes
        masks.append(torch.from_numpy(mask.astype(np.uint8)))
    return Kept(torch.stack(maps, dim=1), torch.stack(masks).to(device))


@cold_cache()
def time_ours(args: argparse.Namespace, run: Path, amp: bool) -> dict[str, Any]:
    start = time.time()
    metrics = train_seg(
        "camvid_qd_published.py",
        data=args.data,
        backbone=args.backbone,
        work_dir=run,
        device=args.device,
        cfg_options={"model.backbone.amp": amp},
    )
    scores = [round(score, 2) for score in (*metrics["members"], metrics["baseline"])]
    saved = (run / "model.safetensors").stat().st_mtime
    return {"seconds": round(saved - start, 1), "mIoU": scores}


def best_rate(
    args: argparse.Namespace, train: Kept, test: Kept, output: int, target: float
) -> float:
    """The rate that reaches the target first or, if none does, the one that comes nearest."""
    heads = {rate: NormLinearHead(train.maps.shape[2]).to(train.maps) for rate in args.rates}
    optimisers = {r: torch.optim.SGD(head.parameters(), r, **SGD) for r, head in heads.items()}
    for head in heads.values():
        head.init_weights()
    order = iter(InfiniteSampler(train.masks, shuffle=True, seed=0))
    best = dict.fromkeys(heads, 0.0)
    for images in range(args.batch_size, args.most_images + 1, args.batch_size):
        chosen = list(islice(order, args.batch_size))
        features, masks = train.maps[output, chosen], train.masks[chosen].long()
        for rate, head in heads.items():
            optimisers[rate].zero_grad()
            logits = resize(head([features]), masks.shape[1:])
            F.cross_entropy(logits, masks, ignore_index=CLASSES).backward()
            optimisers[rate].step()
        if images % IMAGES_BETWEEN_LOOKS == 0:
            scores = {rate: round(test.score(head, output), 2) for rate, head in heads.items()}
            print(f"branch {output}, {images} images: {scores}", file=sys.stderr)
            best = {rate: max(best[rate], scores[rate]) for rate in heads}
            if max(best.values()) >= target:
                break
    return max(best, key=best.__getitem__)


class StopAtTarget(Hook):
    def __init__(self, test: Kept, output: int, target: float, batch_size: int) -> None:
        self.test, self.output, self.target, self.batch_size = test, output, target, batch_size
        self.best = self.seconds_looking = 0.0

    def after_train_iter(self, runner: Runner, **_: Any) -> None:
        if (runner.iter + 1) * self.batch_size % IMAGES_BETWEEN_LOOKS == 0:
            start = time.perf_counter()
            self.best = max(self.best, self.test.score(runner.model.decode_head, self.output))
            runner.train_loop.stop_training = self.best >= self.target
            self.seconds_looking += time.perf_counter() - start


def time_stock(
    args: argparse.Namespace, ensemble: Ensemble, stop: StopAtTarget, rate: float, run: Path
) -> dict[str, Any]:
    start = time.perf_counter()
    iterations = args.most_images // args.batch_size
    runner = Runner.from_cfg(
        probe_config(ensemble, args.data, run, rate, args.batch_size, iterations)
    )
    copy_branch(ensemble, stop.output, runner.model.backbone)
    runner.register_hook(stop)
    runner.train()
    return {
        "lr": rate,
        "images": runner.iter * args.batch_size,
        "mIoU": round(stop.best, 2),
        "reached": stop.best >= stop.target,
        "seconds": round(time.perf_counter() - start - stop.seconds_looking, 1),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="CamVid, in SegNet's layout")
    parser.add_argument("--backbone", required=True)
    parser.add_argument("--rates", type=float, nargs="+", default=[0.01, 0.03, 0.1, 0.3])
    parser.add_argument("--batch-size", type=int, choices=[1, 2, 4, 5, 10, 20], default=4)
    parser.add_argument("--most-images", type=int, default=2000, help="when the peer gives up")
    parser.add_argument("--device", default="auto")
    args = parser.parse_args()
    device = choose_device(args.device)
    if device.type != choose_device().type:
        parser.error("mmengine takes a GPU if it sees one. Hide it with CUDA_VISIBLE_DEVICES=.")

    ensemble, probes = load_ensemble(args.backbone, 16), []
    with tempfile.TemporaryDirectory() as scratch:
        types = {"float32": False, **({"bfloat16": True} if has_bfloat16(device) else {})}
        ours = {name: time_ours(args, Path(scratch, name), amp) for name, amp in types.items()}
        print(f"ours: {ours}", file=sys.stderr)
        train, test = (keep(ensemble, args.data, split, device) for split in ("train", "test"))
        for output, scores in enumerate(zip(*(own["mIoU"] for own in ours.values()), strict=True)):
            stop = StopAtTarget(test, output, min(scores) - MARGIN, args.batch_size)
            rate = best_rate(args, train, test, output, stop.target)
            probes.append(time_stock(args, ensemble, stop, rate, Path(scratch, f"stock{output}")))
            print(probes[-1], file=sys.stderr)
    stock_seconds = sum(probe["seconds"] for probe in probes)
    result = {
        "machine": describe_machine(),
        "ours": ours,
        "stock": {"seconds": round(stock_seconds, 1), "probes": probes},
        "ratios": {
            f"The solver, {name}": round(stock_seconds / own["seconds"], 2)
            for name, own in ours.items()
        },
        "ratio_is_a_lower_bound": not all(probe["reached"] for probe in probes),
    }
    print(json.dumps(result, indent=2))


if __name__ == "__main__":
    main()
