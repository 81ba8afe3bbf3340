"""Generate scenes, and train the default segmenter or a detector on them."""

import importlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from qd4v_core.errors import InputError, require
from qd4v_core.models.defaults import DINOV2, RESNET
from qd4v_core.progress import log
from qd4v_core.storage.outputs import Outputs
from qd4v_core.storage.ownership import GROWING, OUTPUTS, Record, checksum_of
from qd4v_tools.console import Parser, PathLike
from qd4v_tools.pretrain import pretrain
from qd4v_tools.train_det import train_det
from qd4v_tools.train_seg import train_seg

_SCENES = {"train": 80, "val": 20, "test": 30}
_FEW_SCENES = {"train": 18, "val": 4, "test": 8}  # for the default members
_SIZE = (256, 192)
_RECIPE = {"steps": 60, "batch_size": 8, "size": 96, "report_images": 16}
_SCHEDULE = {
    "SOLVER.MAX_ITER": 200,
    "INPUT.MIN_SIZE_TRAIN": (_SIZE[1],),
    "INPUT.MIN_SIZE_TEST": _SIZE[1],
}
_MARKER = ".qd4v-demo"
_CONFIGS = ("config.py", "config.yaml")
_TASKS = ("segmentation", "detection")


def demo(
    *,
    task: str = "segmentation",
    work_dir: PathLike = "runs/demo",
    backbone: PathLike | None = None,
    device: str = "auto",
) -> dict[str, Any]:
    """Give the last run's ``metrics.json``. An earlier demo in `work_dir` is replaced.

    With a `backbone`, that is first pre-trained briefly, and its branches are the members.
    """
    from qd4v_core import runs
    from qd4v_tools.scenes import scene_files, voc_scene_files

    require(task in _TASKS, "--task", task, " or ".join(_TASKS))
    folder = Path(work_dir)
    paths = [folder / name for name in ("scenes", "boxes", "ensemble", "segmenter", "detector")]
    scenes, boxes, ensemble, segmenter, detector = paths
    if not (folder / _MARKER).exists() and any(path.exists() for path in paths):
        raise InputError(f"{folder} holds something other than a demo. Choose another --work-dir.")
    _fetch(backbone)  # a wrong name or a missing framework fails before any work
    if task == "detection":
        importlib.import_module("qd4v_dense.det")

    counts = _FEW_SCENES if backbone is None else _SCENES
    steps = 2 if backbone is None else 3
    log.info(f"1/{steps} Generating {sum(counts.values())} scenes in {scenes}")
    files = {f"scenes/{name}": x for name, x in scene_files(counts, _SIZE).items()}
    if task == "detection":
        files.update({f"boxes/{name}": x for name, x in voc_scene_files(counts, _SIZE).items()})
    outputs = Outputs(folder, files, flag="--work-dir")
    for run in (ensemble, segmenter if task == "segmentation" else detector):
        if not all(map(_record(run).owns, _configs(run))):
            raise InputError(f"{run} is not as the demo left it. Choose another --work-dir.")
    with outputs as written:
        for name, content in {_MARKER: b"", **files}.items():
            written.write(name, content)

    shared: dict[str, Any] = {"device": device, "overwrite": True}
    segmenting: dict[str, Any] = {"preset": "fast"}
    detecting: dict[str, Any] = {"preset": "fast"}
    if backbone is not None:
        log.info("\n2/3 Pre-training an ensemble, without labels")
        with _noting(ensemble):
            pretrain(
                data=scenes, backbone=backbone, work_dir=ensemble, cfg_options=_RECIPE, **shared
            )
        shared["backbone"] = ensemble / runs.ENSEMBLE
        segmenting = {"config": "folder_qd.py"}
        detecting = {"config": "boxes_qd.yaml", "cfg_options": _SCHEDULE}
    if task == "segmentation":
        log.info(f"\n{steps}/{steps} Fitting a segmenter")
        with _noting(segmenter):
            return train_seg(data=scenes, work_dir=segmenter, **segmenting, **shared)
    log.info(f"\n{steps}/{steps} Training a detector")
    with _noting(detector):
        return train_det(data=boxes, work_dir=detector, folds=0, **detecting, **shared)


def _fetch(backbone: PathLike | None) -> None:
    from qd4v_core.models.loading import load_ensemble

    if backbone is not None:
        load_ensemble(backbone)
        return
    names = [DINOV2, RESNET]
    try:
        for name in names:
            load_ensemble(name)
    except InputError as error:
        raise InputError(
            f"The demo needs the weights of {', '.join(names)}. They are downloaded once from the "
            f"Hugging Face Hub, and take 135 MB. {error}"
        ) from None


def _record(run: Path) -> Record:
    return Record(run.parent / OUTPUTS).read()


def _configs(run: Path) -> list[str]:
    return [f"{run.name}/{name}" for name in _CONFIGS if (run / name).is_file()]


def _note(run: Path) -> None:
    """A run is the demo's to replace for as long as it has the config that the demo gave it."""
    record = _record(run)
    for name in _CONFIGS:
        record.add(file=f"{run.name}/{name}", sum=None)
    for name in _configs(run):
        record.note(name, checksum_of(run.parent / name))


@contextmanager
def _noting(run: Path) -> Iterator[None]:
    for name in _CONFIGS:  # whatever a kill leaves is the demo's too
        _record(run).note(f"{run.name}/{name}", GROWING)
    try:
        yield
    finally:
        _note(run)


def main(argv: Sequence[str] | None = None) -> int:
    parser = Parser("demo", __doc__)
    parser.add_argument("--task", choices=_TASKS, help="default: segmentation")
    parser.add_argument("--work-dir", metavar="DIR", help="default: runs/demo")
    parser.add_argument(
        "--backbone",
        metavar="NAME|FILE",
        help="pre-train an ensemble from this, in place of the default members",
    )
    parser.common("--device")
    return parser.run(demo, argv)


if __name__ == "__main__":
    raise SystemExit(main())
