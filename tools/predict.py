"""Predict images or a video: masks, objects or a table, or pre-labels for a labelling tool."""

from collections.abc import Sequence
from pathlib import Path

from qd4v_core.errors import InputError, require
from qd4v_tools.console import Parser, PathLike
from qd4v_tools.load import is_exported, open_model
from qd4v_tools.tasks import given

FORMATS = ("coco", "yolo", "voc", "labelme", "cvat")


def predict(
    run: PathLike,
    images: PathLike,
    *,
    out: PathLike,
    tile: int | None = None,
    map_back: bool = False,
    device: str = "auto",
    bands: Sequence[int] | None = None,
    format: str | None = None,
    min_score: float | None = None,
    resume: bool = False,
    overwrite: bool = False,
    whole_scenes: bool | None = None,
) -> list[Path]:
    """Give the path of each image's mask or labels, or of the one file of results.

    `run` may be a file of `export`. An image that cannot be read raises `InputError` once all the
    others are written.
    """
    require(format in (None, *FORMATS), "--format", format, f"one of {', '.join(FORMATS)}")
    if resume and overwrite:
        raise InputError("--overwrite and --resume contradict each other. Pass only one.")
    if format is not None and map_back:
        raise InputError("--map-back is for plain masks. Leave out either it or --format.")
    from qd4v_core.parallel.processes import join_processes
    from qd4v_core.prediction.job import Job
    from qd4v_core.prediction.writer import Request
    from qd4v_core.runs import model_file
    from qd4v_core.storage.ownership import checksum_of

    path = Path(run)
    exported = is_exported(path)
    flags = given(tile=tile, whole_scenes=whole_scenes, min_score=min_score)
    asked = given(map_back=map_back or None, format=format)
    with join_processes("cpu" if exported else device) as processes:
        with processes.together():
            model = open_model(
                path, device if exported else str(processes.device), flags, bands, *asked
            )
            identity = {
                "the model's checksum": checksum_of(path if exported else model_file(path)),
                "--tile": str(tile),
                "--map-back": str(map_back),
                "--min-score": str(min_score),
                "--bands": str(bands),
            }
            if whole_scenes is not None:
                identity["--whole-scenes"] = str(whole_scenes)
            if format == "coco" and min_score is None and model.threshold:
                identity["the least score"] = str(model.threshold)  # older journals hold every box
            writer = model._predictor.writer(Request(Path(out), format, map_back))
            job = Job(
                model, writer, Path(images), Path(out), identity, resume=resume, overwrite=overwrite
            )
        return job.run(processes)


def main(argv: Sequence[str] | None = None) -> int:
    parser = Parser("predict", __doc__)
    parser.common("run", metavar="RUN|FILE.onnx", help="a finished run, or its exported file")
    parser.add_argument("images", metavar="IMAGE|DIR|VIDEO", help="a folder's subfolders count too")
    parser.add_argument("--out", metavar="DIR", required=True, help="where results go")
    parser.add_argument("--format", choices=FORMATS, help="write a data set in this tool's format")
    parser.add_argument(
        "--min-score", metavar="S", type=float, help="leave out a detector's objects below it"
    )
    parser.add_argument(
        "--tile",
        metavar="PIXELS",
        type=int,
        help="predict in tiles of this side, or for a detector with 0 in none; default: only large "
        "images are tiled",
    )
    parser.add_argument(
        "--map-back", action="store_true", help="also write masks in the data set's own values"
    )
    parser.common("--resume", help="skip the images whose results or labels are in --out already")
    parser.common("--overwrite", help="replace earlier pre-labels that nobody has corrected")
    parser.common("--whole-scenes", "--bands", "--device")
    return parser.run(predict, argv)


if __name__ == "__main__":
    raise SystemExit(main())
