"""Say where the feature cache is and how much it holds, or empty it."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from qd4v_core.errors import InputError
from qd4v_core.progress import log
from qd4v_tools.console import Parser, PathLike


def cache(*, clear: bool = False, folder: PathLike | None = None) -> dict[str, Any]:
    """Give its folder, its entries, their bytes and its limit in bytes, after any clearing."""
    from qd4v_core.storage import feature_store

    place = feature_store.usual_folder() if folder is None else Path(folder).expanduser()
    limit = feature_store.FeatureStore.named(None).limit
    try:
        entries = feature_store.stored_in(place)
        if clear:
            for entry in entries:
                (place / entry.name).unlink(missing_ok=True)
            log.info(
                f"Removed {len(entries):,} entries, {sum(x.size for x in entries) / 1e9:.2f} GB."
            )
            entries = feature_store.stored_in(place)
    except OSError as error:
        raise InputError(f"{place} cannot be used: {error.strerror}. Check the folder.") from None
    size = sum(entry.size for entry in entries)
    log.info(
        f"{place} holds {len(entries):,} entries, {size / 1e9:.2f} GB of at most {limit / 1e9:g}. "
        f"QD4V_CACHE moves it, and {feature_store.LIMIT} sets the limit, or with 0 turns it off."
    )
    return {"folder": place, "entries": len(entries), "bytes": size, "limit": limit}


def main(argv: Sequence[str] | None = None) -> int:
    parser = Parser("cache", __doc__)
    parser.add_argument("--clear", action="store_true", help="remove every entry; no run needs one")
    parser.add_argument(
        "--folder",
        metavar="DIR",
        help="another cache, such as one that a readout's `cache` setting named",
    )
    return parser.run(cache, argv)


if __name__ == "__main__":
    raise SystemExit(main())
