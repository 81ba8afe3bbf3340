"""Foreign weights in each container that torch.save and pickle have written."""

import argparse
import io
import os
import pickle
import struct
import tarfile
import zipfile
from collections import OrderedDict, defaultdict
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st
from safetensors.torch import save_file
from samples import random_model, zero_inside

from qd4v_core.errors import InputError
from qd4v_core.models.foreign import read_networks
from qd4v_core.models.loading import load_ensemble

IMAGES = torch.randn(2, 3, 64, 64, generator=torch.Generator().manual_seed(0))
LANDMARK = "layer1.0.conv1.weight"


def save_as_tar(saved, path):
    """As torch 0.1 did, whose files torchvision served for years. A tensor is a transposed view,
    one element into a view of its storage.
    """
    tensors = []

    class Pickler(pickle.Pickler):
        def persistent_id(self, value):
            if type(value) is torch.Tensor:
                tensors.append(value.float())
                return str(3 * len(tensors))
            return None

        def reducer_override(self, value):
            if type(value) is OrderedDict:  # as in Python 2
                return OrderedDict, ([list(item) for item in value.items()],)
            if type(value) is torch.nn.Parameter:
                return torch.nn.Parameter, (value.data,)
            return NotImplemented

    def dumps(value):
        return pickle.dumps(value, protocol=2)

    body = io.BytesIO()
    Pickler(body, protocol=2).dump(saved)
    storages, layouts, views = dumps(len(tensors)), dumps(len(tensors)), []
    for index, tensor in enumerate(tensors, 1):
        key, axes = 3 * index, tensor.ndim
        turned = tensor.permute(tuple(reversed(range(axes)))).contiguous()
        storages += dumps((key + 1, "cpu", torch.FloatStorage))
        storages += struct.pack("<q3f", tensor.numel() + 3, 7, 7, 7) + turned.numpy().tobytes()
        views.append((key + 2, key + 1, 2, tensor.numel() + 1))
        layouts += dumps((key, key + 2, torch.FloatTensor))
        layouts += struct.pack(f"<{2 * axes + 2}q", axes, *tensor.shape, *turned.stride()[::-1], 1)
    members = {"sys_info": dumps({"protocol_version": 1000}), "pickle": body.getvalue()}
    members |= {"tensors": layouts, "storages": storages + dumps(views)}
    with tarfile.open(path, "w", format=tarfile.PAX_FORMAT) as archive:
        for name, content in members.items():
            entry = tarfile.TarInfo(name)
            entry.size = len(content)
            archive.addfile(entry, io.BytesIO(content))


def as_arrays(saved):
    if isinstance(saved, dict):
        return {key: as_arrays(value) for key, value in saved.items()}
    return saved.detach().numpy() if isinstance(saved, torch.Tensor) else saved


WRITERS = {
    "zip": torch.save,
    "zip, protocol 4": lambda x, path: torch.save(x, path, pickle_protocol=4),
    "stream": lambda x, path: torch.save(x, path, _use_new_zipfile_serialization=False),
    "tar": save_as_tar,
    "pickled tensors": lambda x, path: path.write_bytes(pickle.dumps(x)),
    **{
        f"arrays, protocol {n}": lambda x, path, n=n: path.write_bytes(
            pickle.dumps(as_arrays(x), n)
        )
        for n in (2, 5)
    },
}
each_container = pytest.mark.parametrize("write", WRITERS.values(), ids=WRITERS)


@pytest.mark.filterwarnings("ignore")
def test_torch_itself_reads_the_tar_archive_that_these_tests_write(tmp_path):
    tensor = torch.randn(2, 3, 4)
    save_as_tar(OrderedDict(a=tensor), tmp_path / "w.pth")
    assert torch.equal(torch.load(tmp_path / "w.pth", weights_only=False)["a"], tensor)


@pytest.mark.lengthy
@each_container
def test_each_container_gives_the_network_whatever_data_lies_beside_it(write, tmp_path):
    model = random_model()
    state = OrderedDict(model.state_dict(), **dict(model.named_parameters()))
    state = OrderedDict(item for item in state.items() if "num_batches" not in item[0])
    beside = {"args": argparse.Namespace(out=Path("runs")), "best": np.float32(0.5)}
    beside |= {"losses": defaultdict(list, a=[1.0]), "names": np.array(["a"]), "seen": {1}}
    write({"model": state, **beside}, tmp_path / "w.pth")
    found = load_ensemble(tmp_path / "w.pth").classify(IMAGES)[0]
    assert torch.equal(found, model(IMAGES))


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
    write({LANDMARK: tensor, "flags": argparse.Namespace()}, path)
    assert torch.equal(read_networks(path)[0].branches[0][LANDMARK].to(dtype), tensor)


class Calls:
    def __init__(self, function, *arguments):
        self.call = function, arguments

    def __reduce__(self):
        return self.call


@each_container
def test_a_pickle_that_would_run_code_is_refused_in_any_container(write, tmp_path):
    sign = tmp_path / "ran"
    for extra in (Calls(os.mkdir, str(sign)), Calls(sign.touch), Calls(torch.save, 1, str(sign))):
        write({LANDMARK: torch.ones(2), "extra": extra}, tmp_path / "w.pth")
        with pytest.raises(InputError, match="could run code"):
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
    if write is save_as_tar:  # its transposed views would scatter the hole
        at = 0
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
