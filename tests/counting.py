"""A fourth task, which the driver has never heard of: how many discs does an image show?

Its data is a folder of images with a ``counts.csv``. Each branch gets a ridge regression on its
pooled features, and held-out images weight the branches.
"""

import csv
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

from qd4v_core.data.decoding.images import read_image
from qd4v_core.data.fingerprints import fingerprint
from qd4v_core.data.roles import Splitter
from qd4v_core.models.features import FeatureExtractor
from qd4v_core.models.loading import load_extractor
from qd4v_core.pipeline.task import Description, Inputs, Labelled, Scores, Stored, Task
from qd4v_core.prediction.model import Predicts
from qd4v_core.prediction.results import Legend, Result
from qd4v_core.settings import validated
from qd4v_tools.tasks import Entry

FLAGS = {"data": "data", "backbone": "backbone", "folds": "folds"}
ENTRY = Entry("counting:Counting", "train-count", "counting", FLAGS)


@dataclass(frozen=True)
class Settings:
    data: str = ""
    backbone: str = ""
    folds: int | None = None
    l2: float = 0.1


class Counted(NamedTuple):
    image: Path
    count: int


class Counts(Labelled):
    def fingerprint(self, items):
        return fingerprint(part for item in items for part in (item.image, str(item.count)))


@dataclass(frozen=True)
class Counter:
    settings: Settings
    extractor: FeatureExtractor
    heads: torch.Tensor | None = None  # (branches, features + 1)
    weights: torch.Tensor | None = None
    record: dict = field(default_factory=dict)

    @torch.no_grad()
    def features(self, image, compute=FeatureExtractor.compute):
        """(branches, features + 1)"""
        pixels = torch.from_numpy(np.array(image)).permute(2, 0, 1)[None] / 255
        names = [member.last for member in self.extractor.feature_info]
        maps = compute(self.extractor, self.extractor.prepare(pixels), names, torch.float32)
        pooled = torch.cat([maps[name].mean(dim=(2, 3)) for name in names]).double()
        return torch.nn.functional.pad(pooled, (0, 1), value=1.0)

    def counts(self, features):
        """Each branch's, and then the fusion's."""
        each = (features * self.heads).sum(dim=1)
        return [*each.tolist(), float(each @ self.weights)]


class WithinOne(Scores):
    metric = "within_one"

    def __init__(self, names, items, outputs):
        errors = np.array(outputs) - np.array([[item.count] for item in items])
        self.right = dict(zip([*names, "fused"], 100.0 * (abs(errors.T) <= 1), strict=True))
        self.by_branch = {name: {self.metric: own.mean()} for name, own in self.right.items()}

    def resampled(self, branch, times):
        return {self.metric: times @ self.right[branch] / times.sum(axis=1)}


@dataclass(frozen=True, eq=False)
class Count(Result):
    count: float


class Predictor(Predicts):
    legend = Legend(["discs"])

    def __init__(self, model):
        self.model = model

    def __call__(self, images):
        counts = [self.model.counts(self.model.features(image))[-1] for image in images]
        return [Count(x, self.legend, count) for x, count in zip(images, counts, strict=True)]


class Counting(Task):
    kind = "counter"
    command = "train-count"

    def configure(self, config, options, device):
        return validated(Settings, options)

    def inputs(self, settings):
        return Inputs([settings.data], [settings.backbone])

    def open(self, settings, resumed):
        root = Path(settings.data).resolve()
        with (root / "counts.csv").open() as file:
            items = [Counted(root / name, int(count)) for name, count in csv.reader(file)]
        splitter = Splitter(root, folds=settings.folds or 0)
        return Counts(
            root.name, {"train": items}, splitter, may_choose_folds=settings.folds is None
        )

    def build(self, settings, data, parts, processes):
        resolved = replace(settings, data=str(data.splitter.root))
        return Counter(resolved, load_extractor(settings.backbone).eval())

    def identify(self, model, data, parts):
        return {"l2": model.settings.l2, "the data": data.fingerprint(parts.fit)}

    def fit(self, model, data, parts, resources):
        def table(items):
            rows = [model.features(read_image(x.image), resources.bank.exact) for x in items]
            return torch.stack(rows, dim=1), torch.tensor([x.count for x in items]).double()

        features, counts = table(parts.fit)  # (branches, images, features + 1)
        spread = features.std(dim=1).mean() ** 2
        penalty = model.settings.l2 * spread * torch.eye(features.shape[2])
        heads = torch.linalg.solve(features.mT @ features + penalty, features.mT @ counts)
        features, counts = table(parts.held_out or parts.fit)
        errors = ((features @ heads[:, :, None])[:, :, 0] - counts).square().mean(dim=1)
        weights = (1 / errors) / (1 / errors).sum()
        return replace(model, heads=heads, weights=weights, record={"fit": {"method": "ridge"}})

    def predict(self, model, data, items, resources):
        images = (read_image(item.image) for item in items)
        return [model.counts(model.features(image, resources.bank.exact)) for image in images]

    def score(self, model, data, items, outputs):
        return WithinOne(model.extractor.names, items, outputs)

    def describe(self, model):
        names, sources = model.extractor.names, model.extractor.sources
        weights, data = model.weights.tolist(), Path(model.settings.data)
        return Description("counting", WithinOne.metric, ["discs"], names, sources, weights, data)

    def store(self, model):
        tensors = {"heads": model.heads, "weights": model.weights, **model.extractor.state_dict()}
        header = {"config": asdict(model.settings), "spec": asdict(model.extractor.spec)}
        return Stored(tensors, header)

    def restore(self, stored, path):
        tensors = dict(stored.tensors)
        heads, weights = tensors.pop("heads"), tensors.pop("weights")
        extractor = load_extractor(None, stored.header["spec"]).eval()
        extractor.load_state_dict(tensors)
        settings = Settings(**stored.header["config"])
        return Counter(settings, extractor, heads, weights, stored.header["record"])

    def reopen(self, model, folder, flags):
        settings = replace(model.settings, data=str(folder or model.settings.data))
        return model, self.open(settings, None)

    def predictor(self, model, device, flags):
        return Predictor(model)
