"""One frozen pass of a published backbone, against timm's eager model at the same precision.

The image is generated, and has the size of a CamVid frame. A ViT sees it as 910 tokens. timm is
given the faster of the two memory layouts. int8 is set against timm at the processor's best
precision.
"""

from __future__ import annotations

import argparse
import json
import statistics
from collections.abc import Callable
from functools import partial
from typing import Any

import timm
import torch
from machine import cold_cache, count_flops, describe_machine, matrix_rates, seconds
from torch import Tensor

from qd4v_core.devices import choose_device, choose_dtype, uses_openvino
from qd4v_core.models.accel.generated import generated_images
from qd4v_core.models.defaults import CONVNEXT, DINOV2, RESNET, TAKE_INT8
from qd4v_core.models.families import VIT, family_of
from qd4v_core.models.loading import load_extractor

NETWORKS = {
    "DINOv2-S": DINOV2,
    "DINOv2-B": "vit_base_patch14_dinov2.lvd142m",
    "ConvNeXt-T": CONVNEXT,
    "ResNet-18": RESNET,
}
Pass = Callable[[], object]
_TURNS = 9


def image_for(name: str, device: torch.device) -> Tensor:
    size = (364, 490) if family_of(name) is VIT else (360, 480)
    return generated_images(1, *size).to(device)


def timm_model(name: str) -> Any:
    arguments: dict[str, Any] = {"dynamic_img_size": True} if family_of(name) is VIT else {}
    return timm.create_model(name, pretrained=True, **arguments).eval()


def timm_passes(name: str, image: Tensor, dtype: torch.dtype) -> list[Pass]:
    passes: list[Pass] = []
    for layout in (torch.contiguous_format, torch.channels_last):
        model = timm_model(name).to(image.device, dtype, memory_format=layout)
        passes.append(partial(model.forward_features, image.to(dtype, memory_format=layout)))
    return passes


def our_pass(name: str, image: Tensor, dtype: torch.dtype, int8: bool) -> Pass:
    """It gives all four maps, and normalises and resizes the image, which timm's does not."""
    extractor = load_extractor(name).to(image.device)
    extractor.int8 = int8
    return partial(extractor, image, dtype=dtype)


def flops_of(name: str, image: Tensor) -> float:
    """Attention is computed plainly, as torch does not count the fused routine of a CPU."""
    model = timm_model(name).to(image.device)
    for layer in model.modules():
        layer.fused_attn = False
    return count_flops(partial(model.forward_features, image))


@torch.no_grad()
def measure(name: str, device: torch.device, dtype: torch.dtype, int8: bool) -> dict[str, float]:
    """The sides take turns, so that a drifting machine slows all alike."""
    image = image_for(name, device)
    ours, timms = our_pass(name, image, dtype, int8), timm_passes(name, image, dtype)
    with cold_cache():
        first = seconds(ours, device)
    turns, rates = [], []
    for _ in range(_TURNS):
        # Each runs twice, since the idle threads of the one before it spin for a while.
        turns.append([[seconds(x, device) for _ in range(2)][1] for x in (ours, *timms)])
        rates += matrix_rates(device, dtype)
    own, *theirs = (statistics.median(times) for times in zip(*turns, strict=True))
    flops, rate = flops_of(name, image), statistics.median(rates)
    return {
        "seconds to convert": round(first - own, 1),
        "our ms": round(1000 * own, 1),
        "timm's ms": round(1000 * min(theirs), 1),
        "matrix-multiply GFLOP/s": round(rate / 1e9),
        "our fraction": round(flops / own / rate, 2),
        "timm's fraction": round(flops / min(theirs) / rate, 2),
        "ratio": round(min(theirs) / own, 2),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="auto")
    parser.add_argument("--networks", nargs="+", choices=NETWORKS, default=list(NETWORKS))
    args = parser.parse_args()
    device, found = choose_device(args.device), {}
    best = choose_dtype("auto", device)
    for title in args.networks:
        name = NETWORKS[title]
        for dtype in dict.fromkeys((torch.float32, best)):
            precision = str(dtype).removeprefix("torch.")
            found[f"{title}, {precision}"] = measure(name, device, dtype, int8=False)
        if name in TAKE_INT8 and uses_openvino(device, torch.int8):
            found[f"{title}, int8 against {precision}"] = measure(name, device, best, int8=True)
    ratios = {label: figures["ratio"] for label, figures in found.items()}
    print(json.dumps({"machine": describe_machine(), **found, "ratios": ratios}, indent=2))


if __name__ == "__main__":
    main()
