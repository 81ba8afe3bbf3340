"""Stores members as their changes from the baseline, and merges those back into whole weights."""

from collections.abc import Mapping

import torch
from torch import Tensor

from qd4v_core.models.updates import takes_rank

_UP, _DOWN = ".up", ".down"
_ROUNDING = 1e-5  # of a weight's norm


def factored(tensors: Mapping[str, Tensor], rank: int) -> dict[str, Tensor]:
    """An ensemble's state dict, less the members' tensors that are the baseline's. A weight whose
    change has at most `rank` becomes two factors of that change. Any other stays whole.
    """
    stored = {}
    for name, tensor in tensors.items():
        if (start := _in_baseline(name, tensors)) is None:
            stored[name] = tensor
        elif not torch.equal(tensor, start):
            factors = _factors(tensor.cpu(), start.cpu(), rank)
            stored.update({name + ending: x for ending, x in factors.items()})
    return stored


def merged(stored: Mapping[str, Tensor], members: int) -> dict[str, Tensor]:
    """Undoes `factored`. A factor that belongs to no weight is left, for the loader to refuse."""
    tensors = dict(stored)
    for name, start in stored.items():
        owner, _, rest = name.partition(".")
        if owner != "baseline":
            continue
        for own in (f"members.{index}.{rest}" for index in range(members)):
            if own + _UP in tensors:
                # Double precision, so that every machine rounds to the same weights.
                change = tensors.pop(own + _UP).double() @ tensors.pop(own + _DOWN).double()
                tensors[own] = (start + change.reshape(start.shape)).to(start.dtype)
            tensors.setdefault(own, start)
    return tensors


def _in_baseline(name: str, tensors: Mapping[str, Tensor]) -> Tensor | None:
    return tensors["baseline." + name.split(".", 2)[2]] if name.startswith("members.") else None


def _factors(weight: Tensor, start: Tensor, rank: int) -> dict[str, Tensor]:
    if takes_rank(weight, rank) and rank < weight[0].numel() / 2:
        left, values, right = torch.linalg.svd((weight - start).flatten(1), full_matrices=False)
        if values[rank:].norm() <= _ROUNDING * weight.norm():
            return {_UP: left[:, :rank] * values[:rank], _DOWN: right[:rank]}
    return {"": weight}
