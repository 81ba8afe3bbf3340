"""The arithmetic gives on another device what it gives on the CPU, and keeps its types.

The other device is a GPU where there is one, and always the stand-in on the meta device. This file
needs neither pytest nor a framework, so that ``python benchmarks --tests`` runs beside torch alone.
"""

import copy
import tempfile
import unittest
from contextlib import contextmanager, nullcontext
from dataclasses import asdict, replace
from pathlib import Path
from unittest import mock

import numpy as np
import torch
from samples import (
    POOLED,
    assert_same_update,
    levels_of,
    tiny_ensemble,
    tiny_trainer,
    write_image,
)
from stand_in import META, StandIn

from qd4v_core.fitting.muon import orthogonalised
from qd4v_core.models.accel.folding import folded_copy
from qd4v_core.models.branched import BranchedExtractor
from qd4v_core.models.sources import Sources, combine
from qd4v_dense.boxes.fusion import fuse_boxes
from qd4v_dense.data.boxes.detections import Detections
from qd4v_dense.pixels.backbone import BackboneSettings
from qd4v_dense.pixels.columns import Columns
from qd4v_dense.pixels.decoders import Conv, Detail, Linear
from qd4v_dense.pixels.detail_fitting import Learner
from qd4v_dense.pixels.detail_head import DetailHead
from qd4v_dense.pixels.fitting import SolverSettings, fit_heads
from qd4v_dense.pixels.fusion import Fuser, Fusion
from qd4v_dense.pixels.grids import count_labels, read_locations
from qd4v_dense.pixels.heads import LinearHead
from qd4v_dense.pixels.passes import offer_of
from qd4v_dense.pixels.samples import FeatureSamples, Sample, Training
from qd4v_dense.pixels.scores import tally
from qd4v_dense.pixels.segmenter import Segmenter, SegmenterSettings
from qd4v_dense.pixels.student import crops
from qd4v_dense.pixels.student.training import Schedule, Trainer
from qd4v_dense.pixels.views import View as SegmenterView
from qd4v_dense.pixels.views import every_mask
from qd4v_pretrain.data.folders import ImageFiles
from qd4v_pretrain.train.recipe import Recipe
from qd4v_tools.readout.data.dataset import ImageRef
from qd4v_tools.readout.data.views import View
from qd4v_tools.readout.estimators import StackedClassifier, StackedRegressor
from qd4v_tools.readout.features import Part, extract
from qd4v_tools.readout.solvers.episodes import draw_episodes, solve_episodes

CPU = torch.device("cpu")
SGD = {"optimiser": "sgd", "lr": 0.01, "steps": 2, "nudge": 0.05, "workers": 0}
RECIPES = {
    "default": Recipe(batch_size=8, size=64, precision="float32"),
    "kept, in two passes": replace(POOLED, accumulate=2, reuse=2, rank=2, average=0.5),
    "published": replace(POOLED, objective="supervised", diversity="pairwise", batch_norm="batch"),
    "diverse": replace(POOLED, diversity="predictions", updates="plain"),
    "moco": replace(POOLED, objective="moco", updates="relative"),
}


def generated_images(case):
    folder = tempfile.TemporaryDirectory()
    case.addCleanup(folder.cleanup)
    paths = [write_image(Path(folder.name, f"{i}.png"), seed=i) for i in range(16)]
    return ImageFiles(paths, [i % 4 for i in range(16)])


def generated_features(rows=60, outputs=3):
    random, labels = np.random.default_rng(0), np.arange(rows) % 4
    centres = random.normal(size=(outputs, 4, 10))
    return 0.7 * centres[:, labels] + random.normal(size=(outputs, rows, 10)), labels


def solve_heads(device, classes=3):
    """Two outputs' maps, sampled and solved. Gives the fused logits and their tally."""
    random = torch.Generator().manual_seed(0)
    masks = torch.randint(classes, (12, 4, 4), generator=random)
    maps = (
        torch.randn(12, 2, 8, 4, 4, generator=random) + torch.eye(8)[masks].movedim(3, 1)[:, None]
    )
    masks, maps = masks.repeat_interleave(4, 1).repeat_interleave(4, 2).to(device), maps.to(device)
    fuser = Fuser(Fusion(balance=0.5), ["member 0", "baseline"], classes).to(device)
    columns, samples = Columns(levels_of([8], 0, 2), [0], fuser), []
    for part in (range(8), range(8, 12)):
        sampler = Sample(200, columns.width, classes, device)
        for i in part:
            counts = count_labels(masks[i], (8, 8), classes).cpu()
            sampler.put(i, counts, lambda at, i=i: [read_locations(x, at, (8, 8)) for x in maps[i]])
        samples.append(sampler.rows())
    heads = [LinearHead([8], classes).to(device).eval() for _ in range(2)]
    fit_heads(heads, fuser, columns, Training(samples[0]), samples[1], SolverSettings(l2=0.01))
    fused = fuser((i, head([maps[:, i]]).softmax(dim=1)) for i, head in enumerate(heads)).detach()
    return fused.exp(), tally(fused.argmax(dim=1), masks[:, ::4, ::4], classes)[1]


def tiny_segmenter(head, members=1, **backbone):
    torch.manual_seed(0)
    spec = asdict(tiny_ensemble(members).spec)
    solver = SolverSettings(l2=0.01, steps=60, lr=0.01)
    settings = SegmenterSettings(3, BackboneSettings(spec=spec, **backbone), head, solver=solver)
    model = Segmenter(settings).eval()
    model.backbone.extractor.copy_weights(BranchedExtractor(tiny_ensemble(members)))
    return model


def generated_stripes(count):
    """Images of a red, a green and a blue stripe in some order, with their masks."""
    random = torch.Generator().manual_seed(0)
    for _ in range(count):
        mask = torch.randperm(3, generator=random).repeat_interleave(32).expand(64, -1)
        noise = torch.randint(50, (3, 64, 96), generator=random)
        yield (200 * torch.eye(3)[mask].movedim(2, 0) + noise).byte(), mask


class Agreement:
    """`tolerance` allows for a GPU's convolutions, which round to 10 bits."""

    def agree(self, work):
        expected = work(CPU)
        with self.context() as self.entered:
            found = [torch.as_tensor(x).cpu() for x in work(self.device)]
        for ours, theirs in zip(found, map(torch.as_tensor, expected), strict=True):
            torch.testing.assert_close(ours, theirs, atol=self.tolerance, rtol=self.tolerance)

    def test_pretraining(self):
        images = generated_images(self)
        for name, recipe in RECIPES.items():
            with self.subTest(name):
                here = tiny_trainer(images, recipe, **SGD)
                start = copy.deepcopy(here.members.state_dict())
                list(here.run())
                with self.context():
                    there = tiny_trainer(images, recipe, self.device, **SGD)
                    list(there.run())
                    self.assertEqual(next(there.members.parameters()).device.type, self.device.type)
                ends = (trainer.members.state_dict() for trainer in (here, there))
                assert_same_update(*ends, start, 10 * self.tolerance)

    def test_sampling_solving_and_fusing_heads(self):
        self.agree(solve_heads)

    def test_a_segmenter_is_fitted_and_refitted_and_predicts(self):
        *labelled, (unseen, truth) = generated_stripes(9)
        for head in (Linear(in_index=(0, 1, 2, 3)), Detail(channels=16, stride=2)):
            model = tiny_segmenter(head)
            with self.subTest(head), self.context():
                width = model.to(self.device).columns().width
                train, held_out = (Sample(3000, width, 3, self.device) for _ in range(2))
                for key, (pixels, mask) in enumerate(labelled):
                    offer = offer_of(model, pixels, (mask + 1) % 3, 400)
                    (train if key < 6 else held_out).put(key, *offer)
                accuracies = []
                for warm in (False, True):
                    model.fit(train, held_out, warm)
                    masks = every_mask(model, SegmenterView(unseen, (64, 96)))
                    self.assertEqual(masks.device.type, self.device.type)
                    accuracies.append(float((masks[-1].cpu() == truth).float().mean()))
                    for key, (pixels, mask) in enumerate(labelled):  # the labels are corrected
                        offer = offer_of(model, pixels, mask, 400)
                        (train if key < 6 else held_out).put(key, *offer)
                self.assertLess(accuracies[0], 0.1)
                self.assertGreater(accuracies[1], 0.9)

    def test_a_segmenters_heads_never_wait(self):
        start = tiny_segmenter(Detail(channels=16, stride=2))
        pixels = torch.stack([image for image, _ in generated_stripes(2)])

        @torch.no_grad()
        def work(device):
            model = copy.deepcopy(start).to(device)
            fused = model(pixels).exp()  # which folds it, and waits to read the fusion's weights
            with self.never_waiting(device):
                return [fused, *dict(model.logits(model.normalise(pixels))).values()]

        self.agree(work)

    def test_unlike_members_and_their_head_never_wait(self):
        ensembles = [
            tiny_ensemble(0, name) for name in ("test_vit", "test_convnext", "test_resnet")
        ]
        spec = Sources(tuple(x.spec for x in ensembles), ((0, 1.5), (1, 1.0)), 2, True)
        members = combine(spec, [BranchedExtractor(x) for x in ensembles])
        images = torch.rand(2, 3, 48, 80, generator=torch.Generator().manual_seed(0))
        widths = [level.channels for level in members.feature_info[-1].levels]
        head = DetailHead([*widths, 3], 3, 8, 2).eval()

        @torch.no_grad()
        def work(device):
            networks, x = copy.deepcopy(members).to(device), images.to(device)
            own = copy.deepcopy(head).to(device)
            networks(x)  # which folds them
            with self.never_waiting(device):
                maps = networks(x)
                return [*maps[0], *maps[1], own([*maps[1], x])]

        self.agree(work)

    def test_training_a_head_on_kept_features_never_waits(self):
        blocks, labels = generated_features(200, 1)
        given = (torch.tensor(blocks[0]).bfloat16(), torch.eye(4)[labels], torch.zeros(200))

        @torch.no_grad()
        def work(device):
            samples = FeatureSamples(*(x.to(device) for x in given))
            random = torch.Generator().manual_seed(0)
            learner = Learner([samples] * 2, [slice(0, 10)], 8, torch.float32, random)
            steps = learner.run(4, 0.01, 64)
            next(steps)
            with self.never_waiting(device):
                next(steps), next(steps)
            return [learner.logits(samples)]

        self.agree(work)

    @mock.patch.object(crops, "SIDE", 64)
    def test_training_the_small_student_never_waits(self):
        folder, random = tempfile.TemporaryDirectory(), torch.Generator().manual_seed(0)
        self.addCleanup(folder.cleanup)
        targets, image = (
            crops.Targets(Path(folder.name), 3, True),
            torch.rand(3, 70, 90, generator=random),
        )
        targets.add((255 * image).byte(), image.softmax(dim=0), image[:, ::14, ::14], None)
        start = tiny_segmenter(Conv(), 0, output_stride=32, frozen_stages=-1, norm_eval=False)

        def work(device):
            trainer = Trainer(copy.deepcopy(start).to(device), Schedule(steps=3), 3)
            steps = trainer.steps_from(0, targets)
            first = next(steps)
            with self.never_waiting(device):
                return [first, next(steps)]

        with mock.patch(
            "qd4v_dense.pixels.student.training.choose_dtype", lambda *_: torch.float32
        ):
            self.agree(work)

    def test_fusing_boxes(self):
        random = torch.Generator().manual_seed(0)
        corners = torch.tensor([0, 0, 20, 20]) + 8 * torch.rand(3, 9, 4, generator=random)
        scores, classes = torch.rand(3, 9, generator=random), torch.arange(9) % 2

        def work(device):
            fields = zip(corners.to(device), scores.to(device), strict=True)
            outputs = [Detections(*own, classes.to(device)) for own in fields]
            return fuse_boxes(outputs, torch.ones(3, device=device), 0.55)[0].ranked()[:3]

        self.agree(work)

    def test_orthogonalising(self):
        matrix = torch.randn(32, 200, generator=torch.Generator().manual_seed(0))
        self.agree(lambda device: [orthogonalised(matrix.to(device))])

    def test_extracting_features(self):
        ensemble, parts = BranchedExtractor(tiny_ensemble()), [Part(3, 1), Part(2, 2)]
        images = [ImageRef.of(path) for path in generated_images(self).paths]
        self.agree(lambda x: extract(ensemble, images, View(48, "centre", 2), parts, x).values())

    def test_linear_readouts(self):
        blocks, labels = generated_features()
        features, targets = np.hstack(blocks), blocks[0, :, :2] + blocks[1, :, :2]
        targets[::7, 0] = np.nan

        def work(device):
            settings = {"blocks": 3, "device": str(device)}
            yield StackedClassifier(**settings).fit(features, labels).predict_proba(features)
            yield StackedRegressor(**settings).fit(features, targets).predict(features)

        self.agree(lambda device: list(work(device)))

    def test_episodes(self):
        blocks, labels = generated_features()
        rows = torch.tensor(draw_episodes(labels, list("abcd"), (6, 3, 2, 3), 0))
        blocks = torch.tensor(blocks)
        self.agree(lambda x: solve_episodes(blocks.to(x), rows, 2, 1, [0, 1, 2], True))


class OnTheStandIn(Agreement, unittest.TestCase):
    device, context, tolerance = META, StandIn, 1e-3

    @contextmanager
    def never_waiting(self, device):
        waits = self.entered.waits if device == META else []
        before = len(waits)
        yield
        self.assertEqual(waits[before:], [])

    def test_it_sees_where_a_gpu_would_be_waited_for(self):
        with StandIn() as stand_in:
            there = torch.ones(2).to(META, non_blocking=True) * 2
            self.assertEqual(stand_in.waits, [])
            there.sum().item(), there[there > 0], torch.ones(2).to(META)
            self.assertEqual(stand_in.waits, ["item", "indexing", "to"])

    def test_it_refuses_what_a_gpu_would(self):
        with StandIn():
            here, there = torch.ones(2), torch.nn.Linear(2, 2).to(META)(torch.ones(2, device=META))
            self.assertEqual((there.cpu() + here).device, CPU)
            for mistake in (
                lambda: there + here,
                lambda: here[there.long()],
                lambda: there.detach().numpy(),
                lambda: torch.rand(2, device=META, generator=torch.Generator()),
            ):
                self.assertRaises((RuntimeError, TypeError), mistake)


@unittest.skipUnless(torch.cuda.is_available(), "needs a GPU")
class OnAGpu(Agreement, unittest.TestCase):
    device, context, tolerance = torch.device("cuda"), nullcontext, 0.02

    @contextmanager
    def never_waiting(self, device):
        torch.cuda.set_sync_debug_mode("error")
        try:
            yield
        finally:
            torch.cuda.set_sync_debug_mode("default")


class Types(unittest.TestCase):
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")

    def test_networks_and_heads_run_without_values(self):
        for name in ("test_resnet", "test_convnext"):
            ensemble = folded_copy(tiny_ensemble(name=name), torch.bfloat16).to(META)
            images = torch.empty(2, 3, 64, 64, device=META, dtype=torch.bfloat16)
            maps = ensemble.trunk(ensemble.normalise(images))
            head = LinearHead(ensemble.channels[1:3], 5).to(META, torch.bfloat16)
            logits = head(maps[1:])
            self.assertEqual((logits.device, logits.dtype), (META, torch.bfloat16))

    def test_mixed_pretraining_keeps_float32_weights_and_follows_float32(self):
        images = generated_images(self)
        for name, recipe in RECIPES.items():
            with self.subTest(name):
                losses = []
                for precision in ("float32", "bfloat16"):
                    trainer = tiny_trainer(images, recipe, self.device, precision=precision, **SGD)
                    losses.append(next(trainer.run())["maps"])
                    kinds = {x.dtype for p in trainer.parameters for x in (p, p.grad)}
                    self.assertEqual(kinds, {torch.float32})
                self.assertNotEqual(*losses)
                self.assertAlmostEqual(*losses, delta=0.05 * abs(losses[0]))

    def test_the_solver_ignores_a_callers_autocast(self):
        expected = solve_heads(self.device)[0]
        with torch.autocast(self.device.type, torch.bfloat16):
            found = solve_heads(self.device)[0]
        torch.testing.assert_close(found, expected, atol=0.03, rtol=0)

    def test_half_precision_features_are_float32_and_near(self):
        images = [ImageRef.of(path) for path in generated_images(self).paths]
        inputs = (
            BranchedExtractor(tiny_ensemble()),
            images,
            View(48, "centre"),
            [Part(3, 1)],
            self.device,
        )
        full, half = (extract(*inputs, dtype=x)[3, 1] for x in (torch.float32, torch.bfloat16))
        self.assertEqual(half.dtype, torch.float32)
        self.assertTrue(0 < (half - full).norm() < 0.02 * full.norm())
