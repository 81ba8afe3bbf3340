"""The error that stands for a user's mistake, and the wording that its messages share."""

from __future__ import annotations

import difflib
from collections.abc import Iterable, Sequence


class InputError(Exception):
    """A mistake that the user can fix. The message names the file, the cause and the remedy."""


class MissingFrameworkError(InputError, ImportError):
    pass


def did_you_mean(word: str, known: Iterable[str]) -> str:
    """A sentence that suggests the nearest known word, or nothing if none is near."""
    nearest = difflib.get_close_matches(word, list(known), n=1)
    return f" Did you mean '{nearest[0]}'?" if nearest else ""


def some(names: Sequence[str], most: int = 12) -> str:
    more = f" and {len(names) - most} more" if len(names) > most else ""
    return ", ".join(names[:most]) + more


def require(condition: bool, key: str, value: object, expected: str) -> None:
    if not condition:
        raise InputError(f"The setting {key} is {value!r}, but must be {expected}.")


def raise_problems(heading: str, problems: Sequence[str], most: int = 50) -> None:
    """Report every problem in one message, so that one round of fixes is enough."""
    if not problems:
        return
    lines = [f"  {problem}" for problem in problems[:most]]
    if len(problems) > most:
        lines.append(f"  ... and {len(problems) - most} more")
    raise InputError("\n".join([heading, *lines]))
