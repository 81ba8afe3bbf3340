"""QD4V from Python: a function for each command, `load`, and the readouts' estimators.

What this module exports keeps working in later releases. Importing it loads neither torch nor a
framework.
"""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING

from qd4v_core import __version__
from qd4v_core.errors import InputError
from qd4v_tools.audit import audit
from qd4v_tools.cache import cache
from qd4v_tools.check import check
from qd4v_tools.compare import compare
from qd4v_tools.convert import convert
from qd4v_tools.demo import demo
from qd4v_tools.distill import distill
from qd4v_tools.evaluate import evaluate
from qd4v_tools.export import export
from qd4v_tools.few_shot import few_shot
from qd4v_tools.fit_segmenter import fit_segmenter
from qd4v_tools.invariance import invariance
from qd4v_tools.linear_eval import linear_eval
from qd4v_tools.load import load
from qd4v_tools.predict import predict
from qd4v_tools.pretrain import pretrain
from qd4v_tools.prune import prune
from qd4v_tools.suggest import suggest
from qd4v_tools.train_det import train_det
from qd4v_tools.train_seg import train_seg

__all__ = [
    "DetectionResult",
    "InputError",
    "Model",
    "ReadoutResult",
    "SegmentationResult",
    "StackedClassifier",
    "StackedRegressor",
    "__version__",
    "audit",
    "cache",
    "check",
    "compare",
    "convert",
    "demo",
    "distill",
    "error_bound",
    "evaluate",
    "export",
    "few_shot",
    "fit_segmenter",
    "invariance",
    "linear_eval",
    "load",
    "predict",
    "pretrain",
    "prune",
    "suggest",
    "train_det",
    "train_seg",
]

_LAZY = {
    "qd4v_core.prediction.model": ("Model",),
    "qd4v_dense.inference.results": ("DetectionResult", "SegmentationResult"),
    "qd4v_tools.readout.results": ("ReadoutResult",),
    "qd4v_tools.readout.estimators": ("StackedClassifier", "StackedRegressor"),
    "qd4v_tools.readout.solvers.bound": ("error_bound",),
}

if TYPE_CHECKING:
    from qd4v_core.prediction.model import Model
    from qd4v_dense.inference.results import DetectionResult, SegmentationResult
    from qd4v_tools.readout.estimators import StackedClassifier, StackedRegressor
    from qd4v_tools.readout.results import ReadoutResult
    from qd4v_tools.readout.solvers.bound import error_bound
else:

    def __getattr__(name: str) -> object:
        for module, names in _LAZY.items():
            if name in names:
                return getattr(importlib.import_module(module), name)
        raise AttributeError(f"module 'qd4v' has no attribute '{name}'")
