"""``qd4v distill``: one network's cost, with as much of the fusion's gain as it can learn."""

import json
import math
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from qd4v_core import runs
from qd4v_core.data.decoding.bands import bands_in
from qd4v_core.data.decoding.survey import Seen, check_each, look_at
from qd4v_core.data.fingerprints import fingerprint
from qd4v_core.data.placement import require_apart
from qd4v_core.data.relations import related_files
from qd4v_core.data.selection import find_splits
from qd4v_core.data.sides import has_sides
from qd4v_core.data.split_records import BY_CONTENT, read_splits
from qd4v_core.errors import InputError
from qd4v_core.models.defaults import RESNET, STUDENT
from qd4v_core.parallel.processes import Processes
from qd4v_core.pipeline.deriving import finish, write_splits
from qd4v_core.pipeline.evaluation import choose_unseen
from qd4v_core.pipeline.storing import write_files
from qd4v_core.progress import bar, log
from qd4v_core.settings import validated
from qd4v_core.stopping import stopping_cleanly
from qd4v_core.storage import work_dirs
from qd4v_core.storage.checkpoints import Checkpoints, Keeper, last_checkpoint, read_checkpoint
from qd4v_core.storage.tensor_files import checksum, load_strictly
from qd4v_dense.data.masks.layouts import Pair
from qd4v_dense.pixels.student import branch, small
from qd4v_dense.pixels.student.training import Schedule, Trainer, steps_for
from qd4v_dense.pixels.task.data import Masks
from qd4v_dense.pixels.task.segmentation import Segmentation
from qd4v_dense.pixels.task.store import Configured, load_segmenter, read_segmenter

_SAVE_SECONDS = 120
_DECODER = "QDConvHead"
_LOOK_EVERY = 25  # steps, on a GPU, where reading the loss waits for all the queued work

# A checkpoint holds its `trained` and its `optimisers`. Its `steps_from` yields each step's loss,
# at a moment when those can be saved.
Distiller = Trainer | branch.Distiller


def distill_segmenter(
    run: Path,
    work_dir: Path,
    given: Mapping[str, Any],
    data: Path | None = None,
    unlabelled: Path | None = None,
    *,
    backbone: str | None,
    device: torch.device,
    overwrite: bool,
    resume: bool,
) -> dict[str, Any]:
    """`given` has the fields of `Schedule` that the user has set."""
    task, teacher = Segmentation(), load_segmenter(run)
    is_small = backbone is not None or not branch.has_branches(teacher)
    if has_sides(teacher.labels.classes):
        given = {**given, "flip": False}
    schedule = validated(Schedule, given if is_small else {**branch.DEFAULTS, **given}, "--")
    work_dirs.check_free(
        work_dir, "distill", overwrite=overwrite, resume=resume, inputs=[run / runs.MODEL]
    )
    require_apart(work_dir, [data or teacher.cfg["dataset"]["root"], unlabelled], resume)
    # A stored student with another head goes on with the defaults that it began with.
    decoder = _stored_identity(work_dir).get("the decoder", _DECODER) if resume else _DECODER
    if is_small:
        start = backbone or (STUDENT if decoder == _DECODER else RESNET)
        student = small.new_student(teacher, start, decoder, schedule.seed)
    else:
        student = branch.best_branch(teacher, run)
    unseen = choose_unseen(task, student, run, data, {}, needed=False)
    student = unseen.examined.model
    masks: Masks = unseen.examined.data
    pairs = [pair for split in masks.splits.values() for pair in split]
    images = _images(masks, pairs, unseen.chosen.items, unlabelled)
    if is_small and decoder == _DECODER and "steps" not in given:
        schedule = replace(schedule, steps=steps_for([seen.size for seen in images]))
    by_image = {pair.image: pair for pair in pairs} if is_small else {}
    labels_of = {seen.path: by_image.get(seen.path) for seen in images}
    labelled = [pair for pair in labels_of.values() if pair is not None]
    identity = {
        **{f"--{name}": value for name, value in asdict(schedule).items()},
        "--backbone": student.model.backbone.spec.origin if is_small else None,
        "the decoder": decoder,
        "the teacher's checksum": checksum(teacher.model.state_dict(), {}),
        "the images' digest": fingerprint(x.digest for x in images)[:16],
        "the labels' digest": _digest_of_labels(teacher, labelled),
    }
    held_out = _held_out(run, masks, labelled)
    labels_of.update(dict.fromkeys(pair.image for pair in held_out))
    teacher.model.to(device)
    model = student.model.to(device)
    distiller = (
        Trainer(model, schedule, small.taught_level(teacher.model).channels)
        if is_small
        else branch.Distiller(teacher, model, labels_of, schedule)
    )
    done = _resume(work_dir, distiller, identity) if resume else 0

    with work_dirs.own_run(work_dir, "distill", overwrite=overwrite, resume=resume) as folder:
        name = model.backbone.extractor.sources[0]
        log.info(
            f"Teaching {name} to predict as {run} does, from {len(images)} images and the labels "
            f"of {len(labelled) or 'none'}, in {schedule.steps} steps on {device}."
        )
        if done:
            log.info(f"Resuming after step {done}.")
        write_splits(run, unseen, folder, labelled, list(labels_of))
        write_files(folder, task.config_files(student))
        checkpoints = Checkpoints(folder)
        if done < schedule.steps or checkpoints.exist():
            with tempfile.TemporaryDirectory() as scratch:
                if isinstance(distiller, Trainer):
                    targets = small.targets_of(teacher, labels_of, Path(scratch), schedule.flip)
                    steps = distiller.steps_from(done, targets)
                else:
                    steps = distiller.steps_from(done)
                _teach(distiller, steps, done, checkpoints.keeper(identity))
        student.record["identity"] = identity
        student.record["fit"]["distilled"] = {
            "from": teacher.model.fuser.names,
            "licences": dict(task.describe(teacher).licences),
            "images": len(images),
            "labelled": len(labelled),
            **asdict(schedule),
        }
        small.calibrate(student, held_out)
        metrics = finish(task, unseen, device, folder)
        checkpoints.remove()
        with suppress(OSError, ValueError, LookupError, TypeError):
            if unseen.chosen.own:
                score = json.loads((run / runs.METRICS).read_bytes())["fused"]
                log.info(f"The teacher scored {score:.1f} on the same images.")
        return metrics


def _images(
    masks: Masks, pairs: Sequence[Pair], reported: Sequence[Pair], unlabelled: Path | None
) -> list[Seen]:
    """Nothing related to a reported image is learnt from. Of copies, a labelled one is kept."""
    scored = {pair.image for pair in reported}
    paths = [pair.image for pair in pairs]
    if masks.splitter.by == BY_CONTENT:
        kept_apart = {pair.image for pair in masks.splitter.unrelated(pairs, reported)}
        paths = [path for path in paths if path in kept_apart or path in scored]
    if unlabelled is not None:
        if not (more := [x for own in find_splits(unlabelled).values() for x in own]):
            raise InputError(f"{unlabelled} holds no images. Pass a folder that does.")
        if twins := related_files(more, sorted(scored)):
            log.info(f"Left out {len(twins)} images that are near-duplicates of reported ones.")
        paths += [path for path in more if path not in twins]
    look = partial(look_at, bands=bands_in(masks.dataset))
    seen = dict(check_each(list(dict.fromkeys(paths)), look, "Checking images"))
    barred = {seen[path].digest for path in scored}
    kept: dict[bytes, Seen] = {}
    for own in seen.values():
        if own.digest not in barred:
            kept.setdefault(own.digest, own)
    if not kept:
        raise InputError(f"All of {masks.dataset['root']} is reported on. Pass --unlabelled.")
    return list(kept.values())


def _held_out(teacher: Path, masks: Masks, labelled: list[Pair]) -> list[Pair]:
    """The teacher's. Their labels calibrate a small student, so it does not learn from them."""
    recorded = read_splits(teacher)
    names = set(recorded.held_out if recorded else ())
    pairs = zip(labelled, masks.splitter.names(labelled), strict=True)
    held_out = [pair for pair, name in pairs if name in names]
    return held_out if len(held_out) < len(labelled) else []


def _digest_of_labels(teacher: Configured, pairs: list[Pair]) -> str:
    """Reading them also checks them."""
    return fingerprint(
        mask for _, mask in check_each(pairs, teacher.labels.read, "Checking masks")
    )[:16]


def _stored_identity(work_dir: Path) -> Mapping[str, Any]:
    if (path := last_checkpoint(work_dir)) is not None:
        return read_checkpoint(path, "distill")["qd4v"]["identity"]
    if (work_dir / runs.MODEL).is_file():
        return read_segmenter(work_dir / runs.MODEL).header["record"].get("identity", {})
    return {}


def _resume(work_dir: Path, distiller: Distiller, identity: Mapping[str, Any]) -> int:
    if (path := last_checkpoint(work_dir)) is not None:
        stored = read_checkpoint(path, "distill")
        runs.require_same(work_dir, stored["qd4v"]["identity"], identity, ["--lr"])
        load_strictly(distiller.trained, stored["state_dict"], path)
        for name, optimiser in distiller.optimisers.items():
            optimiser.load_state_dict(stored[name])
        return stored["step"]
    if not (work_dir / runs.MODEL).is_file():
        return 0
    finished = load_segmenter(work_dir)
    runs.require_same(work_dir, finished.record["identity"], identity, ())
    distiller.model.load_state_dict(finished.model.state_dict())
    return distiller.schedule.steps


def _teach(distiller: Distiller, steps: Iterator[Tensor], done: int, keeper: Keeper) -> None:
    processes = Processes(distiller.model.device)
    last = distiller.schedule.steps
    with stopping_cleanly() as stop, bar("Distilling", last, done) as shown:
        for step, loss in enumerate(steps, done + 1):
            if loss.is_cpu or keeper.untried or step % _LOOK_EVERY == 0 or step == last:
                require_finite(value := loss.item(), step)
                keeper.accept()
                shown.set_postfix(loss=f"{value:.3f}", refresh=False)
            if stop.poll(processes) or keeper.is_due(_SAVE_SECONDS):
                state = {
                    "state_dict": distiller.trained.state_dict(),
                    **{name: own.state_dict() for name, own in distiller.optimisers.items()},
                    "step": step,
                }
                keeper.save(f"step_{step}.pth", state)
            shown.update()


def require_finite(loss: float, step: int) -> None:
    if not math.isfinite(loss):
        raise InputError(
            f"The loss became {loss} by step {step}. Lower --lr. Then --resume goes on from "
            "the last good checkpoint, if there is one."
        )
