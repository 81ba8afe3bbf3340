"""A second implementation of the feature interface, whose members have nothing in common."""

import torch
from samples import tiny_ensemble
from torch import nn

from qd4v_core.models.features import FeatureExtractor, Level, Member, Normalisation, Stage

# Each member's input, and the width and stride of each of its stages.
_MEMBERS = {
    "member 0": ("centred", [(6, 4), (10, 2), (12, 2), (20, 2)]),
    "member 1": ("plain", [(8, 8), (14, 2), (14, 2)]),
    "baseline": ("centred", [(6, 4), (10, 2), (18, 2), (16, 2)]),
}
_SHARED = {"baseline": ("member 0", 2)}  # the baseline's first two stages are that member's


class Unlike(FeatureExtractor):
    size_divisor = 32

    def __init__(self, names=tuple(_MEMBERS), layers=None):
        super().__init__()
        self.spec, self.layers = tiny_ensemble().spec, nn.ModuleDict()
        self.inputs = {"centred": Normalisation((0.5,) * 3, (0.25,) * 3), "plain": Normalisation()}
        self.feature_info, self._graph = [], {}
        torch.manual_seed(0)
        for name in names:
            (source, plan), (owner, shared) = _MEMBERS[name], _SHARED.get(name, (name, 0))
            levels, before, total = [], 3, 1
            for depth, (width, stride) in enumerate(plan, 5 - len(plan)):
                key, total = f"{owner if depth <= shared else name} {depth}", total * stride
                conv = nn.Conv2d(before, width, stride, stride)
                own = nn.Sequential(conv, nn.BatchNorm2d(width), nn.Tanh())
                self.layers[key] = own if layers is None else layers[key]
                self._graph[key] = (source, depth, depth <= 2 and name != "member 1")
                levels.append(Level(key, width, total))
                source, before = key, width
            self.feature_info.append(Member(name, tuple(levels), before))
        self.poolers = [nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten())] * len(names)
        self.train_only([])

    def stages(self):
        return [Stage(k, x[0], x[1], self.layers[k], x[2]) for k, x in self._graph.items()]

    def select(self, members):
        return Unlike([self.names[i] for i in members], self.layers)
