"""Runs `qd4v check` as a user does, who pastes the flags that a refusal printed."""

import json
import re
import shlex

from qd4v_tools.cli import main


def flags_in(message):
    """Those that end each line, as a shell would split them."""
    found = re.findall(r"(?m)(?:^ +|add )(--(?:images|masks|cfg-options) .*)$", message)
    return [shlex.split(flags) for flags in found]


def checked(data, *flags):
    """The contents of ``check.json``, of a check that must pass."""
    out = data.with_name(f"{data.name} report")
    assert main(["check", str(data), "--out", str(out), *flags]) == 0
    return json.loads((out / "check.json").read_text())
