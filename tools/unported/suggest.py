"""Choose the images to label next: where the members disagree, and unlike each other."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from qd4v_core.errors import InputError, require
from qd4v_core.progress import log, progress, without_bars
from qd4v_tools.console import Parser, PathLike, named_bands
from qd4v_tools.tasks import model_kind

if TYPE_CHECKING:
    from qd4v_core.pipeline.coverage import Choice

_TABLE, _PAGE = "suggestions.csv", "suggestions.html"
_MOST_LABELLED, _MOST_SHOWN = 500, 100


def suggest(
    run: PathLike,
    images: PathLike,
    *,
    out: PathLike,
    count: int = 10,
    data: PathLike | None = None,
    bands: Sequence[int] | None = None,
    device: str = "auto",
) -> list[dict[str, Any]]:
    """Write ``suggestions.csv`` and its page to `out`, and give the table's rows."""
    import numpy as np

    from qd4v_core.data.decoding.bands import renumbered
    from qd4v_core.data.decoding.images import read_image
    from qd4v_core.data.roles import names_under
    from qd4v_core.devices import choose_device
    from qd4v_core.pipeline.coverage import choose
    from qd4v_core.pipeline.ranking import write_ranking
    from qd4v_core.reporting.reports import inline_image
    from qd4v_core.storage.outputs import Outputs

    require(type(count) is int and count >= 1, "--count", count, "1 or more")
    folder, outputs = Path(out), Outputs(Path(out), [_TABLE, _PAGE])
    looker = _looker(Path(run), choose_device(device))
    own_bands = renumbered(looker.bands, named_bands(bands))
    learnt, reported = _labelled(Path(run), data or looker.data, data is not None)
    pool = _unlabelled(Path(images), learnt, reported, own_bands)
    if len(pool) < count:
        log.warning(f"{images} has only {len(pool)} images that could be labelled.")

    with outputs as written:
        paths, looks = [*pool, *learnt[:: len(learnt) // _MOST_LABELLED + 1]], []
        for path in progress(paths, "Looking at images"):
            with without_bars():
                looks.append(looker(read_image(path, own_bands)))
        choices, rows = choose(looks[: len(pool)], looks[len(pool) :], count), []
        doubts = np.array([float(look.doubt.mean()) for look in looks[: len(pool)]])
        names = names_under(Path(images), pool)
        for choice in choices:
            reason = _reason(choice, float(np.mean(doubts < doubts[choice.image])))
            figures = {"disagreement": doubts[choice.image], "novelty": choice.novelty}
            row = {"file_name": names[choice.image], "score": round(100 * choice.gain, 3)}
            rows.append(
                {**row, "reason": reason} | {k: round(float(x), 4) for k, x in figures.items()}
            )
        shown = [
            inline_image(read_image(pool[x.image], own_bands), 320) for x in choices[:_MOST_SHOWN]
        ]
        page = {"shown": shown, "unlabelled": len(pool), "labelled": len(learnt)}
        write_ranking(written, "suggestions", rows, **page)
    log.info("\n".join(f"  {row['file_name']}" for row in rows[:_MOST_SHOWN]))
    log.info(f"Table: {folder / _TABLE}\nPage: {folder / _PAGE}")
    return rows


def _looker(run: Path, device: Any) -> Any:
    if (kind := model_kind(run)) == "readout":
        from qd4v_tools.readout.review.labels import Looker

        return Looker(run, device)
    if kind == "detector":
        from qd4v_dense.det.task.review import Looker as OfDetector

        return OfDetector(run, device)
    from qd4v_dense.pixels.task.review import Looker as OfSegmenter

    return OfSegmenter(run, device)


def _labelled(run: Path, data: PathLike | None, given: bool) -> tuple[list[Path], list[Path]]:
    """The images that the run learnt from, and those that it reported on."""
    from qd4v_core.data.finding.tree import folder_of
    from qd4v_core.data.selection import find_splits
    from qd4v_core.data.split_records import read_splits
    from qd4v_core.progress import quietly

    sides: tuple[list[Path], list[Path]] = ([], [])
    if data is not None and (root := folder_of(Path(data))).is_dir():
        if (recorded := read_splits(run)) is not None:
            names = ([*recorded.fit, *recorded.held_out], recorded.report)
            for side, own in zip(sides, names, strict=True):
                side += [root / name for name in own if (root / name).is_file()]
        else:
            with quietly():
                for split, paths in find_splits(root).items():
                    sides[split == "test"].extend(paths)
    if not sides[0] and given:
        raise InputError(f"{data} holds none of the run's images. Pass the folder that it read.")
    if not sides[0]:
        log.warning(
            "The run's labelled images cannot be found, so some suggestions may resemble them. "
            "If they have moved, pass their folder as --data."
        )
    return sides


def _unlabelled(
    folder: Path, learnt: Sequence[Path], reported: Sequence[Path], bands: Any
) -> list[Path]:
    """One of each image that is not labelled already, nor a near-duplicate of one that is.

    Where only near-duplicates of training images are left, as in a slow video, those will do.
    """
    from qd4v_core.data.decoding.survey import check_each, look_at
    from qd4v_core.data.finding.tree import Tree
    from qd4v_core.data.relations import related_files
    from qd4v_core.data.selection import plain_images

    labelled = [*learnt, *reported]
    if not (paths := [file.path for file in plain_images(Tree(folder))]):
        raise InputError(f"{folder} holds no images. Pass the folder of unlabelled ones.")
    every = list(dict.fromkeys([*labelled, *paths]))
    seen = dict(check_each(every, partial(look_at, bands=bands), "Checking images"))
    known, new = {seen[path].digest for path in labelled}, dict[bytes, Path]()
    for path in (path for path in paths if seen[path].digest not in known):
        new.setdefault(seen[path].digest, path)
    barred = related_files(list(new.values()), reported)
    allowed = [path for path in new.values() if path not in barred]
    familiar = related_files(allowed, learnt)
    if not (pool := [path for path in allowed if path not in familiar] or allowed):
        raise InputError(f"Every image in {folder} is labelled already. Pass a folder of new ones.")
    if len(pool) < len(paths):
        log.info(f"Left out {len(paths) - len(pool)} images that are labelled, or are copies.")
    return pool


def _reason(choice: Choice, surer: float) -> str:
    """`surer` is the fraction of the images that the members doubt less."""
    count = choice.stands_for
    like = f"It stands for {count} other unlabelled image{'s' * (count != 1)}"
    like = like if count else "It shows something that the images above it do not"
    doubt = f", and the model is less sure of it than of {surer:.0%} of the unlabelled images"
    return like + doubt * (surer >= 0.5) + "."


def main(argv: Sequence[str] | None = None) -> int:
    parser = Parser("suggest", __doc__)
    parser.common("run")
    parser.add_argument("images", metavar="DIR", help="the unlabelled images, with subfolders")
    parser.add_argument("--count", type=int, metavar="N", help="how many to choose; default: 10")
    parser.add_argument("--out", metavar="DIR", required=True, help="where results go")
    parser.common("--data", "--bands", "--device")
    return parser.run(suggest, argv)


if __name__ == "__main__":
    raise SystemExit(main())
