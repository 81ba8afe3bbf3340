"""A readout's part in ``qd4v audit`` and ``qd4v suggest``."""

import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import torch
from PIL import Image

from qd4v_core.errors import all_at_once
from qd4v_core.pipeline.coverage import Look, disagreement
from qd4v_core.pipeline.ranking import NOTHING, Finding, Suspect, unusual
from qd4v_tools.readout import report
from qd4v_tools.readout.cache import FeatureCache
from qd4v_tools.readout.data.requirements import require_learnable
from qd4v_tools.readout.data.sources import Source
from qd4v_tools.readout.features import POOLED, features_of
from qd4v_tools.readout.preparation import prepare
from qd4v_tools.readout.probing import candidates
from qd4v_tools.readout.review.folds import cross_validate
from qd4v_tools.readout.scoring import errors_of
from qd4v_tools.readout.settings import Settings
from qd4v_tools.readout.store import load_readout

_FAR = 3  # robust deviations of the errors


class Auditor:
    """Making one checks the data, and calling it does the work."""

    titles = ()

    def __init__(self, settings: Settings, device: torch.device) -> None:
        with all_at_once(), tempfile.TemporaryDirectory() as scratch:
            run, flags = Path(scratch, "run"), {"overwrite": False, "resume": False}
            self.setup = setup = prepare(settings, run, "linear-eval", str(device), **flags)
            data, self.splitter = setup.data, setup.data.splitter(setup.source.path, setup.settings)
            self.folds = self.splitter.in_folds(range(len(data.images)))
            for fold in self.folds:
                require_learnable(data, fold.fit, str(setup.source.path))
            self.cache = FeatureCache(setup.ensemble, setup.view, setup.settings, device)
            self.contents = self.cache.check(data)

    def __call__(self) -> list[Suspect]:
        setup, rows = self.setup, [row for fold in self.folds for row in fold.report]
        poolings = candidates(setup.settings, setup.ensemble, len(rows))
        parts = list(dict.fromkeys(part for pooling in poolings for part in pooling.parts))
        features = self.cache(setup.data, parts, self.contents)
        fused, data = (
            cross_validate(setup, poolings, features, self.folds)[-1],
            setup.data.take(rows),
        )
        errors, found = errors_of(fused, data), []
        scores = errors if data.kind == "classes" else unusual(errors, 0.01)
        for row, (name, guess) in enumerate(
            zip(self.splitter.names(rows), fused.numpy(), strict=True)
        ):
            reason = NOTHING
            if scores[row] > (0.5 if data.kind == "classes" else _FAR):
                reason = f"The label may be wrong: {report.describe(data, row, guess)}."
                if data.kind == "keypoints":
                    reason = "The keypoints (green) are far from where they are predicted (red)."
            draw = partial(report.draw, data, row, guess)
            found.append(Suspect(name, Finding(float(scores[row]), reason), draw))
        return found


class Looker:
    def __init__(self, run: Path, device: torch.device) -> None:
        self.readout, self.device = load_readout(run), device
        self.network, settings = self.readout.ensemble.eval().to(device), self.readout.settings
        self.data, self.bands = Source.parse(settings.named("data")).path, settings.bands_in_range

    @torch.no_grad()
    def __call__(self, image: Image.Image) -> Look:
        readout = self.readout
        parts = list(dict.fromkeys([POOLED, *readout.pooling.parts]))
        views, dtype = readout.view(image)[None], readout.settings.dtype_on(self.device)
        on_device = features_of(self.network, views.to(self.device), parts, dtype)
        features = {part: values.cpu() for part, values in on_device.items()}
        each = readout.predict(features)[:-1, 0].float()
        if readout.kind == "classes":
            return Look(features[POOLED][-1], disagreement(each)[None])
        spread = np.nanmean(each.std(dim=0, correction=0).numpy())
        return Look(features[POOLED][-1], torch.tensor([float(spread)]))
