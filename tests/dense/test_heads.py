import torch
from torch.nn import functional as F

from qd4v_dense.heads import FusedHeads


def test_classifying_each_level_at_its_stride_equals_one_layer_on_the_concatenation():
    torch.manual_seed(0)
    heads = FusedHeads([2, 3, 4], num_outputs=2, num_classes=5).eval()
    maps = [torch.randn(1, 2, 9, 7), torch.randn(1, 3, 5, 4), *torch.randn(2, 1, 4, 5, 4)]
    stacked = torch.cat([F.interpolate(x, (9, 7), mode="bilinear") for x in maps], dim=1)
    cells = stacked[0].flatten(1).T
    assert cells.shape[1] == heads.width
    for output, head in enumerate(heads.heads):
        weight, bias, mean, std = torch.randn(5, 9), torch.randn(5), torch.randn(9), torch.rand(9)
        std[0] = 1e-3  # below batch norm's epsilon
        head.assign(weight, bias, mean, std)
        own = torch.cat([cells[:, columns] for columns in heads.columns(output)], dim=1)
        literal = (own - mean) / std @ weight.T + bias
        torch.testing.assert_close(
            heads(maps)[output][0].flatten(1).T, literal, rtol=1e-3, atol=1e-3
        )


def test_fusion_is_the_weighted_sum_of_probabilities():
    heads, logits = FusedHeads([2], 3, 4), torch.randn(3, 1, 4, 2, 2)
    heads.weights.copy_(torch.tensor([0.7, -0.2, 0.5]))
    literal = torch.einsum("o,obchw->bchw", heads.weights, logits.softmax(dim=2))
    torch.testing.assert_close(heads.fuse(logits), literal)
