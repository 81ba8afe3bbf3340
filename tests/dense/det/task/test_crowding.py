import json
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import torch
from forms import put
from samples import QUICK_DETECTOR, write_image

import qd4v
from qd4v_dense.boxes.precision import Ranking
from qd4v_dense.data.boxes.detections import Detections
from qd4v_dense.data.boxes.records import GroundTruth


def grid(count, step=8):
    starts = step * np.array([divmod(index, 16) for index in range(count)])
    return np.hstack([starts, starts + step - 1]).astype(float)


def test_a_perfect_detector_of_500_boxes_in_an_image_scores_100():
    corners, classes, no = grid(500), np.zeros(500, np.int64), np.zeros(500, bool)
    truth = GroundTruth(Path("-"), (256, 128), corners, classes, no, no)
    found = Detections(torch.tensor(corners), torch.linspace(1, 0.5, 500), torch.tensor(classes))
    assert Ranking([found], [truth], 1, "coco").summary()["AP"] == pytest.approx(100)


def write_crowds(root, counts):
    for index, (split, count) in enumerate(counts):
        write_image(root / split / f"{index}.png", (128, 128), seed=index)
        rows = (f"0 {(x0 + 3.5) / 128} {(y0 + 3.5) / 128} .05 .05" for x0, y0, _, _ in grid(count))
        put(root / split / f"{index}.txt", "\n".join(rows))
    return root


@pytest.mark.parametrize(
    ("counts", "options", "cap"),
    [
        ((130, 9, 9), {}, 200),
        ((90, 9, 130), {}, 200),
        ((130, 9, 9), {"TEST.DETECTIONS_PER_IMAGE": 100}, 100),
        ((9, 9, 130), {}, 100),
    ],
)
def test_the_cap_follows_the_images_that_are_learnt_from_and_is_stated(
    tmp_path, backbone, caplog, counts, options, cap
):
    data = write_crowds(tmp_path / "data", zip(("train", "val", "test"), counts, strict=True))
    options = {**QUICK_DETECTOR, "SOLVER.MAX_ITER": 1, **options}
    run = tmp_path / "run"
    metrics = qd4v.train_det(
        "boxes_qd.yaml", data=data, backbone=backbone, work_dir=run, cfg_options=options
    )
    assert ("more boxes than the 100" in caplog.text) == (counts[2] > cap)
    (path,) = qd4v.predict(run, data / "train", out=tmp_path / "out")
    (given,) = Counter(box["file_name"] for box in json.loads(path.read_text())).values()
    assert (cap > 100) == (given > 100)
    assert given <= cap == metrics["detections_per_image"]
    assert f"at most {cap} boxes" in (run / "report.html").read_text()
