"""Reads MATLAB's ``.mat`` files, in which many published sets keep their labels."""

import pickle
import subprocess
import sys
from pathlib import Path
from typing import Any

from qd4v_core.errors import InputError
from qd4v_core.shrinking import raise_if_out_of_memory

# Its arguments are the file, the variable and our `sys.path`. It answers with a value or an error.
_READER = """
import sys
path, name, *sys.path = sys.argv[1:]
import pickle
try:
    from scipy.io import loadmat
    answer = pickle.dumps(loadmat(path, simplify_cells=True)[name])
except Exception as error:
    answer = pickle.dumps(error)
sys.stdout.buffer.write(answer)
"""


def read_mat(path: Path, name: str) -> Any:
    """In an interpreter of its own, since a damaged file can crash SciPy's reader.

    A process that `multiprocessing` spawned would first run the user's script again.
    """
    command = [sys.executable, "-c", _READER, str(path), name, *map(str, sys.path)]
    try:
        reader = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, check=False)
    except OSError as error:
        raise_if_out_of_memory(error, path)
        raise
    cause = "the file is damaged"
    if reader.returncode == 0:
        answer = pickle.loads(reader.stdout)
        if not isinstance(answer, Exception):
            return answer
        raise_if_out_of_memory(answer, path)
        cause = repr(answer)
    raise InputError(f"{path} has no readable '{name}' ({cause}). Copy it again.")
