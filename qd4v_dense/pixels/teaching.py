"""Self-training: the fusion labels the images that have none, and every head learns from those."""

import copy
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from qd4v_core.models.features import Compute
from qd4v_core.parallel.lanes import side_by_side
from qd4v_core.parallel.processes import Processes
from qd4v_core.progress import log, progress
from qd4v_dense.data.masks.files import IGNORE
from qd4v_dense.pixels.calibration import DOUBT
from qd4v_dense.pixels.fitting import SolverSettings
from qd4v_dense.pixels.passes import LabelledViews
from qd4v_dense.pixels.probabilities import Calibrator
from qd4v_dense.pixels.segmenter import ANEW, Record, Segmenter
from qd4v_dense.pixels.solving import solve_heads
from qd4v_dense.pixels.views import View, segment_alike, segment_in_tiles

SUREST = 0.6  # of each class's pixels are kept
_LEVELS = 256  # of confidence


class UnlabelledViews(NamedTuple):
    """As `LabelledViews`, with no masks."""

    total: int
    own: Callable[[], Iterable[Tensor]]


def teach(
    model: Segmenter,
    fitted: Record,
    labelled: tuple[LabelledViews, LabelledViews],
    unlabelled: UnlabelledViews,
    settings: SolverSettings,
    seed: int,
    brief: bool = False,
    compute: Compute = ANEW,
) -> Record:
    """Fits a model again that was `fitted` to the `labelled` training and held-out images. If
    those that are held out say that it is then worse, it goes back to what it was.
    """
    parts = (model.decoders, model.fuser)
    before = [copy.deepcopy(part.state_dict()) for part in parts]
    pseudo = pseudo_labels(model, Calibrator.of(fitted), unlabelled, compute)
    settings = replace(settings, learning_curve=False)
    taught = solve_heads(model, *labelled, settings, seed, brief, compute, pseudo)
    gain = taught["subsets"][-1]["mIoU"] - fitted["subsets"][-1]["mIoU"]
    gain = Processes.current(model.device).collect(gain)[0]
    used = gain > -DOUBT / labelled[1].total
    if not used:
        for part, state in zip(parts, before, strict=True):
            part.load_state_dict(state)
    log.info(
        f"The unlabelled images changed the held-out mIoU by {gain:+.1f}. The run keeps the heads "
        f"that were fitted {'with' if used else 'without'} them."
    )
    outcome = {"images": unlabelled.total, "held_out_gain": gain, "used": used}
    return {**fitted, **(taught if used else {}), "unlabelled": outcome}


def pseudo_labels(
    model: Segmenter, calibrator: Calibrator, images: UnlabelledViews, compute: Compute = ANEW
) -> LabelledViews:
    """The surest pixels of each class, over all the images. The others are ignored."""
    processes = Processes.current(model.device)

    def predict(pixels: Tensor) -> tuple[Tensor, Tensor]:
        view = View(pixels, (pixels.shape[1], pixels.shape[2]))
        if model.tiling.cuts(view.size):
            found = segment_in_tiles(model, view, model.tiling, calibrator, compute=compute)
        else:
            (found,) = segment_alike(model, [view], calibrator, compute)
        return found.masks[0].cpu(), _level_of(found.confidence.float()).cpu()

    share = len(range(processes.rank, images.total, processes.count))
    with side_by_side(predict, images.own(), model.device, lambda x: x[0].numel()) as each:
        predicted = list(progress(each, "Labelling the unlabelled images", share))
    counts = torch.zeros(model.num_classes * _LEVELS, dtype=torch.long)
    for mask, level in predicted:
        counts += torch.bincount((_LEVELS * mask.int() + level).flatten(), minlength=len(counts))
    counts = torch.stack(processes.collect(counts)).sum(dim=0).view(-1, _LEVELS)
    least = (counts.cumsum(dim=1) < (1 - SUREST) * counts.sum(dim=1, keepdim=True)).sum(dim=1)

    def own() -> Iterator[tuple[Tensor, Tensor]]:
        for pixels, (mask, level) in zip(images.own(), predicted, strict=True):
            yield pixels, mask.masked_fill(level < least[mask.long()], IGNORE)

    return LabelledViews(images.total, own)


def _level_of(confidence: Tensor) -> Tensor:
    """A byte. Most pixels are nearly certain, so its steps are finest there."""
    return ((1 - (1 - confidence).clamp(min=0) ** 0.25) * (_LEVELS - 1)).byte()
