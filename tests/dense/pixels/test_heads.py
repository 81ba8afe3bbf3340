import torch
from torch.nn import functional as F

from qd4v_dense.pixels.heads import LinearHead


def test_classifying_each_level_at_its_stride_equals_one_layer_on_the_concatenation():
    torch.manual_seed(0)
    head = LinearHead([2, 3, 4], 5).eval()
    maps = [torch.randn(1, 2, 9, 7), torch.randn(1, 3, 5, 4), torch.randn(1, 4, 5, 4)]
    stacked = torch.cat([F.interpolate(x, (9, 7), mode="bilinear") for x in maps], dim=1)
    weight, bias, mean, std = torch.randn(5, 9), torch.randn(5), torch.randn(9), torch.rand(9)
    std[0] = 1e-3  # below batch norm's epsilon
    head.assign(weight, bias, mean, std)
    literal = (stacked[0].flatten(1).T - mean) / std @ weight.T + bias
    torch.testing.assert_close(head(maps)[0].flatten(1).T, literal, rtol=1e-3, atol=1e-3)
