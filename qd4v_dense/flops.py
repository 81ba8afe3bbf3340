"""Counts a model's multiply-adds. As in fvcore, which does it, a multiply-add is one FLOP."""

import warnings

from fvcore.nn import FlopCountAnalysis
from torch import Tensor, nn


def count_flops(model: nn.Module, inputs: Tensor) -> dict[str, int]:
    """By each module's name. The whole model's is empty."""
    analysis = FlopCountAnalysis(model, inputs)
    analysis.unsupported_ops_warnings(False).uncalled_modules_warnings(False)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return analysis.by_module()
