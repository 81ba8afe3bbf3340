import numpy as np
from samples import write_image
from scipy.io import savemat

from qd4v_tools.readout.data.sources import Source


def test_hidden_joints_stay_hidden_where_they_are_the_majority(tmp_path):
    points = np.random.default_rng(0).uniform(1, 30, (3, 14, 2))
    visible = np.arange(42).reshape(3, 14, 1) % 3 == 0
    joints = np.concatenate([np.where(visible, points, -26), visible], axis=2)
    savemat(tmp_path / "joints.mat", {"joints": joints.transpose(1, 2, 0)})
    for number in (1, 2, 3):
        write_image(tmp_path / "images" / f"im{number:04}.jpg", (40, 32), number)
    expected = np.where(visible, points / (40, 32), np.nan).reshape(3, 28)
    np.testing.assert_allclose(Source(tmp_path).read().targets, expected)
