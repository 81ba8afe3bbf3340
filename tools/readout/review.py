"""A readout's part in ``qd4v audit`` and ``qd4v suggest``."""

from collections.abc import Sequence
from functools import partial

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from qd4v_core.pipeline.coverage import Look, disagreement
from qd4v_core.pipeline.ranking import NOTHING, STANDS_OUT, Finding, Suspect, unusual
from qd4v_tools.readout.data.dataset import Data
from qd4v_tools.readout.features import POOLED, features_of
from qd4v_tools.readout.report import describe, draw
from qd4v_tools.readout.scoring import errors_of
from qd4v_tools.readout.store import Readout

_OUTVOTED = 0.5  # the error above which another class is likelier than the labelled one


def suspects_in(data: Data, names: Sequence[str], fused: Tensor) -> list[Suspect]:
    """`fused` has each image's prediction out of fold."""
    errors = errors_of(fused, data)
    if data.kind == "classes":
        scores, threshold = errors, _OUTVOTED
    else:
        scores, threshold = unusual(errors, 0.01), STANDS_OUT
    found = []
    for row, guess in enumerate(fused.numpy()):
        if scores[row] <= threshold:
            reason = NOTHING
        elif data.kind == "keypoints":
            reason = "The keypoints (green) are far from where they are predicted (red)."
        else:
            reason = f"The label may be wrong: {describe(data, row, guess)}."
        finding = Finding(float(scores[row]), reason)
        found.append(Suspect(names[row], finding, partial(draw, data, row, guess)))
    return found


@torch.no_grad()
def look_at(readout: Readout, device: torch.device, image: Image.Image) -> Look:
    """The readout's ensemble is on the `device`."""
    parts = list(dict.fromkeys([POOLED, *readout.pooling.parts]))
    views = readout.view(image)[None].to(device)
    on_device = features_of(readout.ensemble, views, parts, readout.settings.dtype_on(device))
    features = {part: values.cpu() for part, values in on_device.items()}
    each = readout.predict(features)[:-1, 0].float()
    if readout.kind == "classes":
        return Look(features[POOLED][-1], disagreement(each)[None])
    spread = np.nanmean(each.std(dim=0, correction=0).numpy())
    return Look(features[POOLED][-1], torch.tensor([float(spread)]))
