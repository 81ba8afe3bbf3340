"""Readies members for training: what moves, from where, and how they normalise."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from qd4v_core.models.ensemble import Ensemble
from qd4v_core.models.updates import Updates, input_whiteners, size_of, takes_rank
from qd4v_pretrain.augment.views import evenly_spaced, in_batches
from qd4v_pretrain.train.batches import Batches, run_branch

_WHITENING_IMAGES = 48
_ENOUGH_FOR_STATISTICS = 16  # images in a pass


def start_members(ensemble: Ensemble, batches: Batches) -> nn.ModuleList:
    recipe = batches.recipe
    members = copy.deepcopy(ensemble.members)
    generator = torch.Generator().manual_seed(recipe.seed)
    for member in members:
        member.get_submodule("classifier").requires_grad_(recipe.train_classifier)
        if ensemble.readers:  # which hold the final norm too, for all the members
            member.get_submodule("pool").requires_grad_(False)
    # Members that start identical get identical gradients, unless their targets differ.
    with torch.no_grad():
        for parameter in members.parameters():
            if parameter.requires_grad and not takes_rank(parameter, recipe.update_rank):
                noise = torch.randn(parameter.shape, generator=generator).to(parameter)
                parameter.add_(noise, alpha=recipe.nudge * size_of(parameter))

    enough = batches.pass_size >= _ENOUGH_FOR_STATISTICS
    on_cpu = batches.processes.device.type == "cpu"
    for layer in members.modules():
        if isinstance(layer, nn.BatchNorm2d):
            layer.train(recipe.batch_norm == "batch" or (recipe.batch_norm == "auto" and enough))
        if on_cpu and batches.dtype != torch.float32 and hasattr(layer, "fused_attn"):
            vars(layer).update(fused_attn=False)  # whose backward pass is slow in half precision
    members.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
    return members


def start_updates(ensemble: Ensemble, members: nn.ModuleList, batches: Batches) -> Updates | None:
    recipe = batches.recipe
    if recipe.updates == "plain":
        return None

    def run_baseline() -> None:
        chosen = evenly_spaced(batches.order.images, _WHITENING_IMAGES)
        work = batches.reader.read(in_batches(chosen, 4, recipe.seed), batches.processes.device)
        for number, crops in enumerate(work):
            part = batches.prepare(crops, batches.order.transforms(number))
            run_branch(ensemble.baseline, part.shared.float(), len(part))

    whitened = recipe.updates == "whitened"
    whiteners = input_whiteners(ensemble.baseline, run_baseline) if whitened else {}
    batches.processes.average(list(whiteners.values()))  # devices may round differently
    generator = torch.Generator().manual_seed(recipe.seed)
    return Updates(members, whiteners, recipe.update_rank, generator)


def statistics(members: nn.Module) -> list[Tensor]:
    """The running means and variances that training moves."""
    return [x for layer in _moving_norms(members) for x in layer.buffers() if x.is_floating_point()]


@contextmanager
def statistics_kept(members: nn.Module) -> Iterator[None]:
    """For a pass that will be made again, and must count once."""
    moving = _moving_norms(members)
    for layer in moving:
        layer.track_running_stats = False
    try:
        yield
    finally:
        for layer in moving:
            layer.track_running_stats = True


def _moving_norms(members: nn.Module) -> list[nn.BatchNorm2d]:
    return [m for m in members.modules() if isinstance(m, nn.BatchNorm2d) and m.training]
