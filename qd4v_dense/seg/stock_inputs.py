"""A stock segmentor normalises images as its config says, which has to suit the backbone."""

import numpy as np
from mmengine.config import Config
from mmengine.logging import MessageHub

from qd4v_core.errors import InputError
from qd4v_core.models.features import Normalisation
from qd4v_core.models.loading import Backbone, listed

_TOLERANCE = 0.5  # of 255 levels, for values that were rounded


def require_own_normalisation(source: Backbone | None, expected: Normalisation) -> None:
    """As training starts. A backbone cannot see its segmentor, but a runner posts its config."""
    text = MessageHub.get_current_instance().runtime_info.get("cfg")
    if not text or "QDBackbone" not in text or "QDSegmentor" in text:
        return
    cfg = Config.fromstring(text, ".py")
    if listed(cfg.model.get("backbone", {}).get("source")) != listed(source):
        return  # an earlier runner's
    steps = cfg.model.get("data_preprocessor") or cfg.get("data_preprocessor") or {}
    if steps.get("mean") is None or steps.get("std") is None:
        return  # the pipeline normalises
    mean, std = ([round(255 * x, 3) for x in values] for values in (expected.mean, expected.std))
    if not np.allclose([steps["mean"], steps["std"]], [mean, std], rtol=0, atol=_TOLERANCE):
        raise InputError(
            f"model.data_preprocessor normalises images in another way than {source} expects. "
            f"Add data_preprocessor=dict(mean={mean}, std={std}) to the config's model."
        )
