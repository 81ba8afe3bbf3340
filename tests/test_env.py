"""The script that builds the environments."""

import os
import subprocess
import sys

from samples import ROOT

RATTLER = """
import atexit, os
atexit.register(os.abort)  # as the real one's threads sometimes do
class VirtualPackage:
    detect = list
async def solve(channels, specs, **_):
    return specs
async def install(records, target_prefix):
    target_prefix.write_text(" ".join(records))
"""


def test_a_crash_at_shutdown_does_not_fail_a_finished_install(tmp_path):
    (tmp_path / "rattler.py").write_text(RATTLER)
    (tmp_path / "conda.txt").write_text("# a comment\npython\n")
    command = [sys.executable, ROOT / "env/create.py", tmp_path / "env", tmp_path / "conda.txt"]
    subprocess.run(command, env={**os.environ, "PYTHONPATH": str(tmp_path)}, check=True)
    assert (tmp_path / "env").read_text() == "python"
