"""One fused segmenter against its branches run as separate stock segmenters, on a CPU or a GPU.

Both sides have the same generated weights and the published head, and go from an image's bytes to
a mask. The stock side is not charged for fusing. It is timed as mmsegmentation runs it, and again
with its batch norms folded and its maps channels-last, as ours are.
"""

from __future__ import annotations

import argparse
import json
import statistics
import tempfile
import time
from functools import partial
from pathlib import Path
from typing import Any

import timm
import torch

import qd4v_dense.seg  # noqa: F401

# isort: split
from machine import describe_machine
from mmseg.structures import SegDataSample
from stock_probe import CLASSES, copy_branch, probe_config

from qd4v_core.devices import choose_device, has_bfloat16
from qd4v_core.models.accel.folding import folded_copy
from qd4v_core.models.ensemble import Ensemble
from qd4v_core.models.loading import save_ensemble
from qd4v_core.models.named import from_timm
from qd4v_dense.seg.bridge import Bridge

_LABELS = {
    "stock, folded": "The six, with batch norms folded and channels last",
    "ours": "One fused segmenter, float32",
    "ours, bfloat16": "One fused segmenter, bfloat16",
}


def generate(name: str, members: int) -> Ensemble:
    torch.manual_seed(0)
    ensemble = from_timm(timm.create_model(name))
    ensemble.branch(members)
    with torch.no_grad():
        for parameter in ensemble.parameters():
            parameter.add_(torch.randn_like(parameter), alpha=0.01)
    return ensemble


def ours(ensemble: Ensemble) -> Any:
    with tempfile.TemporaryDirectory() as folder:
        save_ensemble(ensemble, source := Path(folder, "ensemble.safetensors"))
        model = {
            "type": "QDSegmentor",
            "backbone": {"type": "QDBackbone", "source": str(source)},
            "decode_head": {"type": "QDHead", "in_index": (3,), "num_classes": CLASSES},
        }
        return Bridge().build_model({"model": model}).eval()


def stock(ensemble: Ensemble, output: int, fused: Any) -> Any:
    cfg = probe_config(ensemble, Path(), Path("unused"), 0, 1, 1)
    cfg.model.test_cfg = {"mode": "whole"}
    model: Any = Bridge().build_model(cfg.to_dict()).eval()
    head = fused.decoders[output].decode_head.linear
    copy_branch(ensemble, output, model.backbone)
    weights = {"weight": head.levels[0].classify.weight, "bias": head.bias}
    model.decode_head.conv_seg.load_state_dict(weights)
    return model


@torch.no_grad()
def predict(models: list[Any], image: torch.Tensor) -> list[SegDataSample]:
    meta = {"ori_shape": tuple(image.shape[1:]), "img_shape": tuple(image.shape[1:])}
    found = []
    for model in models:
        found += model.test_step(
            {"inputs": [image], "data_samples": [SegDataSample(metainfo=meta)]}
        )
        found[-1].pred_sem_seg.data.cpu()  # waits for a GPU
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="auto")
    parser.add_argument("--architecture", default="resnet50")
    parser.add_argument("--members", type=int, default=5)
    parser.add_argument("--size", type=int, nargs=2, default=(512, 512), metavar=("H", "W"))
    args = parser.parse_args()
    device, ensemble = choose_device(args.device), generate(args.architecture, args.members)
    fused = ours(ensemble)
    separate = [stock(ensemble, output, fused) for output in range(args.members + 1)]
    sides = {"stock": separate, "stock, folded": list(map(folded_copy, separate)), "ours": [fused]}
    if has_bfloat16(device):
        sides["ours, bfloat16"] = [half := ours(ensemble)]
        half.backbone.amp = True
    image = torch.randint(256, (3, *args.size), dtype=torch.uint8)
    work = {
        name: partial(predict, [x.to(device) for x in own], image) for name, own in sides.items()
    }

    first = {name: run() for name, run in work.items()}  # also the warm-up
    mean = torch.stack([x.seg_logits.data.softmax(dim=0) for x in first["stock"]]).mean(dim=0)
    difference = (first["ours"][0].seg_logits.data.exp() - mean).abs().max().item()
    times: dict[str, list[float]] = {name: [] for name in work}
    for _ in range(7 if device.type == "cpu" else 50):  # in turns, so that drift slows all alike
        for name, run in work.items():
            start = time.perf_counter()
            run()
            times[name].append(time.perf_counter() - start)
    usual = {name: statistics.median(each) for name, each in times.items()}
    result = {
        "machine": describe_machine(),
        "largest difference in probability": difference,
        "milliseconds": {name: round(1000 * value, 1) for name, value in usual.items()},
        "ratios": {
            _LABELS[name]: round(usual["stock"] / x, 2)
            for name, x in usual.items()
            if name != "stock"
        },
    }
    print(json.dumps(result, indent=2))


if __name__ == "__main__":
    main()
