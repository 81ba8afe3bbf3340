import json
import os
import subprocess
import sys

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from samples import assert_same_state, tiny_ensemble

from qd4v_core.errors import InputError
from qd4v_core.models.loading import load_ensemble
from qd4v_core.storage.tensor_files import encode_tensors, read_tensors


def header_of(path):
    with safe_open(path, framework="pt") as file:
        return json.loads(file.metadata()["qd4v"])


def test_a_checkpoint_is_versioned_safetensors_that_describes_itself(backbone):
    header = header_of(backbone)
    assert (header["kind"], header["format"]) == ("ensemble", 3)
    assert header["spec"]["architecture"] == "test_resnet"
    loaded, original = load_ensemble(backbone), tiny_ensemble()
    assert loaded.spec == original.spec
    assert_same_state(loaded.state_dict(), original.state_dict())


def test_a_run_stands_for_its_checkpoint(backbone):
    assert load_ensemble(backbone.parent).spec.num_members == 2


KEY = "members.1.classifier.bias"


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda tensors: tensors.pop(KEY), "missing"),
        (lambda tensors: tensors.update(extra=torch.zeros(1)), "unexpected"),
        (lambda tensors: tensors.update({KEY: torch.zeros(7)}), "wrong shape"),
        (lambda tensors: tensors[KEY].fill_(torch.nan), "not finite"),
    ],
)
def test_loading_is_strict(backbone, tmp_path, change, cause):
    tensors, header = read_tensors(backbone, "ensemble")
    change(tensors)
    (tmp_path / "e.safetensors").write_bytes(
        encode_tensors("ensemble", tensors, {"spec": header["spec"]})
    )
    with pytest.raises(InputError, match=cause):
        load_ensemble(tmp_path / "e.safetensors")


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"format": 4}, "Upgrade"),
        ({"kind": "segmenter"}, "kind 'segmenter'"),
        ({"format": None}, "damaged"),
        ({"spec": {"architecture": "resnet18"}}, "damaged"),
    ],
)
def test_a_header_that_does_not_fit_is_refused(backbone, tmp_path, change, cause):
    metadata = {"qd4v": json.dumps({**header_of(backbone), **change})}
    save_file(load_file(backbone), tmp_path / "e.safetensors", metadata)
    with pytest.raises(InputError, match=cause):
        load_ensemble(tmp_path / "e.safetensors")


@given(place=st.floats(0, 1, exclude_max=True), cut=st.booleans(), in_header=st.booleans())
def test_any_cut_or_changed_byte_is_noticed(backbone, tmp_path_factory, place, cut, in_header):
    raw = bytearray(backbone.read_bytes())
    start = raw.index(b"preprocessing")
    position = start + int(place * 150) if in_header else int(place * len(raw))
    raw[position] ^= 1
    path = tmp_path_factory.getbasetemp() / "broken.safetensors"
    path.write_bytes(raw[:position] if cut else raw)
    with pytest.raises(InputError, match=r"broken\.safetensors"):
        load_ensemble(path)


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("resnet18.a1_in1", "Did you mean 'resnet18.a1_in1k'"),
        ("no_such_net", "neither a file nor"),
        ("runs/missing/ensemble.safetensors", "does not exist"),
    ],
)
def test_an_unknown_backbone_is_explained(name, cause):
    with pytest.raises(InputError, match=cause):
        load_ensemble(name)


@pytest.mark.slow
def test_weights_that_cannot_be_fetched_suggest_a_local_file(scenes, tmp_path):
    offline = {**os.environ, "HF_HUB_OFFLINE": "1", "HF_HUB_CACHE": str(tmp_path / "empty")}
    flags = ["--data", scenes, "--backbone", "resnet18.a1_in1k", "--work-dir", tmp_path / "run"]
    command = [sys.executable, "-m", "qd4v_tools.cli", "pretrain", *flags]
    result = subprocess.run(command, env=offline, capture_output=True, text=True)
    assert result.returncode == 2
    assert "pass a local ensemble.safetensors" in result.stderr
