import numpy as np
import pytest
import torch
from detectron2.data import DatasetMapper
from detectron2.data import transforms as T
from detectron2.modeling import GeneralizedRCNN, build_model
from detectron2.structures import BoxMode
from detectron2.utils.events import EventStorage
from samples import DEVICES, QUICK_DETECTOR, ROOT

from qd4v_dense.data.boxes.data import check_boxes, read_boxes
from qd4v_dense.det.data.batches import Batches
from qd4v_dense.det.data.schedule import View, ViewSchedule
from qd4v_dense.det.data.views import ViewReader
from qd4v_dense.det.rcnn import as_detections
from qd4v_dense.det.task.costs import count_costs
from qd4v_dense.det.task.settings import read_config


@pytest.fixture(scope="module")
def truths(voc):
    return check_boxes(read_boxes(voc).splits, ["ball", "house", "tree"]).truths["train"]


def config(backbone, options=None, name="voc_qd.yaml"):
    ours = {"QD4V.BACKBONE": backbone, "MODEL.DEVICE": "cpu", "MODEL.ROI_HEADS.NUM_CLASSES": 3}
    return read_config(ROOT / "configs" / name, {**QUICK_DETECTOR, **ours, **(options or {})})


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("freeze_at", [5, 4])
def test_a_members_detector_is_a_stock_generalized_rcnn(backbone, truths, freeze_at, device):
    torch.manual_seed(0)
    options = {"MODEL.BACKBONE.FREEZE_AT": freeze_at, "MODEL.DEVICE": device}
    cfg = config(backbone, options)
    model = build_model(cfg)
    options |= {"MODEL.BACKBONE.NAME": "build_qd_fpn_backbone", "QD4V.BRANCHES": "member1"}
    stock = GeneralizedRCNN(config(backbone, options)).to(device)
    missing, extra = stock.load_state_dict(model.detectors[1].state_dict(), strict=False)
    assert not extra
    assert all(name.startswith("backbone.bottom_up.") for name in missing)
    reader = ViewReader(cfg, ViewSchedule(cfg, truths))
    inputs = [reader[view] for view in (View(0, 96), View(1, 64, True))]

    def reseed(*_):
        torch.manual_seed(1)

    for rpn in (stock.proposal_generator, model.detectors[1].proposal_generator):
        rpn.register_forward_pre_hook(reseed)
    with EventStorage():
        ours, theirs = model(inputs), stock(inputs)
    torch.testing.assert_close({name: ours[f"{name}/1"] for name in theirs}, theirs)
    for losses in (ours, theirs):
        sum(losses.values()).backward()
    gradients = {name: x.grad for name, x in model.detectors[1].named_parameters()}
    expected = {name: stock.get_parameter(name).grad for name in gradients}
    torch.testing.assert_close(gradients, expected, atol=1e-4, rtol=1e-3)

    with torch.no_grad():
        for mine, other in zip(model.eval()(inputs), stock.eval()(inputs), strict=True):
            assert len(other["instances"]) > 5
            pair = map(as_detections, (mine["outputs"][1], other["instances"]))
            torch.testing.assert_close(*pair, atol=1e-3, rtol=1e-4)


@pytest.mark.parametrize("freeze_at", [5, 4])
def test_kept_maps_give_the_losses_of_the_plain_pass_within_the_budget(backbone, truths, freeze_at):
    options = {"MODEL.BACKBONE.FREEZE_AT": freeze_at, "SOLVER.MAX_ITER": 16, "QD4V.KEEP_GB": 0.002}
    cfg = config(backbone, options)
    model = build_model(cfg)
    batches = Batches(cfg, model, truths)
    batches.extract()
    *_, last = batches
    assert 0 < batches.room < len(truths)
    kept = [x for entry in batches.kept.values() for x in (entry["image"], *entry["maps"].values())]
    assert 1e6 < sum(x.untyped_storage().nbytes() for x in kept) <= 2e6
    losses = []
    for inputs in (last, [batches.reader[view] for view in batches.schedule.views(15)]):
        torch.manual_seed(0)
        with EventStorage():
            losses.append(model(inputs))
    torch.testing.assert_close(*losses, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("view", [View(2, 80, True), View(3, 120, False, True, (9, 20, 70, 60))])
def test_a_view_is_what_detectron2s_mapper_gives(backbone, truths, view):
    truth, cfg = truths[view.image], config(backbone, {"INPUT.FORMAT": "BGR"})
    steps = [T.CropTransform(*view.crop)] if view.crop else []
    steps += [T.ResizeShortestEdge(view.short_side)]
    steps += [T.RandomFlip(1, horizontal=view.mirrored, vertical=view.upside_down)]
    boxes = [
        {"bbox": corners, "bbox_mode": BoxMode.XYXY_ABS, "category_id": number}
        for corners, number in zip(truth.boxes.tolist(), truth.classes, strict=True)
    ]
    mapper = DatasetMapper(True, augmentations=steps, image_format="BGR")
    theirs = mapper({"file_name": str(truth.image), "annotations": boxes})
    ours = ViewReader(cfg, ViewSchedule(cfg, truths))[view]
    assert torch.equal(ours["image"], theirs["image"])
    fields = [(x["instances"].gt_boxes.tensor, x["instances"].gt_classes) for x in (ours, theirs)]
    torch.testing.assert_close(*fields)


def test_each_epoch_shows_every_image_and_crops_are_never_kept(backbone, truths):
    options = {"INPUT.CROP.ENABLED": True, "QD4V.VERTICAL_FLIP": True, "SOLVER.MAX_ITER": 999}
    schedule = ViewSchedule(config(backbone, options), truths)
    epochs = [[v for i in range(4 * n, 4 * n + 4) for v in schedule.views(i)] for n in range(5)]
    assert all(sorted(view.image for view in epoch) == list(range(8)) for epoch in epochs)
    assert len({view[2:4] for epoch in epochs for view in epoch}) == 4
    np.random.seed(5)
    assert (schedule.views(0), schedule.repeats) == (epochs[0][:2], 0)


def test_costs_count_the_trunk_once():
    cfg = config("resnet18.a1_in1k", {"INPUT.MIN_SIZE_TEST": 224})
    model = build_model(cfg)
    costs = count_costs(model, cfg, (500, 500))
    assert costs["parameters"]["all"] == sum(x.numel() for x in model.parameters())
    assert costs["flops"]["trunk"] == pytest.approx(1.41e9, rel=0.01)  # of ResNet-18's 1.82
    assert costs["flops"]["output"] > 0.41e9
