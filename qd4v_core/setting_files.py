"""Reads a dataclass of settings from YAML files and options."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any, TypeVar, cast, get_type_hints

import yaml
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from qd4v_core.errors import InputError
from qd4v_core.settings import require_known, validated
from qd4v_core.storage.upgrades import is_runs_config, upgraded_config, upgraded_recipe

T = TypeVar("T")
_Layer = tuple[str, dict[Any, Any]]


def read_settings(
    kind: type[T],
    config: Path | None,
    options: Mapping[str, Any],
    shipped: Path | None = None,
    under: Sequence[Path] = (),
) -> T:
    """The defaults, overridden by the files `under`, by a file's `base`, by the file, and by
    `options`, which may be text. A base is looked for beside the file, and then in `shipped`.
    """
    layers = []
    for path in filter(None, [*under, config]):
        layers += _read_layers(path, shipped, ())
    hints = get_type_hints(kind)
    given = {key: _from_text(key, value, hints.get(key)) for key, value in options.items()}
    merged = asdict(cast(Any, kind)())
    for place, layer in [*layers, ("--cfg-options", given)]:
        require_known(kind, layer, place)
        if "steps" in hints and any(layer.get(key) is not None for key in ("steps", "epochs")):
            layer = {"steps": None, "epochs": None, **layer}  # the later length replaces the other
        merged.update(layer)
    try:  # a value may refer to another, as in ${size}
        resolved: Any = OmegaConf.to_container(OmegaConf.create(merged), resolve=True)
    except OmegaConfBaseException as error:
        cause = str(error).partition("\n")[0]
        raise InputError(f"The setting {error.full_key} is wrong. {cause}.") from None
    return validated(kind, resolved)


def _from_text(key: str, value: Any, hint: object) -> Any:
    if value in ("null", "None"):
        return None
    if not str(hint).startswith("list") or not isinstance(value, str):
        return str(value) if isinstance(value, Path) else value
    try:
        return yaml.safe_load(value.replace(":", ": "))
    except (yaml.YAMLError, ValueError):
        raise InputError(f"--cfg-options: the setting {key} is not a YAML list.") from None


def _read_layers(path: Path, shipped: Path | None, above: tuple[Path, ...]) -> list[_Layer]:
    if path.resolve() in above:
        raise InputError(f"The config {path} is its own base. Remove one `base` line.")
    layer = _read_yaml(path)
    if is_runs_config(path):
        layer = upgraded_recipe(layer) if "diversity" in layer else upgraded_config(layer)
    base = layer.pop("base", None)
    if base is None:
        return [(str(path), layer)]
    found = path.parent / str(base)
    if shipped is not None and (not found.is_file() or found == path):
        fallback = shipped / Path(str(base)).name
        found = fallback if fallback.is_file() else found
    return [*_read_layers(found, shipped, (*above, path.resolve())), (str(path), layer)]


def _read_yaml(path: Path) -> dict[Any, Any]:
    if not path.is_file():
        raise InputError(f"The config {path} does not exist. Check the path, or leave it out.")
    try:
        layer = OmegaConf.load(path)
    except (yaml.YAMLError, OmegaConfBaseException, OSError, UnicodeDecodeError) as error:
        raise InputError(f"{path} is not valid YAML: {' '.join(str(error).split())}") from None
    if not isinstance(layer, DictConfig):
        raise InputError(f"{path} must hold `key: value` lines, not a list.")
    return cast(dict[Any, Any], OmegaConf.to_container(layer))
