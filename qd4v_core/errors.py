"""The error that stands for a user's mistake, and the wording that its messages share."""

import difflib
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar

Section = tuple[str, Sequence[str]]  # a heading, and the problems under it

# Words that mean the same as one in our names, but are not spelt like it.
_USUAL = {
    "picture": "image",
    "pictures": "images",
    "Picture": "Image",
    "outputs": "branches",
    "OUTPUTS": "BRANCHES",
    "rate": "lr",
    "rates": "lrs",
    "share": "fraction",
    "cells": "locations",
    "blind": "invariant",
}

_gathered: ContextVar[list[Section] | None] = ContextVar("gathered", default=None)


class InputError(Exception):
    """A mistake that the user can fix. The message names the file, the cause and the remedy."""


class MissingFrameworkError(InputError, ImportError):
    pass


class NoLabelsError(InputError):
    """The data has no labels for this task, though it may for another."""


class ProblemsError(InputError):
    """Its message shows the first of each section's problems, and `sections` has them all."""

    def __init__(self, sections: Sequence[Section], most: int = 50) -> None:
        super().__init__(sections, most)
        self.sections, self.most = sections, most

    def __str__(self) -> str:
        lines = []
        for heading, problems in self.sections:
            lines += [heading, *(f"  {problem}" for problem in problems[: self.most])]
            if len(problems) > self.most:
                lines.append(f"  ... and {len(problems) - self.most} more")
        return "\n".join(lines)


def did_you_mean(word: str, known: Iterable[str]) -> str:
    """A sentence that suggests the nearest known word, or nothing if none is near."""
    known = list(known)
    usual = re.sub("[A-Z]?[a-z]+|[A-Z]+", lambda part: _USUAL.get(part[0], part[0]), word)
    nearest = difflib.get_close_matches(usual if usual in known else word, known, n=1)
    return f" Did you mean '{nearest[0]}'?" if nearest else ""


def some(names: Sequence[str], most: int = 12) -> str:
    more = f" and {len(names) - most} more" if len(names) > most else ""
    return ", ".join(names[:most]) + more


def require(condition: bool, key: str, value: object, expected: str) -> None:
    if not condition:
        raise InputError(f"The setting {key} is {value!r}, but must be {expected}.")


def raise_problems(heading: str, problems: Sequence[str], most: int = 50) -> None:
    """Report every problem in one message, so that one round of fixes is enough."""
    if problems:
        raise ProblemsError([(heading, problems)], most)


def report_problems(heading: str, problems: Sequence[str]) -> None:
    """As `raise_problems`, but inside `all_at_once` it returns, so go on without those items."""
    if (gathered := _gathered.get()) is None:
        raise_problems(heading, problems)
    elif problems:
        gathered.append((heading, list(problems)))


@contextmanager
def apart() -> Iterator[list[Section]]:
    """For an attempt. If it ends well, the problems that are still in the list are passed on."""
    gathered: list[Section] = []
    token = _gathered.set(gathered)
    try:
        yield gathered
    finally:
        _gathered.reset(token)
    for heading, problems in gathered:
        report_problems(heading, problems)


@contextmanager
def all_at_once() -> Iterator[None]:
    """Raises at its end, with all that was reported inside, and whatever then stopped the work."""
    if _gathered.get() is not None:
        yield
        return
    gathered: list[Section] = []
    token = _gathered.set(gathered)
    try:
        yield
    except InputError as error:
        if not gathered or isinstance(error, NoLabelsError):
            raise
        gathered += error.sections if isinstance(error, ProblemsError) else [(str(error), [])]
    finally:
        _gathered.reset(token)
    if gathered:
        raise ProblemsError(gathered)
