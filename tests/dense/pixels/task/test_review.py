from dataclasses import replace

import numpy as np

from qd4v_core.models.features import FeatureExtractor
from qd4v_dense.pixels.task.data import open_data
from qd4v_dense.pixels.task.review import compare
from qd4v_dense.pixels.task.store import load_segmenter


def test_an_audit_does_not_depend_on_a_folds_calibration(seg_run):
    calibrated = load_segmenter(seg_run)
    assert calibrated.record["fit"]["calibration"]["scales"]
    pairs = open_data(calibrated.cfg["dataset"]).splits["test"][:1]
    first, second = (
        compare(own, pairs, FeatureExtractor.compute)[0]
        for own in (calibrated, replace(calibrated, record={}))
    )
    assert all(map(np.array_equal, first, second))
