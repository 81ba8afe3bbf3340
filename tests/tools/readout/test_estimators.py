import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from samples import DEVICES
from sklearn.linear_model import LinearRegression, LogisticRegression, Ridge
from sklearn.metrics import r2_score
from sklearn.utils.estimator_checks import parametrize_with_checks

from qd4v import StackedClassifier, StackedRegressor
from qd4v_tools.readout.data.carving import carve
from qd4v_tools.readout.solvers import logistic, ridge

BLOCKS = 3


def problem(seed, rows=120, width=10, targets=3):
    """Each block is a noisy, shifted view of the same hidden causes. A third is held out."""
    chance = np.random.default_rng(seed)
    hidden = chance.normal(size=(rows, 4))
    blocks = [
        2 + hidden @ chance.normal(size=(4, width)) + (1 + i) * chance.normal(size=(rows, width))
        for i in range(BLOCKS)
    ]
    values = 5 + hidden @ chance.normal(size=(4, targets)) + chance.normal(size=(rows, targets))
    return blocks, values, np.arange(rows) % 3 == 0


def labels_of(values):
    return (values - values.mean(axis=0)).argmax(axis=1)


def converged(penalty):
    return LogisticRegression(C=1 / penalty, tol=1e-12, max_iter=1000, solver="newton-cg")


def literal_weights(predictions, targets):
    design = np.stack([own.ravel() for own in predictions], axis=1)
    known = ~np.isnan(targets.ravel())
    return LinearRegression(fit_intercept=False).fit(design[known], targets.ravel()[known]).coef_


@parametrize_with_checks([StackedClassifier(), StackedRegressor()])
def test_they_pass_scikit_learns_own_checks(estimator, check):
    check(estimator)


@pytest.mark.filterwarnings("ignore:.*(line search|Line Search|converge)")
@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("classes", "width"), [(2, 10), (4, 10), (3, 150)])
def test_the_published_classifier_is_scikit_learns(classes, width, device):
    blocks, values, held = problem(classes, width=width, targets=classes)
    y = labels_of(values)
    ours = StackedClassifier(BLOCKS, protocol="published", device=device)
    ours.fit(np.hstack(blocks), y, held)
    held_out = []
    for x, penalty, own in zip(
        blocks, ours.penalties_, ours.predict_blocks(np.hstack(blocks)), strict=True
    ):
        fitted = {
            p: converged(p).fit(x[~held], y[~held]) for p in {*logistic.PUBLISHED[::4], penalty}
        }
        scores = {p: peer.score(x[held], y[held]) for p, peer in fitted.items()}
        assert scores[penalty] >= max(scores.values()) - 1.01 / held.sum()
        held_out.append(fitted[penalty].predict_proba(x[held]))
        assert own == pytest.approx(converged(penalty).fit(x, y).predict_proba(x), abs=1e-3)
    assert ours.weights_ == pytest.approx(
        literal_weights(held_out, np.eye(classes)[y[held]]), abs=2e-3
    )


@pytest.mark.parametrize("device", DEVICES)
@settings(max_examples=4)
@given(seed=st.integers(0, 99), width=st.sampled_from([10, 150]), missing=st.sampled_from([0, 0.2]))
def test_the_published_regressor_is_scikit_learns_on_each_targets_known_rows(
    seed, width, missing, device
):
    blocks, y, held = problem(seed, width=width)
    y[np.random.default_rng(seed).random(y.shape) < missing] = np.nan

    def peer(x, rows, penalty):
        known = (rows & ~np.isnan(column) for column in y.T)
        fits = (Ridge(penalty).fit(x[k], column[k]) for k, column in zip(known, y.T, strict=True))
        return np.stack([fit.predict(x) for fit in fits], axis=1)

    def score(predicted):
        known = (held & ~np.isnan(column) for column in y.T)
        return np.mean([r2_score(y[k, i], predicted[k, i]) for i, k in enumerate(known)])

    ours = StackedRegressor(BLOCKS, protocol="published", device=device).fit(
        np.hstack(blocks), y, held
    )
    assert ours.penalties_[0] == max(
        ridge.PUBLISHED, key=lambda p: score(peer(blocks[0], ~held, p))
    )
    pairs = list(zip(blocks, ours.penalties_, strict=True))
    refitted = np.stack([peer(x, held | ~held, penalty) for x, penalty in pairs])
    weights = literal_weights([peer(x, ~held, penalty)[held] for x, penalty in pairs], y[held])
    assert ours.predict_blocks(np.hstack(blocks)) == pytest.approx(refitted, abs=1e-6)
    assert ours.weights_ == pytest.approx(weights, abs=1e-5)
    assert ours.predict(np.hstack(blocks)) == pytest.approx(
        np.tensordot(weights, refitted, 1), abs=1e-4
    )


@pytest.mark.parametrize("kind", [StackedClassifier, StackedRegressor])
def test_the_rival_decoders_are_one_head_on_joined_features(kind):
    blocks, values, held = problem(0)
    y = labels_of(values) if kind is StackedClassifier else values
    answer = "predict_proba" if kind is StackedClassifier else "predict"
    joined = {"concatenated": np.hstack(blocks[::2]), "averaged": np.mean(blocks[::2], axis=0)}
    for name, x in joined.items():
        ours = kind(BLOCKS, fusion=f"{name}_features", fused=[0, 2]).fit(np.hstack(blocks), y, held)
        literal = getattr(kind().fit(x, y, held), answer)(x)
        assert getattr(ours, answer)(np.hstack(blocks)) == pytest.approx(literal, abs=1e-4)


@pytest.mark.parametrize("kind", [StackedClassifier, StackedRegressor])
def test_the_default_ignores_the_features_scale_and_tames_near_copies(kind):
    blocks, values, held = problem(1)
    y = labels_of(values) if kind is StackedClassifier else values
    X = np.hstack([blocks[0] + 1e-3 * other for other in blocks])
    plain, scaled = (kind(BLOCKS).fit(factor * X, y, held) for factor in (1, 1e-4))
    assert scaled.predict_blocks(1e-4 * X) == pytest.approx(plain.predict_blocks(X), abs=1e-3)
    assert plain.weights_ == pytest.approx([1 / 3] * 3, abs=0.02)
    assert np.abs(kind(BLOCKS, fusion="least_squares").fit(X, y, held).weights_).max() > 2


def test_a_class_of_one_sample_is_learnt_even_if_that_is_held_out():
    X, y = np.repeat(10 * np.eye(3), [9, 9, 1], axis=0), np.array(["a"] * 9 + ["b"] * 9 + ["c"])
    for held_out in (None, np.arange(19) % 3 == 0):
        assert StackedClassifier().fit(X, y, held_out).predict(X).tolist() == y.tolist()
    assert StackedClassifier().fit(np.eye(3), [7, 8, 9]).predict(np.eye(3)).tolist() == [7, 8, 9]


def test_a_target_that_never_varies_is_predicted_and_is_not_in_the_score():
    blocks, y, held = problem(2)
    X, more = np.hstack(blocks), np.column_stack([y, np.full(len(y), 0.1)])
    plain, extended = (StackedRegressor(BLOCKS).fit(X, own, held) for own in (y, more))
    assert extended.predict(X)[:, -1] == pytest.approx(0.1)
    assert extended.score(X, more) == pytest.approx(r2_score(y, plain.predict(X)))


@pytest.mark.parametrize(
    "options", [{"blocks": 4}, {"protocol": "paper"}, {"fusion": "vote"}, {"fused": [1]}]
)
def test_a_wrong_parameter_is_named(options):
    with pytest.raises(ValueError, match=f"{next(iter(options))} is"):
        StackedRegressor(**options).fit(np.eye(6), np.arange(6))


@pytest.mark.parametrize("rank", [3, 40])
def test_an_extended_basis_keeps_every_distance(rank):
    torch.manual_seed(0)
    x = (torch.randn(20, rank).double() @ torch.randn(rank, 40).double()) + 3
    more = logistic.Basis(x[:12]).extended(x)
    torch.testing.assert_close(
        more.coordinates @ more.coordinates.T, (x - more.mean) @ (x - more.mean).T
    )
    torch.testing.assert_close(more.project(x), more.coordinates)


def test_the_whole_path_is_near_scikit_learns_separate_fits():
    blocks, values, _ = problem(3, width=150)
    x, y = torch.tensor(blocks[0]), torch.tensor(labels_of(values))
    basis = logistic.Basis(x)
    path = list(logistic.Logistic(basis, y, 3).path(logistic.PUBLISHED))
    for penalty, solution in list(zip(logistic.PUBLISHED, path, strict=True))[:36:5]:
        ours = basis.lift(logistic._as_head(solution))(x + 1).softmax(dim=1).numpy()
        assert ours == pytest.approx(converged(penalty).fit(x, y).predict_proba(x + 1), abs=0.05)


@given(st.lists(st.integers(0, 4), min_size=1, max_size=60), st.integers(0, 60), st.integers(0, 9))
def test_carving_takes_each_classs_share_and_leaves_it_a_sample(labels, count, seed):
    labels = np.array(labels)
    chosen = carve(labels, count, seed)
    assert set(labels[~chosen]) == set(labels)
    assert chosen.sum() == min(count, len(labels) - len(set(labels)))
    if count <= len(labels) / 2:
        sizes, taken = (np.bincount(x, minlength=5) for x in (labels, labels[chosen]))
        assert np.abs(taken - sizes * chosen.mean()).max() < 4


def test_a_weight_counts_as_that_many_samples_and_missing_targets_as_none():
    blocks, values, _ = problem(0)
    X = np.hstack(blocks)
    values[::4, 0] = np.nan
    values[:, 2] = 7
    model = StackedRegressor(BLOCKS).fit(X, values)
    weights = np.arange(len(X)) % 3
    repeated = np.repeat(np.arange(len(X)), weights)
    truth, guess = values[repeated], model.predict(X[repeated])
    known = ~np.isnan(truth[:, 0])
    each = [r2_score(truth[known, 0], guess[known, 0]), r2_score(truth[:, 1], guess[:, 1])]
    assert model.score(X, values, weights) == pytest.approx(np.mean(each))
    assert model.score(X[repeated], truth) == pytest.approx(np.mean(each))
