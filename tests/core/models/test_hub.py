import os
import socket
import subprocess
import sys

import pytest
from safetensors.torch import save_file
from samples import assert_same_state, random_model

from qd4v_core.errors import InputError
from qd4v_core.models.loading import load_ensemble
from qd4v_core.models.named import from_timm


def put_in_cache(cache, name, model):
    """In the layout of huggingface_hub's guide to its cache."""
    repository, revision = cache / f"models--timm--{name}", "0a" * 20
    (repository / "refs").mkdir(parents=True)
    (repository / "refs" / "main").write_text(revision)
    path = repository / "snapshots" / revision / "model.safetensors"
    path.parent.mkdir(parents=True)
    save_file(model.state_dict(), path)
    return path


@pytest.mark.lengthy
@pytest.mark.parametrize(
    "name", ["test_resnet.r160_in1k", "vit_tiny_patch16_224.augreg_in21k_ft_in1k"]
)
def test_a_cached_backbone_does_not_wait_for_a_silent_hub(tmp_path, name):
    model, out = random_model(name, 1000), tmp_path / "out.safetensors"
    put_in_cache(tmp_path / "hub", name, model)
    with socket.create_server(("127.0.0.1", 0)) as silent:
        own = {k: x for k, x in os.environ.items() if not k.startswith("HF_")}
        own = {k: x for k, x in own.items() if not k.lower().endswith("_proxy")}
        own["HF_ENDPOINT"] = f"http://127.0.0.1:{silent.getsockname()[1]}"
        own.update(HF_HOME=str(tmp_path), HF_HUB_ETAG_TIMEOUT="1")
        command = [sys.executable, "-m", "qd4v_tools.cli", "convert", name, "--out", out]
        subprocess.run(command, env=own, check=True, timeout=120)
        silent.setblocking(False)
        with pytest.raises(BlockingIOError):  # nobody has connected
            silent.accept()
    loaded, expected = load_ensemble(out), from_timm(model)
    assert loaded.spec == expected.spec
    assert_same_state(loaded.state_dict(), expected.state_dict())


def test_damaged_cached_weights_are_named(tmp_path, monkeypatch):
    path = put_in_cache(tmp_path, "test_resnet.r160_in1k", random_model("test_resnet", 1000))
    path.write_bytes(path.read_bytes()[:5000])
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    with pytest.raises(InputError, match=r"Remove .*model\.safetensors"):
        load_ensemble("test_resnet.r160_in1k")
