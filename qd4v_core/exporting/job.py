"""``qd4v export``: traces a model, checks the graph, perhaps quantises it, and writes the file."""

import time
from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Protocol

import numpy as np
import torch
from PIL import Image
from torch import nn

from qd4v_core.errors import InputError, all_at_once
from qd4v_core.exporting.int8 import quantised
from qd4v_core.exporting.runtime import Outputs, require_packages, with_metadata
from qd4v_core.exporting.tracing import Graph, trace_graph
from qd4v_core.models.licences import say_licences
from qd4v_core.pipeline.storing import data_of, load_model
from qd4v_core.pipeline.task import AnyTask, HasRecord, Labelled, Options
from qd4v_core.progress import log, progress
from qd4v_core.storage.ownership import make_folder, write_bytes

_CALIBRATING, _SCORING = 24, 100  # images, at most
_TIMED = 3  # images, where none is scored


class Exportable(Protocol):
    """What each task supplies. `module` takes RGB bytes (B, H, W, 3), and is only for
    tracing, where a size is a tensor. `axes` names its input and outputs, with their free axes.
    `metadata` is its predictor's.
    """

    module: nn.Module
    axes: Mapping[str, Mapping[int, str]]
    metadata: Mapping[str, object]

    def agrees(self, image: Image.Image, outputs: Outputs) -> bool:
        """With what torch gives."""

    def read(self, data: Any, item: Any) -> Image.Image: ...

    def score(self, data: Any, items: Sequence[Any], each: Iterable[Outputs]) -> float:
        """By the task's own metric."""


def export_run(
    task: AnyTask,
    run: Path,
    flags: Options,
    out: Path,
    *,
    overwrite: bool,
    int8: bool,
    data: Path | None,
) -> Path:
    require_packages("onnx", "onnxruntime")
    if out.suffix != ".onnx" or out.is_dir():
        raise InputError(f"--out is {out}. Pass a file name that ends with .onnx.")
    if out.exists() and not overwrite:
        raise InputError(f"{out} exists. Choose another --out, or pass --overwrite.")
    stored = load_model(task, run)
    trial = _open_trial(task, stored, run, data) if int8 else None
    if flags.get("small"):
        stored = task.smallest(stored)
    model = task.exportable(stored, flags)
    make_folder(out.parent)

    log.info("Tracing the model.")
    example = torch.from_numpy(np.array(_generated(140, 100)))[None]
    graph = trace_graph(model.module, example, model.axes)
    log.info("Checking it in ONNX Runtime, at two other sizes.")
    for image in (_generated(96, 64), _generated(133, 171)):
        if not model.agrees(image, graph(np.asarray(image)[None])):
            raise InputError(
                f"{run} gives other results in ONNX Runtime: its backbone or one of its heads "
                "cannot be traced for every size. Use `qd4v predict`, or train with another."
            )
    metadata = {**model.metadata, "eight_bits": stored.record.get("eight_bits", False)}
    metadata["licences"] = dict(task.describe(stored).licences)
    if trial is not None:
        graph, metadata["int8"] = _in_int8(graph, model, task.describe(stored).metric, *trial)
    content = with_metadata(graph.whole.SerializeToString(), task.kind, metadata)
    write_bytes(out, content)
    say_licences(metadata["licences"])
    log.info(f"Wrote {out} ({len(content) / 1e6:.0f} MB).")
    return out


def _open_trial(
    task: AnyTask, model: HasRecord, run: Path, folder: Path | None
) -> tuple[Labelled[Any], list[Any], list[Any]]:
    """The run's data, some images that it was fitted on, and any that it was not."""
    try:
        with all_at_once():
            _, data = task.reopen(model, data_of(run, folder), {})
            if not data.splits:
                raise InputError(f"{data.splitter.root} has no labelled images.")
            splits = data.read(data.splits)
        fit, held_out = data.splitter.for_trial(splits, model.record, run)
    except InputError as error:
        raise InputError(
            f"--int8 needs the run's labelled images. If they have moved, pass --data. {error}"
        ) from None
    return data, _some(fit, _CALIBRATING), _some(held_out, _SCORING)


def _some(items: Sequence[Any], most: int) -> list[Any]:
    return [items[i * len(items) // most] for i in range(most)] if len(items) > most else [*items]


def _in_int8(
    whole: Graph,
    model: Exportable,
    metric: str,
    data: Labelled[Any],
    fit: list[Any],
    held_out: list[Any],
) -> tuple[Graph, dict[str, Any]]:
    def images(items: Sequence[Any], label: str) -> Iterator[np.ndarray]:
        return (np.asarray(model.read(data, item))[None] for item in progress(items, label))

    def timed(graph: Graph, label: str) -> Iterator[Outputs]:
        for image in images(held_out or fit[:_TIMED], f"Running {label}"):
            if not seconds[label]:
                graph(image)  # which loads the model
            start = time.perf_counter()
            outputs = graph(image)
            seconds[label].append(time.perf_counter() - start)
            yield outputs

    log.info(f"Calibrating on {len(fit)} training images.")
    small = quantised(whole, lambda: images(fit, "Calibrating"))
    graphs = {"float32": whole, "int8": small}
    seconds: dict[str, list[float]] = {label: [] for label in graphs}
    report: dict[str, Any] = {"metric": metric, "held_out_images": len(held_out)}
    for label, graph in graphs.items():
        outputs = timed(graph, label)
        score = model.score(data, held_out, outputs) if held_out else None
        deque(outputs, maxlen=0)  # with nothing to score, training images are only timed
        report[label] = {
            "score": score,
            "megabytes": graph.model.ByteSize() / 1e6,
            "milliseconds": 1000 * float(np.median(seconds[label])),
        }
        scored = "no score" if score is None else f"{score:.1f} {metric}"
        shown = "{}: {}, {megabytes:.0f} MB, {milliseconds:.0f} ms for an image."
        log.info(shown.format(label, scored, **report[label]))
    if not held_out:
        log.warning(
            "What int8 costs is not measured, since the run has learnt from all these images. "
            "To measure it, pass other labelled images as --data."
        )
        return small, report
    cost = report["float32"]["score"] - report["int8"]["score"]
    effect = f"costs {cost:.2f}" if cost >= 0 else f"gains {-cost:.2f}"
    verdict = f"On {len(held_out)} held-out images, int8 {effect} {metric}."
    if cost > 1:
        log.warning(f"{verdict} If that is too much, leave out --int8.")
    else:
        log.info(verdict)
    return small, report


def _generated(width: int, height: int) -> Image.Image:
    blocks = np.random.default_rng(0).integers(0, 256, (6, 6, 3), dtype=np.uint8)
    return Image.fromarray(blocks).resize((width, height))
