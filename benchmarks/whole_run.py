"""Whole ``qd4v train-seg`` and ``qd4v predict`` commands, against the bare timm passes they need.

A command is timed from outside, with an empty feature cache. Its limit is one pass of each image,
and of each mirrored view, through timm's own model of each member: at the member's scale, at the
command's precision, and in the faster of the two memory layouts. A network that only lends its
early levels is run only that far. The passes are timed right after the command, in turns with
our own passes over the same images.
"""

from __future__ import annotations

import argparse
import json
import statistics
import tempfile
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import timm
import torch
from machine import describe_machine, seconds
from suite import METHODS, SETS, lay_out, pairs_of, qd4v
from torch import Tensor

from qd4v_core.data.decoding.images import read_image
from qd4v_core.devices import choose_device, has_bfloat16
from qd4v_core.models.families import VIT, family_of
from qd4v_core.models.loading import parse_sources
from qd4v_core.models.sources import Rescale
from qd4v_dense.pixels.families import count_views
from qd4v_dense.pixels.fitting import SolverSettings
from qd4v_dense.pixels.task.config_files import read_plainly
from qd4v_dense.pixels.task.predictor import Predictor
from qd4v_dense.pixels.task.store import load_segmenter

Pass = Callable[[Tensor], object]
_TIMED_IMAGES = 6
_LENT = (1, 2)  # timm's numbers for a ResNet's first two stages


def timm_pass(name: str, scale: float, layout: Any, like: Tensor, **arguments: Any) -> Pass:
    if family_of(name) is VIT:
        model: Any = timm.create_model(name, pretrained=True, dynamic_img_size=True)
        forward, divisor = model.forward_features, model.patch_embed.patch_size[0]
    else:
        model = timm.create_model(name, pretrained=True, features_only=True, **arguments)
        forward, divisor = model, 1
    model.eval().to(like, memory_format=layout)
    resize = Rescale(scale, divisor, 32)
    return lambda image: forward(resize(image).to(like, memory_format=layout))


@torch.no_grad()
def seconds_for_an_image(
    run: Path, images: Sequence[Path], device: torch.device
) -> dict[str, float]:
    """Of timm's passes and of our own, as means over evenly spaced images."""
    segmenter = load_segmenter(run)
    backbone = segmenter.model.to(device).backbone
    settings = backbone.settings
    config = read_plainly(run / "config.py")
    assert config is not None
    sources = parse_sources(config["model"]["backbone"]["source"])
    like = torch.empty(0, device=device, dtype=backbone.dtype_on(device))
    uses: list[tuple[str, float, dict[str, Any]]] = [
        (*use, {"output_stride": settings.output_stride}) for use in sources
    ]
    lender = config["model"]["backbone"].get("detail")
    if isinstance(lender, str) and (lender, 1) not in [use[:2] for use in uses]:
        uses.append((lender, 1, {"out_indices": _LENT}))
    layouts = (torch.contiguous_format, torch.channels_last)
    passes = [[timm_pass(x, s, layout, like, **more) for layout in layouts] for x, s, more in uses]
    view = Predictor(segmenter).view
    timms, ours = [], []
    for path in [images[0], *images[:: -(-len(images) // _TIMED_IMAGES)]]:
        image = segmenter.model.normalise(view(read_image(path)).pixels[None])
        timms.append([[seconds(partial(x, image), device) for x in own] for own in passes])
        ours.append(seconds(partial(backbone.pyramids, image), device))
    fastest = torch.tensor(timms[1:]).mean(dim=0).amin(dim=1)  # the first image only warms up
    return {"timm": float(fastest.sum()), "our": statistics.mean(ours[1:])}


def seconds_of_passes(run: Path, data: Path, device: torch.device) -> dict[str, dict[str, float]]:
    """For each command, timm's and ours. `run` was trained on `data`, as `lay_out` leaves it."""
    images = {x.name: sorted(x.iterdir()) for x in (data / "images").iterdir()}
    fit = json.loads((run / "metrics.json").read_text())["fit"]
    more = count_views(fit["families"], SolverSettings.views)
    more += len(fit["preferences"]["families"]) if fit["preferences"] else 0
    views = (1 + more) * (len(images["train"]) + len(images["val"])) + len(images["test"])
    each = seconds_for_an_image(run, images["test"], device)
    return {
        command: {f"{side} passes": round(count * x, 1) for side, x in each.items()}
        for command, count in (("train-seg", views), ("predict", len(images["test"])))
    }


def measure(args: argparse.Namespace, name: str, method: str, amp: bool, folder: Path) -> Any:
    data, run, (_, classes, ignored) = folder / "data", folder / "run", SETS[name]
    lay_out({x: pairs_of(args.data, name, x) for x in ("train", "val", "test")}, classes, data)
    flags = ["--data", data, "--work-dir", run, "--ignore-index", ignored, "--device", args.device]
    options = ["--cfg-options", f"model.backbone.amp={amp}"]
    whole = {"train-seg": qd4v("train-seg", *METHODS[method], *flags, *options)["seconds"]}
    passes = seconds_of_passes(run, data, choose_device(args.device))
    if args.predict:
        predicting = ("predict", run, data / "images/test", "--out", folder / "masks")
        whole["predict"] = qd4v(*predicting, "--device", args.device)["seconds"]
    score = round(json.loads((run / "metrics.json").read_text())["fused"], 2)
    return {
        name: {"whole": round(x, 1), **passes[name], "mIoU": score} for name, x in whole.items()
    }


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="holds camvid/, dubai/ and so on")
    parser.add_argument("--sets", nargs="+", choices=SETS, default=["camvid"])
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=["default", "resnet18"])
    parser.add_argument("--predict", action="store_true", help="also time that, on test")
    parser.add_argument("--device", default="auto")
    args, found = parser.parse_args(argv), dict[str, Any]()
    precisions = {"float32": False, "bfloat16": True}
    for precision in list(precisions)[: 1 + has_bfloat16(choose_device(args.device))]:
        for name, method in ((x, y) for x in args.sets for y in args.methods):
            with tempfile.TemporaryDirectory() as folder:
                own = measure(args, name, method, precisions[precision], Path(folder))
            found |= {f"`{x}`, {method}, {name}, {precision}": y for x, y in own.items()}
    ratios = {label: round(x["whole"] / x["timm passes"], 2) for label, x in found.items()}
    print(json.dumps({"machine": describe_machine(), "seconds": found, "ratios": ratios}, indent=2))


if __name__ == "__main__":
    main()
