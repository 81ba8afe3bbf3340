"""The benchmarks that ``python benchmarks`` runs, and the table that it makes of their results.

Each is a script that takes ``--device``, and prints JSON with its `machine` and its `ratios`.
"""

from __future__ import annotations

import json
from pathlib import Path
from typing import NamedTuple

from pages import markdown_table

HERE = Path(__file__).resolve().parent
_DEVICES = {"cpu": "CPU", "cuda": "GPU"}


class Benchmark(NamedTuple):
    """`measure` says what its ratios are, `needs` names packages, and `data` folders."""

    command: str
    measure: str
    needs: tuple[str, ...] = ()
    data: tuple[str, ...] = ()


_CAMVID = {"needs": ("mmseg", "omegaconf"), "data": ("camvid", "imagenet-mini")}
_OURS = "--backbone {ensemble}"
BENCHMARKS = {
    "passes": Benchmark("passes.py", "Times as fast as timm's eager pass", ("omegaconf",)),
    "efficiency": Benchmark("efficiency.py", "Fraction of the matrix-multiply rate"),
    "pretraining": Benchmark("pretrain_speed.py", "Times as fast as the published procedure"),
    "solver": Benchmark(
        f"solver_vs_stock.py --data {{data}}/camvid {_OURS}",
        "Times as fast as stock mmsegmentation's four probes",
        **_CAMVID,
    ),
    "inference": Benchmark(
        "inference_vs_stock.py", "Times as fast as six stock segmenters", ("mmseg",)
    ),
    "detection": Benchmark(
        f"detector_vs_stock.py --data {{data}}/bccd {_OURS}",
        "Training four detectors",
        ("detectron2", "omegaconf"),
        ("bccd", "imagenet-mini"),
    ),
    "readouts": Benchmark(
        "readout_speed.py --classes {data}/flowers17 --keypoints {data}/lspet",
        "Times as fast as scikit-learn",
        ("omegaconf",),
        ("flowers17", "lspet"),
    ),
}


def make_table(results: Path) -> str:
    devices = {kind: title for kind, title in _DEVICES.items() if (results / kind).is_dir()}
    lines: list[list[str]] = []
    machines: dict[tuple[str, str], list[str]] = {}
    for name, benchmark in BENCHMARKS.items():
        paths = {title: results / kind / f"{name}.json" for kind, title in devices.items()}
        found = {title: json.loads(x.read_text()) for title, x in paths.items() if x.is_file()}
        for title, own in found.items():
            machines.setdefault((title, own["machine"]), []).append(f"`{name}`")
        columns = [found.get(title, {}).get("ratios", {}) for title in devices.values()]
        heading = [f"**{benchmark.measure}**", *[""] * len(columns)]
        lines += [heading] * bool(found and heading not in lines)
        for label in dict.fromkeys(label for own in columns for label in own):
            lines.append([label, *(f"{own[label]:.3g}" if label in own else "" for own in columns)])
    where = [f"{title}, {', '.join(names)}: {x}." for (title, x), names in sorted(machines.items())]
    return "\n\n".join([markdown_table(["", *devices.values()], lines), *where])
