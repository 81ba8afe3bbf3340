"""``qd4v distill``: one backbone's cost, with as much of the fusion's gain as it can learn."""

from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

from qd4v_dense.seg.commands.evaluation import Reported, choose_reported, score_stored
from qd4v_dense.seg.commands.pruning import keep_branches, reporting_on
from qd4v_dense.seg.commands.student import Distiller, Schedule
from qd4v_dense.seg.store import Segmenter, load_segmenter, save_segmenter, write_config
from qd4v_pretrain.core import runs
from qd4v_pretrain.core.devices import choose_device
from qd4v_pretrain.core.errors import InputError
from qd4v_pretrain.core.processes import Processes
from qd4v_pretrain.core.progress import bar, log
from qd4v_pretrain.core.settings import as_stored, both_spellings
from qd4v_pretrain.core.stopping import stopping_cleanly
from qd4v_pretrain.core.storage import checkpoints
from qd4v_pretrain.core.storage.checkpoints import Keeper
from qd4v_pretrain.core.storage.tensor_files import checksum, load_strictly
from qd4v_pretrain.data.decoding.survey import Seen, check_each, look_at
from qd4v_pretrain.data.fingerprints import fingerprint
from qd4v_pretrain.data.folders import find_splits
from qd4v_pretrain.data.placement import require_apart

_SAVE_SECONDS = 120


def distill_segmenter(
    run: Path,
    work_dir: Path,
    schedule: Schedule,
    data: Path | None = None,
    unlabelled: Path | None = None,
    *,
    device: str,
    overwrite: bool,
    resume: bool,
) -> dict[str, Any]:
    processes, flags = Processes(choose_device(device)), {"overwrite": overwrite, "resume": resume}
    teacher = load_segmenter(run)
    singles = [x for x in teacher.record["fit"]["subsets"] if len(x["outputs"]) == 1]
    if len(singles) < 2:
        raise InputError(
            f"{run} does not fuse several heads, so it has nothing to teach. Pass one that does."
        )
    if teacher.model.backbone.detail or len(set(teacher.model.backbone.extractor.sources)) > 1:
        raise InputError(
            f"{run} has unlike members or a QDDetailHead, and `distill` teaches one branch of an "
            "ensemble with linear heads. `qd4v prune` makes this run smaller."
        )
    runs.check_free(work_dir, "distill", inputs=[run / runs.MODEL], **flags)
    require_apart(work_dir, [data or teacher.cfg.dataset.root, unlabelled], resume)
    student = keep_branches(teacher, next(x for x in singles if x["outputs"] != ["baseline"]))
    reported = choose_reported(student, data, {})
    student = reporting_on(student, reported)
    images = _images(reported, unlabelled)
    identity = {
        **{f"--{name}": value for name, value in as_stored(schedule).items()},
        "the teacher's checksum": checksum(teacher.model.state_dict(), {}),
        "the pictures' digest": fingerprint(x.digest for x in images)[:16],
    }
    for model in (teacher.model, student.model):
        model.to(processes.device)
    distiller = Distiller(teacher, student.model, [seen.path for seen in images], schedule)
    done = _resume(work_dir, distiller, identity) if resume else 0

    with runs.own_run(work_dir, "distill", **flags):
        log.info(
            f"Teaching {student.model.fuser.names[0]} to predict as {len(singles)} branches do, "
            f"from {len(images)} images, in {schedule.steps} steps on {processes.device}."
        )
        if done:
            log.info(f"Resuming after step {done}.")
        write_config(student, work_dir)
        if done < schedule.steps or checkpoints.last_checkpoint(work_dir):
            _teach(distiller, done, Keeper(work_dir, identity), processes)
        _describe(student, schedule, len(images), identity)
        save_segmenter(student, work_dir)
        runs.remove_checkpoints(work_dir)
        return score_stored(student, reported.chosen, work_dir, processes.device)


def _images(reported: Reported, unlabelled: Path | None) -> list[Seen]:
    """No label is read, and no reported image is learnt from, under any name."""
    scored = [pair.image for pair in reported.chosen.items]
    paths = [pair.image for pairs in reported.found.splits.values() for pair in pairs]
    if unlabelled is not None:
        if not (more := [x for own in find_splits(unlabelled).values() for x in own]):
            raise InputError(f"{unlabelled} holds no images. Pass a folder that does.")
        paths += more
    look = partial(look_at, bands=reported.dataset.get("bands"))
    seen = dict(check_each(list(dict.fromkeys(paths)), look, "Checking images"))
    barred = {seen[path].digest for path in scored}
    kept = list({x.digest: x for x in seen.values() if x.digest not in barred}.values())
    if not kept:
        raise InputError(f"All of {reported.dataset.root} is reported on. Pass --unlabelled.")
    return kept


def _resume(work_dir: Path, distiller: Distiller, identity: Mapping[str, Any]) -> int:
    if (path := checkpoints.last_checkpoint(work_dir)) is not None:
        stored = checkpoints.read_checkpoint(path, "distill")
        runs.require_same(work_dir, stored["qd4v"]["identity"], identity, ["--rate"])
        load_strictly(distiller.updates, stored["state_dict"], path)
        distiller.optimiser.load_state_dict(stored["optimizer"])
        return stored["step"]
    if not (work_dir / runs.MODEL).is_file():
        return 0
    finished = load_segmenter(work_dir)
    runs.require_same(work_dir, finished.record["identity"], identity, ())
    distiller.student.load_state_dict(finished.model.state_dict())
    return distiller.schedule.steps


def _teach(distiller: Distiller, done: int, keeper: Keeper, processes: Processes) -> None:
    with stopping_cleanly() as stop, bar("Distilling", distiller.schedule.steps, done) as shown:
        for step, loss in enumerate(distiller.steps_from(done), done + 1):
            keeper.accept()
            if stop.poll(processes) or keeper.is_due(_SAVE_SECONDS):
                state = {"state_dict": distiller.updates.state_dict(), "step": step}
                keeper.save(
                    f"step_{step}.pth", {**state, "optimizer": distiller.optimiser.state_dict()}
                )
            shown.set_postfix(loss=f"{loss:.3f}", refresh=False)
            shown.update()


def _describe(student: Segmenter, schedule: Schedule, images: int, identity: object) -> None:
    fit = student.record["fit"]
    taught = {"from": fit.pop("pruned_from"), "pictures": images, **as_stored(schedule)}
    fit.update(distilled=both_spellings(taught), subsets=[])
    student.record["identity"] = identity
