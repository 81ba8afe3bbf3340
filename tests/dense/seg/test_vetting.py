"""Someone else's run cannot execute code."""

import pickle

import pytest
import torch
from mmseg.models.decode_heads import FCNHead
from mmseg.registry import MODELS
from seg_samples import SMALL_CROPS

import qd4v
from qd4v_core.errors import InputError
from qd4v_core.storage.tensor_files import encode_tensors, read_tensors
from qd4v_dense.pixels.task.store import load_segmenter
from qd4v_dense.pixels.task.vetting import vet


class Touch:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return self.path.touch, ()


@pytest.mark.parametrize(
    "route",
    [
        "model.decode_head",
        "model.decode_head.loss_decode",
        "model.data_preprocessor",
        "test_dataloader.dataset.pipeline.0",
        "test_dataloader.collate_fn",
        "test_evaluator",
    ],
)
@pytest.mark.parametrize("how", ["call", "pickle"])
def test_a_stored_config_calls_nothing_and_loads_no_file(
    own_run, scenes, tmp_path, refused, route, how
):
    sign, weights = tmp_path / "ran", tmp_path / "weights.pkl"
    weights.write_bytes(pickle.dumps(Touch(sign)))
    parts = {
        "call": {"type": "os.mkdir", "path": str(sign)},
        "pickle": {"type": "CrossEntropyLoss", "class_weight": str(weights)},
    }
    tensors, header = read_tensors(own_run / "model.safetensors", "segmenter")
    *parents, last = (int(key) if key.isdigit() else key for key in route.split("."))
    node = header["config"]
    for key in parents:
        node = node[key]
    node[last] = parts[how]
    (own_run / "model.safetensors").write_bytes(encode_tensors("segmenter", tensors, header))
    for words in (["evaluate"], ["predict", scenes, "--out"], ["export", "--out"]):
        words = [words[0], own_run, *words[1:], *[tmp_path / "a.onnx"][: len(words) - 1]]
        assert "model.safetensors" in refused(*words)
    assert not sign.exists()


def test_a_runs_other_files_are_not_executed(own_run, scenes, backbone, tmp_path, refused):
    sign = tmp_path / "ran"
    (own_run / "config.py").write_text(f"open({str(sign)!r}, 'w')")
    (own_run / "checkpoints").mkdir()
    (own_run / "checkpoints" / "last_checkpoint").write_text("iter_1.pth")
    torch.save({"qd4v": Touch(sign)}, own_run / "checkpoints" / "iter_1.pth")
    flags = ["--data", scenes, "--backbone", backbone, "--work-dir", own_run, "--resume"]
    assert "could run code" in refused("train-seg", "folder_qd_sgd.py", *flags)
    assert not sign.exists()


@pytest.mark.parametrize(
    ("setting", "allowed"),
    [
        ({"drop_path_rate": [0.1, 0.2], "use_checkpoint": True, "num_paths": 2}, True),
        ({"drop_path": {"mode": "row"}, "profile": "fast", "_scope_": "mmseg"}, True),
        ({"weight_path": "weights"}, False),
        ({"weight_files": [["weights"]]}, False),
        ({"drop_path_rate": "rates.pkl"}, False),
        ({"backend_args": {"backend": "http"}}, False),
        ({"pretrained": True}, False),
        ({"_scope_": "os"}, False),
    ],
)
def test_only_text_can_name_a_file(seg_run, setting, allowed):
    config = load_segmenter(seg_run).cfg
    config["model"]["decode_head"] |= setting
    if allowed:
        assert vet(config, "here") is None
    else:
        with pytest.raises(InputError, match="could name a file"):
            vet(config, "here")


def test_a_head_with_stochastic_depth_trains_and_is_scored_again(scenes, backbone, tmp_path):
    @MODELS.register_module(force=True)
    class DeepHead(FCNHead):
        def __init__(self, drop_path_rate=0.0, **others):
            super().__init__(**others)

    head = {"_delete_": True, "type": "DeepHead", "channels": 4, "drop_path_rate": 0.1}
    options = {**SMALL_CROPS, "train_cfg.max_iters": 1, "model.decode_head": head}
    options |= {"model.decode_head.in_channels": 96, "model.backbone.branches": "baseline"}
    flags = {"data": scenes, "backbone": backbone, "work_dir": tmp_path, "cfg_options": options}
    trained = qd4v.train_seg("folder_qd_sgd.py", **flags)
    assert qd4v.evaluate(tmp_path)["fused"] == pytest.approx(trained["fused"])
