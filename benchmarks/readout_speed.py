"""The readouts' sweeps and episodes against scikit-learn, on real features of one backbone.

Every side gets the same float32 features, published penalties and train/val split. It chooses a
penalty on val, fits again on both, and is scored on test. The peers run with scikit-learn's own
tolerances, and with enough iterations to meet them. Ridge is timed on the joints' complete
images, since RidgeCV cannot mask, and again on all, where the loop fits each joint by itself.
"""

from __future__ import annotations

import argparse
import json
import time
import warnings
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from machine import describe_machine
from sklearn.linear_model import LogisticRegression, LogisticRegressionCV, Ridge, RidgeCV
from sklearn.model_selection import PredefinedSplit

from qd4v_core.devices import choose_device
from qd4v_core.models.loading import load_extractor
from qd4v_core.parallel.processes import Processes
from qd4v_tools.readout.cache import FeatureCache
from qd4v_tools.readout.data.dataset import Data
from qd4v_tools.readout.data.sources import Source
from qd4v_tools.readout.data.views import View
from qd4v_tools.readout.estimators import StackedClassifier, StackedRegressor
from qd4v_tools.readout.features import POOLED
from qd4v_tools.readout.settings import Settings
from qd4v_tools.readout.solvers import logistic, ridge, scores
from qd4v_tools.readout.solvers.episodes import draw_episodes, solve_episodes


def race(sides: Mapping[str, Callable[[], float]]) -> dict[str, dict[str, float]]:
    """Each side gives its score. One that takes under 3 seconds is timed at its best of three."""
    found = {}
    for name, run in sides.items():
        times: list[float] = []
        while len(times) < 3 and (not times or times[0] < 3):
            start = time.perf_counter()
            score = run()
            times.append(time.perf_counter() - start)
        found[name] = {"score": round(100 * score, 2), "seconds": round(min(times), 3)}
    for own in found.values():
        own["over ours"] = round(own["seconds"] / found["ours"]["seconds"], 1)
    return found


def divide(features: np.ndarray, data: Data) -> tuple[Any, ...]:
    """X, y and the val mask of train and val, and then test's X and y."""
    test = data.splits == "test"
    held = data.splits[~test] == "val"
    return features[~test], data.targets[~test], held, features[test], data.targets[test]


def classification(features: np.ndarray, data: Data, device: str) -> dict[str, Any]:
    X, y, held, *test = divide(features, data)
    strengths = [1 / penalty for penalty in logistic.PUBLISHED]

    def loop() -> float:
        def fit(C: float, rows: Any) -> LogisticRegression:
            return LogisticRegression(C=C, max_iter=1000).fit(X[rows], y[rows])

        best = max(strengths, key=lambda C: fit(C, ~held).score(X[held], y[held]))
        return fit(best, slice(None)).score(*test)

    ours = StackedClassifier(protocol="published", device=device)
    split = PredefinedSplit(np.where(held, 0, -1))
    peer = LogisticRegressionCV(Cs=strengths, cv=split, max_iter=1000, scoring="accuracy")
    return race(
        {
            "ours": lambda: ours.fit(X, y, held).score(*test),
            "the loop": loop,
            "LogisticRegressionCV": lambda: peer.fit(X, y).score(*test),
        }
    )


def regression(features: np.ndarray, data: Data, device: str) -> dict[str, Any]:
    X, y, held, test_x, test_y = divide(features, data)
    complete = np.isfinite(y).all()

    def r2(predictions: np.ndarray, targets: np.ndarray) -> float:
        return scores.r2_each(torch.tensor(predictions), torch.tensor(targets)).mean().item()

    def fit(alpha: float, rows: np.ndarray, inputs: np.ndarray) -> np.ndarray:
        groups = [y] if complete else np.hsplit(y, y.shape[1] // 2)
        known = (rows & np.isfinite(own[:, 0]) for own in groups)
        fits = (Ridge(alpha).fit(X[k], own[k]) for k, own in zip(known, groups, strict=True))
        return np.hstack([own.predict(inputs) for own in fits])

    def loop() -> float:
        best = max(ridge.PUBLISHED, key=lambda alpha: r2(fit(alpha, ~held, X[held]), y[held]))
        return r2(fit(best, held | ~held, test_x), test_y)

    def sweep(cv: PredefinedSplit | None) -> float:
        return RidgeCV(ridge.PUBLISHED, cv=cv).fit(X, y).score(test_x, test_y)

    ours = StackedRegressor(protocol="published", device=device)
    sides = {"ours": lambda: ours.fit(X, y, held).score(test_x, test_y), "the loop": loop}
    if complete:
        for name, cv in (
            ("RidgeCV", PredefinedSplit(np.where(held, 0, -1))),
            ("RidgeCV leaving one out", None),
        ):
            sides[name] = partial(sweep, cv)
    return race(sides)


def episodes(features: np.ndarray, data: Data, device: str, shots: int) -> dict[str, Any]:
    test = data.splits == "test"
    X, rows = features[test], draw_episodes(data.targets[test], data.names, (2000, 5, shots, 15), 0)
    taught, asked = np.repeat(range(5), shots), np.repeat(range(5), 15)

    def ours() -> float:
        blocks = torch.tensor(X, device=device)[None]
        return solve_episodes(blocks, torch.tensor(rows), shots, 1, [0], False)[0].mean().item()

    def one(episode: np.ndarray) -> float:
        peer = LogisticRegression(max_iter=1000).fit(X[episode[:, :shots].ravel()], taught)
        return peer.score(X[episode[:, shots:].ravel()], asked)

    return race({"ours": ours, "the loop": lambda: float(np.mean([one(x) for x in rows]))})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--classes", type=Path, required=True, help="with train, val and test")
    parser.add_argument("--keypoints", type=Path, required=True, help="the same")
    parser.add_argument("--backbone", default="resnet50.a1_in1k")
    parser.add_argument("--device", default="auto")
    args = parser.parse_args()
    warnings.simplefilter("ignore")
    device, ensemble, kept = choose_device(args.device), load_extractor(args.backbone), []
    for path, frame in ((args.classes, "centre"), (args.keypoints, "whole")):
        data = Source(path).read()
        cache = FeatureCache(ensemble, View(224, frame), Settings(), Processes(device))
        found = cache.of(data, [POOLED])
        kept.append((found[POOLED][-1].numpy(), data))
    classes, (features, data), where = kept[0], kept[1], str(device)
    complete = np.flatnonzero(np.isfinite(data.targets).all(axis=1))
    races = {
        "Logistic sweep": classification(*classes, where),
        "Ridge sweep": regression(features[complete], data.take(complete), where),
        "Masked ridge sweep": regression(features, data, where),
        **{f"2,000 {shots}-shot episodes": episodes(*classes, where, shots) for shots in (1, 5)},
    }
    ratios = {
        f"{name}, against {peer}": figures["over ours"]
        for name, sides in races.items()
        for peer, figures in sides.items()
        if peer != "ours"
    }
    result = {"machine": describe_machine(), **races, "ratios": ratios}
    print(json.dumps(result, indent=2))


if __name__ == "__main__":
    main()
