"""Measures one data set's points, and keeps each as it comes."""

import json
import time
from argparse import Namespace
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import detectors
import suite
import torch
from machine import describe_machine

from qd4v_core.devices import choose_device
from qd4v_core.storage.ownership import write_text
from qd4v_dense.data.boxes.data import check_boxes, read_boxes

# From a learning rate, the fractions of its time, and a device.
Fit = Callable[[float, Iterable[float], torch.device], dict[str, float]]
_BUDGET = 2  # a peer's time, in multiples of our default's
_KEPT = ("seconds", "peak_gb", "gain", "AP50", "mosaic_AP")


class Task(NamedTuple):
    """`peers` have their learning rates, which `--try-lr` chose on val."""

    sets: Sequence[str]
    metric: str
    ours: Sequence[str]
    peers: Mapping[str, float]


SEGMENTATION = Task(
    list(suite.SETS),
    "mIoU",
    ("default", "fast", "best"),
    {"U-Net": 0.001, "Fine-tuned DINOv2-S": 0.005, "Boosted trees": 0.1},
)
DETECTION = Task(("bccd", "aquarium"), "AP", ("default", "fast", "best"), {"DETR": 0.0001})
TASKS = {name: task for task in (SEGMENTATION, DETECTION) for name in task.sets}


def point_of(peer: str) -> str:
    return f"{peer} x{_BUDGET}"


def fractions_of(seconds: float) -> Iterator[float]:
    """Before each step, the part of the time that has gone. The last step may run over."""
    start = time.perf_counter()
    while (gone := (time.perf_counter() - start) / seconds) < 1:
        yield gone


class Points:
    """A data set's file of results. One from another kind of machine is begun anew, since times
    only compare on one.
    """

    def __init__(self, path: Path) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        self.path, self.stored = path, {"format": 1, "machine": describe_machine(), "points": {}}
        if (
            path.is_file()
            and (old := json.loads(path.read_text()))["machine"] == describe_machine()
        ):
            self.stored = old

    def get(self, name: str, measure: Callable[[], dict[str, float]]) -> dict[str, float]:
        points: Any = self.stored["points"]
        if name not in points:
            print(f"{self.path.stem}: {name}", flush=True)
            points[name] = {key: round(x, 6 if key == "lr" else 2) for key, x in measure().items()}
            write_text(self.path, json.dumps(self.stored, indent=1) + "\n")
        return points[name]


def measure_set(args: Namespace, name: str) -> None:
    task, points = TASKS[name], Points(args.results / f"{name}.json")
    seconds = points.get("default", partial(run_ours, args, name, "default"))["seconds"]
    for method in (x for x in task.ours if x not in args.skip):
        points.get(method, partial(run_ours, args, name, method))
    for peer in (x for x in task.peers if x not in args.skip):
        run = partial(run_peer, args, name, peer, task.peers[peer], _BUDGET * seconds, "test")
        points.get(point_of(peer), run)


def try_rates(args: Namespace, name: str) -> None:
    """Prints each peer's score on val, at each of the rates."""
    for peer in (x for x in TASKS[name].peers if x not in args.skip):
        for lr in args.try_lr:
            print(name, peer, run_peer(args, name, peer, lr, args.seconds, "val"), flush=True)


def run_peer(
    args: Namespace, name: str, peer: str, lr: float, seconds: float, split: str
) -> dict[str, float]:
    # Our runs learn from val too, so once its rate is chosen, a peer does.
    learnt = ["train"] if split == "val" else ["train", "val"]
    fit = _segmenter if TASKS[name] is SEGMENTATION else _detr
    found = fit(args, name, peer, learnt, split)(
        lr, fractions_of(seconds), choose_device(args.device)
    )
    return {**found, "seconds": seconds, "lr": lr}


def run_ours(args: Namespace, name: str, method: str) -> dict[str, float]:
    given = Namespace(**vars(args), split="test", labelled=None, most_scored=suite.ALL)
    if TASKS[name] is SEGMENTATION:
        found = suite.run_one(given, name, method, 0, suite.cell_of(given, name, method, 0))
    else:
        found = detectors.run_one(given, name, method, args.out / "test" / f"{name}-{method}")
    return {"score": found[TASKS[name].metric], **{x: found[x] for x in _KEPT if x in found}}


def _segmenter(args: Namespace, name: str, peer: str, learnt: list[str], split: str) -> Fit:
    from peers import fine_tuned, trees

    fits: dict[str, Any] = {
        "U-Net": partial(fine_tuned.fit_and_score, fine_tuned.UNet),
        "Fine-tuned DINOv2-S": partial(fine_tuned.fit_and_score, fine_tuned.DinoSegformer),
        "Boosted trees": trees.fit_and_score,
    }
    train = [pair for x in learnt for pair in suite.pairs_of(args.data, name, x)]
    return partial(fits[peer], train, suite.pairs_of(args.data, name, split), suite.SETS[name][1])


def _detr(args: Namespace, name: str, _: str, learnt: list[str], split: str) -> Fit:
    from peers import detr

    data = read_boxes(args.data / name, learnt)
    truths = check_boxes(data.splits, data.class_names()).truths
    train = [truth for own in truths.values() for truth in own]
    scored = detectors.labels_of(args.data / name, split, None)
    return partial(detr.fit_and_score, train, scored)
