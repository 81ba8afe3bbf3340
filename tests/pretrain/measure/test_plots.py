import io

import numpy as np
import pytest
from PIL import Image

from qd4v_core.models.ensemble import branch_names
from qd4v_pretrain.augment.transforms import RADAR
from qd4v_pretrain.measure.plots import radar


@pytest.mark.parametrize(
    ("members", "more"), [(3, ["context", "jitter"]), (20, ["RandomAdjustSharpness"])]
)
def test_nothing_on_the_radar_runs_off_its_edge(members, more):
    transforms = [*RADAR, *more]
    values = np.full((members + 1, len(transforms)), 0.5).tolist()
    png = radar({"transforms": transforms, "raw": values, "centred": values}, branch_names(members))
    pixels = np.array(Image.open(io.BytesIO(png)).convert("L"))
    assert (pixels[[0, -1]].min(), pixels[:, [0, -1]].min()) == (255, 255)
