"""A linear head for each block of features, and their fusion, as scikit-learn estimators."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import ArrayLike
from sklearn.base import BaseEstimator, ClassifierMixin, MultiOutputMixin, RegressorMixin
from sklearn.metrics import r2_score
from sklearn.utils import check_array, check_consistent_length, check_random_state
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_is_fitted, validate_data
from torch import Tensor

from qd4v_core.fitting.stacking import METHODS, Stacker
from qd4v_dense.pixels.fusion import JOINT_METHODS
from qd4v_tools.readout.basis import Basis, Choice, Head
from qd4v_tools.readout.data.carving import carve
from qd4v_tools.readout.heads import StackedHeads
from qd4v_tools.readout.solvers import logistic, ridge, scores

PROTOCOLS = {"default": "simplex", "published": "least_squares"}
FUSIONS = METHODS + JOINT_METHODS
_FLOATS = [np.float64, np.float32]
_Pair = tuple[Tensor, Tensor]


class _Stacked(BaseEstimator):
    """The columns of X are `blocks` equal blocks: one branch's features after another's.

    Each head's penalty and the fusion are chosen on held-out samples, and the heads are then
    fitted again on all of them.

    Args:
        protocol: ``'published'`` takes the paper's penalties and chooses by the score itself.
            ``'default'`` takes penalties that follow the features' scale, and for classes chooses
            by likelihood, which is steadier.
        fusion: ``'simplex'``, ``'least_squares'``, ``'equal'``, ``'concatenated_features'`` or
            ``'averaged_features'``. Left out, the first, or when published the second.
        fused: The blocks that are fused. Left out, all.
        held_out_fraction: What `fit` holds out, unless it is told which samples.
        refit: Fit the heads again with the held-out samples.

    Attributes:
        coef_, intercept_: The heads, (blocks, K, features of a block) and (blocks, K).
        weights_: Each block's fusion weight.
        penalties_: Each head's L2 weight: ``1 / C`` or ``alpha``. None if nothing was held out.
    """

    def __init__(
        self,
        blocks: int = 1,
        *,
        protocol: str = "default",
        fusion: str | None = None,
        fused: Sequence[int] | None = None,
        held_out_fraction: float = 0.2,
        refit: bool = True,
        device: str = "cpu",
        random_state: int | np.random.RandomState | None = 0,
    ) -> None:
        self.blocks = blocks
        self.protocol = protocol
        self.fusion = fusion
        self.fused = fused
        self.held_out_fraction = held_out_fraction
        self.refit = refit
        self.device = device
        self.random_state = random_state

    def _sweep(self, train: _Pair, held_out: _Pair) -> Choice:
        raise NotImplementedError

    def _solve(self, samples: _Pair, choice: Choice | None) -> Head:
        raise NotImplementedError

    def _add(self, stacker: Stacker, predictions: Tensor, targets: Tensor) -> None:
        raise NotImplementedError

    def _held_out(self, given: ArrayLike | None, strata: np.ndarray) -> np.ndarray:
        if given is None:
            if not 0 < (fraction := self.held_out_fraction) < 1:
                raise ValueError(f"held_out_fraction is {fraction}, not between 0 and 1.")
            seed = check_random_state(self.random_state).randint(2**31)
            return carve(strata, round(fraction * len(strata)), seed)
        mask = np.asarray(given)
        if mask.dtype != bool or mask.shape != strata.shape or mask.all():
            raise ValueError("held_out must be a bool for each sample, and not True for all.")
        return mask

    def _fit(self, X: np.ndarray, targets: np.ndarray, held_out: np.ndarray) -> None:
        fusion, used = self._checked(X.shape[1])
        blocks = self._blocks(X)
        # With the held-out samples last, a refit can build on the sweep's decomposition.
        order = np.argsort(held_out, kind="stable")
        y = torch.tensor(targets[order], device=self.device)
        cut = int((~held_out).sum())
        rows = slice(None if self.refit else cut)

        def fit_one(features: Tensor) -> tuple[Head, float | None, Tensor | None]:
            """Also gives the penalty and the held-out predictions, but not the large basis."""
            x = features[order].to(self.device)
            choice = self._sweep((x[:cut], y[:cut]), (x[cut:], y[cut:])) if held_out.any() else None
            weight, bias = self._solve((x[rows], y[rows]), choice)
            head = Head(weight.cpu(), bias.cpu())
            return (head, choice.penalty, choice.predictions) if choice else (head, None, None)

        heads, penalties, predictions = zip(*map(fit_one, blocks), strict=True)
        stacker = Stacker(self.blocks)
        if held_out.any():
            self._add(stacker, torch.stack(predictions), y[cut:])
        stacks = fusion in METHODS and len(used) > 1 and held_out.any()
        weights = stacker.solve(fusion if stacks else "equal", used=used).double()
        joint = None
        if fusion in JOINT_METHODS:
            each = blocks[used]
            side_by_side = fusion == "concatenated_features"
            joined = each.transpose(0, 1).flatten(1) if side_by_side else each.mean(dim=0)
            head = fit_one(joined)[0]
            joint = Head(head.weight.new_zeros(self.blocks, *heads[0].weight.shape), head.bias)
            parts = head.weight.unflatten(1, (-1, each.shape[2])).transpose(0, 1)
            joint.weight[used] = parts if side_by_side else parts / len(used)

        own = Head(*(torch.stack(tensors) for tensors in zip(*heads, strict=True)))
        self.heads_ = StackedHeads(own, weights, joint, isinstance(self, ClassifierMixin))
        self.coef_, self.intercept_, self.weights_ = (x.numpy() for x in (*own, weights))
        self.penalties_ = list(penalties)

    def _checked(self, width: int) -> tuple[str, list[int]]:
        if not isinstance(self.blocks, int | np.integer) or self.blocks < 1 or width % self.blocks:
            raise ValueError(f"blocks is {self.blocks!r}, but must divide the {width} features.")
        if self.protocol not in PROTOCOLS:
            raise ValueError(f"protocol is {self.protocol!r}, not one of {list(PROTOCOLS)}.")
        fusion = PROTOCOLS[self.protocol] if self.fusion is None else self.fusion
        if fusion not in FUSIONS:
            raise ValueError(f"fusion is {fusion!r}, not one of {FUSIONS}.")
        used = sorted(set(range(self.blocks) if self.fused is None else self.fused))
        if not used or not set(used) <= set(range(self.blocks)):
            raise ValueError(f"fused is {self.fused!r}, not some of the {self.blocks} blocks.")
        return fusion, used

    def _blocks(self, X: np.ndarray) -> Tensor:
        """(blocks, n, d)."""
        usable = np.require(X, requirements=["C", "W"])
        return torch.from_numpy(usable).unflatten(1, (self.blocks, -1)).transpose(0, 1)

    def _predict(self, X: ArrayLike) -> np.ndarray:
        check_is_fitted(self)
        return self.heads_(self._blocks(validate_data(self, X, dtype=_FLOATS, reset=False))).numpy()

    def predict_blocks(self, X: ArrayLike) -> np.ndarray:
        """Each block's own probabilities or values, (blocks, n, K)."""
        return self._predict(X)[:-1]


class StackedClassifier(ClassifierMixin, _Stacked):
    __doc__ = f"""Logistic regression on each block of features, with fused probabilities.

    {_Stacked.__doc__}"""

    def fit(
        self,
        X: ArrayLike,
        y: ArrayLike,
        held_out: ArrayLike | None = None,
        *,
        per_class: bool = False,
    ) -> StackedClassifier:
        """`held_out` is a bool for each sample. With `per_class`, the published protocol chooses
        by the mean accuracy of the classes.
        """
        features, y = validate_data(self, X, y, dtype=_FLOATS)
        check_classification_targets(y)
        self.classes_, labels = np.unique(y, return_inverse=True)
        if len(self.classes_) < 2:
            raise ValueError("y has 1 class, and a classifier needs two or more.")
        self._score = scores.mean_per_class if per_class else scores.top1
        held = self._held_out(held_out, labels)
        # A class that is only among the held-out samples could not be learnt otherwise.
        self._fit(features, labels.astype(np.int64), held & np.isin(labels, labels[~held]))
        return self

    def predict_proba(self, X: ArrayLike) -> np.ndarray:
        return self._predict(X)[-1]

    def predict(self, X: ArrayLike) -> np.ndarray:
        best = self.predict_proba(X).argmax(axis=1)
        return self.classes_[best]

    def _sweep(self, train: _Pair, held_out: _Pair) -> Choice:
        published = (logistic.PUBLISHED, self._score) if self.protocol == "published" else ()
        return logistic.sweep_logistic(train, held_out, len(self.classes_), *published)

    def _solve(self, samples: _Pair, choice: Choice | None) -> Head:
        features, labels = samples
        classes = len(self.classes_)
        if choice is None:
            return logistic.fit_logistic(Basis(features), labels, classes, None)
        basis = choice.basis.extended(features)
        return logistic.fit_logistic(basis, labels, classes, choice.penalty, choice.head)

    def _add(self, stacker: Stacker, predictions: Tensor, targets: Tensor) -> None:
        stacker.add(predictions, torch.nn.functional.one_hot(targets, len(self.classes_)))


class StackedRegressor(MultiOutputMixin, RegressorMixin, _Stacked):
    __doc__ = f"""Ridge regression on each block of features, with fused values. A target that is
    NaN is left out of the fit and of `score`.

    {_Stacked.__doc__}"""

    def fit(
        self, X: ArrayLike, y: ArrayLike, held_out: ArrayLike | None = None
    ) -> StackedRegressor:
        """`held_out` is a bool for each sample."""
        if y is None:
            raise ValueError("StackedRegressor requires y to be passed, but the target y is None.")
        features, y = validate_data(self, X, dtype=_FLOATS), _targets(y)
        check_consistent_length(features, y)
        self._flat = y.ndim == 1
        y = y.reshape(len(y), -1)
        if (empty := np.isnan(y).all(axis=0)).any():
            raise ValueError(f"Column {empty.argmax()} of y is NaN in every sample.")
        self._fit(features, y, self._held_out(held_out, np.zeros(len(y))))
        return self

    def predict(self, X: ArrayLike) -> np.ndarray:
        values = self._predict(X)[-1]
        return values[:, 0] if self._flat else values

    def score(self, X: ArrayLike, y: ArrayLike, sample_weight: ArrayLike | None = None) -> float:
        """R², as a mean over the targets that vary."""
        predictions = self._predict(X)[-1]
        targets = _targets(y).reshape(predictions.shape)
        weights = np.ones(len(targets))
        if sample_weight is not None:
            weights = check_array(sample_weight, ensure_2d=False, input_name="sample_weight")
            check_consistent_length(targets, weights)
        each = []
        for truth, guess in zip(targets.T, predictions.T, strict=True):
            counted = ~np.isnan(truth) & (weights != 0)
            if len(np.unique(truth[counted])) > 1:
                each.append(
                    r2_score(truth[counted], guess[counted], sample_weight=weights[counted])
                )
        return float(np.mean(each)) if each else np.nan

    def _sweep(self, train: _Pair, held_out: _Pair) -> Choice:
        penalties = ridge.PUBLISHED if self.protocol == "published" else None
        return ridge.sweep_ridge(train, held_out, penalties)

    def _solve(self, samples: _Pair, choice: Choice | None) -> Head:
        return ridge.fit_ridge(*samples, choice.penalty if choice else None)

    def _add(self, stacker: Stacker, predictions: Tensor, targets: Tensor) -> None:
        scale = targets.isfinite().double()
        if self.protocol != "published":  # each target counts alike, as it does in the score
            spread = (targets - targets.nanmean(dim=0)).square().nanmean(dim=0).sqrt()
            scale *= torch.where(scores.varies(targets), 1 / spread, 0)
        stacker.add(predictions * scale, targets.nan_to_num() * scale)


def _targets(y: ArrayLike) -> np.ndarray:
    options = {"ensure_2d": False, "ensure_all_finite": "allow-nan", "input_name": "y"}
    return check_array(y, dtype=np.float64, order="C", **options)
