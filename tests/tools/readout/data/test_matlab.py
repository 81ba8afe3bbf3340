import subprocess
import sys

import numpy as np
from scipy.io import savemat

UNGUARDED = """
import sys
from pathlib import Path
from qd4v_tools.readout.data.matlab import read_mat

sys.platform = "darwin"  # where processes are spawned, and not forked
print(read_mat(Path(sys.argv[1]), "joints").sum())
"""


def test_a_script_needs_no_main_guard_and_runs_once(tmp_path):
    savemat(tmp_path / "joints.mat", {"joints": np.ones((3, 14, 2))})
    (tmp_path / "script.py").write_text(UNGUARDED)
    command = [sys.executable, tmp_path / "script.py", tmp_path / "joints.mat"]
    result = subprocess.run(command, capture_output=True, text=True)
    assert (result.stdout, result.stderr) == ("84.0\n", "")
