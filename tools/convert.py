"""Turn foreign weights into an ensemble's checkpoint, or one branch into a timm state dict."""

from collections.abc import Sequence
from pathlib import Path

from qd4v_core.errors import InputError
from qd4v_core.progress import log
from qd4v_tools.console import Parser, PathLike


def convert(
    file: PathLike,
    *,
    out: PathLike,
    member: int | str | None = None,
    architecture: str | None = None,
    part: str | None = None,
    overwrite: bool = False,
) -> Path:
    """Write `out`: an ensemble, or with `member` (a number or "baseline") a timm state dict."""
    from qd4v_core import runs
    from qd4v_core.models.convert import import_ensemble
    from qd4v_core.models.loading import load_ensemble, save_branch, save_ensemble
    from qd4v_core.storage.ownership import make_folder
    from qd4v_core.storage.tensor_files import is_ours

    source, target = Path(file), Path(out)
    endings = (".safetensors",) if member is None else (".safetensors", ".pth", ".pt", ".bin")
    if target.suffix not in endings or target.is_dir():
        raise InputError(f"--out is {target}, but must be a file ending in {', '.join(endings)}.")
    if target.resolve() in (source.resolve(), (source / runs.ENSEMBLE).resolve()):
        raise InputError(f"{target} is the input. Choose another --out.")
    runs.require_not_in_a_run(target)
    if target.exists() and not overwrite:
        raise InputError(f"{target} exists already. Choose another --out, or pass --overwrite.")

    if source.is_file() and not is_ours(source):
        ensemble = import_ensemble(source, architecture=architecture, part=part)
    elif architecture or part:
        raise InputError(f"{source} is not a foreign file. Leave out --architecture and --part.")
    else:
        ensemble = load_ensemble(source)
    spec = ensemble.spec
    choices = [*map(str, range(spec.num_members)), "baseline"]
    if member is not None and str(member) not in choices:
        raise InputError(f"{source} has no member {member}. Pass one of {', '.join(choices)}.")

    make_folder(target.parent)
    if member is None:
        save_ensemble(ensemble, target)
        log.info(f"Ensemble: {target}")
    else:
        save_branch(ensemble, choices.index(str(member)), target)
        more = "".join(f"{name}={value!r}, " for name, value in spec.arguments.items())
        log.info(
            f"Load it with timm.create_model({spec.architecture!r}, {more}"
            f"num_classes={spec.num_classes}, checkpoint_path={str(target)!r})"
        )
    return target


def main(argv: Sequence[str] | None = None) -> int:
    parser = Parser("convert", __doc__)
    parser.add_argument("file", metavar="FILE", help="weights, an ensemble, or a timm name")
    parser.add_argument("--out", metavar="FILE", required=True, help="the file to write")
    parser.add_argument("--member", metavar="N|baseline", help="write this branch for timm")
    parser.add_argument(
        "--architecture", metavar="NAME", help="timm's name for it; default: found from the shapes"
    )
    parser.add_argument(
        "--part",
        metavar="TEXT",
        help="which network to take if FILE has several, such as model_ema or encoder_k",
    )
    parser.add_argument("--overwrite", action="store_true", help="replace the output file")
    return parser.run(convert, argv)


if __name__ == "__main__":
    raise SystemExit(main())
