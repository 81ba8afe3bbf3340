import numpy as np
import pytest
import torch
from sklearn.metrics import average_precision_score

from qd4v_core.reporting.resampling import draws
from qd4v_dense.det.task.curve import mean_precision


def test_the_probes_resampled_precision_is_scikit_learns():
    torch.manual_seed(0)
    guesses, labels, images = torch.rand(40, 3), torch.randint(4, (40,)), torch.randint(9, (40,))
    times, literal = draws(9)[:30], []
    for row in times:
        weights = row[images.numpy()]
        each = [
            average_precision_score(labels == number, guesses[:, number], sample_weight=weights)
            for number in range(3)
            if weights[labels.numpy() == number].any()
        ]
        literal.append(100 * np.mean(each))
    assert mean_precision(guesses, labels, images, times) == pytest.approx(literal)
