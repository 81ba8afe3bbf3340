"""Runs a cell through the functions behind the commands."""

import json
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from machine import describe_machine

from qd4v_core import runs
from qd4v_tools.few_shot import few_shot
from qd4v_tools.linear_eval import linear_eval
from qd4v_tools.pretrain import pretrain
from qd4v_tools.train_det import train_det
from qd4v_tools.train_seg import train_seg
from study.layouts import lay_out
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
    def __init__(self, data: Path, work_dir: Path, device: str, shared_gb: float) -> None:
        self.data, self.work_dir, self.device = data.resolve(), work_dir, device
        self.shared = SharedMaps(shared_gb)

    def run(self, cell: Cell) -> dict[str, Any]:
        backbone, task, run = self.backbone(cell), cell.settings, self.work_dir / "cells" / cell.key
        sources = [text.format(backbone) for text in task.get("sources", ["{}"])]
        start = time.monotonic()
        with self.shared.in_extractors():
            metrics = _COMMANDS[task["command"]](
                task.get("config"),
                data=self._part_of(task),
                backbone=sources if len(sources) > 1 else sources[0],
                work_dir=run,
                cfg_options=task.get("options"),
                seed=cell.seed,
                device=self.device,
                resume=True,
                **task.get("flags", {}),
            )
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

    def backbone(self, cell: Cell) -> str | Path:
        if cell.recipe is None:
            return cell.backbone
        run = self.work_dir / "ensembles" / digest([cell.backbone, cell.recipe, cell.seed])
        if not (run / runs.METRICS).is_file():
            options = dict(cell.recipe)
            data = self._part_of({"data": options.pop("data"), "split": "val"})
            flags: dict[str, Any] = {"seed": cell.seed, "device": self.device, "resume": True}
            flags.update(data=data, backbone=cell.backbone, work_dir=run)
            pretrain(options.pop("config", None), cfg_options=options, **flags)
        return run

    def _part_of(self, task: Mapping[str, Any]) -> Path:
        part = (task["split"], task.get("every", {}), task.get("shift"))
        target = self.work_dir / "data" / digest(part) / task["data"]
        if not target.is_dir():
            lay_out(self.data / task["data"], target, *part)
        return target
