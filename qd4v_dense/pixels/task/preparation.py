"""Everything that ``qd4v train-seg`` reads, builds and checks before it touches the run."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from mmengine.config import Config
from mmengine.dataset import Compose
from mmengine.optim import build_optim_wrapper
from mmengine.registry import DefaultScope
from mmengine.runner import Runner
from mmseg.registry import HOOKS

from qd4v_core import runs
from qd4v_core.data import groups
from qd4v_core.data.decoding.bands import bands_in
from qd4v_core.data.decoding.run_range import settle_range
from qd4v_core.data.decoding.survey import warn_about
from qd4v_core.data.fingerprints import fingerprint
from qd4v_core.data.placement import require_apart
from qd4v_core.data.roles import CARVED, Parts
from qd4v_core.data.split_records import began_with, read_splits, runs_among
from qd4v_core.devices import seed_torch
from qd4v_core.errors import InputError, all_at_once, apart, require, some
from qd4v_core.models.loading import files_of_sources
from qd4v_core.parallel.processes import Processes
from qd4v_core.progress import log, quietly
from qd4v_core.shrinking import is_out_of_memory
from qd4v_core.storage.tensor_files import describe_faults, find_faults, load_strictly
from qd4v_dense.data.masks.data import (
    class_pixels,
    examine,
    fingerprint_masks,
    layout_of,
    require_trainable,
)
from qd4v_dense.data.masks.files import IGNORE
from qd4v_dense.data.masks.labels import Labels
from qd4v_dense.data.masks.layouts import Found, Pair
from qd4v_dense.pixels.fitting import SolverSettings
from qd4v_dense.pixels.passes import require_one_pass
from qd4v_dense.pixels.task.config import LOADERS, on_trial, resolve, with_choices, with_sizing
from qd4v_dense.pixels.task.folds import with_labels_held_out
from qd4v_dense.pixels.task.options import uses_solver
from qd4v_dense.pixels.task.presets import Profile, choose
from qd4v_dense.pixels.task.sizing import profile_images
from qd4v_dense.pixels.task.store import build_model, read_segmenter, stored_config
from qd4v_dense.seg.data.dataset import open_data, with_named_classes
from qd4v_dense.seg.fitting import plan
from qd4v_dense.seg.hooks import QDFusionHook, QDSolverHook
from qd4v_dense.seg.running.resuming import identify, resume_point
from qd4v_dense.seg.vetting import vet

_SLOW_TO_CHECK = 1000  # images
_SCRIBBLED = 0.2  # of the pixels


@dataclass(frozen=True)
class SegmenterSetup:
    """`checkpoint` is the state to resume from, `record` that of a model which is fitted already,
    and `identity` what either had to match.
    """

    cfg: Config
    model: Any
    found: Found
    parts: Parts[Pair]
    identity: dict[str, Any]
    checkpoint: dict[str, Any] | None
    record: dict[str, Any] | None
    profile: Profile
    blank: set[Path]


def prepare(
    cfg: Config, name: Path, run: Path, processes: Processes, *, overwrite: bool, resume: bool
) -> SegmenterSetup:
    """`cfg` is as it was read from the file `name`."""
    seed, checked = cfg.randomness.seed, None
    with processes.together():
        seed_torch(seed)
        inputs = files_of_sources(source := cfg.model.backbone.get("source"))
        inputs = [cfg.load_from] if cfg.get("load_from") else inputs
        runs.check_free(run, "train-seg", overwrite=overwrite, resume=resume, inputs=inputs)
        settings = {"seed": seed, **cfg.get("dataset", {})}
        if resume and (split_by := began_with(run)):
            settings.setdefault("split_by", split_by)
        settings["root"] = str(Path(layout_of(settings).root).resolve())
        settings["earlier_runs"] = runs_among([*inputs, *settings.get("earlier_runs", ())])
        settings["groups"] = groups.as_stored(settings.get("groups"))
        if settings.get("folds") and not uses_solver(cfg):
            raise InputError(
                f"--folds refits heads on kept features, and {name} trains by SGD. "
                "Leave out one of the two."
            )
        require_apart(run, [settings["root"]], resume)
        with all_at_once():
            found = open_data(settings)
            if settings.get("folds") is None and uses_solver(cfg):
                found = _with_usual_folds(found, settings, run if resume else None)
            parts = found.parts()
            training = [pair.image for pair in parts.fit]
            value_range = settle_range(training, bands_in(settings), run if resume else None)
            settings["value_range"] = value_range
            cfg = with_choices(cfg, {"dataset.value_range": value_range})
            if (
                len(parts.fit) > _SLOW_TO_CHECK
                and not cfg.get("load_from")
                and (source or not cfg.get("preset"))
            ):
                with quietly():
                    _build(on_trial(cfg, found.layout), name, processes)
            if processes.main:
                checked = _check_data(cfg, found, parts, with_named_classes(settings, found))
    decided = processes.collect(checked)[0]
    assert decided is not None
    labels, digest, profile, blank = decided
    parts = replace(parts, folds=with_labels_held_out(parts.folds, blank, found.splitter))
    cfg = with_sizing(cfg, profile.sizing)
    if cfg.get("preset"):
        cfg = with_choices(cfg, choose(cfg.preset, profile))

    with processes.together():
        start, first_weights = _read_start(cfg, labels, parts)
        cfg = resolve(cfg, run, found.layout, labels, start)
        seed_torch(seed)
        model = _build(cfg, name, processes)
        if start is not None:
            _load_start(model, first_weights, cfg.load_from)
        identity, checkpoint, record = identify(cfg, model, digest), None, None
        if resume:
            checkpoint = resume_point(run, cfg, model, identity)
        if resume and checkpoint is None and (run / runs.MODEL).is_file():
            tensors, _, record = read_segmenter(run / runs.MODEL)
            runs.require_same(run, record["identity"], identity, may_change=())
            load_strictly(model, tensors, run / runs.MODEL)
            scored_in_folds = parts.folds and not parts.report
            if scored_in_folds or bool(parts.folds) != ("cross_validation" in record):
                record = None  # its report needs the folds' models, which are not stored
    return SegmenterSetup(cfg, model, found, parts, identity, checkpoint, record, profile, blank)


def _with_usual_folds(found: Found, settings: Mapping[str, Any], resumed: Path | None) -> Found:
    """A `resumed` run keeps the folds that it began with."""
    recorded = None if resumed is None else read_splits(resumed)
    folds = found.splitter.usual_folds(found.splits) if recorded is None else len(recorded.folds)
    if not folds:
        return found
    log.info(f"So few images are scored in {folds} folds. --folds 0 is quicker, and less sure.")
    with quietly(), apart() as problems:  # the first reading has said all of it
        found = open_data({**settings, "folds": folds})
        problems.clear()
    return found


def _build(cfg: Config, name: Path, processes: Processes) -> Any:
    with _building(name, "model"):
        model = build_model(cfg)
        # Training's first act would be this, and its errors say nothing of the config.
        with torch.no_grad():
            model.eval().fused(torch.zeros(1, 3, 64, 64))
    _check_training(cfg, name, model, processes)
    vet(stored_config(cfg, model), name)
    return model


def _read_start(
    cfg: Config, labels: Labels, parts: Parts[Pair]
) -> tuple[tuple[Path, Config] | None, dict[str, torch.Tensor]]:
    """``load_from`` may name a finished run. Gives its file with its config, and its weights."""
    if not cfg.get("load_from"):
        return None, {}
    path = Path(cfg.load_from)
    path = path if path.is_file() else runs.model_file(path)
    tensors, earlier, record = read_segmenter(path)
    if list(earlier.dataset.classes) != list(labels.classes):
        raise InputError(f"{path} was fitted for other classes. Pass --backbone in its place.")
    log.info(f"The backbone and the heads start from {path}.")
    unrecorded = parts.report_split == CARVED and read_splits(path.parent) is None
    if unrecorded and record["report_fingerprint"] != fingerprint_masks(parts.report):
        raise InputError(
            f"{path} has no {runs.SPLITS} beside it, and reported on other images, so it may have "
            "been fitted on those that would be scored. Pass its whole run, or add a test split."
        )
    if record["fit"].get("refit") and not uses_solver(cfg):
        log.warning(
            "Its heads were refitted with the held-out images, so held-out scores will be a "
            "little high. The reported ones are not affected."
        )
    return (path, earlier), tensors


def _load_start(model: Any, tensors: Mapping[str, torch.Tensor], path: str) -> None:
    if faults := find_faults(model.state_dict(), tensors):
        raise InputError(
            f"{path} has other heads than this config: {describe_faults(faults)}. "
            "Set model.decode_head and model.fusion.method as in that run's config.py."
        )
    model.load_state_dict(tensors)


def _check_training(cfg: Config, name: Path, model: Any, processes: Processes) -> None:
    solver = uses_solver(cfg)
    for key in LOADERS:
        with _building(name, key):
            # Left to find a seed, a sampler would wait for the other processes.
            loader = Runner.build_dataloader(cfg[key], seed=0)
            if solver or key != "train_dataloader":
                require_one_pass(loader)
    with _building(name, "tta_pipeline"):
        Compose(cfg.get("tta_pipeline"))
    with _building(name, "optim_wrapper"):
        build_optim_wrapper(model, cfg.optim_wrapper)
    with _building(name, "custom_hooks"):
        ours = [x for x in cfg.get("custom_hooks") or [] if str(x["type"]).startswith("QD")]
        hooks = [HOOKS.build({k: v for k, v in x.items() if k != "priority"}) for x in ours]
    for hook in hooks:
        if isinstance(hook, QDSolverHook) and not cfg.get("load_from"):
            plan(model, hook.settings)
    if solver:
        stages, expected = model.backbone.frozen_stages, "4 for the solver: fine-tuning needs SGD"
        require(stages == 4, "model.backbone.frozen_stages", stages, expected)
        plan(model, SolverSettings.of(cfg.train_cfg))
        return
    if not any(isinstance(hook, QDFusionHook) for hook in hooks):
        raise InputError(f"{name}: SGD fits no fusion. Add QDFusionHook to custom_hooks.")
    if cfg.get("share_batch"):
        size, count = cfg.train_dataloader.batch_size, processes.count
        expected = f"a multiple of the {count} processes that share it"
        require(size % count == 0, "train_dataloader.batch_size", size, expected)


@contextmanager
def _building(config: Path, section: str) -> Iterator[None]:
    try:
        with DefaultScope.overwrite_default_scope("mmseg"):
            yield
    except Exception as error:  # the registries raise many types, and some versions rewrap ours
        if is_out_of_memory(error):
            raise
        cause: BaseException | None = error
        while cause is not None and not isinstance(cause, InputError):
            cause = cause.__cause__
        raise cause or InputError(
            f"{config}: {section} cannot be built: {error}. Correct it."
        ) from None


def _check_data(
    cfg: Config, found: Found, parts: Parts[Pair], settings: Mapping[str, Any]
) -> tuple[Labels, str, Profile, set[Path]]:
    """The labels, a digest and a profile of what is trained on, and the images with blank masks."""
    labels, census = examine(found, parts.by_role(), settings, images=True)
    require_trainable(labels, census)
    pixels = class_pixels(labels, census, "training")
    unseen = [name for name, count in zip(labels.classes, pixels, strict=False) if not count]
    if unseen:
        log.warning(f"No training image shows {some(unseen)}.")
    seen = {x.path: x for own in census.seen.values() for x in own}
    sides_apart = parts.kept_apart().items()
    warn_about({k: [seen[x.image] for x in own if x.image in seen] for k, own in sides_apart})
    if (labelled := pixels[:-1].sum() / max(1, pixels.sum())) < _SCRIBBLED:
        log.info(
            f"{labelled:.1%} of the training pixels have a label, as scribbles give. A score "
            "counts labelled pixels alone, so it says little of edges unless the reported masks "
            "are whole."
        )

    contents: list[Any] = []
    for role in ("training", "held-out"):
        contents += [*(x.digest for x in census.seen[role]), class_pixels(labels, census, role)]
    sizes, images = {path: x.size for path, x in seen.items()}, len(parts.fit) + len(parts.held_out)
    profile = profile_images(cfg, census.passed.get("training", []), sizes, labels, images)
    counts = census.tally(labels.by_colour).each.items()
    blank = {path for path, own in counts if all(labels.position(key) == IGNORE for key in own)}
    return labels, fingerprint(contents)[:16], profile, blank
