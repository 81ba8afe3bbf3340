"""Detectron2's ``.pkl`` files, with the names that its own ResNet has."""

import pickle

import numpy as np
import pytest
import torch
from detectron2.config import get_cfg
from detectron2.modeling import build_backbone

from qd4v_core.models.loading import load_ensemble
from qd4v_tools.convert import convert


@pytest.fixture(scope="module")
def stock():
    cfg = get_cfg()
    cfg.merge_from_list(["MODEL.RESNETS.STRIDE_IN_1X1", False])
    cfg.MODEL.RESNETS.OUT_FEATURES = ["res5"]
    torch.manual_seed(0)
    resnet = build_backbone(cfg).eval()
    for name, tensor in resnet.state_dict().items():
        if ".norm." in name:
            tensor.uniform_(*((0.3, 0.6) if name.endswith(("weight", "var")) else (-0.1, 0.1)))
    return resnet


def write_pkl(path, resnet, prefix, **more):
    arrays = {prefix + name: tensor.numpy() for name, tensor in resnet.state_dict().items()}
    path.write_bytes(pickle.dumps({"model": arrays, **more}))
    return path


def assert_computes_as(ensemble, resnet):
    images = torch.randn(1, 3, 64, 64)
    expected = resnet(images)["res5"]
    assert (ensemble(images)[1][0] - expected).norm() < 1e-4 * expected.norm()


def test_a_backbone_that_was_converted_from_torchvision_is_read(stock, tmp_path):
    about = {"__author__": "torchvision", "matching_heuristics": True}
    assert_computes_as(load_ensemble(write_pkl(tmp_path / "r50.pkl", stock, "", **about)), stock)


def test_a_whole_detector_is_read_only_once_the_user_vouches_for_its_style(
    stock, tmp_path, refused
):
    about = {"__author__": "Detectron2 Model Zoo"}
    path = write_pkl(tmp_path / "model_final.pkl", stock, "backbone.bottom_up.", **about)
    out = tmp_path / "e.safetensors"
    assert "STRIDE_IN_1X1: False" in refused("convert", path, "--out", out)
    assert_computes_as(load_ensemble(convert(path, out=out, architecture="resnet50")), stock)


@pytest.mark.parametrize("wrap", [dict, lambda blobs: {"blobs": blobs}])
def test_caffe2s_weights_are_refused_as_such(wrap, voc, backbone, tmp_path, refused):
    names = ("conv1_w", "res_conv1_bn_s", "res2_0_branch1_w", "res2_0_branch2a_w")
    path = tmp_path / "R-50.pkl"
    path.write_bytes(pickle.dumps(wrap(dict.fromkeys(names, np.ones(4, np.float32))), 2))
    command = ["train-det", "--data", voc, "--work-dir", tmp_path / "run", "--backbone"]
    assert "Caffe-style" in refused(*command, path)
    message = refused(*command, backbone, "MODEL.WEIGHTS", path)
    assert "not written by train-det" in message
    assert "damaged" not in message
