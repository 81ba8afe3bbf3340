"""Says how a segmenter will be fitted, and fits it: for a fold, or to be kept."""

from dataclasses import replace

from qd4v_core.data.parts import Parts
from qd4v_core.models.bank import Bank
from qd4v_core.models.features import Compute
from qd4v_core.parallel.processes import Processes
from qd4v_core.pipeline.task import Record, Resources
from qd4v_core.progress import in_words, log, quietly
from qd4v_core.reporting.learning_curves import among_groups
from qd4v_core.reporting.score_tables import branch_titles
from qd4v_dense.data.masks.layouts import Pair
from qd4v_dense.data.prelabels.origin import CLASS_NUMBERS, class_numbers
from qd4v_dense.pixels.costs import seconds_needed
from qd4v_dense.pixels.fitting import SolverSettings
from qd4v_dense.pixels.outcomes import Outcome
from qd4v_dense.pixels.preferences import with_preferences
from qd4v_dense.pixels.segmenter import Segmenter
from qd4v_dense.pixels.solving import bytes_left, solve_heads
from qd4v_dense.pixels.task.data import Masks, with_labels_held_out
from qd4v_dense.pixels.task.plugin import needs_plugin, plugin, uses_solver
from qd4v_dense.pixels.task.reading import labelled_views
from qd4v_dense.pixels.task.store import Configured
from qd4v_dense.pixels.task.unlabelled import unlabelled_views
from qd4v_dense.pixels.teaching import teach

_FEWEST_LOCATIONS = 50_000  # in a fold's sample, which is otherwise half of the run's


def fitting_maps(model: Segmenter, bank: Bank) -> Compute:
    """Non-linear heads lose nothing by maps that take half the room."""
    return bank.exact if model.is_linear else bank.rounded


def titles_of(model: Segmenter) -> dict[str, str]:
    return branch_titles(model.fuser.names, model.backbone.sources)


def fit_fold(
    segmenter: Configured, data: Masks, fold: Parts[Pair], resources: Resources[Outcome]
) -> Configured:
    """Briefly, and on a smaller sample."""
    assert segmenter.survey is not None
    model = segmenter.model.to(resources.device)
    settings = SolverSettings.of(segmenter.cfg["train_cfg"])
    # The same images come again, so the bank gets the memory that the last fit will leave.
    resources.bank.limit_memory(bytes_left(model, settings))
    fewer = max(min(settings.max_locations, _FEWEST_LOCATIONS), settings.max_locations // 2)
    settings = replace(settings, max_locations=fewer, learning_curve=False)
    fold = with_labels_held_out(fold, segmenter.survey.blank, data.splitter)
    with quietly():
        return replace(segmenter, record={"fit": _solve(segmenter, fold, settings, resources)})


def fit_to_keep(
    segmenter: Configured, data: Masks, parts: Parts[Pair], resources: Resources[Outcome]
) -> Configured:
    model, cfg = segmenter.model.to(resources.device), segmenter.cfg
    if needs_plugin(cfg):
        fit = plugin().train(segmenter, parts, resources, fitting_maps(model, resources.bank))
    else:
        fit = _solve(segmenter, parts, SolverSettings.of(cfg["train_cfg"]), resources)
    if names := [titles_of(model)[name] for name in model.fuser.pruned]:
        log.info(
            f"The fusion gives no weight to {', '.join(names)}. Such a branch is scored for the "
            "report, and is not computed for a prediction."
        )
    curve = fit.pop("learning_curve", None)
    record = {
        "fit": {**fit, "fine_tuned": model.backbone.fine_tuned},
        "learning_curve": curve and among_groups(curve, data.splitter.groups_of(parts.held_out)),
        CLASS_NUMBERS: class_numbers(pair.shapes for pair in parts.fit),
    }
    model.eval()
    return replace(segmenter, record=record, checkpoint=None)


def _solve(
    segmenter: Configured,
    parts: Parts[Pair],
    settings: SolverSettings,
    resources: Resources[Outcome],
) -> Record:
    assert segmenter.survey is not None
    model, cfg, processes = segmenter.model, segmenter.cfg, resources.processes
    labelled = (
        labelled_views(segmenter, parts.fit, processes, "train_dataloader"),
        labelled_views(segmenter, parts.held_out, processes, "val_dataloader"),
    )
    seed, brief = cfg["randomness"]["seed"], resources.fold > 0
    compute = fitting_maps(model, resources.bank)
    settings, preferred = with_preferences(model, labelled, settings, seed, compute)
    record = solve_heads(model, *labelled, settings, seed, brief, compute)
    if images := segmenter.survey.unlabelled.for_fit(in_a_fold=brief):
        unlabelled = unlabelled_views(cfg, images, processes)
        record = teach(model, record, labelled, unlabelled, settings, seed, brief, compute)
    return {**record, "preferences": preferred}


def announce(segmenter: Configured, parts: Parts[Pair], processes: Processes) -> None:
    cfg, model = segmenter.cfg, segmenter.model
    how = "Fitting by the solver" if model.is_linear else "Training on kept features"
    if not uses_solver(cfg):
        batch = cfg["train_dataloader"]["batch_size"]
        if not cfg.get("share_batch"):
            batch *= processes.count
        how = f"{'Fine-tuning' if model.backbone.fine_tuned else 'Fitting'} in batches of {batch}"
    log.info(
        f"{model.num_classes} classes. {parts} "
        f"Branches: {', '.join(titles_of(model).values())}. {how} on {processes}."
    )
    if segmenter.survey and (images := segmenter.survey.unlabelled.images):
        log.info(f"Unlabelled images to learn from as well: {len(images)}.")
    if cfg.get("preset") and not segmenter.record:
        _announce_choices(segmenter, parts, processes)
    if segmenter.checkpoint is not None:
        log.info(f"Resuming after iteration {segmenter.checkpoint['meta']['iter']}.")


def _announce_choices(segmenter: Configured, parts: Parts[Pair], processes: Processes) -> None:
    assert segmenter.survey is not None
    cfg, data = segmenter.cfg, segmenter.survey.profile
    settings, backbone = SolverSettings.of(cfg["train_cfg"]), cfg["model"]["backbone"]
    decoders = segmenter.model.convolutional
    said = [
        f"The preset '{cfg['preset']}' chose for {data.images} images of about {data.size[1]}x"
        f"{data.size[0]}, whose labels are {'thin' if data.thin else 'broad'}: heads at stride "
        f"{cfg['model']['decode_head']['stride']}, {settings.steps} steps"
        f"{f' and {settings.decoder_steps} for a decoder' if decoders else ''}, and "
        f"{_views_in_words(settings)}."
    ]
    if isinstance(backbone.get("detail"), str):
        said.append(f"The early levels of {backbone['detail']} give the ViTs their detail.")
    if backbone.get("context"):
        said.append("The first ViT gives the others its last level.")
    model = segmenter.model.to(processes.device)
    unlabelled = len(segmenter.survey.unlabelled.images)
    seconds = seconds_needed(model, data.size, parts, settings, processes.count, unlabelled)
    said.append(f"This will take about {in_words(seconds)}, or less if features are in the cache.")
    log.info(" ".join(said))


def _views_in_words(settings: SolverSettings) -> str:
    named, tried = settings.families(True), settings.families("auto")
    if not settings.views or not (named or tried):
        return "no other views of an image"
    chosen = ["the views that these labels turn out to prefer"] if tried else []
    return " beside ".join(chosen + ([f"views by {', '.join(named)}"] if named else []))
