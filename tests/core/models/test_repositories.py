"""Models as timm and transformers save them, in a folder or on a Hub that the test serves."""

import hashlib
import json
import shutil
import socket
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
import timm
import torch
import transformers
from families import FAMILIES
from huggingface_hub import constants
from safetensors.torch import load_file, save_file
from samples import random_model
from timm.models import save_for_hf

from qd4v_core.errors import InputError
from qd4v_core.models import hub
from qd4v_core.models.licences import bars_commercial_use, say_licences
from qd4v_core.models.loading import load_ensemble, load_extractor, save_ensemble

CLOSE = {"atol": 2e-4, "rtol": 1e-3}
DINOV2 = {"hidden_size": 32, "num_hidden_layers": 4, "num_attention_heads": 2, "image_size": 70}


def shaken(model):
    torch.manual_seed(0)
    with torch.no_grad():
        for weight in model.parameters():
            weight += 0.1 * torch.randn_like(weight)
    return model.eval()


def maps_of(source, images):
    extractor = load_extractor(source)
    return extractor(images, given=extractor.normalisation)[0]


@torch.no_grad()
def dinov2_maps(model, images):
    """The blocks that end each quarter, through the final norm."""
    states = model(images, output_hidden_states=True).hidden_states[1:]
    grid = [side // model.config.patch_size for side in images.shape[2:]]
    ends = states[len(states) // 4 - 1 :: len(states) // 4]
    tokens = (model.layernorm(x)[:, -grid[0] * grid[1] :] for x in ends)
    return [x.unflatten(1, grid).permute(0, 3, 1, 2) for x in tokens]


@torch.no_grad()
def sam2_maps(model, images):
    found = model.vision_encoder.backbone(images).intermediate_hidden_states
    return [x.permute(0, 3, 1, 2) for x in found]


@pytest.mark.parametrize("kind", ["plain", "registers", "gated", "fine-tuned"])
@pytest.mark.parametrize("size", [(70, 70), (42, 112)])
def test_dinov2_gives_the_maps_of_transformers(tmp_path, kind, size):
    if kind == "registers":
        config = transformers.Dinov2WithRegistersConfig(**DINOV2, patch_size=14)
    else:
        wider = {"hidden_size": 48, "use_swiglu_ffn": True} if kind == "gated" else {}
        config = transformers.Dinov2Config(**{**DINOV2, **wider})
    auto = transformers.AutoModel
    if kind == "fine-tuned":
        auto = transformers.AutoModelForImageClassification
    model, images = shaken(auto.from_config(config)), torch.randn(2, 3, *size)
    model.save_pretrained(tmp_path / "model")
    expected = dinov2_maps(model.base_model, images)
    save_ensemble(load_ensemble(tmp_path / "model"), tmp_path / "kept.safetensors")
    for source in ("model", "model/model.safetensors", "kept.safetensors"):
        torch.testing.assert_close(maps_of(tmp_path / source, images), expected, **CLOSE)


@pytest.mark.lengthy
@pytest.mark.parametrize(
    ("name", "theirs", "sizes"),
    [
        ("facebook/dinov2-small", dinov2_maps, [(224, 224), (364, 490)]),
        ("facebook/sam2.1-hiera-tiny", sam2_maps, [(256, 384), (1024, 1024)]),
    ],
)
def test_the_real_models_give_the_maps_of_transformers(name, theirs, sizes):
    try:
        extractor = load_extractor(name)
    except InputError as error:
        if "could not be downloaded" not in str(error) and "status 403" not in str(error):
            raise
        pytest.skip(str(error))
    assert extractor.licences == {name: "apache-2.0"}
    folder = hub.cached(name, hub.CONFIG).parent
    kind = transformers.Sam2Model if "sam2" in name else transformers.Dinov2Model
    model = kind.from_pretrained(folder).eval()
    for size in sizes:
        images = torch.nn.functional.interpolate(torch.randn(1, 3, 20, 20), size, mode="bilinear")
        found = extractor(images, given=extractor.normalisation)[0]
        for ours, expected in zip(found, theirs(model, images), strict=True):
            assert (ours - expected).norm() < 1e-4 * expected.norm()


class Hub(BaseHTTPRequestHandler):
    """Serves the folders OWNER/MODEL, with the headers that huggingface_hub's errors document."""

    def do_HEAD(self):
        owner, model, _, _, file = self.path.strip("/").split("/", 4)
        self.server.asked.append(file)
        path = self.server.root / owner / model / file
        status, code, content = 200, None, b""
        if owner == "gated":
            status, code = 401, "GatedRepo"
        elif not path.parent.is_dir():
            status, code = 404, "RepoNotFound"
        elif not path.is_file():
            status, code = 404, "EntryNotFound"
        else:
            content = path.read_bytes()
        self.send_response(status)
        if code:
            self.send_header("X-Error-Code", code)
        self.send_header("X-Repo-Commit", "0a" * 20)
        self.send_header("ETag", f'"{hashlib.sha256(content).hexdigest()}"')
        self.send_header("Content-Length", str(len(content)))
        self.end_headers()
        return content

    def do_GET(self):
        self.wfile.write(self.do_HEAD())

    def log_message(self, *_):
        pass


def use_hub(patch, port, folder):
    address = f"http://127.0.0.1:{port}"
    patch.setenv("NO_PROXY", "127.0.0.1")
    patch.setattr(constants, "ENDPOINT", address)
    template = address + "/{repo_id}/resolve/{revision}/{filename}"
    patch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
    patch.setattr(constants, "HF_HUB_CACHE", str(folder / "cache"))
    patch.setattr(constants, "HF_HUB_OFFLINE", False)
    patch.chdir(folder)


@pytest.fixture
def served(tmp_path, monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.root, server.asked = tmp_path / "hub", []
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        use_hub(monkeypatch, server.server_port, tmp_path)
        yield server
        server.shutdown()


def publish(served, name, model, **arguments):
    save_for_hf(model, served.root / name, safe_serialization=True, model_args=arguments or None)
    return served.root / name


@pytest.mark.parametrize("name", ["hf-hub:lab/tuned", "lab/tuned"])
def test_a_timm_model_of_the_hub_keeps_its_arguments_and_is_fetched_once(served, name):
    architecture, arguments = FAMILIES["EVA"]
    model = shaken(random_model(architecture, 5, **arguments))
    model.pretrained_cfg = {**model.pretrained_cfg, "mean": (0.1, 0.2, 0.3), "license": None}
    folder = publish(served, "lab/tuned", model, **arguments)
    (folder / "README.md").write_text("---\nlicense: cc-by-nc-nd-4.0\n---\n# A model\n")
    images = torch.randn(1, 3, 48, 48)
    expected = model.forward_intermediates(images, [1, 3, 5, 7], norm=True)[1]
    torch.testing.assert_close(maps_of(name, images), expected, **CLOSE)
    served.asked.clear()
    extractor = load_extractor(name)
    assert not served.asked
    assert extractor.normalisation.mean == (0.1, 0.2, 0.3)
    assert extractor.licences == {"lab/tuned": "cc-by-nc-nd-4.0"}
    torch.testing.assert_close(maps_of(folder / "model.safetensors", images), expected, **CLOSE)


@pytest.mark.parametrize("prefix", ["", "timm/", "hf-hub:timm/"])
def test_timms_own_weights_have_one_name_however_it_is_written(served, prefix):
    name, model = "test_resnet.r160_in1k", random_model("test_resnet", 1000)
    publish(served, f"timm/{name}", model)
    ensemble, images = load_ensemble(prefix + name), torch.randn(1, 3, 64, 64)
    assert ensemble.spec.origin == name
    assert torch.equal(ensemble.classify(images)[0], model(images))


def test_a_split_family_from_the_hub_can_be_branched(served):
    model = random_model("test_vit", 3, depth=4)
    publish(served, "lab/vit", model, depth=4)
    ensemble, images = load_ensemble("lab/vit"), torch.randn(1, 3, 160, 160)
    ensemble.branch(2)
    torch.testing.assert_close(ensemble.classify(images)[0], model(images), **CLOSE)


def change_config(folder, **changes):
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps({**config, **changes}))


def drop_a_tensor(folder):
    tensors = load_file(folder / "model.safetensors")
    del tensors["conv_head.weight"]
    save_file(tensors, folder / "model.safetensors")


BROKEN = {
    "no config.json of timm or transformers": lambda x: (x / "config.json").unlink(),
    "is not JSON": lambda x: (x / "config.json").write_text("{"),
    "has no model.safetensors": lambda x: (x / "model.safetensors").unlink(),
    "no architecture 'later_net'": lambda x: change_config(x, architecture="later_net"),
    "no model that timm can build": lambda x: change_config(x, model_args={"colour": 1}),
    "include checkpoint_path": lambda x: change_config(x, model_args={"checkpoint_path": "x"}),
    "reads 13 channels": lambda x: change_config(x, pretrained_cfg={"input_size": [13, 64, 64]}),
    "of the type 'bert'": lambda x: (x / "config.json").write_text('{"model_type": "bert"}'),
    "conv_head.weight": drop_a_tensor,
    "no such model": shutil.rmtree,
}


@pytest.mark.parametrize("cause", BROKEN)
def test_a_model_that_cannot_be_used_gets_its_cause(served, cause):
    BROKEN[cause](publish(served, "lab/net", random_model("test_efficientnet")))
    with pytest.raises(InputError, match=cause):
        load_ensemble("lab/net")
    needs_weights = cause in ("has no model.safetensors", "conv_head.weight")
    assert ("model.safetensors" in served.asked) == needs_weights


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("gated/net", "accept their terms"),
        ("lab/missing", "no such model"),
        ("test_resnet.r160_in1k", "no such model"),
        ("hf-hub:net", "not the name of a model"),
        ("resnet18.a9_in1k", "For this architecture it has"),
        ("timm/resnet18.a9_in1k", "For this architecture it has"),
        ("hieradet_small", "no pre-trained weights"),
        ("swin_tinny_patch4_window7_224", "Did you mean 'swin_tiny_patch4_window7_224"),
        ("hub/typo", "hub/typo does not exist"),
    ],
)
def test_a_name_that_cannot_be_loaded_gets_one_message_before_work(
    served, scenes, refused, tmp_path, name, cause
):
    served.root.mkdir()
    assert cause in refused("train-seg", "--data", scenes, "--backbone", name, "--work-dir", "run")
    assert not (tmp_path / "run").exists()
    if name == "hub/typo":
        assert not served.asked  # a path is nobody else's business


@pytest.mark.slow  # the client tries again several times
def test_a_hub_that_cannot_be_reached_is_not_taken_for_a_wrong_name(tmp_path, monkeypatch):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        use_hub(monkeypatch, closed.getsockname()[1], tmp_path)
        with pytest.raises(InputError, match="Connect to the network"):
            load_ensemble("lab/net")


def test_each_licence_that_timm_names_is_told_apart(caplog):
    named = {timm.get_pretrained_cfg(x).license for x in timm.list_pretrained()}
    barred = {"cc-by-nc-4.0", "fair-noncommercial-research-license", "apple-amlr", "seer-license"}
    assert set(filter(bars_commercial_use, named)) == barred
    say_licences({"a": "mit", "b": None, "c": "dinov3-license", "d": "mit and cc-by-nc-sa-4.0"})
    said = [(record.levelname, record.getMessage().split()[3]) for record in caplog.records]
    assert said == [("INFO", "c"), ("WARNING", "d")]
