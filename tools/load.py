"""``qd4v.load``: a finished run as a model that can be called on images."""

from __future__ import annotations

import threading
from collections.abc import Sequence
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any

from qd4v_core.isolation import own_random_numbers, quiet_imports
from qd4v_tools.console import PathLike, named_bands
from qd4v_tools.tasks import model_kind, require_kind

if TYPE_CHECKING:
    import torch

    from qd4v_core.prediction.model import Model, Predicts

_loading = threading.Lock()
_PREDICTORS = {
    "readout": "qd4v_tools.readout.prediction",
    "detector": "qd4v_dense.det.task.predictor",
    "segmenter": "qd4v_dense.pixels.task.predictor",
}


def load(
    run: PathLike,
    device: str = "auto",
    *,
    tile: int | None = None,
    min_score: float | None = None,
    bands: Sequence[int] | None = None,
    whole_scenes: bool | None = None,
) -> Model[Any]:
    """The keywords are those of `predict`. Only the run's ``model.safetensors`` is read."""
    with _loading:
        with quiet_imports():
            from qd4v_core.devices import choose_device
            from qd4v_core.prediction.model import Model

            import_module(_PREDICTORS.get(str(model_kind(Path(run))), _PREDICTORS["segmenter"]))
        if tile is not None:
            require_kind(Path(run), "--tile", "segmenter", "detector")
        if whole_scenes is not None:
            require_kind(Path(run), "--whole-scenes", "segmenter", "detector")
        if min_score is not None:
            require_kind(Path(run), "--min-score", "detector")
        bands, chosen = named_bands(bands), choose_device(device)
        with own_random_numbers():
            return Model(_predictor(Path(run), chosen, tile, min_score, whole_scenes), bands)


def _predictor(
    run: Path,
    device: torch.device,
    tile: int | None,
    least: float | None,
    whole_scenes: bool | None,
) -> Predicts:
    if (kind := model_kind(run)) == "readout":
        from qd4v_tools.readout import prediction, store

        return prediction.Predictor(store.load_readout(run), device)
    if kind == "detector":
        from qd4v_dense.det.task.predictor import Predictor as DetectorPredictor
        from qd4v_dense.det.task.store import load_detector

        (detector := load_detector(run)).model.to(device)
        return DetectorPredictor(detector, tile, least, whole_scenes)
    from qd4v_dense.pixels.task.predictor import Predictor
    from qd4v_dense.pixels.task.store import load_segmenter

    (segmenter := load_segmenter(run)).model.to(device)
    return Predictor(segmenter, tile, whole_scenes)
