"""mmsegmentation's own configs, runner and inference functions, with no QD4V command between."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from samples import assert_same_state, slow, tiny_ensemble, write_values
from seg_samples import save_segmenter

import qd4v_dense.seg  # noqa: F401

# isort: split
import mmseg
from mmengine.config import Config
from mmengine.runner import Runner
from mmengine.structures import PixelData
from mmseg.apis import inference_model, init_model, show_result_pyplot
from mmseg.structures import SegDataSample

from qd4v_core.models.loading import save_ensemble
from qd4v_dense.pixels.task.store import load_segmenter
from qd4v_dense.seg.backbone import QDBackbone
from qd4v_dense.seg.data.dataset import QDSegDataset
from qd4v_dense.seg.segmentor import build_segmentor
from qd4v_tools.evaluate import evaluate
from qd4v_tools.predict import predict
from qd4v_tools.scenes import CLASSES, draw_scene

STOCK = Path(mmseg.__file__).parent / ".mim" / "configs"
on_a_cpu = pytest.mark.skipif(torch.cuda.is_available(), reason="the runner would choose the GPU")


@pytest.fixture(scope="module")
def resnet18(tmp_path_factory):
    path = tmp_path_factory.mktemp("resnet18") / "ensemble.safetensors"
    save_ensemble(tiny_ensemble(2, "resnet18"), path)
    return str(path)


@pytest.fixture(scope="module")
def converted_cityscapes(tmp_path_factory):
    root = tmp_path_factory.mktemp("cityscapes")
    for index, split in enumerate(["train", "train", "val"]):
        image, mask, _ = draw_scene((96, 64), index)
        write_values(root / f"leftImg8bit/{split}/a/a_{index}_leftImg8bit.png", image)
        write_values(root / f"gtFine/{split}/a/a_{index}_gtFine_labelTrainIds.png", mask)
    return str(root)


def stock_runner(name, lines, data, folder):
    """The stock file and `lines`. Only the sizes and the schedule are then cut."""
    (folder / "mine.py").write_text(
        f"_base_ = [{str(STOCK / name)!r}]\n"
        f"custom_imports = dict(imports=['qd4v_dense.seg'])\n{lines}"
    )
    cfg = Config.fromfile(str(folder / "mine.py"))
    cfg.update(work_dir=str(folder), experiment_name=folder.name, log_level="ERROR")
    cfg.visualizer.name = folder.name
    cfg.train_cfg.max_iters, cfg.model.data_preprocessor.size = 2, (64, 64)
    for loader in (cfg.train_dataloader, cfg.val_dataloader, cfg.test_dataloader):
        loader.update(num_workers=0, persistent_workers=False)
        loader.dataset.data_root = data
        for step in loader.dataset.pipeline:
            step.update({key: (64, 64) for key in ("scale", "crop_size") if key in step})
    return Runner.from_cfg(cfg)


@on_a_cpu
@pytest.mark.parametrize(
    ("name", "stride"),
    [
        ("fcn/fcn_r18-d8_4xb2-80k_cityscapes-512x1024.py", 8),
        slow("pspnet/pspnet_r18-d8_4xb2-80k_cityscapes-512x1024.py", 8),
        slow("upernet/upernet_r18_4xb2-40k_cityscapes-512x1024.py", 32),
        slow("deeplabv3plus/deeplabv3plus_r18-d8_4xb2-80k_cityscapes-512x1024.py", 8),
    ],
)
def test_a_stock_config_trains_on_one_member(
    resnet18, converted_cityscapes, tmp_path, name, stride
):
    lines = (
        "model = dict(backbone=dict(_delete_=True, type='QDBackbone', "
        f"source={resnet18!r}, branches=1, output_stride={stride}))"
    )
    runner = stock_runner(name, lines, converted_cityscapes, tmp_path)
    model = runner.train()
    assert model.decode_head.conv_seg.bias.any()  # it starts at zero
    assert_same_state(model.backbone.state_dict(), QDBackbone(resnet18, 1).state_dict())
    assert 0 <= runner.test()["aAcc"] <= 100


@on_a_cpu
def test_a_stock_config_is_fused_and_its_last_checkpoint_has_the_fusion(
    resnet18, converted_cityscapes, tmp_path
):
    lines = (
        "model = dict(type='QDSegmentor', backbone=dict(_delete_=True, type='QDBackbone', "
        f"source={resnet18!r}, frozen_stages=3))\ncustom_hooks = [dict(type='QDFusionHook')]"
    )
    name = "pspnet/pspnet_r18-d8_4xb2-80k_cityscapes-512x1024.py"
    model = stock_runner(name, lines, converted_cityscapes, tmp_path).train()
    assert len({x.auxiliary_head.conv_seg.bias[0].item() for x in model.decoders}) == 3
    assert len(set(model.fuser.branch_weights())) > 1
    loaded = init_model(str(tmp_path / "mine.py"), str(tmp_path / "iter_2.pth"), "cpu")
    assert_same_state(loaded.state_dict(), model.state_dict())


def head(kind, **settings):
    norm = {"type": "SyncBN"}
    return {"type": kind, "channels": 8, "num_classes": 2, "norm_cfg": norm, **settings}


EVERY_STAGE = {"in_index": [0, 1, 2, 3]}
DECODERS = {
    "FCN, of one channel": {"decode_head": head("FCNHead", out_channels=1, threshold=0.3)},
    "UPerNet": {"decode_head": head("UPerHead", **EVERY_STAGE), "auxiliary_head": head("FCNHead")},
    "SegFormer": {"decode_head": head("SegformerHead", **EVERY_STAGE)},
    "ASPP": {"decode_head": head("ASPPHead", align_corners=True)},
    "DANet": {"decode_head": head("DAHead", pam_channels=4)},
    "non-local": {"decode_head": head("NLHead")},
    "OCR": {"decode_head": [head("FCNHead", in_index=2), head("OCRHead", ocr_channels=4)]},
    "FPN": {
        "neck": {"type": "FPN", "in_channels": [32, 48, 192, 96], "out_channels": 8, "num_outs": 4},
        "decode_head": head(
            "FPNHead", in_channels=[8] * 4, feature_strides=[4, 8, 16, 16], **EVERY_STAGE
        ),
    },
}


@pytest.mark.parametrize("method", ["simplex", "concatenated_features"])
@pytest.mark.parametrize("name", DECODERS)
def test_stock_heads_are_repeated_trained_and_fused(backbone, name, method):
    if "neck" in DECODERS[name] and method != "simplex":
        pytest.skip("features are not fused through a neck")
    settings = {"type": "QDSegmentor", "backbone": {"type": "QDBackbone", "source": str(backbone)}}
    settings.update(DECODERS[name], fusion={"method": method})
    model = build_segmentor(Config({"model": settings}))
    images, samples = torch.randn(2, 3, 40, 56), [SegDataSample() for _ in range(2)]
    for sample, mask in zip(samples, torch.randint(2, (2, 1, 40, 56)), strict=True):
        sample.gt_sem_seg = PixelData(data=mask)
    if name.startswith("FCN"):
        for decoder in model.decoders:
            decoder.decode_head.loss_decode = mmseg.models.CrossEntropyLoss(use_sigmoid=True)
    model.parse_losses(model.train().loss(images, samples))[0].backward()
    assert all(x.grad is not None for x in model.decoders.parameters())

    with torch.no_grad():
        found = model.eval().predict(images, samples)[0]
        first = model.decoders[0]
        metas = [{"img_shape": (40, 56)}]
        stock = first.postprocess_result(first.encode_decode(model.extract_feat(images)[0], metas))
    assert (found.pred_outputs.data[0] == stock[0].pred_sem_seg.data).float().mean() > 0.999
    torch.testing.assert_close(found.seg_logits.data.exp().sum(dim=0), torch.ones(40, 56))


@on_a_cpu
def test_a_runs_config_gives_the_same_segmenter_in_the_stock_runner(seg_run, tmp_path):
    cfg = Config.fromfile(str(seg_run / "config.py"))
    cfg.work_dir = str(tmp_path)
    Runner.from_cfg(cfg).train()
    found = init_model(cfg, str(tmp_path / "epoch_1.pth"), "cpu")
    torch.testing.assert_close(found.state_dict(), load_segmenter(seg_run).model.state_dict())


def test_the_inference_functions_and_the_visualiser_read_a_moved_run(own_run, scenes, tmp_path):
    config = own_run / "config.py"
    config.write_text(config.read_text().replace("ensemble.safetensors", "gone.safetensors"))
    model = init_model(str(config), str(own_run / "model.safetensors"), "cpu")
    assert model.dataset_meta["classes"] == list(CLASSES)
    path = shutil.copy(scenes / "images" / "test" / "scene_0021.jpg", tmp_path)
    expected = np.asarray(Image.open(predict(own_run, path, out=tmp_path / "out", device="cpu")[0]))
    pixels = np.asarray(Image.open(path))
    for image in (path, pixels[..., ::-1].copy()):
        result = inference_model(model, image)
        assert np.array_equal(result.pred_sem_seg.data[0], expected)
    drawn = show_result_pyplot(model, path, result, opacity=1, show=False, with_labels=False)
    colours = np.array(model.dataset_meta["palette"])[expected]
    assert (np.abs(drawn - colours).max(axis=2) <= 1).mean() > 0.9


@on_a_cpu
@pytest.mark.parametrize("tta", [False, True])
def test_the_stock_way_to_test_scores_and_draws_a_run(seg_run, own_run, tmp_path, tta):
    sliding = {"mode": "slide", "crop_size": (75, 80), "stride": (40, 40)}
    segmenter = load_segmenter(own_run)
    segmenter.cfg["model"]["test_cfg"].update(sliding)
    save_segmenter(segmenter, own_run)
    expected = evaluate(own_run, tta=tta)["fused"]

    cfg = Config.fromfile(str(seg_run / "config.py"))
    cfg.update(work_dir=str(tmp_path), load_from=str(seg_run / "model.safetensors"))
    cfg.update(test_evaluator={"type": "IoUMetric"}, experiment_name=tmp_path.name)
    cfg.visualizer.name = tmp_path.name
    cfg.default_hooks.visualization.update(draw=True, interval=1)
    cfg.model.test_cfg.update(sliding)
    if tta:
        cfg.test_dataloader.dataset.pipeline = cfg.tta_pipeline
        cfg.model = {**cfg.tta_model, "module": cfg.model}
    assert Runner.from_cfg(cfg).test()["mIoU"] == pytest.approx(expected, abs=0.3)
    assert expected > 25  # guessing one of the six classes scores under 10
    assert len(list(tmp_path.rglob("test_scene_*.png"))) == 5


def test_the_data_set_finds_its_own_classes(scenes):
    dataset = QDSegDataset("val", root=str(scenes))
    assert (len(dataset), list(dataset.metainfo["classes"])) == (5, list(CLASSES))
