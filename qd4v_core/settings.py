"""Declares settings with their limits, and checks users' values against them with pydantic."""

import os
from collections.abc import Iterable, Mapping
from dataclasses import field, fields
from functools import reduce
from operator import or_
from types import UnionType
from typing import (
    Annotated,
    Any,
    Literal,
    TypeVar,
    Union,
    cast,
    get_args,
    get_origin,
    get_type_hints,
)

from qd4v_core.errors import InputError, did_you_mean

T = TypeVar("T")

SEED = {"ge": 0, "lt": 2**32}
FRACTION = {"ge": 0, "le": 1}


def setting(default: Any, **limits: Any) -> Any:
    """A dataclass's field, with `checked`'s arguments."""
    if isinstance(default, list | dict):
        return field(default_factory=default.copy, metadata=limits)
    return field(default=default, metadata=limits)


def keys_of(kind: Any) -> list[str]:
    return [entry.name for entry in fields(kind)]


def require_known(kind: Any, keys: Iterable[Any], where: str) -> None:
    known = keys_of(kind)
    for key in keys:
        if key not in known:
            raise InputError(f"{where}: unknown setting '{key}'.{did_you_mean(str(key), known)}")


def validated(kind: type[T], values: Mapping[str, Any], prefix: str = "") -> T:
    """The dataclass `kind`, from a user's values. `prefix` is how the user writes its keys."""
    require_known(kind, values, prefix.rstrip(".") or "The config")
    hints = get_type_hints(kind)
    limits = {entry.name: entry.metadata for entry in fields(cast(Any, kind))}
    return kind(**{x: checked(prefix + x, values[x], hints[x], **limits[x]) for x in values})


def checked(key: str, value: Any, kind: Any, why: str = "", **limits: Any) -> Any:
    """`value`, which may be text, as a `kind`. `limits` are `choices`, or pydantic's bounds."""
    import pydantic  # on first use, since the device tests run where it is not installed

    def limited(own: Any) -> Any:
        if get_origin(own) in (Union, UnionType):
            return reduce(or_, map(limited, get_args(own)))
        if get_origin(own) is list:
            return list[limited(get_args(own)[0])]  # type: ignore[misc]
        if "choices" in limits:
            return Literal[tuple(limits["choices"])]
        return Annotated[own, pydantic.Field(**limits)] if own in (int, float) else own

    config = pydantic.ConfigDict(allow_inf_nan=False, coerce_numbers_to_str=True)
    value = os.fspath(value) if isinstance(value, os.PathLike) else value
    try:
        found = pydantic.TypeAdapter(limited(kind), config=config).validate_python(value)
        if isinstance(found, bool) or not isinstance(value, bool):
            return found
        expected = "a number"
    except pydantic.ValidationError as error:
        expected = " or ".join(dict.fromkeys(map(_expectation, error.errors())))
    raise InputError(f"The setting {key} is {value!r}, but must be {expected}{why}.")


def _expectation(error: Any) -> str:
    text = error["msg"].removeprefix("Input should be ").partition(", unable")[0]
    plain = {"list_type": "a list, as in [a, b]", "bool_parsing": "True or False"}
    text = plain.get(error["type"], text.replace("a valid integer", "a whole number"))
    text = text.replace("a valid ", "a ")
    is_of_an_item = any(isinstance(place, int) for place in error["loc"])
    return f"a list with each item {text}" if is_of_an_item else text


def flatten(section: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Nested settings, by their dotted keys."""
    flat = {}
    for name, value in section.items():
        key = f"{prefix}{name}"
        flat.update(flatten(value, f"{key}.") if isinstance(value, Mapping) else {key: value})
    return flat
