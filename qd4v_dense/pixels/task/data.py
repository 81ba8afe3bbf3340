"""Opens the data that a config's ``dataset`` section describes, and checks it for training."""

from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass, field, replace
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from qd4v_core.data.decoding.bands import bands_in
from qd4v_core.data.decoding.survey import warn_about
from qd4v_core.data.fingerprints import fingerprint
from qd4v_core.data.parts import Parts
from qd4v_core.data.roles import Splitter
from qd4v_core.errors import some
from qd4v_core.pipeline.task import Labelled, Options
from qd4v_core.progress import log, quietly
from qd4v_dense.data.masks.class_lists import find_class_list
from qd4v_dense.data.masks.data import (
    class_pixels,
    examine,
    fingerprint_masks,
    layout_of,
    require_trainable,
)
from qd4v_dense.data.masks.files import IGNORE
from qd4v_dense.data.masks.layouts import Found, Layout, Pair
from qd4v_dense.pixels.task.config_files import Config
from qd4v_dense.pixels.task.plugin import plugin
from qd4v_dense.pixels.task.sizing import profile_images
from qd4v_dense.pixels.task.store import Survey
from qd4v_dense.pixels.task.unlabelled import find_unlabelled

_SCRIBBLED = 0.2  # of the pixels
_ANY_LAYOUT: dict[str, Any] = {
    "images": None,
    "masks": None,
    "image_suffix": "",
    "mask_suffix": "",
    "split_names": {},
}


@dataclass(frozen=True)
class Masks(Labelled[Pair]):
    """`dataset` is the section that was `found`, and `resumed` has a resumed run's settings.
    The first process has the `survey`, once it is checked. With `tta`, it is to be scored so.
    """

    found: Found
    dataset: Mapping[str, Any]
    resumed: Options | None = None
    survey: Survey | None = None
    tta: bool = False
    differences: Options = field(default_factory=dict)

    @property
    def layout(self) -> Layout:
        """With the folds that were chosen for it."""
        return replace(self.found.layout, folds=self.splitter.folds)

    def fingerprint(self, items: Sequence[Pair]) -> str:
        return fingerprint_masks(items)

    def unlabelled(self) -> Sequence[Path]:
        return [x.path for x in self.survey.unlabelled.images] if self.survey else ()


def open_data(dataset: Mapping[str, Any]) -> Masks:
    layout = layout_of(dataset)
    found = plugin().read_registered(layout) if layout.registered else layout.read()
    return Masks(Path(layout.root).name, found.splits, found.splitter, found, dataset)


def reopen_data(stored: Mapping[str, Any], folder: Path | None, flags: Options) -> Masks:
    """A run's own data, or that in `folder`. `flags` override the keys that it `stored`."""
    dataset = dict(stored)
    if folder is not None:  # other data may be laid out another way
        dataset.update(root=str(folder.resolve()), layout="auto", registered={})
        if not layout_of(dataset).has_its_files():
            dataset.update(_ANY_LAYOUT)
    reading = {key: value for key, value in flags.items() if key != "tta"}
    differences = {key: value for key, value in reading.items() if value != stored.get(key)}
    return replace(open_data(dataset | reading), tta="tta" in flags, differences=differences)


def with_named_classes(dataset: Mapping[str, Any], found: Found) -> dict[str, Any]:
    """``classes`` may be the name of one of mmsegmentation's lists."""
    given = {key: value for key, value in dataset.items() if value is not None}
    if "palette" not in given and _has_ade20k_classes(given, found) and find_spec("mmseg"):
        given["palette"] = plugin().named_classes("ade20k")["palette"]
    if isinstance(name := given.get("classes"), str) and not Path(name).is_file():
        named = plugin().named_classes(name)
        given = {**named, **given, "classes": named["classes"]}
    return given


def _has_ade20k_classes(given: Mapping[str, Any], found: Found) -> bool:
    """Whether the classes will be ADE20k's 150, which mmsegmentation has colours for."""
    known = found.known
    if known is None or (known.name, known.certain, len(known.classes)) != ("ADE20k", True, 150):
        return False
    changed = given.keys() & {"classes", "mask_values"} or given.get("ignore_index", 0) != 0
    return not changed and find_class_list(found.tree) is None


def survey_data(cfg: Config, data: Masks, parts: Parts[Pair]) -> Survey:
    """Decodes every image and mask."""
    dataset = with_named_classes(data.dataset, data.found)
    labels, census = examine(data.found, parts.by_role(), dataset, images=True)
    require_trainable(labels, census)
    pixels = class_pixels(labels, census, "training")
    unseen = [name for name, count in zip(labels.classes, pixels, strict=False) if not count]
    if unseen:
        log.warning(f"No training image shows {some(unseen)}.")
    seen = {x.path: x for own in census.seen.values() for x in own}
    sides_apart = parts.kept_apart().items()
    warn_about({k: [seen[x.image] for x in own if x.image in seen] for k, own in sides_apart})
    if (labelled := pixels[:-1].sum() / max(1, pixels.sum())) < _SCRIBBLED:
        log.info(
            f"{labelled:.1%} of the training pixels have a label, as scribbles give. A score "
            "counts labelled pixels alone, so it says little of edges unless the reported masks "
            "are whole."
        )

    contents: list[Any] = []
    for role in (role for role in ("training", "held-out") if role in census.seen):
        contents += [*(x.digest for x in census.seen[role]), class_pixels(labels, census, role)]
    unlabelled = find_unlabelled(cfg, data.found, parts, seen, bands_in(data.dataset))
    contents += [x.digest for x in unlabelled.images]
    sizes = {path: x.size for path, x in seen.items()}
    images = len(parts.fit) + len(parts.held_out)
    profile = profile_images(cfg, census.passed.get("training", []), sizes, labels, images)
    counts = census.tally(labels.by_colour).each.items()
    blank = (path for path, own in counts if all(labels.position(key) == IGNORE for key in own))
    return Survey(labels, fingerprint(contents)[:16], profile, frozenset(blank), unlabelled)


def with_labels_held_out(
    fold: Parts[Pair], blank: Container[Path], splitter: Splitter[Pair]
) -> Parts[Pair]:
    """A fold that holds out only `blank` images chooses others."""
    labelled = [pair for pair in fold.fit if pair.image not in blank]
    if not labelled or any(pair.image not in blank for pair in fold.held_out):
        return fold
    with quietly():
        fit, held_out = splitter.hold_out(labelled)
    return replace(fold, fit=fit, held_out=held_out)
