"""Says which unlabelled images a segmenter learns from, and reads them."""

import math
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from torch import Tensor

from qd4v_core.data.decoding.bands import Bands, bands_in
from qd4v_core.data.decoding.images import read_image
from qd4v_core.data.decoding.survey import Seen
from qd4v_core.data.parts import Parts
from qd4v_core.data.splits import FEW_LABELS
from qd4v_core.data.unlabelled import Unlabelled, evenly_spaced, images_in, in_data_folder, usable
from qd4v_core.errors import InputError
from qd4v_core.parallel.prefetching import ahead
from qd4v_core.parallel.processes import Processes
from qd4v_core.settings import checked
from qd4v_dense.data.masks.layouts import Found, Pair
from qd4v_dense.pixels.fusion import JOINT_METHODS
from qd4v_dense.pixels.task.config_files import Config, value_at
from qd4v_dense.pixels.task.plugin import needs_plugin
from qd4v_dense.pixels.task.sizing import limit_in
from qd4v_dense.pixels.teaching import UnlabelledViews
from qd4v_dense.pixels.views import view_of

_MOST_PIXELS = 150_000_000  # in all, as the network is given them. Each takes two bytes


def folder_in(cfg: Config) -> Path | None:
    """The setting ``unlabelled`` names a folder, or says whether to use the data folder's."""
    given = checked("unlabelled", cfg.get("unlabelled"), bool | str | None)
    if given and not _can_teach(cfg):
        raise InputError(
            "Unlabelled images are only for heads that are fitted on kept features, with the usual "
            "pipeline and no joint head. Leave out the config, or --unlabelled."
        )
    return Path(given) if isinstance(given, str) else None


def _can_teach(cfg: Config) -> bool:
    return not needs_plugin(cfg) and value_at(cfg, "model.fusion.method") not in JOINT_METHODS


def find_unlabelled(
    cfg: Config, found: Found, parts: Parts[Pair], seen: Mapping[Path, Seen], bands: Bands | None
) -> Unlabelled:
    """With few labels, a preset takes those of the data folder without being asked."""
    learnt, wanted = [pair.image for pair in (*parts.fit, *parts.held_out)], cfg.get("unlabelled")
    if wanted is None:
        wanted = cfg.get("preset") and len(learnt) < FEW_LABELS and _can_teach(cfg)
    if not wanted:
        return Unlabelled()
    labelled = {pair.image for split in found.splits.values() for pair in split}
    paths = in_data_folder(found.tree, learnt, labelled)
    if folder := folder_in(cfg):
        paths += images_in(folder)
    # A labelled image that was not seen is about to be reported as a problem.
    reported = [seen[pair.image] for pair in parts.report if pair.image in seen]
    unlabelled = usable(paths, [seen[x] for x in learnt if x in seen], reported, bands)
    if cfg.get("unlabelled") and not unlabelled.images:
        raise InputError(
            f"{folder or 'The data'} has no unlabelled image that can be read and is unlike the "
            "reported ones. Pass other images, or leave out --unlabelled."
        )
    return unlabelled


def unlabelled_views(cfg: Config, images: Sequence[Seen], processes: Processes) -> UnlabelledViews:
    """As the training images are read. Of large ones, there are fewer."""
    steps = cfg["train_dataloader"]["dataset"]["pipeline"]
    bands, limit = bands_in(steps[0]), limit_in(steps)
    pixels = sum(math.prod(limit.size_for(x.size) if limit else x.size) for x in images)
    images = evenly_spaced(images, max(1, len(images) * _MOST_PIXELS // pixels))

    def own() -> Iterator[Tensor]:
        share = images[processes.rank :: processes.count]
        return ahead(view_of(read_image(x.path, bands), limit).pixels for x in share)

    return UnlabelledViews(len(images), own)
