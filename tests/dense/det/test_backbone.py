from pathlib import Path

import detectron2
import pytest
import torch
from detectron2.config import LazyCall, LazyConfig, get_cfg, instantiate
from detectron2.modeling import build_model
from detectron2.structures import BitMasks, Boxes, Instances
from detectron2.utils.events import EventStorage
from samples import DEVICES, assert_same_state, tiny_ensemble
from torch.nn import functional as F

from qd4v_core.errors import InputError
from qd4v_core.models.loading import load_ensemble, load_extractor, save_ensemble
from qd4v_dense.det import QDBackbone, add_qd4v_config

ZOO = Path(detectron2.__file__).parent / "model_zoo" / "configs"
CAFFE = {"pixel_mean": [103.5, 116.3, 123.7], "pixel_std": [1.0, 2.0, 3.0], "input_format": "BGR"}


def as_caffe(images):
    mean, std = (torch.tensor(CAFFE[key]).view(3, 1, 1) for key in ("pixel_mean", "pixel_std"))
    return (255 * images.flip(1) - mean) / std


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", ["test_resnet", "test_convnext"])
@pytest.mark.parametrize(("stage", "freeze_at"), [(4, 5), (4, 4), (4, 0), (3, 2), (2, 3)])
def test_maps_and_gradients_are_the_ensembles(tmp_path, name, stage, freeze_at, device):
    ensemble = tiny_ensemble(0, name)
    ensemble.branch(2, stage)
    for weight in ensemble.members.parameters():
        weight.data += 0.02 * torch.randn_like(weight)
    save_ensemble(ensemble, path := tmp_path / "ensemble.safetensors")
    backbone = QDBackbone(path, freeze_at=freeze_at, **CAFFE).train().to(device)
    images, tolerance = torch.rand(2, 3, 64, 96), 1e-3 if device == "cpu" else 0.05
    maps = backbone(as_caffe(images).to(device))
    shapes = {
        k: (2, s.channels, 64 // s.stride, 96 // s.stride)
        for k, s in backbone.output_shape().items()
    }
    assert {key: x.shape for key, x in maps.items()} == shapes

    shared, last = ensemble.requires_grad_()(ensemble.normalise(images))
    ours = [maps["res2"], *(maps[f"res5_{i}"] for i in range(3))]
    close = {"atol": tolerance, "rtol": tolerance, "check_device": False}
    torch.testing.assert_close(ours, [shared[0], *last], **close)
    if freeze_at == 5:
        assert not any(x.requires_grad for x in (*ours, *backbone.parameters()))
        return
    for results in (ours[1:], last):
        sum(x.mean() for x in results).backward()
    parts = [(backbone.trunk, ensemble.trunk, 3), (backbone.branches[1], ensemble.members[1], 1)]
    for mine, theirs, outputs in parts:
        for a, b in zip(mine.parameters(), theirs.parameters(), strict=False):
            if a.requires_grad:
                torch.testing.assert_close(a.grad * outputs, b.grad, **close)


def stock(config, name, backbone, *options):
    cfg = get_cfg()
    add_qd4v_config(cfg)
    cfg.merge_from_file(str(ZOO / config))
    keys = ["MODEL.BACKBONE.NAME", name, "QD4V.BACKBONE", str(backbone), "QD4V.BRANCHES", "member1"]
    small = ["MODEL.ROI_HEADS.BATCH_SIZE_PER_IMAGE", 4, "MODEL.RPN.POST_NMS_TOPK_TEST", 4]
    cfg.merge_from_list([*keys, "MODEL.WEIGHTS", "", "MODEL.DEVICE", "cpu", *small, *options])
    return build_model(cfg)


def one_input():
    masks = BitMasks(torch.ones(1, 64, 64, dtype=torch.bool))
    fields = {"gt_boxes": Boxes(torch.tensor([[9.0, 9, 50, 50]])), "gt_classes": torch.tensor([0])}
    instances = Instances((64, 64), gt_masks=masks, **fields)
    return [{"image": torch.randint(256, (3, 64, 64)), "instances": instances}]


def assert_trains(model, backbone):
    inputs = one_input()
    with EventStorage():
        sum(model.train()(inputs).values()).backward()
    (ours,) = (module for module in model.modules() if isinstance(module, QDBackbone))
    expected = load_ensemble(backbone).members[1].stages.state_dict()
    assert_same_state(ours.branches[0].state_dict(), expected)
    assert all(x.grad is not None for x in model.parameters() if x.requires_grad)
    assert any(x.requires_grad for x in ours.parameters())
    assert model.eval()(inputs)[0]["instances"].has("pred_boxes")


@pytest.mark.parametrize(
    ("config", "name"),
    [
        ("COCO-Detection/faster_rcnn_R_50_FPN_1x.yaml", "build_qd_fpn_backbone"),
        ("COCO-Detection/faster_rcnn_R_50_DC5_1x.yaml", "build_qd_backbone"),
        ("COCO-InstanceSegmentation/mask_rcnn_R_50_FPN_1x.yaml", "build_qd_fpn_backbone"),
        ("COCO-Detection/retinanet_R_50_FPN_1x.yaml", "build_qd_retinanet_fpn_backbone"),
    ],
)
def test_a_stock_config_takes_a_member(config, name, backbone):
    assert_trains(stock(config, name, backbone), backbone)


def test_a_stock_lazy_config_takes_a_member(backbone):
    model = LazyConfig.load(str(ZOO / "common" / "models" / "mask_rcnn_fpn.py")).model
    model.backbone.in_features = ["res2", "res3", "res4", "res5"]
    model.backbone.bottom_up = LazyCall(QDBackbone)(
        source=str(backbone),
        branches="member1",
        freeze_at=2,
        pixel_mean=model.pixel_mean,
        pixel_std=model.pixel_std,
        input_format=model.input_format,
    )
    model.roi_heads.batch_size_per_image, model.proposal_generator.post_nms_topk = 4, (4, 4)
    assert_trains(instantiate(model), backbone)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (["MODEL.WEIGHTS", "detectron2://ImageNetPretrained/MSRA/R-50.pkl"], "Set it to ''"),
        (["QD4V.BRANCHES", "all"], "one branch under an FPN"),
        (["QD4V.BRANCHES", "member2"], "member0, member1"),
    ],
)
def test_a_mistake_in_a_stock_config_is_explained(backbone, options, cause):
    with pytest.raises(InputError, match=cause):
        stock("Base-RCNN-FPN.yaml", "build_qd_fpn_backbone", backbone, *options)


@pytest.fixture
def branched_vit(tmp_path):
    save_ensemble(tiny_ensemble(2, "test_vit"), tmp_path / "vit.safetensors")
    return tmp_path / "vit.safetensors"


def test_a_vits_levels_are_its_maps_and_below_them_the_images_own_patches(branched_vit):
    backbone, images = QDBackbone(branched_vit, "member1", **CAFFE), torch.rand(2, 3, 64, 96)
    maps, own = backbone(as_caffe(images)), load_extractor(branched_vit)(images)[1]
    for name, shape in backbone.output_shape().items():
        assert maps[name].shape == (2, shape.channels, 64 // shape.stride, 96 // shape.stride)
    close = {"atol": 1e-3, "rtol": 1e-3}
    torch.testing.assert_close(maps["res4"], torch.cat(own, dim=1), **close)
    torch.testing.assert_close(maps["res5"], F.avg_pool2d(own[-1], 2), **close)
    seen = load_ensemble(branched_vit).normalise(images)
    torch.testing.assert_close(F.pixel_shuffle(maps["res2"], 4), seen, **close)


def test_a_vit_borrows_the_fine_levels_of_a_convolutional_network(branched_vit, backbone):
    images = as_caffe(torch.rand(1, 3, 64, 96))
    ours = QDBackbone(branched_vit, "member0", detail=str(backbone), **CAFFE)(images)
    lender = QDBackbone(backbone, "baseline", **CAFFE)(images)
    for name in ("res2", "res3"):
        torch.testing.assert_close(ours[name], lender[name], atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize("freeze_at", [5, 2])
def test_a_stock_mask_rcnn_takes_a_member_of_a_vit(branched_vit, freeze_at):
    arguments = ("COCO-InstanceSegmentation/mask_rcnn_R_50_FPN_1x.yaml", "build_qd_fpn_backbone")
    model = stock(*arguments, branched_vit, "MODEL.BACKBONE.FREEZE_AT", freeze_at)
    with EventStorage():
        sum(model.train()(one_input()).values()).backward()
    assert all(x.grad is not None for x in model.parameters() if x.requires_grad)
    assert any(x.requires_grad for x in model.backbone.bottom_up.parameters()) == (freeze_at < 5)
    found = model.eval()([{"image": torch.randint(256, (3, 70, 100))}])[0]["instances"]
    assert found.pred_masks.shape[1:] == (70, 100)
