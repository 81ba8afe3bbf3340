"""Achieved FLOP/s beside the machine's matrix-multiply rate, on a CPU or a GPU.

A multiply-add is two FLOPs. They are counted on the plain network, so a faster algorithm counts as
speed. Images and weights are generated, so nothing is downloaded.
"""

from __future__ import annotations

import argparse
import json
import statistics
import tempfile
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import timm
import torch
import yaml
from generated import generate_images
from machine import count_flops, describe_machine, matrix_rates, seconds

from qd4v_core.devices import choose_device, choose_dtype
from qd4v_core.models.accel.ensembles import faster_ensemble
from qd4v_core.models.branched import BranchedExtractor
from qd4v_core.models.ensemble import Ensemble
from qd4v_core.models.named import from_timm
from qd4v_core.parallel.processes import Processes
from qd4v_pretrain.data.folders import ImageFiles
from qd4v_pretrain.train.engine import Trainer
from qd4v_pretrain.train.recipe import Recipe
from qd4v_tools.readout.data.dataset import ImageRef
from qd4v_tools.readout.data.views import View
from qd4v_tools.readout.features import POOLED, extract

DENSE = Path(__file__).parents[1] / "configs" / "pretrain" / "dense.yaml"
Work = tuple[Callable[[], object], float]  # something to time, and its FLOPs


def branched(name: str, output_stride: int = 32) -> Ensemble:
    ensemble = from_timm(timm.create_model(name, output_stride=output_stride))
    ensemble.branch(3)
    return ensemble.eval()


@torch.no_grad()
def all_maps(ensemble: Any, images: torch.Tensor) -> None:
    shared = ensemble.trunk(images)[-1]
    for output in ensemble.branches:
        x = shared
        for stage in output.stages:
            x = stage(x)


def dense_maps(name: str, device: torch.device, dtype: torch.dtype) -> Work:
    """As a segmenter reads them: CamVid's frames on a CPU, and Cityscapes' on a GPU."""
    size, count = ((360, 480), 4) if device.type == "cpu" else ((1024, 2048), 20)
    ensemble, image = branched(name, 16).to(device), torch.randn(1, 3, *size, device=device)
    flops = count_flops(partial(all_maps, ensemble, image))
    fast = faster_ensemble(ensemble, dtype, device)
    image = image.to(dtype, memory_format=torch.channels_last)
    return lambda: [all_maps(fast, image) for _ in range(count)], count * flops


def pooled_features(name: str, files: ImageFiles, device: torch.device, dtype: torch.dtype) -> Work:
    """As a readout does: from JPEG files, with the network's set-up."""
    ensemble, images = branched(name), [ImageRef.of(path) for path in files.paths]
    flops = count_flops(partial(all_maps, ensemble, torch.randn(1, 3, 224, 224)))
    view = View(224, "centre")
    work = partial(
        extract, BranchedExtractor(ensemble), images, view, [POOLED], device, dtype=dtype
    )
    return work, len(images) * flops


def pretraining(files: ImageFiles, device: torch.device, dtype: torch.dtype) -> Work:
    """Steps of ``dense.yaml``, from JPEG files. Each two take every transform."""
    precision = str(dtype).removeprefix("torch.")
    recipe, pairs = Recipe(**yaml.safe_load(DENSE.read_text()), precision=precision), 1
    if device.type == "cuda":  # more steps than the workers can have read ahead
        recipe, pairs = replace(recipe, batch_size=128, size=224, steps=1000), 8

    def stepping(count: int) -> Callable[[], object]:
        steps = Trainer(branched("resnet18"), files, recipe, Processes(device)).run()
        return lambda: [next(steps) for _ in range(count)]

    flops = count_flops(lambda: stepping(2)())
    return stepping(2 * pairs), pairs * flops


def measure(work: Work, device: torch.device, dtype: torch.dtype) -> dict[str, float]:
    """The two take turns, so that a drifting machine slows both alike."""
    run, flops = work
    run()
    count = 5 if device.type == "cpu" else 2
    turns = [(flops / seconds(run, device), matrix_rates(device, dtype)) for _ in range(count)]
    ours, rates = statistics.median(x for x, _ in turns), [x for _, few in turns for x in few]
    usual, best = statistics.median(rates), max(rates)
    figures = {"GFLOP/s": ours, "usual product": usual, "best product": best}
    fractions = {"fraction": round(ours / usual, 2), "fraction of the best": round(ours / best, 2)}
    return {**{name: round(x / 1e9) for name, x in figures.items()}, **fractions}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="auto")
    device, found = choose_device(parser.parse_args().device), {}
    with tempfile.TemporaryDirectory() as folder:
        files = generate_images(Path(folder), 384 if device.type == "cpu" else 2048)
        for dtype in dict.fromkeys((torch.float32, choose_dtype("auto", device))):
            makers = {
                "Maps of ResNet-18": partial(dense_maps, "resnet18"),
                "Maps of ResNet-50": partial(dense_maps, "resnet50"),
                "Pooled features of ResNet-18, from files": partial(
                    pooled_features, "resnet18", files
                ),
                "Pre-training steps, from files": partial(pretraining, files),
            }
            for name, make in makers.items():
                label = f"{name}, {str(dtype).removeprefix('torch.')}"
                found[label] = measure(make(device, dtype), device, dtype)
    ratios = {label: figures["fraction"] for label, figures in found.items()}
    print(json.dumps({"machine": describe_machine(), **found, "ratios": ratios}, indent=2))


if __name__ == "__main__":
    main()
