"""Reads configs and ``--cfg-options`` as mmengine does, where they need nothing but `_base_`.

A config is nested dicts. tests/dense/pixels/task/test_config_files.py holds the two readings equal.
"""

import ast
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from pprint import pformat
from types import SimpleNamespace
from typing import Any

import qd4v_configs

Config = dict[str, Any]

SHIPPED = Path(qd4v_configs.__file__).parent
_BASE = "_base_"
_DELETE = "_delete_"
_PLAIN_IMPORTS = (None, {"imports": ["qd4v_dense.seg"]})


def read_plainly(path: Path) -> Config | None:
    """None if it, or a base of it, takes more than assignments and one base."""
    text = path.read_text(encoding="utf-8")
    if path.suffix != ".py" or "{{" in text:
        return None
    tree = ast.parse(text, str(path))
    if not all(isinstance(line, ast.Assign) for line in tree.body) or _changes_things(tree):
        return None
    base: Config | None = {}
    for line in [line for line in tree.body if ast.unparse(line).startswith(f"{_BASE} =")]:
        assert isinstance(line, ast.Assign)
        named = ast.literal_eval(line.value)
        names = [named] if isinstance(named, str) else named
        if len(names) != 1 or "::" in names[0]:
            return None
        base = read_plainly(path.parent / names[0])
        tree.body.remove(line)
    if base is None:
        return None
    variables = {_BASE: SimpleNamespace(**base)}
    exec(compile(tree, str(path), "exec"), variables)
    own = {k: x for k, x in variables.items() if k != _BASE and not k.startswith("__")}
    cfg = merged(base, own)
    return cfg if cfg.get("custom_imports") in _PLAIN_IMPORTS else None


def _changes_things(tree: ast.AST) -> bool:
    """Whether it may alter a value in place, or look deeper into its base than one name."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute) and ast.unparse(node.value) != _BASE:
            return True
        if isinstance(node, ast.Attribute | ast.Subscript) and isinstance(node.ctx, ast.Store):
            return True
        if isinstance(node, ast.Lambda):
            return True
    return False


def copied(value: Any) -> Any:
    """Unlike a deep copy, it leaves no two sections as one object."""
    if isinstance(value, Mapping):
        return {key: copied(item) for key, item in value.items()}
    return type(value)(map(copied, value)) if type(value) in (list, tuple) else value


def merged(base: Any, changes: Any) -> Any:
    """A dict is merged into a dict, or by its numbered keys into a list, unless it has
    ``_delete_``. Anything else takes the place of what was there.
    """
    if not isinstance(changes, Mapping):
        return copied(changes)
    found = {} if changes.get(_DELETE) else copied(base)
    if not isinstance(found, dict | list):
        raise TypeError(f"{base!r} is not a dict of settings. Add {_DELETE}=True to replace it.")
    for key, value in changes.items():
        if isinstance(found, list):
            found[int(key)] = merged(found[int(key)], value)
        elif key != _DELETE:
            found[key] = merged(found.get(key, {}), value)
    return found


def with_value(cfg: Config, dotted: str, value: Any) -> Config:
    for key in reversed(dotted.split(".")):
        value = {key: value}
    return merged(cfg, value)


def value_at(cfg: Mapping[str, Any], dotted: str) -> Any:
    found: Any = cfg
    for part in dotted.split("."):
        if isinstance(found, list | tuple):
            found = {str(index): item for index, item in enumerate(found)}
        found = found.get(part) if isinstance(found, Mapping) else None
    return found


def datasets_in(section: Mapping[str, Any]) -> Iterator[Any]:
    """Those inside any wrappers, such as ``RepeatDataset`` and ``ConcatDataset``."""
    inner = section.get("datasets") or list(filter(None, [section.get("dataset")]))
    if not inner:
        yield section
    for own in inner:
        yield from datasets_in(own)


def as_python(cfg: Config) -> str:
    """mmengine's own formatter takes many seconds over a long list of classes."""
    return "".join(
        f"{key} = {pformat(value, width=100, compact=True, sort_dicts=False)}\n"
        for key, value in cfg.items()
    )


def read_value(text: str) -> Any:
    """Of an option: a number, a boolean, None, a word, or a list or tuple of those."""
    text = text.strip("'\"").replace(" ", "")
    brackets = text[:1] + text[-1:]
    if brackets in ("()", "[]"):
        items = [read_value(item) for item in _items(text[1:-1])]
        return tuple(items) if brackets == "()" else items
    if "," in text:
        return [read_value(item) for item in _items(text)]
    for number in (int, float):
        with suppress(ValueError):
            return number(text)
    if text.lower() in ("true", "false"):
        return text.lower() == "true"
    return None if text == "None" else text


def _items(text: str) -> list[str]:
    """What lies between the commas that are outside all brackets."""
    items: list[str] = []
    item = None
    for piece in text.split(","):
        item = piece if item is None else f"{item},{piece}"
        if item.count("(") == item.count(")") and item.count("[") == item.count("]"):
            items.append(item)
            item = None
    if item is not None:
        raise ValueError(f"The brackets in {text} do not match.")
    return items if items[-1] else items[:-1]
