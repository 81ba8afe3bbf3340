"""An ensemble as an mmsegmentation backbone."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from mmengine.config import Config
from mmengine.logging import MessageHub
from mmengine.model import BaseModule
from mmseg.registry import MODELS
from torch import Tensor

from qd4v_core.errors import InputError, did_you_mean
from qd4v_core.models.features import Normalisation
from qd4v_core.models.loading import listed, load_extractor
from qd4v_core.storage.upgrades import upgraded_config
from qd4v_dense.pixels.backbone import KEYS, Backbone, BackboneSettings, Branches

_TOLERANCE = 0.5  # of 255 levels, for values that were rounded


@MODELS.register_module()
class QDBackbone(Backbone, BaseModule):
    """With one branch it gives the four maps of a stock ResNet. `QDSegmentor` reads several.

    It takes the fields of `BackboneSettings`. With a ``spec``, as a run's own config has, `source`
    is read only by `init_weights`. A stock config's ``pretrained`` is ignored.
    """

    def __init__(
        self,
        source: str | Sequence[str] | None = None,
        branches: Branches | None = None,
        **more: Any,
    ) -> None:
        section = {"source": source, **more}
        if branches is not None:
            section["branches"] = branches
        if section.get("spec") is not None:
            section = upgraded_config({"model": {"backbone": section}})["model"]["backbone"]
        if unknown := [key for key in section if key not in KEYS]:
            raise InputError(
                f"QDBackbone has no setting {', '.join(unknown)}.{did_you_mean(unknown[0], KEYS)} "
                "If it replaces a config's own backbone, add _delete_=True to it."
            )
        super().__init__(BackboneSettings.of(section))
        self._unread = source if self.settings.spec is not None else None

    def init_weights(self) -> None:
        settings = self.settings
        _require_own_normalisation(settings.source, self.extractor.normalisation)
        if self._unread is not None:
            lending = (settings.lender, settings.context)
            self.extractor.copy_weights(load_extractor(self._unread, None, 32, (), *lending))
            self._unread = None

    def forward(self, inputs: Tensor) -> tuple[Tensor, ...]:
        if len(self.chosen) > 1:
            raise InputError(
                f"QDBackbone has {len(self.chosen)} branches, and a stock segmentor reads one. "
                "Set model.backbone.branches to a member's index, or model.type to 'QDSegmentor'."
            )
        return tuple(self.pyramids(inputs)[0])


def _require_own_normalisation(source: str | Sequence[str] | None, expected: Normalisation) -> None:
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
