"""Predict images or a video: masks, objects or a table, or pre-labels for a labelling tool."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from qd4v_core.errors import InputError, require
from qd4v_core.progress import log
from qd4v_tools.console import Parser, PathLike
from qd4v_tools.load import load
from qd4v_tools.tasks import model_kind, require_kind

if TYPE_CHECKING:
    from qd4v_core.prediction.writer import Writer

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
    overwrite: bool = False,
    whole_scenes: bool | None = None,
) -> list[Path]:
    """Give the path of each image's mask or labels, or of the one file of results.

    An image that cannot be read raises `InputError` once all the others are written. `pictures` is
    another name for `images`.
    """
    if (source := pictures if images is None else images) is None:
        raise TypeError("predict() needs `images`: an image, a folder of them, or a video")
    require(format in (None, *FORMATS), "--format", format, f"one of {', '.join(FORMATS)}")
    if resume and overwrite:
        raise InputError("--overwrite and --resume contradict each other. Pass only one.")
    if map_back:
        require_kind(Path(run), "--map-back", "segmenter")
    if format is not None:
        require_kind(Path(run), "--format", "segmenter", "detector")
        if map_back:
            raise InputError("--map-back is for plain masks. Leave out either it or --format.")
    from qd4v_core.parallel.processes import join_processes
    from qd4v_core.prediction.job import Job, Settings
    from qd4v_core.runs import model_file
    from qd4v_core.storage.ownership import checksum_of
    from qd4v_dense.data.prelabels.origin import origin_of

    with join_processes(device) as processes:
        with processes.together():
            model = load(
                run,
                str(processes.device),
                tile=tile,
                min_score=min_score,
                bands=bands,
                whole_scenes=whole_scenes,
            )
            kind, predictor = model_kind(Path(run)), model._predictor
            identity = {"the model's checksum": checksum_of(model_file(Path(run)))}
            flags = {"tile": tile, "map-back": map_back, "min-score": min_score, "bands": bands}
            if whole_scenes is not None:
                flags["whole-scenes"] = whole_scenes
            identity |= {f"--{name}": str(value) for name, value in flags.items()}
            if kind == "detector" and min_score is None:
                _choose_scores(predictor, format)
                if format == "coco":  # earlier versions' journals hold every box
                    identity["the least score"] = str(model.threshold)
            writer = _writer(kind, predictor, format, map_back, Path(out), exact=min_score == 0)
            origin = origin_of(model_file(Path(run)))
            settings = Settings(identity, origin, kind == "detector", resume, overwrite)
            job = Job(model, writer, Path(source), Path(out), settings)
        return job.run(processes)


def _choose_scores(detector: Any, key: str | None) -> None:
    """Whatever a data set holds is trained on as truth, so it gets only the likely boxes."""
    best = f"{detector.best:.2f}, which gave the best F1 on the held-out images"
    if key is None:
        log.info(f"Writing every box that AP counts, and drawing those from a score of {best}.")
    else:
        detector.least = detector.best
        log.info(f"Writing the boxes from a score of {best}. --min-score sets another.")


def _writer(
    kind: object, predictor: Any, key: str | None, map_back: bool, out: Path, exact: bool
) -> Writer:
    legend, detects = predictor.legend, kind == "detector"
    if kind == "readout":
        from qd4v_tools.readout.prediction import Table

        return Table(legend, predictor.readout.kind == "classes")
    from qd4v_dense.data.prelabels.destination import takes_labels
    from qd4v_dense.data.prelabels.masks import LabelMasks
    from qd4v_dense.inference.plain import Masks, Objects

    if key is None and detects:
        return Objects(legend)
    if key is None:
        masks = LabelMasks if takes_labels(out) else Masks
        return masks(legend, predictor.labels, map_back)
    from qd4v_dense.data.formats import coco_writer as coco
    from qd4v_dense.data.formats import cvat_writer as cvat
    from qd4v_dense.data.formats import labelme_writer as labelme
    from qd4v_dense.data.formats import voc_writer as voc
    from qd4v_dense.data.formats import yolo_writer as yolo

    if key == "coco":
        if legend.keypoints:
            log.info('CVAT reads the keypoints if the file is uploaded as "COCO Keypoints 1.0".')
        return coco.Coco(legend, exact)
    if key == "yolo":
        return yolo.Yolo(legend, detects)
    if key == "voc":
        return voc.VocBoxes(legend) if detects else voc.VocMasks(legend, predictor.labels)
    return labelme.LabelMe(legend) if key == "labelme" else cvat.Cvat(legend)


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
    parser.common("--resume", help="skip the images whose results or labels are in --out already")
    parser.common("--overwrite", help="replace earlier pre-labels that nobody has corrected")
    parser.common("--whole-scenes", "--bands", "--device")
    return parser.run(predict, argv)


if __name__ == "__main__":
    raise SystemExit(main())
