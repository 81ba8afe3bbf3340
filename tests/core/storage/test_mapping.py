"""Windows can neither replace nor remove a file that is mapped into memory."""

from pathlib import Path

import pytest
import torch

from qd4v_core.fitting.optimisers import load_optimiser, optimiser_tensors
from qd4v_core.storage.tensor_files import encode_tensors, read_tensors

MAPS = Path("/proc/self/maps")


@pytest.mark.skipif(not MAPS.exists(), reason="only Linux lists what is mapped")
def test_a_state_that_was_resumed_from_is_not_mapped(tmp_path):
    weight = torch.nn.Parameter(torch.ones(3))
    optimiser, path = torch.optim.AdamW([weight]), tmp_path / "state.safetensors"
    weight.sum().backward()
    optimiser.step()
    path.write_bytes(
        encode_tensors("fine-tuning state", {**optimiser_tensors(optimiser), "w": weight}, {})
    )

    tensors, _ = read_tensors(path, "fine-tuning state")
    load_optimiser(optimiser, tensors)
    assert str(path) not in MAPS.read_text()
    assert optimiser.state[weight]["step"] == 1
    assert torch.equal(tensors["w"], weight)
