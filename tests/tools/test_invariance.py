import json

import pytest
import torch
from PIL import Image
from samples import contents
from torch.nn import functional as F
from torchvision.transforms import v2

from qd4v_core.models.loading import load_ensemble
from qd4v_pretrain.augment.transforms import PUBLISHED, RADAR
from qd4v_tools.cli import main
from qd4v_tools.invariance import invariance


def test_each_output_is_measured_over_the_training_and_the_radar_transforms(
    backbone, labelled, tmp_path
):
    flags = ["--data", labelled, "--backbone", backbone, "--work-dir", tmp_path / "run"]
    assert main(["invariance", *map(str, flags), "--device", "cpu"]) == 0
    found = json.loads((tmp_path / "run" / "invariance.json").read_text())
    assert sorted(found["transforms"]) == sorted({*PUBLISHED, *RADAR})
    assert torch.tensor([found["raw"], found["centred"]]).shape == (2, 3, 9)
    assert Image.open(tmp_path / "run" / "invariance.png").width > 800
    assert "data:image/png" in (tmp_path / "run" / "report.html").read_text()

    ensemble = load_ensemble(backbone)
    steps = ensemble.spec.preprocessing
    resize = v2.Resize(int(48 / steps.crop_fraction), v2.InterpolationMode(steps.interpolation))
    crop = v2.Compose([resize, v2.CenterCrop(48), v2.PILToTensor()])
    clean = torch.stack([crop(Image.open(p)) / 255 for p in (labelled / "val").rglob("*.jpg")])
    for name, view in [("flip", clean.flip(-1)), ("grey", v2.Grayscale(3)(clean))]:
        pair = [ensemble.embed(ensemble.normalise(x)) for x in (clean, view)]
        for kind, (a, b) in [("raw", pair), ("centred", [x - x.mean(1, True) for x in pair])]:
            column = [row[found["transforms"].index(name)] for row in found[kind]]
            assert column == pytest.approx(F.cosine_similarity(a, b, 2).mean(1).tolist(), abs=1e-3)


def test_a_single_backbone_a_lone_val_folder_and_own_transforms_work(labelled, tmp_path):
    (labelled / "train").rename(tmp_path / "gone")
    flags = {"data": labelled, "backbone": "resnet18.a1_in1k", "work_dir": tmp_path / "run"}
    metrics = invariance(transforms=["rotation(0, 0)", "vflip"], size=64, **flags)
    ((unchanged, upside_down),) = metrics["invariance"]["centred"]
    assert (unchanged, metrics["members"], metrics["split"]) == (pytest.approx(1), [], "val")
    assert upside_down < 0.99


def test_a_mistake_leaves_the_earlier_run_alone(backbone, labelled, tmp_path, refused):
    run = tmp_path / "run"
    invariance(data=labelled, backbone=backbone, work_dir=run)
    before = contents(run)
    command = ["invariance", "--data", labelled, "--backbone", backbone, "--work-dir", run]
    assert "already holds a run" in refused(*command)
    assert "holds a run of invariance" in refused("pretrain", *command[1:], "--resume")
    for flags, cause in [
        (["--transforms", "spin"], "unknown"),
        (["--images", "1"], "to be centred"),
    ]:
        assert cause in refused(*command, "--overwrite", *flags)
    assert contents(run) == before
