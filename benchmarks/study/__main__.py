"""What diversity is worth. Runs whatever the plan has no result for, and writes the docs' tables.

A table that is scored on val never sees the test images. Stop it at any time: the same command
goes on.
"""

import argparse
import sys
from pathlib import Path

HERE = Path(__file__).parent
sys.path.insert(0, str(HERE.parent))

from study.plan import read_plan  # noqa: E402
from study.tables import write_tables  # noqa: E402


def main() -> None:
    parser = argparse.ArgumentParser(prog="python benchmarks/study", description=__doc__)
    parser.add_argument("--data", type=Path, help="holds the data sets; left out, only tables")
    parser.add_argument("--device", default="auto")
    parser.add_argument("--plan", type=Path, default=HERE / "plan.yaml")
    parser.add_argument("--results", type=Path, default=HERE / "results")
    parser.add_argument("--page", type=Path, default=HERE.parents[1] / "docs" / "study.md")
    parser.add_argument("--work-dir", type=Path, default=Path("runs/study"))
    parser.add_argument("--shared-gb", type=float, default=4, help="for maps that cells share")
    for name in ("tables", "tasks", "methods"):
        parser.add_argument(f"--{name}", nargs="+", help="default: all")
    parser.add_argument("--seeds", nargs="+", type=int, help="default: all")
    args = parser.parse_args()

    cells = read_plan(args.plan)
    if args.data is not None:
        from study.running import Runner

        runner = Runner(args.data, args.work_dir, args.device, args.shared_gb)
        wanted = {key: getattr(args, f"{key}s") for key in ("table", "task", "method", "seed")}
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
