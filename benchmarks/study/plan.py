"""Turns ``plan.yaml`` into cells: a method, a task and a seed each, with a file of results."""

import hashlib
import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from qd4v_core.storage.ownership import make_folder, write_text

FORMAT = 1


def digest(settings: Any) -> str:
    return hashlib.sha256(json.dumps(settings, sort_keys=True).encode()).hexdigest()[:12]


@dataclass(frozen=True)
class Cell:
    """`recipe` is None for one backbone. `settings` has the task's command, data and options."""

    table: str
    method: str
    task: str
    seed: int
    backbone: str
    recipe: dict[str, Any] | None
    settings: dict[str, Any]

    @property
    def name(self) -> str:
        return f"{self.table}/{self.task}/{self.method}/{self.seed}"

    @property
    def key(self) -> str:
        """Of all that the result depends on, so that a changed plan never shows an old one."""
        return digest([self.backbone, self.recipe, self.settings, self.seed])

    def read(self, results: Path) -> dict[str, Any] | None:
        path = results / f"{self.key}.json"
        return json.loads(path.read_text()) if path.is_file() else None

    def write(self, results: Path, result: dict[str, Any]) -> None:
        make_folder(results)
        record = {"format": FORMAT, "cell": self.name, **result}
        lines = (
            f"{json.dumps(k)}: {json.dumps(x, separators=(',', ':'))}" for k, x in record.items()
        )
        write_text(results / f"{self.key}.json", "{\n" + ",\n".join(lines) + "\n}\n")


def read_plan(path: Path) -> list[Cell]:
    """Task by task, so that cells which can share the trunk's maps follow each other."""
    plan = yaml.safe_load(path.read_text())
    cells = []
    for table, own in plan["tables"].items():
        for task in own["tasks"]:
            settings = {**plan["tasks"][task], "split": own["split"]}
            for seed in settings.pop("seeds", own["seeds"]):
                for method, recipe in own["methods"].items():
                    cells.append(Cell(table, method, task, seed, own["backbone"], recipe, settings))
    return cells
