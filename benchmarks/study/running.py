"""Runs a cell through the functions behind the commands."""

from __future__ import annotations

import json
import shutil
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from machine import describe_machine

from qd4v_pretrain.core import runs
from qd4v_tools.distill import distill
from qd4v_tools.few_shot import few_shot
from qd4v_tools.linear_eval import linear_eval
from qd4v_tools.pretrain import pretrain
from qd4v_tools.prune import prune
from qd4v_tools.train_det import train_det
from qd4v_tools.train_seg import train_seg
from study.plan import Cell, digest
from study.sharing import SharedMaps

_COMMANDS: dict[str, Any] = {
    "train-seg": train_seg,
    "train-det": train_det,
    "linear-eval": linear_eval,
    "few-shot": few_shot,
}
_DRAWS_KEPT = 400


class Runner:
    def __init__(self, data: Path, work_dir: Path, device: str, shared_gb: float = 4) -> None:
        self.data, self.work_dir, self.device = data.resolve(), work_dir, device
        self.shared = SharedMaps(shared_gb)

    def run(self, cell: Cell) -> dict[str, Any]:
        backbone, task, run = self._backbone(cell), cell.task, self.work_dir / "cells" / cell.key
        start = time.monotonic()
        with self.shared.in_segmenters():
            metrics = _COMMANDS[task["command"]](
                task.get("config"),
                data=self._part_of(task["data"], task["split"], task["every"]),
                backbone=backbone,
                work_dir=run,
                cfg_options=task["options"],
                seed=cell.seed,
                device=self.device,
                resume=True,
            )
        if "keep" in task or "distill" in task:
            whole, run = run, run.with_name(f"{cell.key}-smaller")
            flags: dict[str, Any] = {"work_dir": run, "device": self.device}
            if "keep" in task:
                metrics = prune(whole, keep=task["keep"], overwrite=True, **flags)
            else:
                flags.update(task["distill"], unlabelled=self.data / task["data"] / "train")
                metrics = distill(whole, seed=cell.seed, resume=True, **flags)
            metrics["baseline"] = json.loads((whole / runs.METRICS).read_text())["baseline"]
        assert metrics["split"] == task["split"]
        resampled = json.loads((run / runs.RESAMPLED).read_text())["fused"][:_DRAWS_KEPT]
        return {
            **{key: metrics[key] for key in ("split", "metric")},
            **{key: round(metrics[key], 3) for key in ("fused", "baseline")},
            **{key: [round(x, 3) for x in metrics[key]] for key in ("members", "weights")},
            "seconds": round(time.monotonic() - start),
            "machine": describe_machine(),
            "resampled": [round(score, 2) for score in resampled],
        }

    def _backbone(self, cell: Cell) -> str | Path:
        if cell.recipe is None:
            return cell.backbone
        run = self.work_dir / "ensembles" / digest([cell.backbone, cell.recipe, cell.seed])
        if not (run / runs.METRICS).is_file():
            options = dict(cell.recipe)
            data = self._part_of(options.pop("data"), "val", {})
            flags: dict[str, Any] = {"seed": cell.seed, "device": self.device, "resume": True}
            pretrain(data=data, backbone=cell.backbone, work_dir=run, cfg_options=options, **flags)
        return run

    def _part_of(self, name: str, split: str, every: Mapping[str, int]) -> Path:
        """Links to a data set, less its test split unless that is asked for, and to only every
        n-th file of the splits in `every`.
        """
        source, target = self.data / name, self.work_dir / "data" / digest([split, every]) / name
        if split == "test" and not every:
            return source
        if not target.is_dir():
            partial = target.with_name(f".{name}")
            shutil.rmtree(partial, ignore_errors=True)
            _link(source, partial, split == "test", every)
            partial.rename(target)
        return target


def _link(
    source: Path, target: Path, with_test: bool, every: Mapping[str, int], step: int = 1
) -> None:
    target.mkdir(parents=True)
    for path in sorted(source.iterdir())[::step]:
        if with_test or not path.name.startswith("test"):
            if path.is_dir():
                own = next((n for split, n in every.items() if path.name.startswith(split)), 1)
                _link(path, target / path.name, with_test, every, own)
            else:
                (target / path.name).symlink_to(path)
