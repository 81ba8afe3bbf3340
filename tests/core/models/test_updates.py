import copy

import pytest
import torch
from torch import nn

from qd4v_core.models.updates import Updates, input_whiteners, size_of


def test_a_whitener_evens_out_the_energy_of_a_layers_inputs():
    net = nn.Sequential(nn.Conv2d(4, 4, 1), nn.Conv2d(4, 4, 1, groups=2), nn.Linear(8, 2))
    inputs = torch.rand(9, 4, 8, 8)
    whiteners = input_whiteners(net, lambda: net(inputs))
    rows = inputs.movedim(1, -1).flatten(0, 2)
    assert {name: len(w) for name, w in whiteners.items()} == {"0.weight": 4, "2.weight": 8}
    assert torch.linalg.cond(rows @ whiteners["0.weight"]) < 0.6 * torch.linalg.cond(rows)


@pytest.mark.parametrize("rank", [0, 2])
def test_steps_start_at_the_weights_and_get_the_gradient_of_their_formula(rank):
    torch.manual_seed(0)
    conv, inputs, whitener = (
        nn.Conv2d(3, 8, 3, bias=False),
        torch.rand(2, 3, 5, 5),
        torch.rand(3, 3),
    )
    start = copy.deepcopy(conv.weight.detach())
    updates = Updates(nn.ModuleList([conv]), {"weight": whitener}, rank, torch.Generator())
    assert torch.equal(conv.weight, start)

    (update,) = updates.updates
    nn.init.normal_(update.step)
    updates.write()
    step = update.step if not rank else torch.einsum("or,ryxi->oyxi", update.mix, update.step)
    literal = start + size_of(start) * torch.einsum("oyxi,ij->ojyx", step, whitener)
    torch.testing.assert_close(conv.weight, literal)
    assert torch.linalg.matrix_rank((literal - start).flatten(1), rtol=1e-4) == (rank or 8)

    with updates.taking_gradients():
        conv(inputs).square().sum().backward()
    loss = nn.functional.conv2d(inputs, literal).square().sum()
    for parameter in updates.parameters():
        expected = torch.autograd.grad(loss, parameter, retain_graph=True)[0]
        torch.testing.assert_close(parameter.grad, expected, atol=1e-3, rtol=1e-4)


def test_the_hooks_give_the_gradients_that_the_whole_weights_would():
    def gradients(hooks):
        torch.manual_seed(0)
        first = nn.Conv2d(3, 256, (3, 2), stride=2, padding=2, dilation=2, bias=False)
        net = nn.Sequential(first, nn.GELU(), nn.Conv2d(256, 8, 3, padding=1), nn.Linear(4, 6))
        inputs = torch.rand(2, 48, 3, 8, 6)
        whiteners = input_whiteners(net, lambda: net(inputs[0]))
        updates = Updates(nn.ModuleList([net]), whiteners, 2, torch.Generator())
        assert len(updates.factored) == 3
        for update in updates.updates:
            nn.init.normal_(update.step, std=0.1)
        updates.write()
        with updates.taking_gradients(hooks):
            for part in inputs:
                net(part).square().mean().backward()
        return [parameter.grad for parameter in updates.parameters()]

    for fast, literal in zip(gradients(True), gradients(False), strict=True):
        assert (fast - literal).norm() < 1e-4 * literal.norm()
