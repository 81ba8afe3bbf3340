"""A segmenter with only some of another's branches."""

from collections.abc import Mapping
from typing import Any

import torch

from qd4v_dense.pixels.task.config_files import with_value
from qd4v_dense.pixels.task.store import Configured, build_model


def keep_branches(whole: Configured, subset: Mapping[str, Any]) -> Configured:
    """Nothing is fitted again: each subset's weights were fitted with the run's."""
    old, names = whole.model, subset["branches"]
    kept = [old.fuser.names.index(name) for name in names]
    pairs = zip(names, kept, strict=True)
    branches = [name if name == "baseline" else old.backbone.chosen[i] for name, i in pairs]
    cfg = with_value(whole.cfg, "model.backbone.branches", branches)
    model = build_model(cfg).eval()
    model.backbone.extractor.copy_weights(old.backbone.extractor)
    for position, index in enumerate(kept):
        model.decoders[position].load_state_dict(old.decoders[index].state_dict())
    weights = torch.tensor(subset["weights"])[:, None].expand_as(model.fuser.weights)
    model.fuser.load_state_dict({**old.fuser.state_dict(), "weights": weights})

    fit = {**whole.record["fit"], "own_weights": []}
    if "calibration" in subset:
        fit["calibration"] = subset["calibration"]
    return Configured(model, cfg, {**whole.record, "fit": fit})
