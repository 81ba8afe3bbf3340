"""All that `linear-eval` asks of its data, so `qd4v check` asks it too."""

import numpy as np

from qd4v_core.data.parts import Parts
from qd4v_core.errors import InputError, some
from qd4v_tools.readout.data.dataset import Data, Rows
from qd4v_tools.readout.scoring import require_scorable


def require_trainable(data: Data, roles: Parts[int], metric: str, where: str) -> None:
    for own in (roles, *roles.folds):
        require_learnable(data, own.fit, where)
    if scored := roles.report or roles.out_of_fold:
        require_scorable(data.take(scored), metric, where)
    if data.kind != "classes":
        known = data.targets[roles.fit + roles.held_out]
        lacking = np.isnan(known).all(axis=0) & ~np.isnan(data.targets[roles.report]).all(axis=0)
        if empty := [name for name, lacks in zip(data.names, lacking, strict=True) if lacks]:
            raise InputError(f"No training image of {where} has {some(empty)}. Label some.")


def require_learnable(data: Data, rows: Rows, where: str) -> None:
    if data.labels_differ(rows):
        return
    if data.labels_differ(train := data.rows("train")):
        raise InputError(
            f"{where} has too few training images. Some of the {len(train)} are set aside to "
            f"choose and to report on, and the {len(rows)} left do not differ in their labels. "
            "Label more."
        )
    if data.kind == "classes":
        raise InputError(
            f"The training images of {where} are all of one class, "
            f"'{data.names[data.targets[rows[0]]]}'. Pass the folder above the classes' folders."
        )
    raise InputError(f"No target of {where} varies, so there is nothing to learn. Check them.")
