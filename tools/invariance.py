"""Measure and plot how invariant each member and the baseline are to each transform."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

from qd4v_core.settings import validated
from qd4v_tools.console import Parser, PathLike, named_bands


def invariance(
    *,
    data: PathLike,
    backbone: PathLike,
    work_dir: PathLike,
    images: int = 128,
    size: int | None = None,
    transforms: Sequence[str] | None = None,
    seed: int = 0,
    device: str = "auto",
    overwrite: bool = False,
    bands: Sequence[int] | None = None,
) -> dict[str, Any]:
    """Write ``invariance.json`` and the plot, and give the contents of ``metrics.json``."""
    from qd4v_core.data.placement import require_apart
    from qd4v_pretrain.measure.invariance import Survey, survey_backbone
    from qd4v_tools.divisions import find_divisions

    given = {"images": images, "size": size, "seed": seed}
    survey = validated(
        Survey, {**given, "transforms": transforms, "bands": named_bands(bands)}, "--"
    )
    require_apart(Path(work_dir), [data])
    return survey_backbone(
        Path(data),
        str(backbone),
        Path(work_dir),
        survey,
        device=device,
        overwrite=overwrite,
        find_divisions=partial(find_divisions, seed=seed),
    )


def main(argv: Sequence[str] | None = None) -> int:
    parser = Parser("invariance", __doc__)
    parser.add_argument("--data", metavar="DIR", required=True, help="any folder of images")
    parser.common("--backbone", required=True)
    parser.common("--work-dir", "--overwrite")
    parser.add_argument("--images", type=int, help="how many to measure on; default: 128")
    parser.add_argument(
        "--size",
        type=int,
        help="in pixels; default: the backbone's own, or its pre-training's if that is larger",
    )
    parser.add_argument(
        "--transforms",
        nargs="+",
        metavar="NAME",
        help="default: those of pre-training, and the eight of the paper's radar plot",
    )
    parser.common("--seed", "--bands", "--device")
    return parser.run(invariance, argv)


if __name__ == "__main__":
    raise SystemExit(main())
