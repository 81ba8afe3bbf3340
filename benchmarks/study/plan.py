"""Turns ``plan.yaml`` into cells: one row, one column and one seed each, with a file of results."""

from __future__ import annotations

import hashlib
import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from qd4v_pretrain.core import runs

STAGES = ("trials", "final", "ablations")
FORMAT = 1


def digest(settings: Any) -> str:
    return hashlib.sha256(json.dumps(settings, sort_keys=True).encode()).hexdigest()[:12]


@dataclass(frozen=True)
class Cell:
    """`recipe` is None for one backbone. `task` has the command, its data and its options."""

    stage: str
    row: str
    column: str
    seed: int
    backbone: str
    recipe: dict[str, Any] | None
    task: dict[str, Any]

    @property
    def name(self) -> str:
        return f"{self.stage}/{self.row}/{self.column}/{self.seed}"

    @property
    def key(self) -> str:
        """Of all that the result depends on, so that a changed plan never shows an old one."""
        return digest([self.backbone, self.recipe, self.task, self.seed])

    def read(self, results: Path) -> dict[str, Any] | None:
        path = results / f"{self.key}.json"
        return json.loads(path.read_text()) if path.is_file() else None

    def write(self, results: Path, result: dict[str, Any]) -> None:
        runs.make_folder(results)
        record = {"format": FORMAT, "cell": self.name, **result}
        lines = (
            f"{json.dumps(k)}: {json.dumps(x, separators=(',', ':'))}" for k, x in record.items()
        )
        runs.write_text(results / f"{self.key}.json", "{\n" + ",\n".join(lines) + "\n}\n")


def read_plan(path: Path) -> list[Cell]:
    """Seed by seed, so that a study that is cut short has every row."""
    plan = yaml.safe_load(path.read_text())
    cells = []
    for stage in (name for name in STAGES if name in plan):
        section = plan[stage]
        for seed in section["seeds"]:
            for row, own in section["rows"].items():
                for column in own.get("columns", section["columns"]):
                    task = plan["columns"][column]
                    if seed not in task.get("seeds", [seed]):
                        continue
                    options = {**task.get("options", {}), **own.get(task["command"], {})}
                    every = section.get("every", {}).get(task["data"], {})
                    task = {
                        **{key: task[key] for key in ("command", "config", "data") if key in task},
                        **{"options": options, "split": section["split"], "every": every},
                        **{key: own[key] for key in ("keep", "distill") if key in own},
                    }
                    recipe = None if "recipe" not in own else {**plan["budget"], **own["recipe"]}
                    if recipe is not None and recipe["data"] == "own":
                        recipe["data"] = task["data"]
                    backbone = own.get("backbone", plan["backbone"])
                    cells.append(Cell(stage, row, column, seed, backbone, recipe, task))
    return cells
