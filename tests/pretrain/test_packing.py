import pytest
import torch
from samples import random_model

from qd4v_pretrain.folding import folded_copy
from qd4v_pretrain.packing import pack_convolutions


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="torch has no oneDNN")
@pytest.mark.parametrize("name", ["resnet18", "seresnext26t_32x4d"])
@torch.no_grad()
def test_a_packed_network_agrees_with_its_original_at_every_size(name):
    model = random_model(name, output_stride=16)
    packed = pack_convolutions(folded_copy(model))
    assert not any(isinstance(layer, torch.nn.Conv2d) for layer in packed.modules())
    for shape in [(1, 3, 64, 48), (2, 3, 33, 90), (1, 3, 1, 1)]:
        pictures = torch.randn(shape)
        torch.testing.assert_close(packed(pictures), model(pictures), atol=1e-4, rtol=1e-4)
