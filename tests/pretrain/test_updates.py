import torch
from samples import assert_same_state, tiny_ensemble
from torch import nn

from qd4v_pretrain.updates import input_whiteners, relative_updates


def test_a_whitener_evens_out_the_energy_of_a_convolutions_inputs():
    net, inputs = (
        nn.Sequential(nn.Conv2d(4, 4, 1), nn.Conv2d(4, 4, 1, groups=2)),
        torch.rand(9, 4, 8, 8),
    )
    whiteners = input_whiteners(net, lambda: net(inputs))
    rows = inputs.movedim(1, -1).flatten(0, 2)
    assert list(whiteners) == ["0"]
    assert torch.linalg.cond(rows @ whiteners["0"]) < 0.6 * torch.linalg.cond(rows)


def test_steps_start_at_the_weights_and_end_folded_into_them():
    stage, inputs = tiny_ensemble().members[0].stage, torch.rand(2, 192, 4, 4)
    with relative_updates(stage, input_whiteners(stage, lambda: stage(inputs))):
        assert not any(step.any() for step in stage.parameters())
    assert_same_state(stage.state_dict(), tiny_ensemble().members[0].stage.state_dict())

    before = stage(inputs)
    with relative_updates(stage, input_whiteners(stage, lambda: stage(inputs))), torch.no_grad():
        for step in stage.parameters():
            step += 0.1
        moved = stage(inputs)
    assert not torch.allclose(moved, before)
    torch.testing.assert_close(stage(inputs), moved)
