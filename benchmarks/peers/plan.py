"""Measures one data set's points, and keeps each as it comes."""

import json
from argparse import Namespace
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import detectors
import suite
from machine import describe_machine
from whole_run import seconds_of_passes

from peers.budgets import choose_lr, fractions_of
from qd4v_core.devices import choose_device
from qd4v_core.storage.ownership import write_text
from qd4v_dense.data.boxes.data import check_boxes, read_boxes

# From a learning rate, the fractions of its time, and the split to score on.
Peer = Callable[[float, Iterable[float], str], dict[str, float]]
_SHORTEST_TRIAL = 240  # seconds; fewer steps than that allows would favour a high learning rate
_KEPT = ("seconds", "peak_gb", "gain", "AP50", "mosaic_AP", "over_passes")


class Task(NamedTuple):
    """`budgets` are the peer's times, in multiples of our default's."""

    sets: Sequence[str]
    metric: str
    ours: Sequence[str]
    peer: str
    budgets: Sequence[float]

    def point(self, multiple: float) -> str:
        return f"{self.peer} x{multiple:.2g}"


SEGMENTATION = Task(
    list(suite.SETS), "mIoU", ("default", "fast", "probe", "best"), "U-Net", (3, 1, 1 / 3)
)
DETECTION = Task(("bccd", "aquarium"), "AP", ("default", "fast"), "Faster R-CNN", (1, 1 / 3))
TASKS = {name: task for task in (SEGMENTATION, DETECTION) for name in task.sets}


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
    peer, usual = (_unet if task is SEGMENTATION else _faster_rcnn)(args, name)

    def run_peer(lr: float, given: float, split: str) -> dict[str, float]:
        return {**peer(lr, fractions_of(given), split), "seconds": given, "lr": lr}

    def on_val(lr: float) -> float:
        trial = min(seconds, max(seconds / 3, _SHORTEST_TRIAL))
        return points.get(f"val, lr {lr:g}", partial(run_peer, lr, trial, "val"))["score"]

    lr = choose_lr(on_val, usual)
    for multiple in task.budgets:
        points.get(task.point(multiple), partial(run_peer, lr, multiple * seconds, "test"))
    for method in (x for x in task.ours if x not in args.skip):
        points.get(method, partial(run_ours, args, name, method))


def run_ours(args: Namespace, name: str, method: str) -> dict[str, float]:
    given = Namespace(**vars(args), split="test", labelled=None, most_scored=suite.ALL)
    if TASKS[name] is SEGMENTATION:
        found = suite.run_one(given, name, method, 0, cell := suite.cell_of(given, name, method, 0))
        if method == "default":
            passes = seconds_of_passes(cell / "run", cell / "data", choose_device(args.device))
            found["over_passes"] = found["seconds"] / passes["train-seg"]["timm passes"]
    else:
        found = detectors.run_one(given, name, method, args.out / "test" / f"{name}-{method}")
    return {"score": found[TASKS[name].metric], **{x: found[x] for x in _KEPT if x in found}}


def _learnt_for(split: str) -> list[str]:
    """Our runs learn from val too, so once its rate is chosen, the peer does."""
    return ["train"] if split == "val" else ["train", "val"]


def _unet(args: Namespace, name: str) -> tuple[Peer, float]:
    from peers import unet

    def run(lr: float, gone: Iterable[float], split: str) -> dict[str, float]:
        train = [pair for x in _learnt_for(split) for pair in suite.pairs_of(args.data, name, x)]
        scored, classes = suite.pairs_of(args.data, name, split), suite.SETS[name][1]
        return unet.fit_and_score(train, scored, classes, lr, gone, choose_device(args.device))

    return run, unet.USUAL_LR


def _faster_rcnn(args: Namespace, name: str) -> tuple[Peer, float]:
    from peers import faster_rcnn

    def run(lr: float, gone: Iterable[float], split: str) -> dict[str, float]:
        data = read_boxes(args.data / name, _learnt_for(split))
        truths = check_boxes(data.splits, data.class_names()).truths
        train = [truth for own in truths.values() for truth in own]
        scored = detectors.labels_of(args.data / name, split, None)
        return faster_rcnn.fit_and_score(train, scored, lr, gone, choose_device(args.device))

    return run, faster_rcnn.USUAL_LR
