"""Write a segmenter's masks or a detector's boxes, with overlays, or a readout's predictions."""

from collections.abc import Sequence
from pathlib import Path

from qd4v_tools.console import Parser, PathLike, named_bands
from qd4v_tools.tasks import model_kind, require_segmenter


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
) -> list[Path]:
    """Give the paths of ``out/<stem>.png`` for each image, or of the one file of results.

    `pictures` is another name for `images`.
    """
    if (source := pictures if images is None else images) is None:
        raise TypeError("predict() needs `images`: an image, or a folder of them")
    if tile is not None or map_back:
        require_segmenter(Path(run), "--map-back" if map_back else "--tile")
    kind, bands = model_kind(Path(run)), named_bands(bands)
    if kind == "readout":
        from qd4v_tools.readout.prediction import predict_table

        return predict_table(Path(run), Path(source), Path(out), device, bands)
    if kind == "detector":
        from qd4v_dense.det.commands.prediction import predict_boxes

        return predict_boxes(Path(run), Path(source), Path(out), device, bands)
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
    parser.common("--bands", "--device")
    return parser.run(predict, argv)


if __name__ == "__main__":
    raise SystemExit(main())
