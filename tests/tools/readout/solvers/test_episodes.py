import numpy as np
import pytest
import torch
from samples import DEVICES
from sklearn.linear_model import LinearRegression, LogisticRegression

from qd4v_core.errors import InputError
from qd4v_tools.readout.solvers.episodes import draw_episodes, interval, solve_episodes

LABELS = np.repeat(np.arange(6), [12, 12, 12, 8, 3, 1])
NAMES = list("abcdef")


def test_an_episode_has_different_classes_and_no_image_twice(caplog):
    rows = draw_episodes(LABELS, NAMES, (50, 4, 2, 15), 0)
    assert rows.shape == (50, 4, 8)
    assert "6 queries" in caplog.text
    assert "images: e, f" in caplog.text
    for episode in rows:
        assert len(set(episode.ravel())) == 32
        assert sorted(map(set, LABELS[episode]), key=min) == [{0}, {1}, {2}, {3}]


@pytest.mark.parametrize(
    ("ways", "shots", "cause"), [(7, 1, "Lower --ways"), (3, 12, "Lower --shots")]
)
def test_more_ways_or_shots_than_there_are_is_refused(ways, shots, cause):
    with pytest.raises(InputError, match=cause):
        draw_episodes(LABELS, NAMES, (5, ways, shots, 1), 0)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("ways", "shots"), [(2, 3), (4, 1), (3, 5)])
def test_a_batch_of_episodes_is_a_loop_over_scikit_learn(ways, shots, device):
    torch.manual_seed(0)
    blocks = (0.3 * torch.randn(3, 6, 20)[:, LABELS] + torch.randn(3, len(LABELS), 20)).double()
    rows = draw_episodes(LABELS, NAMES, (12, ways, shots, 3), 1)
    scores, weights = solve_episodes(blocks.to(device), torch.tensor(rows), shots, 1, [0, 1], True)
    taught, asked = np.repeat(range(ways), shots), np.repeat(range(ways), 3)
    for episode, own_scores, own_weights in zip(rows, scores, weights, strict=True):
        support, queries = episode[:, :shots].ravel(), episode[:, shots:].ravel()
        fits = [LogisticRegression(tol=1e-10, max_iter=999).fit(x[support], taught) for x in blocks]
        seen, found = (
            np.stack([fit.predict_proba(x[part]) for fit, x in zip(fits, blocks, strict=True)])
            for part in (support, queries)
        )
        design, truth = seen[:2].reshape(2, -1).T, np.eye(ways)[taught].ravel()
        literal = [*LinearRegression(fit_intercept=False).fit(design, truth).coef_, 0]
        assert own_weights.tolist() == pytest.approx(literal, rel=0.05, abs=0.05)
        each = [*found, np.tensordot(own_weights.numpy(), found, 1)]
        assert own_scores.tolist() == [(x.argmax(axis=1) == asked).mean() for x in each]


def test_the_interval_holds_the_mean_19_times_in_20():
    draws = torch.randn(600, 5, generator=torch.Generator().manual_seed(0))
    assert np.mean([low < 0 < high for low, high in map(interval, draws)]) == pytest.approx(
        0.95, abs=0.02
    )
