"""The engine against a literal implementation of the published pre-training, on a CPU or a GPU.

Both sides train the published loss with batch statistics, SGD and a moving average, and read
their images from JPEG files. Images and weights are generated, so nothing is downloaded.
"""

from __future__ import annotations

import argparse
import json
import statistics
import tempfile
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import timm
import torch
import yaml
from generated import generate_images
from literal_pretraining import LiteralEnsemble, LiteralTrainer, LiteralViews
from machine import describe_machine, seconds
from torch.utils.data import DataLoader

from qd4v_core.devices import choose_device, choose_dtype, default_workers
from qd4v_core.models.named import from_timm
from qd4v_core.parallel.processes import Processes
from qd4v_pretrain.data.folders import ImageFiles
from qd4v_pretrain.train.engine import Trainer
from qd4v_pretrain.train.recipe import Recipe

PUBLISHED = Path(__file__).parents[1] / "configs" / "pretrain" / "published.yaml"
Steps = Iterator[object]


def literal(name: str, images: ImageFiles, recipe: Recipe, device: torch.device) -> Steps:
    ensemble = LiteralEnsemble(timm.create_model(name), recipe.members).to(device)
    trainer, workers = LiteralTrainer(ensemble, 0.99998), default_workers(device)
    loader = DataLoader(
        LiteralViews(images.paths, images.labels or [], recipe.size),
        recipe.batch_size,
        shuffle=True,
        num_workers=workers,
        persistent_workers=workers > 0,
        pin_memory=device.type == "cuda",
    )
    for _ in range(int(recipe.epochs or 1)):
        for views, labels in loader:
            yield trainer.step(views.to(device), labels.to(device), recipe.lr)


def ours(name: str, images: ImageFiles, recipe: Recipe, device: torch.device) -> Steps:
    ensemble = from_timm(timm.create_model(name))
    ensemble.branch(recipe.members)
    yield from Trainer(ensemble, images, recipe, Processes(device)).run()


def sides(
    name: str, images: ImageFiles, recipe: Recipe, device: torch.device, compiled: bool
) -> dict[str, Steps]:
    recipes = {"float32": recipe}
    if choose_dtype("mixed", device) != torch.float32:
        recipes["mixed precision"] = replace(recipe, precision="mixed")
    if compiled:
        recipes["compiled"] = replace(recipe, precision="mixed", compile=True)
    engines = {label: ours(name, images, each, device) for label, each in recipes.items()}
    return {"literal": literal(name, images, recipe, device), **engines}


def time_steps(runs: dict[str, Steps], count: int, device: torch.device) -> dict[str, list[float]]:
    """On a CPU the sides take turns, so that a drifting machine slows all alike. On a GPU each
    runs alone, since its workers would otherwise read ahead in the others' time.
    """
    turns = [label for label in runs for _ in range(count)]
    times: dict[str, list[float]] = {label: [] for label in runs}
    for label in list(runs) * count if device.type == "cpu" else turns:
        times[label].append(seconds(partial(next, runs[label]), device))
    return times


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="auto")
    parser.add_argument("--batch-size", type=int, help="default: 8 on a CPU, 128 on a GPU")
    parser.add_argument("--epochs", type=int, default=5)
    parser.add_argument("--compile", action="store_true", help="also time the compiled step")
    parser.add_argument("--only", choices=("step", "run"))
    args = parser.parse_args()
    device = choose_device(args.device)
    batch, steps, epoch = (8, 5, 4) if device.type == "cpu" else (128, 60, 12)
    batch = args.batch_size or batch
    options = {"batch_size": batch, "batch_norm": "batch", "lr": 1e-4, "keep_gb": 16}
    recipe = Recipe(**{**yaml.safe_load(PUBLISHED.read_text()), "steps": None, **options})
    spent: dict[str, dict[str, float]] = {}

    with tempfile.TemporaryDirectory() as folder:
        if args.only != "run":
            images = generate_images(Path(folder), batch * steps)
            runs = sides("resnet50", images, replace(recipe, epochs=1), device, args.compile)
            times = time_steps(runs, steps, device)
            # A CPU warms up in one step. On a GPU, the workers' head start must be used up too.
            average, first = (statistics.median, 1) if device.type == "cpu" else (np.mean, 30)
            usual = {label: round(average(each[first:]), 3) for label, each in times.items()}
            spent["A step of ResNet-50 with five members"] = usual
        if args.only != "step":
            images = generate_images(Path(folder), batch * epoch)
            recipe = replace(recipe, members=3, epochs=args.epochs, reuse=args.epochs)
            runs = sides("resnet18", images, recipe, device, compiled=False)
            times = time_steps(runs, args.epochs * epoch, device)
            totals = {label: round(sum(each), 2) for label, each in times.items()}
            spent[f"{args.epochs} epochs of ResNet-18 with three members"] = totals
    ratios = {
        f"{name}, {label}": round(own["literal"] / own[label], 2)
        for name, own in spent.items()
        for label in own
        if label != "literal"
    }
    result = {"machine": describe_machine(), "batch": batch, "seconds": spent, "ratios": ratios}
    print(json.dumps(result, indent=2))


if __name__ == "__main__":
    main()
