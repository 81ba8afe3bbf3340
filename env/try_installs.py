"""Installs a wheel, an sdist and a git URL outside the checkout, and runs the demo from each.

Each goes into a virtual environment on top of this Python's own packages, and must need none of
those changed. The URL installs the last commit.
"""

from __future__ import annotations

import argparse
import os
import subprocess
import sys
import tempfile
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
INSTALLED_AS = {
    **{name: name for name in ("qd4v", "qd4v_core", "qd4v_pretrain", "qd4v_dense")},
    **{name: f"qd4v_{name}" for name in ("tools", "configs")},
}
_SDIST = "import sys; from setuptools import build_meta; build_meta.build_sdist(sys.argv[1])"
_TINY = """
import sys, timm
from qd4v_core.models.loading import save_ensemble
from qd4v_core.models.named import from_timm
from pathlib import Path
save_ensemble(from_timm(timm.create_model("test_resnet", zero_init_last=False)), Path(sys.argv[1]))
"""
_DATA = """
from pathlib import Path
from qd4v_tools.scenes import write_scenes, write_voc_scenes
for name, write in (("masks", write_scenes), ("boxes", write_voc_scenes)):
    write(Path(name), {"train": 4, "val": 2, "test": 2}, (64, 48))
"""
_SHORT = {"seg": ("masks", "train_cfg.steps=10"), "det": ("boxes", "SOLVER.MAX_ITER=2")}


def run(*words: object, cwd: Path, status: tuple[int, ...] = (0,)) -> str:
    environment = {key: value for key, value in os.environ.items() if key != "PYTHONPATH"}
    command = list(map(str, words))
    done = subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True)
    if done.returncode not in status:
        raise SystemExit(f"{' '.join(command)} failed:\n{done.stdout}{done.stderr}")
    return done.stdout + done.stderr


def build(folder: Path) -> dict[str, object]:
    """The wheel is made from the sdist, as a release's is."""
    run(sys.executable, "-c", _SDIST, folder, cwd=ROOT)
    (sdist,) = folder.glob("*.tar.gz")
    run(sys.executable, "-m", "pip", "wheel", "--no-deps", sdist, cwd=folder)
    (wheel,) = folder.glob("*.whl")
    return {"wheel": wheel, "sdist": sdist, "git": f"git+{ROOT.as_uri()}"}


def install(source: object, folder: Path) -> None:
    venv.create(folder, system_site_packages=True, symlinks=True)
    pip = (folder / "bin/python", "-m", "pip", "install")
    run(*pip, "--no-deps", "--ignore-installed", source, cwd=folder)
    run(*pip, "--no-index", "qd4v[export]", cwd=folder)  # fails if a package would have to change
    (site,) = folder.glob("lib/python*/site-packages")
    for name in run("git", "ls-files", *INSTALLED_AS, cwd=ROOT).splitlines():
        package, _, inside = name.partition("/")
        if not (site / INSTALLED_AS[package] / inside).is_file():
            raise SystemExit(f"{source} lacks {name}. Add it to setup.py.")
    program = "import qd4v_tools, qd4v_configs; print(qd4v_tools.__file__, qd4v_configs.__file__)"
    if run(folder / "bin/python", "-c", program, cwd=folder).count(str(site)) != 2:
        raise SystemExit(f"The checkout was imported in place of {source}.")


def install_with_pip_alone(folder: Path) -> None:
    """Without libGL the command must say what to do, and doing that must work."""
    venv.create(folder, symlinks=True, with_pip=True)
    run(folder / "bin/pip", "install", "--no-compile", f"{ROOT}[seg]", cwd=folder)
    said = run(folder / "bin/qd4v", "train-seg", cwd=folder, status=(2,))
    if "cannot be imported" in said:
        print(said, end="", flush=True)
        for command in said.split("`")[1::2]:
            program, *words = command.split()
            run(folder / "bin" / program, *words, cwd=folder)


def run_demo(folder: Path, quick: bool) -> None:
    flags = ["--backbone", folder / "tiny.safetensors"] * quick
    if quick:
        run(folder / "bin/python", "-c", _TINY, flags[1], cwd=folder)
    run(folder / "bin/qd4v", "demo", *flags, cwd=folder)
    if not (folder / "runs/demo/segmenter/report.html").is_file():
        raise SystemExit(f"The demo wrote no report in {folder}.")


def run_defaults(folder: Path) -> None:
    """With their real members, which are downloaded. Only the schedules are cut."""
    run(folder / "bin/python", "-c", _DATA, cwd=folder)
    for task, (data, option) in _SHORT.items():
        flags = ("--data", data, "--work-dir", task, "--cfg-options", option)
        run(folder / "bin/qd4v", f"train-{task}", *flags, cwd=folder)
        if "dinov2" not in (folder / task / "metrics.json").read_text():
            raise SystemExit(f"train-{task} did not take its default members in {folder}.")


def main() -> None:
    forms = ("wheel", "sdist", "git")
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--forms", nargs="*", choices=forms, default=forms)
    parser.add_argument("--demos", nargs="*", choices=forms, default=forms, help="default: all")
    parser.add_argument(
        "--defaults", nargs="*", choices=forms, default=(), help="also run train-seg and train-det"
    )
    parser.add_argument("--quick", action="store_true", help="demos use a tiny random network")
    parser.add_argument(
        "--pip-alone", action="store_true", help='also ".[seg]" in an empty environment: 6 GB'
    )
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name).resolve()
        sources = build(scratch) if args.forms else {}
        for form in args.forms:
            install(sources[form], scratch / form)
            if form in args.demos:
                run_demo(scratch / form, args.quick)
            print(f"{form}: installs" + ", and runs the demo" * (form in args.demos), flush=True)
            if form in args.defaults:
                run_defaults(scratch / form)
                print(f"{form}: runs the default train-seg and train-det", flush=True)
        if args.pip_alone:
            install_with_pip_alone(scratch / "pip")
            run_demo(scratch / "pip", args.quick)
            print("pip alone: installs, and runs the demo")


if __name__ == "__main__":
    main()
