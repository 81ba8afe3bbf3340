"""Declares settings with their limits, and checks users' values against them with pydantic."""

import os
from collections.abc import Mapping
from dataclasses import asdict, field, fields
from functools import reduce
from operator import or_
from types import UnionType
from typing import Annotated, Any, Literal, TypeVar, Union, get_args, get_origin, get_type_hints

from qd4v_core.errors import InputError, did_you_mean

T = TypeVar("T")

SEED = {"ge": 0, "lt": 2**32}
FRACTION = {"ge": 0, "le": 1}
# Keys of results that were released in other words.
_USUAL = {"pictures": "images", "outputs": "branches", "rate": "lr", "share": "fraction"}


def setting(default: Any, **limits: Any) -> Any:
    """A dataclass's field, with `checked`'s arguments. `was` names its first released key."""
    if isinstance(default, list | dict):
        return field(default_factory=default.copy, metadata=limits)
    return field(default=default, metadata=limits)


def released_keys(kind: Any) -> dict[str, str]:
    """By each field's name."""
    return {entry.name: entry.metadata.get("was", entry.name) for entry in fields(kind)}


def keys_of(kind: Any) -> list[str]:
    return list(dict.fromkeys(key for pair in released_keys(kind).items() for key in pair))


def as_stored(settings: Any) -> dict[str, Any]:
    """Files keep the keys that were first released, since programs read them."""
    keys = released_keys(settings)
    return {keys[name]: value for name, value in asdict(settings).items()}


def by_field(kind: Any, values: Mapping[Any, Any], where: str) -> dict[str, Any]:
    """`values`, in either spelling, by the names of the fields. The later of two spellings wins."""
    names = {key: name for name, was in released_keys(kind).items() for key in (name, was)}
    for key in (key for key in values if key not in names):
        raise InputError(f"{where}: unknown setting '{key}'.{did_you_mean(str(key), names)}")
    return {names[key]: value for key, value in values.items()}


def validated(kind: type[T], values: Mapping[str, Any], prefix: str = "") -> T:
    """The dataclass `kind`, from a user's values. `prefix` is how the user writes its keys."""
    hints, declared = get_type_hints(kind), vars(kind)["__dataclass_fields__"]
    found = {}
    for name, value in by_field(kind, values, prefix.rstrip(".") or "The config").items():
        limits = dict(declared[name].metadata)
        also = f" (or {prefix}{limits.pop('was')})" if "was" in limits else ""
        found[name] = checked(prefix + name + also, value, hints[name], **limits)
    return kind(**found)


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


def both_spellings(record: Mapping[str, Any]) -> dict[str, Any]:
    return {**record, **{_USUAL[key]: value for key, value in record.items() if key in _USUAL}}


def flatten(section: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Nested settings, by their dotted keys."""
    flat = {}
    for name, value in section.items():
        key = f"{prefix}{name}"
        flat.update(flatten(value, f"{key}.") if isinstance(value, Mapping) else {key: value})
    return flat
