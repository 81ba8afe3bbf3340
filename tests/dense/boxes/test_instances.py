"""Masks and keypoints of detected objects, against Detectron2's and pycocotools' own."""

import json
from dataclasses import replace

import numpy as np
import pytest
import torch
from box_samples import as_coco, noisy_detections, random_truth
from detectors import pycocotools_scores
from detectron2.layers import paste_masks_in_image
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from pycocotools import mask as coco_masks
from torch.nn import functional as F

from qd4v_core.prediction.results import Legend
from qd4v_core.prediction.writer import Named
from qd4v_dense.boxes.keypoints import read_heatmaps
from qd4v_dense.boxes.masks import paste
from qd4v_dense.boxes.precision import Ranking
from qd4v_dense.data.boxes.run_lengths import Bitmap
from qd4v_dense.data.formats.coco_writer import Coco
from qd4v_dense.inference.results import DetectionResult

SEEDS, NAMES, KEYPOINTS = st.integers(0, 2**32 - 1), ["a", "b", "c"], ["head", "tail"]


def blobs(generator, count):
    coarse = torch.from_numpy(generator.random((count, 1, 4, 4)) ** 0.4)
    return (255 * F.interpolate(coarse, 28, mode="bilinear")[:, 0]).byte()


def encoded(mask):
    packed = coco_masks.encode(np.asfortranarray(mask, np.uint8))
    return {**packed, "counts": packed["counts"].decode()}


def on_diagonal(boxes, generator, noise):
    points = boxes.reshape(-1, 2, 2) * 0.8 + 0.2 * boxes.reshape(-1, 2, 2)[:, ::-1]
    return points + generator.normal(0, noise, points.shape)


@given(SEEDS)
def test_masks_are_pasted_as_detectron2_pastes_them(seed):
    generator = np.random.default_rng(seed)
    found = noisy_detections(generator, random_truth(generator), 9.0)
    found = found._replace(masks=blobs(generator, 12), boxes=found.boxes + 0.13)
    theirs = paste_masks_in_image(found.masks / 255, found.boxes, (80, 90)).numpy()
    assert (np.stack([x.on((90, 80)) for x in paste(found, (90, 80))]) != theirs).sum() <= 1


@settings(max_examples=8)
@given(SEEDS, st.sampled_from([0, 0.2]))
def test_mask_and_keypoint_scores_agree_with_pycocotools(seed, crowd):
    generator, truths, found = np.random.default_rng(seed), [], []
    writer, entries = Coco(Legend(NAMES, keypoints=KEYPOINTS, masks=True), exact=True), []
    for index in range(4):
        truth = random_truth(generator, crowd=crowd)
        corners = truth.boxes.astype(int).tolist()
        masks = [Bitmap.of(np.ones((y1 - y0, x1 - x0), bool), x0, y0) for x0, y0, x1, y1 in corners]
        seen = generator.integers(3, size=(6, 2, 1))
        points = np.concatenate([on_diagonal(truth.boxes, generator, 0), seen], axis=2)
        areas = (truth.boxes[:, 2:] - truth.boxes[:, :2]).prod(axis=1)
        truth = replace(truth, masks=masks, keypoints=points * (seen > 0), areas=areas)
        truths.append(replace(truth, image=truth.image.with_name(str(index))))
        own = noisy_detections(generator, truth, 1.0)
        guessed = F.pad(torch.tensor(on_diagonal(own.boxes.numpy(), generator, 0.5)), (0, 1))
        found.append(own._replace(masks=blobs(generator, 12), keypoints=guessed.round(decimals=2)))
        result = DetectionResult(Image.new("RGB", truth.size), writer.legend, found[-1])
        entries.append((str(index), writer.encode(Named(str(index)), result).entry))
    written = "".join(writer.finish(entries.__iter__))
    labels = as_coco(truths, NAMES)
    labels["categories"][0]["keypoints"] = KEYPOINTS
    each = (x for truth in truths for x in zip(truth.masks, truth.keypoints, strict=True))
    for entry, (mask, points) in zip(labels["annotations"], each, strict=True):
        entry.update(segmentation=encoded(mask.on((100, 100))), keypoints=points.ravel().tolist())
        entry["num_keypoints"] = int((points[:, 2] > 0).sum())
    for ours, theirs in (("mask", "segm"), ("keypoint", "keypoints")):
        expected = pycocotools_scores(labels, json.loads(written), theirs)
        scores = Ranking(found, truths, 3, "coco", ours, [0.05, 0.05]).means()[:2]
        assert 0 < scores[0] < 100
        assert scores == pytest.approx(expected, abs=1e-6)


@given(st.floats(0.2, 0.9), st.floats(0.2, 0.9))
def test_a_keypoint_is_found_between_a_heatmaps_locations_and_not_at_a_spike(across, down):
    places = torch.arange(56) + 0.5
    hill = torch.exp(-((places - 56 * across) ** 2 + (places[:, None] - 56 * down) ** 2) / 2)
    hill[0, 0] = 2
    found = read_heatmaps((hill / hill.sum())[None, None], torch.tensor([[10.0, 20, 66, 132]]))
    expected = [10 + 56 * across, 20 + 112 * down, 1 - 2 / hill.sum().item()]
    assert found[0, 0].tolist() == pytest.approx(expected, abs=0.05)
