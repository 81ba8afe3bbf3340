"""Tells which files belong to a run of the first release, which kept no record of them.

The names are spelled out, since they describe that release and must not follow later ones.
"""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path

_EVENTS = r"events\.out\.tfevents\.[^/]+"
_STAMP = r"\d{8}_\d{6}"
_SCALARS = rf"{_STAMP}\.json|scalars\.json|config\.py"
_SCORES = r"metrics\.json|report\.html|resampled\.json|subsets\.json"
# For each folder, a name that only the commands which write there have, and what they write.
_INNER = {
    "tensorboard": ("steps.jsonl", _EVENTS),
    "detectron2": ("model_final.pth", _EVENTS),
    "mmengine": ("config.py", rf"{_STAMP}/({_STAMP}\.json|vis_data/({_SCALARS}|{_EVENTS}))"),
    "evaluations": ("model.safetensors", rf"[^/]*-[0-9a-f]{{8}}(-tta)?/({_SCORES})"),
    "checkpoints": ("log.txt", r"\.\w+\.partial(\.pth|\.safetensors)?"),
}
_NUMBERED = re.compile(r"(iter|step|model)_(\d+)\.pth")
# In this order, a file or folder that tells which command wrote a run.
_SIGNS = {
    "train-det": ("model_final.pth", "detectron2"),
    "pretrain": ("ensemble.safetensors", "steps.jsonl"),
    "invariance": ("invariance.json",),
    "train-seg": ("mmengine", "subsets.json"),
    "linear-eval": ("config.yaml",),
}


def likely_names(folder: Path, names: Mapping[str, Sequence[str]]) -> Sequence[str]:
    """Of each command's `names`, those for a run whose marker is empty, damaged or missing."""
    kinds = (kind for kind, own in _SIGNS.items() if any((folder / x).exists() for x in own))
    return names[next(kinds, "distill")]


def files_of(folder: Path, names: Sequence[str]) -> list[str]:
    """`names` are the fixed ones of the command that wrote the run."""
    found = [folder / name for name in names]
    for inner, (sign, pattern) in _INNER.items():
        for path in sorted((folder / inner).rglob("*")) if sign in names else ():
            if re.fullmatch(pattern, path.relative_to(folder / inner).as_posix()):
                found.append(path)
    if "checkpoints/last_checkpoint" in names:
        found += _numbered(folder / "checkpoints")
    plain = (path for path in found if path.is_file() and not path.is_symlink())
    return [path.relative_to(folder).as_posix() for path in plain]


def _numbered(folder: Path) -> list[Path]:
    """The last checkpoint, and an untried one after it. An earlier one was put back by the user."""
    pointer = folder / "last_checkpoint"
    text = pointer.read_text(errors="replace").strip() if pointer.is_file() else ""
    if (last := _NUMBERED.fullmatch(text)) is None:
        return []
    matches = filter(None, (_NUMBERED.fullmatch(path.name) for path in folder.iterdir()))
    numbers = sorted((int(x[2]), x[0]) for x in matches if x[1] == last[1])
    return [folder / name for number, name in numbers if number >= int(last[2])][:2]
