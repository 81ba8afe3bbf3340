"""Trains the non-linear heads on a sample of pixels' features, and calibrates them."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from qd4v_core.devices import fused_steps, send
from qd4v_core.errors import InputError
from qd4v_core.parallel.lanes import advance_together
from qd4v_core.progress import bar
from qd4v_dense.pixels.calibration import Calibration, Cost
from qd4v_dense.pixels.columns import Columns
from qd4v_dense.pixels.conv_fitting import ConvFit
from qd4v_dense.pixels.curve import curve_of
from qd4v_dense.pixels.detail_head import DetailHead
from qd4v_dense.pixels.fitting import SolverSettings
from qd4v_dense.pixels.fusion import Fuser
from qd4v_dense.pixels.samples import FeatureSamples, Training

BATCH = 1024
BALANCE = 0.25  # a class weighs as its pixels to the power of minus this
_CROPS_BALANCE = 0.15  # about what learning from crops amounts to
_WEIGHT_DECAY = 0.3
_TRIAL_STEPS = 300
_BRIEF, _FEWEST_BRIEF = 0.6, 300  # of the steps, and a number of them
_CURVE_STEPS, _CURVE_BATCH, _CURVE_WIDTH = 100, 384, 128
_WARM_UP = 0.05
# Dropout and label smoothing limit overfitting, as neighbouring pixels share coarse features.
_DROPOUT = 0.4
_SMOOTHING = 0.1
_MASKS = 16  # of dropped features, in one batch
_NEVER = 30  # is taken from the logit of a class that no pixel has
_USUAL_WIDTH = 384
_ROWS = 4096


@torch.no_grad()
@torch.autocast("cpu", enabled=False)
@torch.autocast("cuda", enabled=False)
def fit_detail_heads(
    heads: Sequence[nn.Module],
    fuser: Fuser,
    columns: Columns,
    training: Training,
    held_out: FeatureSamples,
    settings: SolverSettings,
    dtype: torch.dtype = torch.float32,
    seed: int = 0,
    cost: Cost | None = None,
    brief: bool = False,
    warm: bool = False,
    decoders: ConvFit | None = None,
) -> dict[str, Any]:
    """Train on `training`, make every choice on `held_out`, and with `refit` train anew on both.
    `decoders` trains those of `heads` that are no pixel heads.

    Heads that only serve those choices get fewer steps. A `brief` fit, as a fold's is, goes on
    from those heads for a part of the steps. A `warm` one starts from the heads as they are.
    The samples are standardised in place.
    """
    train = training.first
    mean, std = standardise([train, held_out], columns.blocks)
    rounds = zip(training.rounds(held_out), _schedule(settings, brief), strict=False)
    record: dict[str, Any] = {"method": "detail", "refit": settings.refit}
    pixel_heads = {i: head for i, head in enumerate(heads) if isinstance(head, DetailHead)}
    learners: dict[int, Learner] = {}
    if decoders is not None:
        record["decoder_steps"] = settings.decoder_steps
        decoder_rounds = decoders.rounds(_shortened(settings.decoder_steps, brief), seed, dtype)

    def begin(number: int, parts: Sequence[FeatureSamples]) -> Learner:
        own = [level[0] for level in columns.heads[number]]
        generator = torch.Generator().manual_seed(seed * 1009 + number)
        width = pixel_heads[number].classify.in_channels if number in pixel_heads else _CURVE_WIDTH
        return Learner(parts, own, width, dtype, generator)

    def statistics_of(learner: Learner) -> list[Tensor]:
        return [torch.cat([x[block] for block in learner.blocks]) for x in (mean, std)]

    for parts, steps in rounds:
        pixels = sum(x.counts.sum(dim=0, dtype=torch.float64) for x in parts)
        fuser.class_pixels.copy_(torch.as_tensor(pixels).round())
        for number, head in pixel_heads.items():
            learner = begin(number, parts)
            if warm:
                learner.start_from(head, *statistics_of(learner))
            elif brief and number in learners:
                learner.go_on_from(learners[number])
            learners[number] = learner
        runs = [learner.run(steps, settings.lr) for learner in learners.values()]
        with bar("Training heads", len(runs) * steps) as shown:
            advance_together(runs, train.features.device, shown.update)
        for number, learner in learners.items():
            pixel_heads[number].assign(learner.first, learner.last, *statistics_of(learner))
        if decoders is not None:
            next(decoder_rounds)
            for decoder in decoders.heads.values():
                decoder.shift.copy_(_decoder_shift(fuser.class_pixels))
        if len(parts) == 1:
            logits = {number: learner.logits(held_out) for number, learner in learners.items()}
            logits.update(decoders.held_out_logits() if decoders else {})
            calibration = Calibration(fuser, held_out.counts, held_out.images, BALANCE)
            record.update(calibration.apply([logits[i] for i in range(len(heads))], cost))
    fuser.offsets.copy_(calibration.offsets(record["balance"]))
    if settings.learning_curve:
        points, heaviest = {}, int(fuser.weights.sum(dim=1).argmax())
        for count, part in train.growing():
            learner = begin(heaviest, [part])
            steps = min(_CURVE_STEPS, -(-settings.steps // 4))
            for _ in learner.run(steps, settings.lr, _CURVE_BATCH):
                pass
            points[count] = learner.logits(held_out)
        record["learning_curve"] = curve_of(points, calibration, "one briefly trained head")
    return {**record, "steps": settings.steps}


def _decoder_shift(pixels: Tensor) -> Tensor:
    """Crops favour rare classes. That is taken back out, as a pixel head's class weights are."""
    rarity = (pixels.max() / pixels).log()
    return torch.where(pixels > 0, -_CROPS_BALANCE * rarity, -_NEVER)


def _shortened(steps: int, brief: bool) -> int:
    return max(min(steps, _FEWEST_BRIEF), round(_BRIEF * steps)) if brief else steps


def _schedule(settings: SolverSettings, brief: bool) -> list[int]:
    """The steps without the held-out images and then, with `refit`, with them."""
    steps = _shortened(settings.steps, brief)
    if not settings.refit:
        return [steps]
    first = -(-steps // 3) if brief else min(_TRIAL_STEPS, -(-steps // 2))
    return [first, max(1, steps - first) if brief else steps]


def standardise(parts: Sequence[FeatureSamples], blocks: Sequence[slice]) -> tuple[Tensor, Tensor]:
    """By the first part's statistics. A narrow level is scaled up, so that it has an equal say."""
    features = parts[0].features
    some = features[:: max(1, len(features) // _ROWS)].float()
    variance, mean = torch.var_mean(some, dim=0, correction=0)
    for block in blocks:
        own = variance[block]
        own.add_(0.01 * own.mean() + 1e-8).mul_(max(len(own) / _USUAL_WIDTH, 1 / 16))
    std = variance.sqrt()
    for rows in (rows for part in parts for rows in part.features.split(1024)):
        rows.copy_(rows.float().sub_(mean).div_(std))
    return mean, std


class Learner:
    """Two linear layers on some of the columns. The loss is cross-entropy plus 1 - soft IoU."""

    def __init__(
        self,
        parts: Sequence[FeatureSamples],
        blocks: Sequence[slice],
        width: int,
        dtype: torch.dtype,
        generator: torch.Generator,
    ) -> None:
        self.parts = parts
        self.blocks = _joined(blocks)
        self.dtype = dtype
        self.generator = generator
        self.device = parts[0].features.device
        counts = torch.cat([x.counts for x in parts]).cpu()
        self.stands_for, self.labels = counts.max(dim=1)
        pixels = counts.sum(dim=0)
        self.seen = (pixels > 0).to(self.device)
        self.weights = torch.where(pixels > 0, (pixels.max() / pixels) ** BALANCE, 1)
        self.widths = [block.stop - block.start for block in self.blocks]
        self.first = self._layer(sum(self.widths), width)
        self.last = self._layer(width, len(pixels))

    def _layer(self, inputs: int, outputs: int) -> nn.Linear:
        layer = nn.utils.skip_init(nn.Linear, inputs, outputs)
        layer.weight.uniform_(-(inputs**-0.5), inputs**-0.5, generator=self.generator)
        layer.bias.zero_()
        return layer.to(self.device)

    def start_from(self, head: DetailHead, mean: Tensor, std: Tensor) -> None:
        """A class that the head has never seen starts level with the least likely other."""
        head.copy_into(self.first, self.last, mean, std)
        bias = self.last.bias
        unseen = bias < bias.max() - _NEVER / 2
        bias.masked_fill_(unseen, bias[~unseen].min())
        bias.add_(self.weights.log().to(self.device))

    def go_on_from(self, other: "Learner") -> None:
        self.first, self.last = other.first, other.last
        self.last.bias.add_(other._shift())

    def _shift(self) -> Tensor:
        return self.weights.log().to(self.device) + _NEVER * ~self.seen

    def run(self, steps: int, lr: float, size: int = BATCH) -> Iterator[None]:
        """Yields after each step. Pixels are sampled in proportion to the root of their weight,
        and the other root weights their loss.
        """
        weights = self.weights[self.labels]
        roots = (self.stands_for * weights).sqrt()
        ends = roots.double().cumsum(dim=0)
        bears = roots * roots.sum() / roots.square().sum()
        layers = [*self.first.parameters(), *self.last.parameters()]
        fused = fused_steps(self.device)
        optimiser = torch.optim.AdamW(layers, lr, weight_decay=_WEIGHT_DECAY, fused=fused)
        for step in range(steps):
            factor = min((step + 1) / (_WARM_UP * steps), 1 - step / steps)
            optimiser.param_groups[0]["lr"] = lr * factor
            points = torch.rand(size, generator=self.generator, dtype=torch.float64) * ends[-1]
            rows = torch.searchsorted(ends, points).sort().values
            batch = (self.labels[rows], bears[rows], bears[rows] / weights[rows])
            with torch.enable_grad():
                logits = self._forward(self._read(rows))
                self._loss(logits, *(send(x, self.device) for x in batch)).backward()
            optimiser.step()
            optimiser.zero_grad()
            yield
        if not all(x.isfinite().all() for x in layers):
            raise InputError("The heads' weights stopped being finite. Lower train_cfg.lr.")
        # The class weights are taken back out, so that the balance means what it does elsewhere.
        self.last.bias.sub_(self._shift())

    def _read(self, rows: Tensor) -> list[Tensor]:
        """Each block of these rows, which rise and count through the parts, with dropout."""
        first = self.parts[0].features
        pieces = rows.split([cut := int((rows < len(first)).sum()), len(rows) - cut])
        pieces = (send(pieces[0], self.device), send(pieces[1] - len(first), self.device))
        kept = torch.rand(_MASKS, sum(self.widths), generator=self.generator) >= _DROPOUT
        masks, found = send(kept / (1 - _DROPOUT), self.device).to(self.dtype), []
        for block, mask in zip(self.blocks, masks.split(self.widths, dim=1), strict=True):
            x = first.new_empty(len(rows), mask.shape[1])
            for part, own, out in zip(self.parts, pieces, (x[:cut], x[cut:]), strict=False):
                torch.index_select(part.features[:, block], 0, own, out=out)
            found.append(x.to(self.dtype).view(-1, *mask.shape).mul_(mask).flatten(0, 1))
        return found

    def _forward(self, blocks: Sequence[Tensor]) -> Tensor:
        weights = self.first.weight.to(self.dtype).split(self.widths, dim=1)
        pairs = zip(blocks, weights, strict=True)
        return self.last(sum((F.linear(*pair) for pair in pairs), self.first.bias).relu())

    def _loss(self, logits: Tensor, labels: Tensor, weighted: Tensor, plain: Tensor) -> Tensor:
        entropy = F.cross_entropy(logits, labels, reduction="none", label_smoothing=_SMOOTHING)
        truth = F.one_hot(labels, logits.shape[1]) * plain[:, None]
        predicted = logits.softmax(dim=1)
        tp = (predicted * truth).sum(dim=0)
        iou = tp / (plain @ predicted + truth.sum(dim=0) - tp + 1e-3)
        return (entropy * weighted).mean() + 1 - (iou * self.seen).sum() / self.seen.sum()

    def logits(self, samples: FeatureSamples) -> Tensor:
        lots = samples.features.split(_ROWS)
        return torch.cat(
            [self._forward([x[:, b].to(self.dtype) for b in self.blocks]) for x in lots]
        )


def _joined(blocks: Sequence[slice]) -> list[slice]:
    """Neighbours as one, since a few wide products are faster than many narrow ones."""
    found: list[slice] = []
    for block in blocks:
        start = found.pop().start if found and found[-1].stop == block.start else block.start
        found.append(slice(start, block.stop))
    return found
