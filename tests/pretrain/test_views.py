import torch
from samples import tiny_ensemble, write_picture

from qd4v_pretrain.folders import Pictures
from qd4v_pretrain.views import TRANSFORMS, Views


def test_views_depend_on_their_seed_alone_and_every_transform_always_applies(tmp_path):
    pictures = Pictures([write_picture(tmp_path / "a.png", (90, 20))], [3])
    dataset = Views(pictures, tiny_ensemble().spec.preprocessing, 32, min_crop=0.5)
    state = torch.get_rng_state()
    for seed in range(8):
        views, label = dataset[0, seed]
        named = dict(zip(TRANSFORMS, views[1:], strict=True))
        assert (views.shape, label) == ((6, 3, 32, 32), 3)
        assert torch.equal(named["flip"], views[0].flip(-1))
        assert torch.equal(named["grey"][0], named["grey"][2])
        assert not torch.equal(named["jitter"], views[0])
        assert torch.equal(views, dataset[0, seed][0])
        assert not torch.equal(views, dataset[0, seed + 1][0])
    assert torch.equal(state, torch.get_rng_state())
