"""The published supervised pre-training, written as plainly as its description.

It is the peer in pretrain_speed.py, and the tests hold the engine to its result.
"""

from __future__ import annotations

import copy
import itertools
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from PIL import Image
from torch import Tensor, nn
from torch.nn import functional as F
from torch.utils.data import Dataset
from torchvision import transforms as T


class LiteralViews(Dataset[tuple[Tensor, int]]):
    def __init__(self, paths: Sequence[Path], labels: Sequence[int], size: int) -> None:
        self.paths, self.labels = paths, labels
        self.clean = T.Compose([T.Resize(int(size / 0.875)), T.CenterCrop(size)])
        self.transforms = [
            T.RandomResizedCrop(size, (0.08, 1)),
            T.RandomHorizontalFlip(1),
            T.ColorJitter(0.4, 0.4, 0.2, 0.1),
            T.Grayscale(3),
            T.GaussianBlur(13, (0.1, 2)),
        ]
        self.finish = T.Compose(
            [T.ToTensor(), T.Normalize((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))]
        )

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, index: int) -> tuple[Tensor, int]:
        clean = self.clean(Image.open(self.paths[index]).convert("RGB"))
        views = [clean, *(transform(clean) for transform in self.transforms)]
        return torch.stack([self.finish(view) for view in views]), self.labels[index]


class LiteralEnsemble(nn.Module):
    def __init__(self, resnet: Any, members: int, batch_statistics: bool = True) -> None:
        super().__init__()
        names = ("conv1", "bn1", "act1", "maxpool", "layer1", "layer2", "layer3")
        self.trunk = nn.Sequential(*(getattr(resnet, name) for name in names))
        self.baseline = nn.ModuleList([resnet.layer4, resnet.fc])
        self.requires_grad_(False).eval()
        self.members = nn.ModuleList(copy.deepcopy(self.baseline) for _ in range(members))
        self.members.requires_grad_(True).train(batch_statistics)

    def loss(self, views: Tensor, labels: Tensor) -> Tensor:
        """`views` is (B, 1 + K, 3, H, W), normalised. All go through every branch in one batch."""
        shared = self.trunk(views.flatten(0, 1))
        features, logits = [], []
        for layer4, fc in [*self.members, self.baseline]:
            features.append(layer4(shared).mean(dim=(2, 3)).unflatten(0, views.shape[:2]))
            logits.append(fc(features[-1][:, 0]))
        teacher = F.softmax(logits.pop() / 6, dim=1)

        error = sum(F.cross_entropy(x, labels, label_smoothing=0.1) for x in logits) / len(logits)
        divergence = sum(
            F.kl_div(F.log_softmax(x / 6, dim=1), teacher, reduction="batchmean") for x in logits
        )
        phenotypes = [F.cosine_similarity(f[:, :1], f[:, 1:], 2).mean(dim=0) for f in features[:-1]]
        pairs = itertools.combinations(phenotypes, 2)
        diversity = sum(torch.exp(-(p - q).abs().mean()) for p, q in pairs)
        return torch.as_tensor(0.9 * error + 0.1 * 6**2 * divergence + 0.2 * diversity)


class LiteralTrainer:
    def __init__(self, ensemble: LiteralEnsemble, decay: float) -> None:
        self.ensemble, self.decay = ensemble, decay
        self.optimiser = torch.optim.SGD(ensemble.members.parameters(), 0.5, 0.9, weight_decay=8e-5)
        self.average = copy.deepcopy(ensemble.members.state_dict())

    def step(self, views: Tensor, labels: Tensor, rate: float) -> float:
        self.optimiser.param_groups[0]["lr"] = rate
        self.optimiser.zero_grad()
        loss = self.ensemble.loss(views, labels)
        loss.backward()
        self.optimiser.step()
        for name, tensor in self.ensemble.members.state_dict().items():
            if tensor.is_floating_point():
                self.average[name].mul_(self.decay).add_(tensor, alpha=1 - self.decay)
        return loss.item()
