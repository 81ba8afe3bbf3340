"""Foreign weights in each container that torch.save and pickle have written."""

import argparse
import io
import os
import pickle
import tarfile
import zipfile
from collections import OrderedDict, defaultdict
from datetime import datetime, timezone
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st
from omegaconf import OmegaConf
from safetensors.torch import save_file
from samples import random_model, zero_inside

from qd4v_core.errors import InputError
from qd4v_core.models.foreign import read_networks
from qd4v_core.models.loading import load_ensemble

IMAGES = torch.randn(2, 3, 64, 64, generator=torch.Generator().manual_seed(0))
LANDMARK = "layer1.0.conv1.weight"


def save_as_tar(saved, path):
    """With the member that torch reads first in an archive of torch 0.1."""
    content = pickle.dumps(saved, protocol=2)
    entry = tarfile.TarInfo("storages")
    entry.size = len(content)
    with tarfile.open(path, "w", format=tarfile.PAX_FORMAT) as archive:
        archive.addfile(entry, io.BytesIO(content))


def as_arrays(saved):
    if isinstance(saved, dict):
        return {key: as_arrays(value) for key, value in saved.items()}
    return saved.detach().numpy() if isinstance(saved, torch.Tensor) else saved


WRITERS = {
    "zip": torch.save,
    "stream": lambda x, path: torch.save(x, path, _use_new_zipfile_serialization=False),
    **{
        f"arrays, protocol {n}": lambda x, path, n=n: path.write_bytes(
            pickle.dumps(as_arrays(x), n)
        )
        for n in (2, 5)
    },
}
UNSUPPORTED = {
    "stream, protocol 4": lambda x, path: torch.save(
        x, path, pickle_protocol=4, _use_new_zipfile_serialization=False
    ),
    "tar": save_as_tar,
    "pickled tensors": lambda x, path: path.write_bytes(pickle.dumps(x)),
}
each_container = pytest.mark.parametrize("write", WRITERS.values(), ids=WRITERS)
HAS_SAFE_GLOBALS = torch.__version__ >= "2.6"
if HAS_SAFE_GLOBALS:
    UNSUPPORTED["zip, protocol 4"] = lambda x, path: torch.save(x, path, pickle_protocol=4)


@pytest.mark.parametrize("name", WRITERS)
def test_each_container_gives_the_network_whatever_data_lies_beside_it(name, tmp_path):
    model = random_model()
    state = OrderedDict(model.state_dict(), **dict(model.named_parameters()))
    state = OrderedDict(item for item in state.items() if "num_batches" not in item[0])
    beside = {"args": argparse.Namespace(out=Path("runs")), "best": np.float32(0.5)}
    beside |= {"losses": defaultdict(list, a=[1.0]), "names": np.array(["a"]), "seen": {1}}
    beside |= {"began": datetime.now(timezone.utc), "empty": np.zeros(0)}
    if not name.startswith("arrays"):
        beside["hyper_parameters"] = OmegaConf.create({"lr": 0.1, "crops": [224, 96]})
    WRITERS[name]({"model": state, **beside}, tmp_path / "w.pth")
    found = load_ensemble(tmp_path / "w.pth").classify(IMAGES)[0]
    assert torch.equal(found, model(IMAGES))


@pytest.mark.parametrize("write", UNSUPPORTED.values(), ids=UNSUPPORTED)
def test_a_container_that_cannot_be_read_safely_gets_the_remedy(write, tmp_path):
    write({LANDMARK: torch.ones(2)}, tmp_path / "w.pth")
    with pytest.raises(InputError, match="save its state dict alone"):
        load_ensemble(tmp_path / "w.pth")


@pytest.mark.skipif(not HAS_SAFE_GLOBALS, reason="there is no list of safe globals")
def test_reading_leaves_torchs_safe_globals_as_they_were(tmp_path):
    before = set(torch.serialization.get_safe_globals())
    torch.save({LANDMARK: torch.ones(2), "flags": argparse.Namespace()}, tmp_path / "w.pth")
    read_networks(tmp_path / "w.pth")
    assert set(torch.serialization.get_safe_globals()) == before


@each_container
@given(
    shape=st.lists(st.integers(0, 4), max_size=4),
    dtype=st.sampled_from([torch.float16, torch.float32, torch.float64]),
    turned=st.booleans(),
)
@example(shape=[1, 2, 3, 2], dtype=torch.float32, turned=True)  # by neither rows nor columns
def test_a_tensor_of_any_shape_type_and_layout_comes_back(
    write, tmp_path_factory, shape, dtype, turned
):
    tensor = torch.arange(np.prod(shape, dtype=int) + 2).to(dtype)[2:].view(shape)
    tensor = tensor.transpose(0, -1) if turned else tensor
    path = tmp_path_factory.getbasetemp() / "tensor.pth"
    write({LANDMARK: tensor}, path)
    assert torch.equal(read_networks(path)[0].branches[0][LANDMARK].to(dtype), tensor)


class Calls:
    def __init__(self, function, *arguments):
        self.call = function, arguments

    def __reduce__(self):
        return self.call


@pytest.mark.parametrize("name", [*WRITERS, *UNSUPPORTED])
def test_a_pickle_that_would_run_code_is_refused_in_any_container(name, tmp_path):
    sign, write = tmp_path / "ran", (WRITERS | UNSUPPORTED)[name]
    cause = "pickle_protocol" if "protocol 4" in name else "could run code"
    for extra in (Calls(os.mkdir, str(sign)), Calls(sign.touch), Calls(torch.save, 1, str(sign))):
        write({LANDMARK: torch.ones(2), "extra": extra}, tmp_path / "w.pth")
        with pytest.raises(InputError, match=cause):
            load_ensemble(tmp_path / "w.pth")
    assert not sign.exists()


@each_container
@pytest.mark.parametrize("kept", [0.1, 0.5, 0.9])
def test_a_cut_off_file_is_refused(write, kept, tmp_path):
    path = tmp_path / "w.pth"
    write(random_model().state_dict(), path)
    os.truncate(path, int(kept * path.stat().st_size))
    with pytest.raises(InputError, match="cut off"):
        load_ensemble(path)


@pytest.mark.parametrize("write", [*WRITERS.values(), save_file], ids=[*WRITERS, "safetensors"])
@pytest.mark.parametrize("at", [0, 0.4, 0.7])
def test_a_file_with_a_zeroed_stretch_is_refused_as_damaged(write, at, tmp_path):
    write({LANDMARK: torch.randn(128, 128, 3, 3)}, tmp_path / "w.pth")
    zero_inside(tmp_path / "w.pth", at)
    with pytest.raises(InputError, match="damaged"):
        read_networks(tmp_path / "w.pth")


def test_pruned_weights_are_not_taken_for_damaged_ones(tmp_path):
    filters, scattered = torch.randn(2, 128, 128, 3, 3)
    filters[20:90] = 0
    scattered[scattered.abs() < 2] = 0
    for tensor in (filters, scattered, torch.zeros_like(filters)):
        WRITERS["stream"]({LANDMARK: tensor}, tmp_path / "w.pth")
        assert torch.equal(read_networks(tmp_path / "w.pth")[0].branches[0][LANDMARK], tensor)


@pytest.mark.skipif(torch.__version__ < "2.6", reason="earlier, torch always wrote checksums")
def test_an_archive_that_was_written_without_checksums_is_read(tmp_path):
    torch.serialization.set_crc32_options(False)
    try:
        torch.save({LANDMARK: torch.ones(9)}, tmp_path / "w.pth")
    finally:
        torch.serialization.set_crc32_options(True)
    assert read_networks(tmp_path / "w.pth")[0].branches[0][LANDMARK].sum() == 9


@pytest.mark.filterwarnings("ignore")
def test_a_whole_file_that_holds_no_state_dict_is_not_called_damaged(tmp_path):
    torch.jit.trace(torch.nn.ReLU(), torch.ones(1)).save(str(tmp_path / "script.pt"))
    torch.save(random_model(), tmp_path / "model.pt")
    with zipfile.ZipFile(tmp_path / "download.zip", "w") as archive:
        archive.writestr("weights/w.pth", "")
    (tmp_path / "lfs.pth").write_text("version https://git-lfs.github.com/spec/v1\nsize 9\n")
    for name, cause in [
        ("script.pt", "TorchScript"),
        ("model.pt", "asks for timm.models.resnet.ResNet"),
        ("download.zip", "unpack it"),
        ("lfs.pth", "git lfs pull"),
    ]:
        with pytest.raises(InputError, match=cause):
            load_ensemble(tmp_path / name)
