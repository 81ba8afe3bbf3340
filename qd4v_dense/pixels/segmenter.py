"""A segmenter in plain torch: a backbone, a head for each of its branches, and their fusion."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor, nn

from qd4v_core.devices import send
from qd4v_core.errors import InputError, require
from qd4v_core.models.features import Compute, FeatureExtractor
from qd4v_dense.pixels.backbone import IMAGE, Backbone, BackboneSettings
from qd4v_dense.pixels.calibration import Cost
from qd4v_dense.pixels.columns import Columns
from qd4v_dense.pixels.conv_fitting import ConvFit
from qd4v_dense.pixels.conv_head import ConvHead
from qd4v_dense.pixels.crops import Crops
from qd4v_dense.pixels.decoders import Conv, Detail, Head
from qd4v_dense.pixels.detail_fitting import fit_detail_heads
from qd4v_dense.pixels.detail_head import PATCH_COLUMNS, DetailHead
from qd4v_dense.pixels.fitting import SolverSettings, fit_heads
from qd4v_dense.pixels.fusion import Fuser, Fusion, as_probabilities
from qd4v_dense.pixels.heads import LinearHead
from qd4v_dense.pixels.samples import FeatureSamples, Sample, Training
from qd4v_dense.pixels.tiles import Tiling, Windows, sliding_windows

Record = dict[str, Any]  # what a fit chose, as plain data
ANEW: Compute = FeatureExtractor.compute  # in place of a bank's, which keeps the maps

_FEWEST_ROWS = 20_000  # that stand in for held-out ones, where there are so many


@dataclass(frozen=True)
class SegmenterSettings:
    """The branches that the backbone gives a second time get `second_head`. With `windows`, every
    image is read in those. `solver` and `seed` are for `Segmenter.fit`.
    """

    num_classes: int
    backbone: BackboneSettings
    head: Head = field(default_factory=Detail)
    fusion: Fusion = field(default_factory=Fusion)
    windows: Windows | None = None
    solver: SolverSettings = field(default_factory=SolverSettings)
    seed: int = 0
    second_head: Head = field(default_factory=Conv)


class Segmenter(nn.Module):
    """RGB (B, 3, H, W) from 0 to 255 in, the fusion's logits (B, classes, H, W) out.

    There is a decoder for each branch, and then any joint one. Methods that take `inputs` take
    what `normalise` gives. `passes.offer_of` extracts what a `Sample` takes of an image.
    """

    def __init__(self, settings: SegmenterSettings, backbone: Backbone | None = None) -> None:
        """A framework may give the `backbone` that it has built from the same settings."""
        super().__init__()
        head, fusion, classes = settings.head, settings.fusion, settings.num_classes
        if head.reads_image:
            expected = "one that fuses predictions, for a head that reads the image"
            expected += ". For a joint head, name the config folder_qd.py"
            require(not fusion.joint, "model.fusion.method", fusion.method, expected)
        if settings.backbone.has_twins:
            twice, expected = settings.backbone.twice, "empty, unless the head is a QDDetailHead"
            require(head.reads_image, "model.backbone.twice", twice, expected)
        if backbone is None:
            detail = settings.backbone.detail or head.reads_image
            backbone = Backbone(replace(settings.backbone, detail=detail))
        self.settings = settings
        self.num_classes = classes
        self.windows = settings.windows
        self.backbone = backbone
        decoders: list[Any] = [
            (settings.second_head if again else head).decoder(own, classes, joint=False)
            for own, again in zip(backbone.levels, backbone.again, strict=True)
        ]
        self.decoders: Any = nn.ModuleList(decoders)
        self.fuser = Fuser(fusion, backbone.branch_names, classes)
        if fusion.joint:
            joined = self.fuser.joint_levels(backbone.levels)
            self.decoders.append(head.decoder(joined, classes, joint=True))
        self.align_corners: bool = decoders[0].align_corners
        scales = [scale for _, scale in getattr(backbone.spec, "uses", ())]
        self.tiling = Tiling(classes, zoom=max([1, *scales]))
        self.costs: dict[object, Mapping[str | int, float]] = {}  # what costs.py has measured

    @property
    def device(self) -> torch.device:
        return self.fuser.weights.device

    @property
    def is_linear(self) -> bool:
        return isinstance(self.decoders[0].layers, LinearHead)

    @property
    def training_dtype(self) -> torch.dtype:
        """That of the products by which heads learn. It is never float16, which may overflow."""
        half = self.backbone.dtype_on(self.device) == torch.bfloat16
        return torch.bfloat16 if half else torch.float32

    @property
    def pads(self) -> bool:
        """Whether `normalise` adds rows and columns, below and on the right."""
        return False

    def normalise(self, pixels: Tensor) -> Tensor:
        mean, std = (
            send(torch.tensor([255 * value for value in own]).view(3, 1, 1), self.device)
            for own in self.backbone.extractor.normalisation
        )
        return (send(pixels, self.device).float() - mean) / std

    def forward(self, pixels: Tensor) -> Tensor:
        return self.fused(self.normalise(pixels))

    def extract_feat(
        self, inputs: Tensor, heads: Sequence[int] | None = None, compute: Compute = ANEW
    ) -> dict[int, list[Tensor]]:
        """The maps that each decoder reads, or each of `heads`."""
        heads = heads or range(len(self.decoders))
        joint = len(self.fuser.names)
        branches = {i for head in heads for i in (self.fuser.used if head == joint else [head])}
        maps = self.backbone.pyramids(inputs, sorted(branches), compute)
        if joint in heads:
            maps[joint] = self.fuser.join(maps, self.backbone.levels)
        return {head: maps[head] for head in heads}

    def logits(
        self, inputs: Tensor, heads: Sequence[int] | None = None, compute: Compute = ANEW
    ) -> Iterator[tuple[int, Tensor]]:
        """Decoders' numbers with their balanced logits at the inputs' size, one at a time."""
        size = inputs.shape[-2:]
        if torch.jit.is_tracing() or not (self.windows or self.tiling.cuts(size)):
            yield from self._whole(inputs, heads, compute)
            return
        if self.windows:
            windows = list(sliding_windows(size, *self.windows))
        else:
            windows = [window for window, _ in self.tiling.tiles(size)]
        totals, visits = {}, inputs.new_zeros(size)
        for ys, xs in windows:
            visits[ys, xs] += 1
            for head, part in self._whole(inputs[..., ys, xs], heads, compute):
                if head not in totals:
                    totals[head] = inputs.new_zeros(*part.shape[:2], *size)
                totals[head][..., ys, xs] += part
        for head in list(totals):
            yield head, totals.pop(head).div_(visits)

    def _whole(
        self, inputs: Tensor, heads: Sequence[int] | None, compute: Compute
    ) -> Iterator[tuple[int, Tensor]]:
        dtype = self.backbone.dtype_on(inputs.device)
        for head, maps in self.extract_feat(inputs, heads, compute).items():
            logits = self.decoders[head].logits(maps, inputs.shape[-2:], dtype)
            yield head, logits.add_(self.fuser.offsets[:, None, None])

    def fused(self, inputs: Tensor, compute: Compute = ANEW) -> Tensor:
        """The logits of the fusion. A branch that it leaves out is not computed."""
        each = self.logits(inputs, self.fuser.needed or self.fuser.sources, compute)
        return self.fuser((head, as_probabilities(logits)) for head, logits in each)

    def all_logits(self, inputs: Tensor, compute: Compute = ANEW) -> Iterator[Tensor]:
        """Each branch's, and then the fusion's."""
        total = None
        for head, logits in self.logits(inputs, compute=compute):
            total = self.fuser.add(total, head, logits.softmax(dim=1))
            if head < len(self.fuser.names):
                yield logits
        assert total is not None
        yield self.fuser.finish(total)

    def columns(self) -> Columns:
        """Where each head's features lie in a sample. Its `width` is the sample's."""
        first = self.decoders[0]
        kinds = LinearHead if self.is_linear else DetailHead | ConvHead
        if not all(isinstance(decoder.layers, kinds) for decoder in self.decoders):
            raise InputError(
                "The solver fits only a QDHead, a QDDetailHead or a QDConvHead with no neck. Train "
                "other heads by SGD, as configs/folder_qd_sgd.py does."
            )
        patch = IMAGE._replace(channels=PATCH_COLUMNS)
        levels = [[patch if x == IMAGE else x for x in own] for own in self.backbone.levels]
        if self.is_linear:
            return Columns(levels, first.in_index, self.fuser)
        return Columns(levels, range(max(map(len, levels))), self.fuser, by_branch=True)

    @property
    def convolutional(self) -> dict[int, Any]:
        """The decoders that learn from crops, by their numbers."""
        return {i: x for i, x in enumerate(self.decoders) if isinstance(x.layers, ConvHead)}

    def crops(self) -> Crops | None:
        """Where those decoders' maps lie in a sample of crops."""
        return Crops(self.convolutional, self.backbone.levels) if self.convolutional else None

    def fit(self, train: Sample, held_out: Sample | None, warm: bool = False) -> Record:
        """Fits the heads on `train`, and makes every choice on `held_out`. Both stay as they are,
        so an image can be replaced and the heads fitted again. `warm` starts from the present ones.

        With no `held_out`, the choices are made on training pixels, and so are too sure.
        """
        if self.convolutional:
            raise InputError("A decoder cannot learn from pixels alone. Fit it by `solve_heads`.")
        settings, rows = self.settings.solver, train.rows()
        if not len(rows) or (held_out is not None and not held_out.seen):
            raise InputError("A sample has no labelled pixel. Label some, and fit again.")
        if held_out is None:
            settings = settings.without_held_out()
            chosen_on = rows[:: max(1, len(rows) // _FEWEST_ROWS)]
        else:
            chosen_on = held_out.rows()
        if not self.is_linear:
            rows, chosen_on = (replace(x, features=x.features.clone()) for x in (rows, chosen_on))
        return self.fit_rows(Training(rows), chosen_on, settings, self.settings.seed, warm=warm)

    def fit_rows(
        self,
        train: Training,
        held_out: FeatureSamples,
        settings: SolverSettings,
        seed: int,
        *,
        cost: Cost | None = None,
        brief: bool = False,
        warm: bool = False,
        decoders: ConvFit | None = None,
    ) -> Record:
        """As `fit`, but with no copy: non-linear heads standardise the features in place."""
        heads = [decoder.layers for decoder in self.eval().decoders]
        given = (heads, self.fuser, self.columns(), train, held_out, settings)
        dtype = self.training_dtype
        if self.is_linear:
            half = dtype == torch.bfloat16 and self.device.type == "cpu"
            return fit_heads(*given, half, cost, warm)
        return fit_detail_heads(*given, dtype, seed, cost, brief, warm, decoders)
