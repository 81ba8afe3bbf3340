"""Imports the user's own modules, which register data sets with a framework."""

import importlib.util
import sys
from collections.abc import Sequence
from pathlib import Path

from qd4v_core.errors import InputError
from qd4v_tools.console import PathLike


def import_modules(modules: PathLike | Sequence[PathLike] | None) -> None:
    """Each is a Python file or a module's name, and is run once however often it is named."""
    for module in [modules] if isinstance(modules, str | Path) else modules or ():
        path = Path(module)
        if (is_file := path.suffix == ".py") and not path.is_file():
            raise InputError(f"--import names {path}, which does not exist. Check the path.")
        # As when it is run as a script, its neighbours can be imported.
        sys.path.insert(0, folder := str(path.resolve().parent if is_file else Path.cwd()))
        try:
            if is_file:
                _import_file(path.resolve())
            else:
                importlib.import_module(str(module))
        except Exception as error:  # a module is a program, and may raise anything
            raise InputError(f"{module} cannot be imported: {error!r}. Correct it.") from None
        finally:
            sys.path.remove(folder)


def _import_file(path: Path) -> None:
    loaded = (vars(x).get("__file__") for x in list(sys.modules.values()) if hasattr(x, "__dict__"))
    if str(path) in loaded:
        return
    name = path.stem if path.stem not in sys.modules else str(path)
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec is not None and spec.loader is not None
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    try:
        spec.loader.exec_module(module)
    except BaseException:
        del sys.modules[name]
        raise
