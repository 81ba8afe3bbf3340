"""Batch norm over the batches of all processes, on a CPU as well as on a GPU."""

import torch
from torch import Tensor, nn
from torch.distributed.nn.functional import all_reduce
from torch.nn.modules.batchnorm import _BatchNorm


class _SharedBatchNorm(_BatchNorm):
    """torch's SyncBatchNorm refuses a CPU."""

    def _check_input_dim(self, x: Tensor) -> None:
        """Any number of dimensions will do."""

    def forward(self, x: Tensor) -> Tensor:
        if not self.training:
            return super().forward(x)
        rows = x.float().transpose(1, -1).flatten(0, -2)
        sums = all_reduce(torch.cat([rows.sum(dim=0), rows.new_tensor([len(rows)])]))
        count = sums[-1].detach()
        mean = sums[:-1] / count
        variance = all_reduce((rows - mean).square().sum(dim=0)) / count
        self._track(mean, variance * count / (count - 1).clamp(min=1))
        result = (x.transpose(1, -1) - mean) * (variance + self.eps).rsqrt()
        if self.affine:
            result = result * self.weight + self.bias
        return result.transpose(1, -1).to(x.dtype)

    @torch.no_grad()
    def _track(self, mean: Tensor, variance: Tensor) -> None:
        if self.running_mean is None or self.running_var is None:
            return
        assert self.num_batches_tracked is not None
        self.num_batches_tracked += 1
        momentum = 1 / int(self.num_batches_tracked) if self.momentum is None else self.momentum
        self.running_mean.lerp_(mean, momentum)
        self.running_var.lerp_(variance, momentum)


def share_batch_norms(model: nn.Module, device: torch.device) -> None:
    """Replace, in place, each batch norm that follows the batches when `model` trains."""
    kind = nn.SyncBatchNorm if device.type == "cuda" else _SharedBatchNorm
    for parent in list(model.train().modules()):
        for name, norm in list(parent.named_children()):
            if isinstance(norm, _BatchNorm) and norm.training:
                settings = (norm.eps, norm.momentum, norm.affine, norm.track_running_stats)
                shared = kind(norm.num_features, *settings)
                for key, tensor in (*norm.named_parameters(), *norm.named_buffers()):
                    setattr(shared, key, tensor)
                setattr(parent, name, shared)
