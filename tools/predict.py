"""Predict images or a video: masks, objects or a table, or pre-labels for a labelling tool."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from qd4v_pretrain.core.errors import InputError, require
from qd4v_pretrain.core.progress import log
from qd4v_tools.console import Parser, PathLike
from qd4v_tools.load import load
from qd4v_tools.tasks import model_kind, require_kind

if TYPE_CHECKING:
    from qd4v_dense.inference.writer import Writer

FORMATS = ("coco", "yolo", "voc", "labelme", "cvat")


def predict(
    run: PathLike,
    images: PathLike | None = None,
    *,
    out: PathLike,
    tile: int | None = None,
    map_back: bool = False,
    device: str = "auto",
    bands: Sequence[int] | None = None,
    pictures: PathLike | None = None,
    format: str | None = None,
    min_score: float | None = None,
    resume: bool = False,
) -> list[Path]:
    """Give the path of each image's mask or labels, or of the one file of results.

    An image that cannot be read raises `InputError` once all the others are written. `pictures` is
    another name for `images`.
    """
    if (source := pictures if images is None else images) is None:
        raise TypeError("predict() needs `images`: an image, a folder of them, or a video")
    require(format in (None, *FORMATS), "--format", format, f"one of {', '.join(FORMATS)}")
    if map_back:
        require_kind(Path(run), "--map-back", "segmenter")
    if format is not None:
        require_kind(Path(run), "--format", "segmenter", "detector")
        if map_back:
            raise InputError("--map-back is for plain masks. Leave out either it or --format.")
    from qd4v_dense.inference.job import Job
    from qd4v_pretrain.core.ownership import checksum_of
    from qd4v_pretrain.core.processes import join_processes
    from qd4v_pretrain.core.runs import model_file

    with join_processes(device) as processes:
        with processes.together():
            model = load(run, str(processes.device), tile=tile, min_score=min_score, bands=bands)
            kind, predictor = model_kind(Path(run)), model._predictor
            if kind == "detector" and min_score is None:
                _choose_scores(predictor, format)
            identity = {"the model's checksum": checksum_of(model_file(Path(run)))}
            flags = {"tile": tile, "map-back": map_back, "min-score": min_score, "bands": bands}
            identity |= {f"--{name}": str(value) for name, value in flags.items()}
            writer = _writer(kind, predictor, format, map_back, exact=min_score is None)
            job = Job(model, writer, Path(source), Path(out), identity)
        return job.run(resume, processes)


def _choose_scores(detector: Any, key: str | None) -> None:
    """A format in which nobody could sort out the unlikely boxes gets only the likely ones."""
    best = f"{detector.best:.2f}, which gave the best F1 on the held-out images"
    if key is None:
        log.info(f"Writing every box that AP counts, and drawing those from a score of {best}.")
    elif key == "coco":
        log.info(f"Writing every box that AP counts. For pre-labels, pass --min-score {best}.")
    else:
        detector.least = detector.best
        log.info(f"Writing the boxes from a score of {best}. --min-score sets another.")


def _writer(kind: object, predictor: Any, key: str | None, map_back: bool, exact: bool) -> Writer:
    from qd4v_dense.inference.plain import Masks, Objects

    legend, detects = predictor.legend, kind == "detector"
    if kind == "readout":
        from qd4v_tools.readout.prediction import Table

        return Table(legend, predictor.readout.kind == "classes")
    if key is None:
        return Objects(legend) if detects else Masks(legend, predictor.labels if map_back else None)
    from qd4v_dense.prelabels import coco, cvat, labelme, voc, yolo

    if key == "coco":
        return coco.Coco(legend, exact)
    in_voc = voc.VocBoxes if detects else voc.VocMasks
    return {"yolo": yolo.Yolo, "voc": in_voc, "labelme": labelme.LabelMe, "cvat": cvat.Cvat}[key](
        legend
    )


def main(argv: Sequence[str] | None = None) -> int:
    parser = Parser("predict", __doc__)
    parser.common("run")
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
    parser.common("--resume", help="skip the images whose results are in --out already")
    parser.common("--bands", "--device")
    return parser.run(predict, argv)


if __name__ == "__main__":
    raise SystemExit(main())
