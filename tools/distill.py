"""Train one small network, or one member of an ensemble, to predict as a fused segmenter does."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from qd4v_core.progress import listening
from qd4v_tools.console import Parser, PathLike
from qd4v_tools.tasks import given, model_kind, require_taken


@listening()
def distill(
    run: PathLike,
    *,
    work_dir: PathLike,
    data: PathLike | None = None,
    unlabelled: PathLike | None = None,
    steps: int | None = None,
    lr: float | None = None,
    seed: int = 0,
    device: str = "auto",
    overwrite: bool = False,
    resume: bool = False,
    backbone: PathLike | None = None,
    flip: bool = True,
) -> dict[str, Any]:
    """Write a run with one branch to `work_dir`, and give the contents of ``metrics.json``."""
    require_taken(Path(run), model_kind(Path(run)), "distill")
    from qd4v_core.devices import choose_device
    from qd4v_dense.pixels.student.distilling import distill_segmenter

    return distill_segmenter(
        Path(run),
        Path(work_dir),
        given(steps=steps, lr=lr, seed=seed, flip=flip),
        None if data is None else Path(data),
        None if unlabelled is None else Path(unlabelled),
        backbone=None if backbone is None else str(backbone),
        device=choose_device(device),
        overwrite=overwrite,
        resume=resume,
    )


def main(argv: Sequence[str] | None = None) -> int:
    parser = Parser("distill", __doc__)
    parser.add_argument("run", metavar="RUN", help="a finished run of train-seg")
    parser.add_argument("--work-dir", metavar="NEW", required=True, help="where the new run goes")
    parser.common("--data")
    parser.add_argument("--unlabelled", metavar="DIR", help="more images to learn from")
    parser.common(
        "--backbone",
        help="the small network to start from; default: convnext_pico.d1_in1k, or the best member "
        "of a pre-trained ensemble with linear heads",
    )
    parser.add_argument(
        "--no-flip",
        dest="flip",
        action="store_false",
        help="mirror no image; classes such as 'left hand' are never mirrored",
    )
    parser.add_argument(
        "--steps", type=int, help="default: 800 to 3000, by the data's size, or for a member 600"
    )
    parser.add_argument(
        "--lr", type=float, help="the learning rate; default: 0.003, or for a member 0.004"
    )
    parser.common("--seed", help="default: 0")
    parser.common("--overwrite", "--resume", "--device")
    return parser.run(distill, argv)


if __name__ == "__main__":
    raise SystemExit(main())
