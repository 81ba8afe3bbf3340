"""Fits a `QDSegmentor` from data loaders: all of it by the solver, or only its fusion."""

from typing import Any

import torch
from torch import Tensor

from qd4v_dense.probe.calibration import Calibration
from qd4v_dense.probe.columns import Columns
from qd4v_dense.probe.fitting import SolverSettings, fit_heads, solving_bytes
from qd4v_dense.probe.grids import sampling_grid
from qd4v_dense.probe.samples import FeatureSampler
from qd4v_dense.seg.decoders import decode
from qd4v_dense.seg.head import QDHead
from qd4v_dense.seg.passes import sample_features
from qd4v_pretrain.core.errors import InputError
from qd4v_pretrain.core.processes import Processes

FIT_RECORD = "qd4v_fit"
_FUSION_LOCATIONS = 100_000


def plan(model: Any, settings: SolverSettings) -> tuple[Columns, tuple[int, int]]:
    """The sample's columns, and how many training and held-out locations the budget allows."""
    head, backbone = model.decode_head, model.backbone
    if not isinstance(head, QDHead) or model.decoders[0].with_neck:
        raise InputError(
            f"The solver fits only a QDHead with no neck, not {type(head).__name__}. "
            "Train other heads by SGD, as configs/folder_qd_sgd.py does."
        )
    columns = Columns(backbone.levels, head.in_index, model.fuser)
    return columns, settings.capacities(columns, model.num_classes, _weight_bytes(backbone))


def _weight_bytes(backbone: Any) -> int:
    return sum(weight.nbytes for weight in backbone.parameters())


@torch.no_grad()
def solve_heads(
    model: Any, training: Any, held_out: Any, settings: SolverSettings, seed: int
) -> dict[str, Any]:
    columns, capacities = plan(model.eval(), settings)
    device, spare = model.fuser.weights.device, settings.spare_bytes(_weight_bytes(model.backbone))
    needed = solving_bytes(columns, model.num_classes, sum(capacities))
    model.backbone.extractor.limit_memory(spare - needed)

    def read(inputs: Tensor) -> tuple[list[Tensor], tuple[int, int]]:
        maps = columns.select(model.backbone.pyramids(inputs))
        return maps, sampling_grid(maps[0])

    samples = []
    loaders = {"training": training, "held-out": held_out}
    for (part, loader), capacity in zip(loaders.items(), capacities, strict=True):
        sampler = FeatureSampler(capacity, columns.width, model.num_classes, device, seed)
        samples.append(sample_features(model, loader, read, sampler, part))
    heads = [decoder.decode_head.linear for decoder in model.decoders]
    half = device.type == "cpu" and model.backbone.dtype_on(device) == torch.bfloat16
    record = fit_heads(heads, model.fuser, columns, samples[0], samples[1], settings, half)
    model.backbone.extractor.limit_memory(spare)
    # Every process has solved the same problem, but perhaps not to the last bit.
    for part in (model.decoders, model.fuser):
        Processes.current(device).broadcast(part.state_dict().values())
    return record


@torch.no_grad()
def fit_fusion(model: Any, held_out: Any, seed: int) -> dict[str, Any]:
    device, classes = model.eval().fuser.weights.device, model.num_classes

    def read(inputs: Tensor) -> tuple[list[Tensor], tuple[int, int]]:
        pyramids = model.extract_feat(inputs)
        grid = sampling_grid(pyramids[0][1])
        return [decode(model.decoders[i], maps, grid) for i, maps in pyramids.items()], grid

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
