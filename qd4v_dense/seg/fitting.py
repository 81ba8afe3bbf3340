"""Fits a `QDSegmentor` from data loaders: all of it by the solver, or only its fusion."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from qd4v_core.errors import InputError
from qd4v_core.parallel.processes import Processes
from qd4v_dense.pixels.calibration import Calibration
from qd4v_dense.pixels.columns import Columns
from qd4v_dense.pixels.costs import count_flops, working_size
from qd4v_dense.pixels.detail_fitting import fit_detail_heads
from qd4v_dense.pixels.detail_head import PATCH_COLUMNS
from qd4v_dense.pixels.fitting import SolverSettings, fit_heads, solving_bytes
from qd4v_dense.pixels.grids import sampling_grid
from qd4v_dense.pixels.passes import Offer, both, by_tile, sample_features, some_pixels, whole_grid
from qd4v_dense.pixels.pixels import draw_pixels
from qd4v_dense.pixels.samples import FeatureSampler
from qd4v_dense.seg.backbone import IMAGE
from qd4v_dense.seg.decoders import decode
from qd4v_dense.seg.head import QDDetailHead, QDHead

FIT_RECORD = "qd4v_fit"
_FUSION_LOCATIONS = 100_000
_FEWEST_PIXELS, _MOST_PIXELS = 200, 20_000  # offered by one image


def plan(model: Any, settings: SolverSettings) -> tuple[Columns, tuple[int, int]]:
    """The sample's columns, and how many training and held-out locations the budget allows."""
    head, backbone = model.decode_head, model.backbone
    if not isinstance(head, QDHead | QDDetailHead) or model.decoders[0].with_neck:
        raise InputError(
            f"The solver fits only a QDHead or a QDDetailHead with no neck, not "
            f"{type(head).__name__}. Train other heads by SGD, as configs/folder_qd_sgd.py does."
        )
    patch = IMAGE._replace(channels=PATCH_COLUMNS)
    levels = [[patch if x == IMAGE else x for x in own] for own in backbone.levels]
    read = head.in_index if isinstance(head, QDHead) else range(max(map(len, levels)))
    columns = Columns(levels, read, model.fuser, isinstance(head, QDDetailHead))
    return columns, settings.capacities(columns, model.num_classes, _weight_bytes(backbone))


def is_linear(model: Any) -> bool:
    return not isinstance(model.decode_head, QDDetailHead)


def _weight_bytes(backbone: Any) -> int:
    return sum(weight.nbytes for weight in backbone.parameters())


@torch.no_grad()
def solve_heads(
    model: Any,
    training: Any,
    held_out: Any,
    settings: SolverSettings,
    seed: int,
    brief: bool = False,
) -> dict[str, Any]:
    columns, capacities = plan(model.eval(), settings)
    device, spare = model.fuser.weights.device, settings.spare_bytes(_weight_bytes(model.backbone))
    needed = solving_bytes(columns, model.num_classes, sum(capacities))
    model.backbone.extractor.limit_memory(spare - needed)

    detail, sizes = isinstance(model.decode_head, QDDetailHead), []

    def view(inputs: Tensor, mask: Tensor, wanted: int, generator: torch.Generator) -> Offer:
        maps = columns.select(model.backbone.pyramids(inputs))
        if not detail:
            return whole_grid(maps, sampling_grid(maps[0]), mask, model.num_classes)
        drawn = draw_pixels(mask, model.num_classes, wanted, generator)
        return some_pixels(maps, model.decode_head.layers.stride, mask, drawn)

    def read(wanted: int, flip: bool, inputs: Tensor, mask: Tensor, number: int) -> Offer:
        sizes.append(inputs.shape[2:])
        generator = torch.Generator().manual_seed(seed * 1_000_003 + number)
        whole = partial(
            by_tile,
            partial(view, generator=generator),
            tiling=model.tiling,
            wanted=(wanted if detail else _MOST_PIXELS) // (1 + flip),
            generator=generator,
        )
        offer = whole(inputs, mask)
        # Features know left from right, so it is the image that is mirrored, and not its maps.
        return both(offer, whole(inputs.flip(3), mask.flip(1))) if flip else offer

    samples = []
    loaders = {"training": training, "held-out": held_out}
    for (part, loader), capacity in zip(loaders.items(), capacities, strict=True):
        wanted = min(_MOST_PIXELS, max(_FEWEST_PIXELS, 6 * capacity // (5 * len(loader.dataset))))
        if detail:
            capacity = min(capacity, 2 * wanted * len(loader.dataset))
        sampler = FeatureSampler(capacity, columns.width, model.num_classes, device, seed)
        reader = partial(read, wanted, settings.flip and part == "training")
        samples.append(sample_features(model, loader, reader, sampler, part))
    cost, dtype = None, model.backbone.dtype_on(device)
    if model.fuser.settings.price and len(model.fuser.used) > 1:
        cost = count_flops(
            model, working_size(model, Processes.current(device).collect(sizes)[0][0])
        )
    given = (model.fuser, columns, samples[0], samples[1], settings)
    if detail:
        dtype = torch.bfloat16 if dtype == torch.bfloat16 else torch.float32
        heads = [decoder.decode_head.layers for decoder in model.decoders]
        record = fit_detail_heads(heads, *given, dtype, seed, cost, brief)
    else:
        heads = [decoder.decode_head.linear for decoder in model.decoders]
        record = fit_heads(heads, *given, device.type == "cpu" and dtype == torch.bfloat16, cost)
    model.backbone.extractor.limit_memory(spare)
    # Every process has solved the same problem, but perhaps not to the last bit.
    for part in (model.decoders, model.fuser):
        Processes.current(device).broadcast(part.state_dict().values())
    return record


@torch.no_grad()
def fit_fusion(model: Any, held_out: Any, seed: int) -> dict[str, Any]:
    device, classes = model.eval().fuser.weights.device, model.num_classes

    def view(inputs: Tensor, mask: Tensor, _: int) -> Offer:
        pyramids = model.extract_feat(inputs)
        grid = sampling_grid(pyramids[0][1])
        logits = [decode(model.decoders[i], maps, grid) for i, maps in pyramids.items()]
        return whole_grid(logits, grid, mask, classes)

    def read(inputs: Tensor, mask: Tensor, number: int) -> Offer:
        generator = torch.Generator().manual_seed(seed * 1_000_003 + number)
        return by_tile(view, inputs, mask, model.tiling, _MOST_PIXELS, generator)

    width = len(model.decoders) * classes
    sampler = FeatureSampler(_FUSION_LOCATIONS, width, classes, device, seed, torch.float32)
    sample = sample_features(model, held_out, read, sampler, "held-out")
    if not sample.features.isfinite().all():
        raise Processes.current(device).mistake(
            "The trained heads give values that are not finite. Lower optim_wrapper.optimizer.lr."
        )
    calibration = Calibration(model.fuser, sample.counts, sample.images)
    record = calibration.apply(sample.features.split(classes, dim=1))
    Processes.current(device).broadcast(model.fuser.state_dict().values())
    return record
