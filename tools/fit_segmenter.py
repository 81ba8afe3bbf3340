"""``qd4v.fit_segmenter``: what ``train-seg`` does, for images and masks that a program holds."""

from __future__ import annotations

import os
import tempfile
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from qd4v_core.errors import InputError
from qd4v_core.progress import listening
from qd4v_tools.console import PathLike
from qd4v_tools.tasks import given, options_of, task_named

if TYPE_CHECKING:
    from qd4v_core.pipeline.unsaved import FittedModel
    from qd4v_core.prediction.model import ImageLike
    from qd4v_dense.inference.results import SegmentationResult


@listening()
def fit_segmenter(
    images: Iterable[ImageLike],
    masks: Iterable[ImageLike],
    *,
    classes: Sequence[str] | None = None,
    unlabelled: Iterable[ImageLike] | PathLike | None = None,
    invariant_to: str | Sequence[str] | None = None,
    preset: str | None = None,
    backbone: PathLike | Sequence[PathLike] | None = None,
    ignore_index: int | str | Sequence[int | str] | None = None,
    groups: Iterable[object] | None = None,
    folds: int | None = None,
    bands: Sequence[int] | None = None,
    max_side: int | None = None,
    whole_scenes: bool | None = None,
    cfg_options: Mapping[str, Any] | None = None,
    seed: int | None = None,
    device: str = "auto",
) -> FittedModel[SegmentationResult]:
    """A mask's values are positions in `classes`. `groups` has a name for each image, and those
    that share one stay on one side of every split. `unlabelled` has more images, or is their
    folder. The other keywords are `train_seg`'s.
    """
    from qd4v_core.devices import choose_device
    from qd4v_core.pipeline.unsaved import FittedModel, fit_without_run
    from qd4v_core.runs import LABELLED
    from qd4v_dense.data.masks import arrays

    task, chosen_device = task_named("segmenter"), choose_device(device)
    scratch = tempfile.TemporaryDirectory(prefix="qd4v-")
    root = Path(scratch.name, LABELLED).resolve()
    in_folder = unlabelled is None or isinstance(unlabelled, str | os.PathLike)
    flags = given(
        unlabelled=unlabelled if in_folder else True,
        invariant_to=invariant_to,
        data=root,
        images=arrays.IMAGES,
        masks=arrays.MASKS,
        preset=preset,
        backbone=backbone,
        ignore_index=ignore_index,
        folds=folds,
        bands=bands,
        max_side=max_side,
        whole_scenes=whole_scenes,
        seed=seed,
    )
    settings = task.configure(None, options_of("segmenter", flags, cfg_options), chosen_device)
    try:
        arrays.write_data_set(root, images, masks, classes, groups)
        if unlabelled is not None and not in_folder:
            arrays.write_unlabelled(root, unlabelled)
        unsaved = fit_without_run(task, settings, scratch, chosen_device)
    except InputError as error:
        scratch.cleanup()
        raise InputError(arrays.in_callers_words(str(error), root)) from None
    return FittedModel(unsaved, chosen_device)
