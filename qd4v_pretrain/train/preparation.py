"""Reads and checks all that a pre-training run needs, before its directory is touched."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from qd4v_core.data.decoding.bands import in_range
from qd4v_core.data.decoding.run_range import settings_of, settle_range
from qd4v_core.data.decoding.survey import check_images
from qd4v_core.data.finding.patterns import Patterns
from qd4v_core.data.placement import require_apart
from qd4v_core.data.selection import FindDivisions
from qd4v_core.devices import seed_torch
from qd4v_core.errors import InputError, require
from qd4v_core.models.convert import import_momentum_encoder
from qd4v_core.models.ensemble import Branch, Ensemble, Spec
from qd4v_core.models.loading import load_ensemble
from qd4v_core.parallel.processes import Processes
from qd4v_core.progress import log
from qd4v_core.storage.checkpoints import STATE
from qd4v_core.storage.tensor_files import is_ours
from qd4v_core.storage.work_dirs import check_free
from qd4v_pretrain.data.folders import ImageFolder, read_folder
from qd4v_pretrain.train import resuming
from qd4v_pretrain.train.earlier_selection import earlier_choices
from qd4v_pretrain.train.recipe import Recipe

_MOCO_WIDTH = 128


@dataclass(frozen=True)
class PretrainingSetup:
    recipe: Recipe  # resolved
    ensemble: Ensemble
    momentum_encoder: Branch | None
    folder: ImageFolder
    identity: dict[str, Any]


def prepare(
    recipe: Recipe,
    run: Path,
    processes: Processes,
    *,
    overwrite: bool,
    resume: bool,
    find_divisions: FindDivisions | None = None,
) -> PretrainingSetup:
    if recipe.data is None or recipe.backbone is None:
        missing = "data" if recipe.data is None else "backbone"
        raise InputError(f"No {missing} is named. Pass --{missing}, or set it in the config.")
    parts = processes.count * recipe.accumulate
    expected = f"a multiple of {parts}, the number of processes times accumulate"
    require(recipe.batch_size % parts == 0, "batch_size", recipe.batch_size, expected)
    source = Path(recipe.backbone)
    require_apart(run, [recipe.data], resume)
    check_free(run, "pretrain", overwrite=overwrite, resume=resume, inputs=[source])
    seed_torch(recipe.seed)

    ensemble = branch_backbone(load_ensemble(recipe.backbone), recipe)
    momentum_encoder = None
    if recipe.objective == "moco" and source.is_file() and not is_ours(source):
        momentum_encoder = import_momentum_encoder(source, ensemble.spec)
    folder = read_folder(
        Path(recipe.data),
        ensemble.spec.num_classes,
        classes=recipe.classes,
        class_list=None if recipe.class_list is None else Path(recipe.class_list),
        need_labels=recipe.objective == "supervised",
        seed=recipe.seed,
        find_divisions=find_divisions,
        split_by=recipe.split_by,
        patterns=Patterns(recipe.images, recipe.masks),
    )
    stopped = resume and (run / STATE).exists()
    if stopped:
        folder = _as_it_began(run, Path(recipe.data), ensemble.spec.num_classes, folder)
    given = in_range(recipe.bands, recipe.value_range)
    value_range = settle_range(folder.train.paths, given, settings_of(run) if resume else None)
    recipe = replace(recipe, value_range=value_range, rank=recipe.update_rank)
    folder = folder.with_bands(in_range(recipe.bands, value_range))
    _require_terms(recipe, ensemble.spec, folder)
    if recipe.check_images and not stopped:
        paths = sorted({*folder.train.paths, *folder.report.paths})
        check_images(paths[processes.rank :: processes.count], folder.train.bands)
    identity = resuming.identify(recipe, ensemble, folder.train)
    return PretrainingSetup(recipe, ensemble, momentum_encoder, folder, identity)


def _as_it_began(run: Path, root: Path, num_classes: int, folder: ImageFolder) -> ImageFolder:
    """A run goes on with its own images, although they would now be chosen another way."""
    stored = resuming.stored_digest(run)
    if stored != resuming.digest_of(folder.train):
        for earlier in earlier_choices(root, num_classes, folder):
            if resuming.digest_of(earlier) == stored:
                log.warning(
                    f"{run} goes on with the {len(earlier.paths)} images that it began with. "
                    "They may include reported ones, which a new run would leave out."
                )
                return replace(folder, train=earlier)
    return folder


def branch_backbone(ensemble: Ensemble, recipe: Recipe) -> Ensemble:
    if ensemble.spec.num_members:
        log.warning(f"{recipe.backbone} has members already. New ones start from its baseline.")
    if recipe.objective == "moco" and not ensemble.spec.projector:
        log.warning(f"{recipe.backbone} has no MoCo projector, so a random one replaces its head.")
        ensemble.use_projector((ensemble.width, _MOCO_WIDTH))
    ensemble.branch(recipe.members, recipe.branch_stage)
    dilations = tuple(recipe.dilations[: recipe.members]) if ensemble.pyramid else ()
    ensemble.spec = replace(ensemble.spec, dilations=dilations)
    return ensemble


def _require_terms(recipe: Recipe, spec: Spec, folder: ImageFolder) -> None:
    if recipe.objective == "supervised" and folder.train.labels is None:
        raise InputError(
            f"The supervised objective needs labels of the backbone's classes, but "
            f"{folder.why_train_unlabelled}. Use objective=distill, which needs none."
        )
    predicts = spec.num_classes > 0 or recipe.objective == "moco"
    if recipe.diversity == "predictions" and not predicts:
        raise InputError(f"{recipe.backbone} has no classifier. Choose another diversity.")
    if recipe.objective == "distill" and not (
        recipe.map_weight or recipe.feature_weight or (recipe.logit_weight and predicts)
    ):
        raise InputError(
            "Nothing would keep the members good: the distill objective needs map_weight or "
            "feature_weight above zero, or logit_weight and a backbone with a classifier."
        )
