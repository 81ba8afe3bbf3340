"""What diversity is worth. Runs whatever the plan has no result for, and writes the docs' tables.

`trials` are scored on val, and never see the test images. `final` and `ablations` are scored on
test. Stop it at any time: the same command goes on.
"""

from __future__ import annotations

import argparse
import sys
from pathlib import Path

HERE = Path(__file__).parent
sys.path.insert(0, str(HERE.parent))

from study.plan import STAGES, read_plan  # noqa: E402
from study.tables import write_tables  # noqa: E402


def main() -> None:
    parser = argparse.ArgumentParser(prog="python benchmarks/study", description=__doc__)
    parser.add_argument("--data", type=Path, help="holds the five data sets; left out, only tables")
    parser.add_argument("--device", default="auto")
    parser.add_argument("--plan", type=Path, default=HERE / "plan.yaml")
    parser.add_argument("--results", type=Path, default=HERE / "results")
    parser.add_argument("--page", type=Path, default=HERE.parents[1] / "docs" / "study.md")
    parser.add_argument("--work-dir", type=Path, default=Path("runs/study"))
    for name in ("stages", "rows", "columns"):
        choices = STAGES if name == "stages" else None
        parser.add_argument(f"--{name}", nargs="+", choices=choices, help="default: all")
    parser.add_argument("--seeds", nargs="+", type=int, help="default: all")
    args = parser.parse_args()

    cells = read_plan(args.plan)
    if args.data is not None:
        from study.running import Runner

        runner = Runner(args.data, args.work_dir, args.device)
        wanted = {
            "stage": args.stages,
            "row": args.rows,
            "column": args.columns,
            "seed": args.seeds,
        }
        for cell in cells:
            chosen = all(x is None or getattr(cell, key) in x for key, x in wanted.items())
            if chosen and cell.read(args.results) is None:
                result = runner.run(cell)
                cell.write(args.results, result)
                print(
                    f"{cell.name}: {result['fused']:.2f}, baseline {result['baseline']:.2f}",
                    flush=True,
                )
    write_tables(cells, args.results, args.page)


if __name__ == "__main__":
    main()
