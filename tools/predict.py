"""Write a segmenter's masks or a detector's objects, with overlays, or a readout's predictions."""

from collections.abc import Sequence
from pathlib import Path

from qd4v_tools.console import Parser, PathLike, named_bands
from qd4v_tools.tasks import model_kind, require_kind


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
) -> list[Path]:
    """Give the paths of ``out/<stem>.png`` for each image, or of the one file of results.

    `pictures` is another name for `images`.
    """
    if (source := pictures if images is None else images) is None:
        raise TypeError("predict() needs `images`: an image, or a folder of them")
    for flag, given, *kinds in (
        ("--map-back", map_back, "segmenter"),
        ("--tile", tile is not None, "segmenter", "detector"),
        ("--format", format is not None, "detector"),
        ("--min-score", min_score is not None, "detector"),
    ):
        if given:
            require_kind(Path(run), flag, *kinds)
    kind, bands = model_kind(Path(run)), named_bands(bands)
    if kind == "readout":
        from qd4v_tools.readout.prediction import predict_table

        return predict_table(Path(run), Path(source), Path(out), device, bands)
    if kind == "detector":
        from qd4v_dense.det.commands.prediction import predict_boxes

        return predict_boxes(
            Path(run), Path(source), Path(out), device, bands, tile, format, min_score
        )
    from qd4v_dense.seg.commands.prediction import predict_masks

    return predict_masks(Path(run), Path(source), Path(out), device, tile, map_back, bands)


def main(argv: Sequence[str] | None = None) -> int:
    parser = Parser("predict", __doc__)
    parser.common("run")
    parser.add_argument("images", metavar="IMAGE|DIR", help="an image, or a folder of them")
    parser.add_argument("--out", metavar="DIR", required=True, help="where results go")
    parser.add_argument(
        "--tile", metavar="PIXELS", type=int, help="default: only large images are tiled"
    )
    parser.add_argument(
        "--map-back", action="store_true", help="also write masks in the data set's own values"
    )
    parser.add_argument(
        "--format", choices=["coco"], help="write a detector's objects as such a data set"
    )
    parser.add_argument(
        "--min-score", metavar="S", type=float, help="leave out a detector's objects below it"
    )
    parser.common("--bands", "--device")
    return parser.run(predict, argv)


if __name__ == "__main__":
    raise SystemExit(main())
