"""The pictures that ``qd4v predict`` is given, and where what is made of each one goes."""

from __future__ import annotations

from collections import defaultdict
from pathlib import Path

from qd4v_pretrain.errors import InputError, raise_problems
from qd4v_pretrain.reading.files import find_pictures


def name_pictures(source: Path, out: Path, one_file: bool = False) -> dict[Path, Path]:
    """Each picture's path within `source`, which results mirror under another extension, unless
    they all go in `one_file`.
    """
    if not source.exists():
        raise InputError(f"{source} does not exist. Pass a picture, or a folder of pictures.")
    base, pictures = (
        (source.parent, [source]) if source.is_file() else (source, find_pictures(source))
    )
    if not one_file and base.resolve() in (out.resolve(), (out / "overlays").resolve()):
        raise InputError(
            f"The results would be mixed with the pictures in {base}. Choose another --out."
        )
    if base.resolve() in out.resolve().parents and source.is_dir():
        pictures = [path for path in pictures if out.resolve() not in path.resolve().parents]
    if not pictures:
        raise InputError(f"{source} holds no pictures. Pass a picture, or a folder of pictures.")

    claims = defaultdict(list)
    for picture in () if one_file else pictures:
        claims[picture.with_suffix("")].append(str(picture))
    clashes = [" and ".join(names) for names in claims.values() if len(names) > 1]
    raise_problems("These pictures would share one result's file. Rename one of each:", clashes)
    return {picture: picture.relative_to(base) for picture in pictures}
