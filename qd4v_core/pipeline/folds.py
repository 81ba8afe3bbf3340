"""Cross-validation: chooses folds for a small set, and predicts each image out of fold."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from qd4v_core.data.parts import Parts
from qd4v_core.pipeline.task import AnyTask, HasRecord, Labelled, Resources, Resumed
from qd4v_core.progress import log, quietly

Predict = Callable[[Any, Any, Sequence[Any], Resources[Any]], Sequence[Any]]


def with_usual_folds(data: Labelled[Any], resumed: Resumed | None) -> Labelled[Any]:
    """A `resumed` run keeps the folds that it began with."""
    if not data.may_choose_folds:
        return data
    if resumed is not None and resumed.folds is not None:
        count = resumed.folds
    else:
        count = data.usual_folds()
    if not count:
        return data
    in_folds = replace(data, splitter=replace(data.splitter, folds=count))
    with quietly():
        if not all(data.can_learn_from(fold.fit) for fold in in_folds.divide().folds):
            return data
    log.info(f"So few images are scored in {count} folds. --folds 0 is quicker, and less sure.")
    return in_folds


def out_of_fold(
    task: AnyTask,
    model: HasRecord,
    data: Labelled[Any],
    folds: Sequence[Parts[Any]],
    resources: Resources[Any],
    predict: Predict,
) -> list[Any]:
    """What `predict` gives for each fold's images, with a model that was fitted without them."""
    outputs: list[Any] = []
    for number, fold in enumerate(folds, 1):
        log.info(
            f"Fold {number} of {len(folds)}: {len(fold.fit)} images to fit, {len(fold.held_out)} "
            f"held out, {len(fold.report)} to score."
        )
        own = replace(resources, fold=number)
        fitted = task.fit(model, data, replace(fold, report=[]), own)
        outputs += predict(fitted, data, fold.report, own)
    return outputs
