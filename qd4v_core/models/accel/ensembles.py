"""A whole ensemble's fastest copy, for pre-training and its measurements."""

import torch
from torch import nn

from qd4v_core.devices import uses_openvino
from qd4v_core.models.accel.folding import folded_copy
from qd4v_core.models.ensemble import Ensemble
from qd4v_core.models.features import is_worth_converting


def faster_ensemble(
    ensemble: Ensemble,
    dtype: torch.dtype,
    device: torch.device,
    *,
    members: bool = True,
    convert: bool = True,
) -> Ensemble:
    """It passes no gradient. Without `members`, it has the baseline alone."""
    stand_ins: dict[nn.Module, nn.Module] = {} if members else {ensemble.members: nn.ModuleList()}
    is_large = is_worth_converting([ensemble.trunk, ensemble.baseline.stages])
    if convert and is_large and uses_openvino(device, dtype, ensemble.family.torch_wins_in):
        # Imported here, so that a network runs where only torch and timm are installed.
        from qd4v_core.models.accel.converting import Converter

        converter = Converter(ensemble.normalise, dtype)
        for branch in ensemble.branches if members else [ensemble.baseline]:
            chain = [ensemble.trunk.stem, *ensemble.trunk.stages, *branch.stages]
            for end, module in enumerate(chain, 1):
                if module not in stand_ins:
                    stand_ins[module] = converter.fastest(chain[:end])
    return folded_copy(ensemble, dtype, stand_ins).to(device)
