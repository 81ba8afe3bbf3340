"""Say what layout, classes and splits a data set has, draw its labels, and name every problem."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from qd4v_core.errors import InputError
from qd4v_tools.console import Parser, PathLike, read_options
from qd4v_tools.tasks import given

TASKS = ("segmentation", "detection", "readout", "pretraining")


def check(
    data: PathLike,
    *,
    out: PathLike | None = None,
    task: str | None = None,
    images: PathLike | None = None,
    masks: PathLike | None = None,
    classes: PathLike | None = None,
    ignore_index: int | str | Sequence[int | str] | None = None,
    drawn_on: str | None = None,
    cfg_options: Mapping[str, Any] | None = None,
    bands: Sequence[int] | None = None,
) -> dict[str, Any]:
    """Write ``check.html`` and ``check.json``. Give the latter, or raise its problems."""
    from qd4v_tools.checking.checks import check_data

    flags = given(
        images=images,
        masks=masks,
        classes=classes,
        ignore_index=ignore_index,
        drawn_on=drawn_on,
        bands=bands,
    )
    if task not in (None, *TASKS):
        raise InputError(f"--task is '{task}', but must be one of {', '.join(TASKS)}.")
    folder = None if out is None else Path(out)
    return check_data(str(data), folder, task, flags, cfg_options or {})


def main(argv: Sequence[str] | None = None) -> int:
    parser = Parser("check", __doc__)
    parser.add_argument("data", metavar="DIR", help="anything that a command takes as --data")
    parser.add_argument("--out", metavar="DIR", help="default: runs/check/<the data's name>")
    parser.add_argument("--task", choices=TASKS, help="default: the first that the data fits")
    parser.add_argument("--classes", metavar="FILE", help="as for train-seg")
    parser.common("--images", "--masks", "--ignore-index", "--drawn-on", "--bands")
    meaning = "the training commands' settings for data: dataset.*, QD4V.DATA.*, targets, task"
    parser.common("--cfg-options", help=meaning)
    return parser.run(check, argv, parse_options)


def parse_options(words: Sequence[str]) -> dict[str, Any]:
    return read_options(words, _read_value)


def _read_value(text: str) -> Any:
    """As YAML, and with the tuples and the None of the frameworks' own options."""
    import yaml

    if text[:1] in ("{", "#", ""):
        return text
    if text[0] + text[-1] == "()":
        text = f"[{text[1:-1]}]"
    return None if text == "None" else yaml.safe_load(text)


if __name__ == "__main__":
    raise SystemExit(main())
