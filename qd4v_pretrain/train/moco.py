"""MoCo's state: a momentum encoder for each member, and a queue of keys for each branch.

The momentum encoders normalise by running statistics, which follow the members' as their weights
do. A key then depends on its own image alone, which is what shuffled batch norm is for. They
share the trunk, since a moving average of frozen weights is those weights.
"""

import copy
import math

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from qd4v_core.models.ensemble import Branch
from qd4v_core.progress import progress
from qd4v_pretrain.augment.views import evenly_spaced, in_batches
from qd4v_pretrain.train import losses
from qd4v_pretrain.train.batches import Batches, Pass, run_branch
from qd4v_pretrain.train.optimisation import follow


class Contrast(nn.Module):
    queue: Tensor  # (branches, Q, D); a slot is of the same image for every branch
    owners: Tensor  # (Q,) which image that is
    position: Tensor

    def __init__(self, start: Branch, width: int, batches: Batches) -> None:
        super().__init__()
        self.batches, self.recipe = batches, batches.recipe
        members = self.recipe.members
        self.encoders = nn.ModuleList(copy.deepcopy(start) for _ in range(members))
        self.encoders.requires_grad_(False).eval()
        self.encoders.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
        length = min(self.recipe.moco_queue, batches.order.images)
        self.register_buffer("queue", torch.zeros(members + 1, length, width))
        self.register_buffer("owners", torch.zeros(length, dtype=torch.long))
        self.register_buffer("position", torch.zeros((), dtype=torch.long))

    def fill(self) -> None:
        """With real keys. Against MoCo's random first queue the loss would start low and rise."""
        batches, processes = self.batches, self.batches.processes
        chosen = evenly_spaced(batches.order.images, len(self.owners))
        each = math.ceil(len(chosen) / processes.count)  # the last process wraps round
        mine = [chosen[(processes.rank * each + i) % len(chosen)] for i in range(each)]
        work = in_batches(mine, batches.pass_size, self.recipe.seed)
        crops = progress(batches.read(work), "Filling the queue", len(work))
        passes = (batches.prepare(part, []) for part in crops)
        keys, indices = zip(*((self.keys(part), part.indices) for part in passes), strict=True)
        self.queue.copy_(processes.gather(torch.cat(keys, dim=1), dim=1)[:, : len(chosen)])
        self.owners.copy_(processes.gather(torch.cat(indices), dim=0)[: len(chosen)])

    @torch.no_grad()
    def keys(self, part: Pass) -> Tensor:
        """(branches, B, D). The frozen baseline is its own momentum encoder."""
        assert part.second is not None and part.second_baseline is not None
        branches = (encoder for encoder in self.encoders if isinstance(encoder, Branch))
        with self.batches.autocast():
            keys = [run_branch(encoder, part.second, len(part)).logits for encoder in branches]
        return F.normalize(torch.stack([*keys, part.second_baseline]), dim=-1)

    def logits(self, queries: Tensor, keys: Tensor, indices: Tensor) -> Tensor:
        own = indices[:, None] == self.owners
        temperature = self.recipe.moco_temperature
        return losses.contrastive_logits(queries, keys, self.queue, own, temperature)

    @torch.no_grad()
    def advance(self, members: nn.Module, keys: Tensor, indices: Tensor) -> None:
        """After a step: the encoders follow, and its keys replace the oldest."""
        follow(self.encoders, members, self.recipe.moco_momentum)
        length, processes = len(self.owners), self.batches.processes
        keys = processes.gather(keys, 1)[:, -length:]
        indices = processes.gather(indices, 0)[-length:]
        slots = (self.position + torch.arange(len(indices), device=indices.device)) % length
        self.queue[:, slots], self.owners[slots] = keys, indices
        self.position.copy_((self.position + len(indices)) % length)
