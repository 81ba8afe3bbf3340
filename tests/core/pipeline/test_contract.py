"""What the driver assumes of every task."""

import copy
import dataclasses
import json
from dataclasses import replace
from functools import partial

import counting
import numpy as np
import pytest
import torch
from PIL import Image
from readout_samples import write_colours
from samples import QUICK_DETECTOR, assert_same_state, contents, write_discs

from qd4v_core.data.decoding.images import read_image
from qd4v_core.models.bank import Bank
from qd4v_core.parallel.processes import Processes
from qd4v_core.pipeline import training
from qd4v_core.pipeline.storing import load_model, save_model
from qd4v_core.pipeline.task import Resources
from qd4v_core.prediction.results import Result
from qd4v_core.storage.checkpoints import Checkpoints
from qd4v_core.storage.feature_store import FeatureStore
from qd4v_core.storage.work_dirs import own_run
from qd4v_tools.scenes import write_scenes, write_voc_scenes
from qd4v_tools.tasks import TASKS, given, options_of, task_named

pytestmark = pytest.mark.lengthy

CPU = torch.device("cpu")
SPLITS = {"train": 8, "val": 3, "test": 4}
# For each kind, what writes its data, and settings that make it quick.
QUICK = {
    "segmenter": (
        partial(write_scenes, counts=SPLITS, size=(48, 40)),
        {"train_cfg.steps": 12, "train_cfg.max_locations": 2000},
    ),
    "detector": (
        partial(write_voc_scenes, counts=SPLITS, size=(96, 96)),
        {**QUICK_DETECTOR, "QD4V.VIEWS": 1, "QD4V.PRESET": "fast"},
    ),
    "readout": (write_colours, {}),
    "counter": (partial(write_discs, images=30), {}),
}


@dataclasses.dataclass
class Fitted:
    task: object
    settings: object
    prepared: training.Prepared
    resources: Resources
    model: object
    stored: dict
    outputs: list
    written: set

    def score(self, model, outputs):
        return self.task.score(model, self.prepared.data, self.prepared.parts.report, outputs)


@pytest.fixture(scope="module", params=QUICK)
def fitted(request, tmp_path_factory, backbone):
    kind, top = request.param, tmp_path_factory.mktemp(request.param)
    write, options = QUICK[kind]
    write(top / "data")
    before = contents(top)
    with pytest.MonkeyPatch.context() as patch, Checkpoints.temporary() as checkpoints:
        patch.setitem(TASKS, "counter", counting.ENTRY)
        patch.chdir(top)
        task, flags = task_named(kind), given(data=top / "data", backbone=backbone, folds=0)
        settings = task.configure(None, options_of(kind, flags, options), CPU)
        prepared = training.prepare(task, settings, Processes(CPU))
        resources = Resources(Processes(CPU), Bank(FeatureStore.named(None)), checkpoints)
        model, resources = training.fit(task, prepared, resources)
        outputs = task.predict(model, prepared.data, prepared.parts.report, resources)
        written = {name for name, x in contents(top).items() if before.get(name) != x}
        stored = copy.deepcopy(dict(task.store(model).tensors))
        yield Fitted(task, settings, prepared, resources, model, stored, outputs, written)


def test_every_task_in_the_table_is_held_to_the_contract():
    assert set(TASKS) <= set(QUICK)


def test_it_is_fitted_with_no_run_and_writes_nothing(fitted):
    assert fitted.model.record["fit"]
    assert fitted.written == set()


def test_its_settings_are_frozen(fitted):
    with pytest.raises(dataclasses.FrozenInstanceError):
        setattr(fitted.settings, dataclasses.fields(fitted.settings)[0].name, None)


def test_its_record_and_identity_are_plain_data(fitted):
    task, data, parts = fitted.task, fitted.prepared.data, fitted.prepared.parts
    json.dumps([fitted.model.record, task.identify(fitted.model, data, parts)], allow_nan=False)
    about = task.describe(fitted.model)
    assert len(about.branches) == len(about.sources) == len(about.weights) == 3
    assert sum(about.weights) == pytest.approx(1, abs=1e-4)
    assert about.data == data.splitter.root


def test_resampling_counts_each_image_as_often_as_it_is_told(fitted):
    task, model, data = fitted.task, fitted.model, fitted.prepared.data
    items, outputs = fitted.prepared.parts.report, fitted.outputs
    scores = fitted.score(model, outputs)
    assert list(scores.by_branch) == [*task.describe(model).branches, "fused"]
    times = np.ones((2, len(items)), int)
    times[1, -1] = 0
    fewer = task.score(model, data, items[:-1], outputs[:-1])
    for branch in ("baseline", "fused"):
        expected = [own.by_branch[branch][scores.metric] for own in (scores, fewer)]
        assert scores.resampled(branch, times)[scores.metric] == pytest.approx(expected, abs=1e-3)


def test_a_stored_model_is_the_model(fitted, tmp_path):
    task = fitted.task
    with own_run(tmp_path / "run", task.command) as run:
        save_model(task, fitted.model, run)
    model, data = task.reopen(load_model(task, tmp_path / "run"), None, {})
    assert_same_state(task.store(model).tensors, fitted.stored)
    assert model.record == json.loads(json.dumps(fitted.model.record))
    assert data.splitter.root == fitted.prepared.data.splitter.root
    items = fitted.prepared.parts.report
    outputs = task.predict(model, fitted.prepared.data, items, fitted.resources)
    scores = fitted.score(model, outputs).by_branch
    assert scores == fitted.score(fitted.model, fitted.outputs).by_branch


def test_its_predictor_gives_a_result_that_can_be_drawn_for_each_image(fitted):
    splitter, items = fitted.prepared.data.splitter, fitted.prepared.parts.report
    images = [read_image(splitter.source_of(items[0])), Image.new("RGB", (70, 45))]
    results = fitted.task.predictor(fitted.model, CPU, {})(images)
    assert all(isinstance(result, Result) for result in results)
    assert [result.plot().size for result in results] == [image.size for image in images]


def test_a_fit_owes_nothing_to_the_fits_before_it(fitted):
    """Or a fold would know the images that it is scored on."""
    task, prepared = fitted.task, fitted.prepared
    data, parts = prepared.data, prepared.parts
    others = replace(parts, fit=[*parts.fit, *parts.report], report=[])
    with Checkpoints.temporary() as checkpoints:
        resources = replace(fitted.resources, checkpoints=checkpoints)
        task.fit(prepared.model, data, others, replace(resources, fold=1))
        again, _ = training.fit(task, prepared, resources)
    assert_same_state(task.store(again).tensors, fitted.stored)
