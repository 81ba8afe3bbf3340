"""A stock config tests on its val split, so nothing may be fitted there."""

from pathlib import Path

import pytest
from mmengine.config import Config
from mmengine.runner import Runner
from samples import ROOT

from qd4v_dense.seg import hooks

pytestmark = pytest.mark.lengthy


def files_in(loader):
    dataset = loader.dataset
    return {Path(dataset.get_data_info(i)["img_path"]).name for i in range(len(dataset))}


@pytest.mark.parametrize("repeated", [False, True])
def test_the_fusion_is_fitted_on_a_part_of_train_that_sgd_does_not_see(
    scenes, backbone, tmp_path, monkeypatch, repeated
):
    cfg = Config.fromfile(ROOT / "configs/_base_/frozen.py")
    cfg.model.backbone.source, cfg.model.decode_head.num_classes = str(backbone), 6
    steps = [{"type": x} for x in ("LoadImageFromFile", "LoadAnnotations", "PackSegInputs")]
    for key, split in (("train", "train"), ("val", "val"), ("test", "val")):
        dataset = {
            "type": "BaseSegDataset",
            "data_root": str(scenes),
            "data_prefix": {"img_path": f"images/{split}", "seg_map_path": f"masks/{split}"},
            "metainfo": {"classes": list("abcdef")},
            "pipeline": steps,
        }
        if repeated and key == "train":
            dataset = {"type": "RepeatDataset", "times": 2, "dataset": dataset}
        sampler = {"type": "InfiniteSampler" if key == "train" else "DefaultSampler"}
        cfg[f"{key}_dataloader"] = {"batch_size": 1, "sampler": sampler, "dataset": dataset}
    cfg.train_cfg = {"type": "IterBasedTrainLoop", "max_iters": 2}
    cfg.update(work_dir=str(tmp_path), experiment_name=tmp_path.name, log_level="ERROR")
    cfg.visualizer.name, cfg.model.data_preprocessor = tmp_path.name, {"size_divisor": 32}
    fused_on, views_in = set(), hooks.views_in

    def watched(loader):
        fused_on.update(files_in(loader))
        return views_in(loader)

    monkeypatch.setattr(hooks, "views_in", watched)
    (runner := Runner.from_cfg(cfg)).train()
    trained_on = files_in(runner.train_loop.dataloader_iterator._dataloader)
    assert fused_on
    assert sorted([*fused_on, *trained_on]) == sorted(x.name for x in scenes.glob("images/train/*"))
