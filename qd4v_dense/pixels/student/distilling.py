"""``qd4v distill``: one network's cost, with as much of the fusion's gain as it can learn."""

import json
import math
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from qd4v_core import runs
from qd4v_core.data.decoding.bands import bands_in
from qd4v_core.data.decoding.survey import Seen, check_each, look_at
from qd4v_core.data.fingerprints import fingerprint
from qd4v_core.data.placement import require_apart
from qd4v_core.data.relations import related_files
from qd4v_core.data.roles import BY_CONTENT
from qd4v_core.data.selection import find_splits
from qd4v_core.data.sides import has_sides
from qd4v_core.data.split_records import read_splits
from qd4v_core.devices import choose_device
from qd4v_core.errors import InputError
from qd4v_core.models.defaults import RESNET
from qd4v_core.parallel.processes import Processes
from qd4v_core.progress import bar, log
from qd4v_core.settings import as_stored, both_spellings, validated
from qd4v_core.stopping import stopping_cleanly
from qd4v_core.storage import checkpoints
from qd4v_core.storage.checkpoints import Keeper
from qd4v_core.storage.tensor_files import checksum, load_strictly
from qd4v_dense.data.masks.layouts import Pair
from qd4v_dense.pixels.student import branch as branch_student
from qd4v_dense.pixels.student import small as small_student
from qd4v_dense.pixels.student.training import Schedule
from qd4v_dense.pixels.task.evaluation import Reported, choose_reported
from qd4v_dense.pixels.task.pruning import reporting_on, score_derived, write_splits
from qd4v_dense.pixels.task.store import Segmenter, load_segmenter, save_segmenter, write_config

_SAVE_SECONDS = 120
_LOOK_EVERY = 25  # steps, on a GPU, where reading the loss waits for all the queued work


class Distiller(Protocol):
    """Each kind of student has one. A checkpoint holds `trained` and `optimiser`."""

    student: Any
    schedule: Schedule
    trained: nn.Module
    optimiser: torch.optim.Optimizer

    def steps_from(self, first: int) -> Iterator[Tensor]:
        """Yields each step's loss, at a moment when the state can be saved."""


def distill_segmenter(
    run: Path,
    work_dir: Path,
    given: Mapping[str, Any],
    data: Path | None = None,
    unlabelled: Path | None = None,
    *,
    backbone: str | None,
    device: str,
    overwrite: bool,
    resume: bool,
) -> dict[str, Any]:
    """`given` has the fields of `Schedule` that the user has set."""
    processes, flags = Processes(choose_device(device)), {"overwrite": overwrite, "resume": resume}
    teacher = load_segmenter(run)
    small = backbone is not None or not branch_student.has_branches(teacher)
    kind: Any = small_student if small else branch_student
    if has_sides(teacher.cfg.dataset.classes):
        given = {**given, "flip": False}
    schedule = validated(Schedule, given if small else {**branch_student.DEFAULTS, **given}, "--")
    runs.check_free(work_dir, "distill", inputs=[run / runs.MODEL], **flags)
    require_apart(work_dir, [data or teacher.cfg.dataset.root, unlabelled], resume)
    if small:
        student = small_student.new_student(teacher, backbone or RESNET, schedule.seed)
    else:
        student = branch_student.best_branch(teacher, run)
    reported = choose_reported(student, run, data, {}, needed=False)
    student, images = reporting_on(student, reported), _images(reported, unlabelled)
    pairs = {x.image: x for own in reported.found.splits.values() for x in own} if small else {}
    labels_of = {seen.path: pairs.get(seen.path) for seen in images}
    labelled = list(filter(None, labels_of.values()))
    identity = {
        **{f"--{name}": value for name, value in as_stored(schedule).items()},
        "--backbone": student.model.backbone.spec.origin if small else None,
        "the teacher's checksum": checksum(teacher.model.state_dict(), {}),
        "the pictures' digest": fingerprint(x.digest for x in images)[:16],
        "the labels' digest": _digest_of_labels(teacher, labelled),
    }
    held_out = _held_out(run, reported, labelled)
    labels_of.update(dict.fromkeys(pair.image for pair in held_out))
    for model in (teacher.model, student.model):
        model.to(processes.device)
    distiller = kind.Distiller(reported.given_to(teacher), student.model, labels_of, schedule)
    done = _resume(work_dir, distiller, identity) if resume else 0

    with runs.own_run(work_dir, "distill", **flags):
        name = student.model.backbone.extractor.sources[0]
        log.info(
            f"Teaching {name} to predict as {run} does, from {len(images)} images and the labels "
            f"of {len(labelled) or 'none'}, in {schedule.steps} steps on {processes.device}."
        )
        if done:
            log.info(f"Resuming after step {done}.")
        write_splits(run, reported, work_dir, labelled, list(labels_of))
        write_config(student, work_dir)
        if done < schedule.steps or checkpoints.last_checkpoint(work_dir):
            _teach(distiller, done, Keeper(work_dir, identity), processes)
        taught = {
            "from": teacher.model.fuser.names,
            "pictures": len(images),
            "labelled": len(labelled),
        }
        student.record["fit"]["distilled"] = both_spellings({**taught, **as_stored(schedule)})
        student.record["identity"] = identity
        small_student.calibrate(student, held_out)
        save_segmenter(student, work_dir)
        runs.remove_checkpoints(work_dir)
        metrics = score_derived(student, reported, work_dir, processes.device)
        with suppress(OSError, ValueError, LookupError, TypeError):
            if reported.chosen.own:
                score = json.loads((run / runs.METRICS).read_bytes())["fused"]
                log.info(f"The teacher scored {score:.1f} on the same images.")
        return metrics


def _images(reported: Reported, unlabelled: Path | None) -> list[Seen]:
    """Nothing related to a reported image is learnt from. Of copies, a labelled one is kept."""
    scored = {pair.image for pair in reported.chosen.items}
    paths = [pair.image for pairs in reported.found.splits.values() for pair in pairs]
    splitter = reported.found.splitter
    if splitter.by == BY_CONTENT:
        every = [pair for pairs in reported.found.splits.values() for pair in pairs]
        kept_apart = {pair.image for pair in splitter.unrelated(every, reported.chosen.items)}
        paths = [path for path in paths if path in kept_apart or path in scored]
    if unlabelled is not None:
        if not (more := [x for own in find_splits(unlabelled).values() for x in own]):
            raise InputError(f"{unlabelled} holds no images. Pass a folder that does.")
        if twins := related_files(more, sorted(scored)):
            log.info(f"Left out {len(twins)} images that are near-duplicates of reported ones.")
        paths += [path for path in more if path not in twins]
    look = partial(look_at, bands=bands_in(reported.dataset))
    seen = dict(check_each(list(dict.fromkeys(paths)), look, "Checking images"))
    barred, kept = {seen[path].digest for path in scored}, dict[bytes, Seen]()
    for own in (x for x in seen.values() if x.digest not in barred):
        kept.setdefault(own.digest, own)
    if not kept:
        raise InputError(f"All of {reported.dataset.root} is reported on. Pass --unlabelled.")
    return list(kept.values())


def _held_out(teacher: Path, reported: Reported, labelled: list[Pair]) -> list[Pair]:
    """The teacher's. Their labels calibrate a small student, so it does not learn from them."""
    recorded = read_splits(teacher)
    names = set(recorded.held_out if recorded else ())
    pairs = zip(labelled, reported.found.splitter.names(labelled), strict=True)
    held_out = [pair for pair, name in pairs if name in names]
    return held_out if len(held_out) < len(labelled) else []


def _digest_of_labels(teacher: Segmenter, pairs: list[Pair]) -> str:
    """Reading them also checks them."""
    return fingerprint(
        mask for _, mask in check_each(pairs, teacher.labels.read, "Checking masks")
    )[:16]


def _resume(work_dir: Path, distiller: Distiller, identity: Mapping[str, Any]) -> int:
    if (path := checkpoints.last_checkpoint(work_dir)) is not None:
        stored = checkpoints.read_checkpoint(path, "distill")
        runs.require_same(work_dir, stored["qd4v"]["identity"], identity, ["--rate"])
        load_strictly(distiller.trained, stored["state_dict"], path)
        distiller.optimiser.load_state_dict(stored["optimizer"])
        return stored["step"]
    if not (work_dir / runs.MODEL).is_file():
        return 0
    finished = load_segmenter(work_dir)
    runs.require_same(work_dir, finished.record["identity"], identity, ())
    distiller.student.load_state_dict(finished.model.state_dict())
    return distiller.schedule.steps


def _teach(distiller: Distiller, done: int, keeper: Keeper, processes: Processes) -> None:
    steps, last = distiller.steps_from(done), distiller.schedule.steps
    with stopping_cleanly() as stop, bar("Distilling", last, done) as shown:
        for step, loss in enumerate(steps, done + 1):
            if loss.is_cpu or keeper.untried or step % _LOOK_EVERY == 0 or step == last:
                require_finite(value := loss.item(), step)
                keeper.accept()
                shown.set_postfix(loss=f"{value:.3f}", refresh=False)
            if stop.poll(processes) or keeper.is_due(_SAVE_SECONDS):
                state = {"state_dict": distiller.trained.state_dict(), "step": step}
                keeper.save(
                    f"step_{step}.pth", {**state, "optimizer": distiller.optimiser.state_dict()}
                )
            shown.update()


def require_finite(loss: float, step: int) -> None:
    if not math.isfinite(loss):
        raise InputError(
            f"The loss became {loss} by step {step}. Lower --lr. Then --resume goes on from "
            "the last good checkpoint, if there is one."
        )
