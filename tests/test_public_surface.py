"""``public_surface.txt`` has a line for each public thing, with the names that it takes."""

import contextlib
import inspect
import io
import re
from pathlib import Path

import qd4v
import qd4v_dense.det
import qd4v_dense.seg

# isort: split
from detectron2.config import get_cfg
from detectron2.modeling import BACKBONE_REGISTRY, META_ARCH_REGISTRY, ROI_HEADS_REGISTRY
from mmseg import registry

from qd4v_core.settings import keys_of as keys_of_fields
from qd4v_dense.data.masks.data import SETTINGS
from qd4v_dense.pixels.backbone import KEYS as BACKBONE_KEYS
from qd4v_dense.pixels.decoders import HEADS
from qd4v_dense.pixels.fitting import SolverSettings
from qd4v_dense.pixels.fusion import Fusion
from qd4v_pretrain.train.recipe import Recipe
from qd4v_tools.cli import COMMANDS, main
from qd4v_tools.console import shipped_configs
from qd4v_tools.readout.settings import Settings

LISTED = Path(__file__).with_name("public_surface.txt")


def arguments_of(thing):
    if not callable(thing) or thing is qd4v.InputError:
        return []
    if thing.__name__.endswith(("Result", "Model")) and thing.__name__ in qd4v.__all__:
        # A program is given these, and reads their attributes.
        names = [*dir(thing), *getattr(thing, "__dataclass_fields__", ())]
        return [name for name in names if not name.startswith("_")]
    named = inspect.signature(thing).parameters.values()
    return [x.name for x in named if x.kind not in (x.VAR_KEYWORD, x.VAR_POSITIONAL)]


def flags_of(command):
    with contextlib.redirect_stdout(io.StringIO()) as text, contextlib.suppress(SystemExit):
        main([command, "--help"])
    options = re.findall(r"^  (--.*?)(?:  |$)", text.getvalue(), flags=re.M)
    return re.findall(r"--[a-z0-9-]+", " ".join(options))


def keys_of(section, prefix=""):
    for key, value in section.items():
        yield from keys_of(value, f"{prefix}{key}.") if isinstance(value, dict) else [prefix + key]


def surface():
    found = {f"qd4v {command}": flags_of(command) for command in COMMANDS}
    for module in (qd4v, qd4v_dense.det):
        for name in module.__all__:
            found[f"{module.__name__}.{name}"] = arguments_of(getattr(module, name))
    for kind in registry.__all__:
        for name, built in getattr(registry, kind).module_dict.items():
            if built.__module__.startswith("qd4v"):
                found[f"mmseg {name}"] = arguments_of(built)
    # These take their settings as keywords.
    found["mmseg QDBackbone"] = [key for key in BACKBONE_KEYS if key != "type"]
    for name, settings in HEADS.items():
        found[f"mmseg {name}"] += keys_of_fields(settings)
    registered = (*BACKBONE_REGISTRY, *META_ARCH_REGISTRY, *ROI_HEADS_REGISTRY)
    found["detectron2"] = [name for name, _ in registered if "qd" in name.lower()]
    sections = {"pretrain": Recipe, "readout": Settings, "fusion": Fusion, "solver": SolverSettings}
    found.update({f"{name} keys": keys_of_fields(own) for name, own in sections.items()})
    found["dataset keys"] = SETTINGS
    qd4v_dense.det.add_qd4v_config(cfg := get_cfg())
    found["QD4V keys"] = list(keys_of(cfg.QD4V))
    configs = (x.relative_to(shipped_configs()) for x in shipped_configs().rglob("*.*"))
    found["configs"] = sorted(
        str(x) for x in configs if x.suffix in (".py", ".yaml") and x.name != "__init__.py"
    )
    return found


def test_no_public_name_goes_and_none_comes_unlisted():
    lines = (line.split(":") for line in LISTED.read_text().splitlines())
    assert {thing: set(names) for thing, names in surface().items()} == {
        thing: set(names.split()) for thing, names in lines
    }


def test_each_command_is_a_function():
    assert {name.replace("-", "_") for name in COMMANDS} < set(qd4v.__all__)
