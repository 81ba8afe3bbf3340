"""Features that other code of the same version kept are not read."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from readout_samples import write_colours

import qd4v_core
import qd4v_tools

COUNT_PASSES = """
import sys, torch
from qd4v_core.models.bank import Bank
from qd4v_core.models.loading import load_extractor
from qd4v_core.parallel.processes import Processes
from qd4v_tools.readout.cache import FeatureCache
from qd4v_tools.readout.data.sources import Source
from qd4v_tools.readout.data.views import View
from qd4v_tools.readout.features import POOLED
from qd4v_tools.readout.settings import Settings

passes = []
torch.nn.modules.module.register_module_forward_hook(lambda *_: passes.append(1))
extractor = load_extractor(sys.argv[1]).eval()
data = Source.parse(sys.argv[2]).read()
cache = FeatureCache(extractor, View(32, "whole"), Settings(), Processes(torch.device("cpu")))
cache.of(data, [POOLED])
print(bool(passes))
passes.clear()
inputs = extractor.prepare(torch.ones(1, 3, 32, 32))
Bank().rounded(extractor, inputs, [extractor.feature_info[0].last])
print(bool(passes))
"""


@pytest.mark.slow
def test_features_are_made_again_once_the_code_that_makes_them_changes(backbone, tmp_path):
    data, code = write_colours(tmp_path / "data"), tmp_path / "code"
    for package in (qd4v_core, qd4v_tools):
        shutil.copytree(Path(package.__file__).parent, code / package.__name__)
    paths = os.pathsep.join(filter(None, [str(code), os.environ.get("PYTHONPATH")]))
    own = {**os.environ, "PYTHONPATH": paths, "QD4V_CACHE": str(tmp_path / "cache")}

    def computed(edited=None):
        """Whether a readout's features were, and whether a dense task's maps were."""
        if edited:
            (code / edited).write_text((code / edited).read_text() + "CHANGED = True\n")
        command = [sys.executable, "-c", COUNT_PASSES, backbone, data]
        return subprocess.check_output(command, env=own, cwd=code, text=True).split()

    assert computed() == ["True", "True"]
    assert computed("qd4v_tools/readout/report.py") == ["False", "False"]
    assert computed("qd4v_tools/readout/data/views.py") == ["True", "False"]
    assert computed("qd4v_core/models/accel/folding.py") == ["True", "True"]
