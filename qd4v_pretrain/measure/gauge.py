"""Measures each branch of an ensemble: how invariant it is, and how good."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from qd4v_core.devices import default_workers
from qd4v_core.models.accel.ensembles import faster_ensemble
from qd4v_core.models.ensemble import Ensemble
from qd4v_core.progress import progress
from qd4v_pretrain.augment.transforms import Transform
from qd4v_pretrain.augment.views import CropReader, Crops, evenly_spaced, in_batches
from qd4v_pretrain.data.folders import ImageFiles
from qd4v_pretrain.measure.phenotypes import phenotypes

_MOST_UNLABELLED = 500  # images


class Gauge:
    """Sees centre crops of `size`, through a fast copy of the ensemble."""

    def __init__(self, ensemble: Ensemble, size: int, device: torch.device) -> None:
        self.network = faster_ensemble(ensemble, torch.float32, device)
        self.size, self.device = size, device

    @torch.no_grad()
    def invariance(
        self, images: ImageFiles, transforms: Sequence[Transform], most: int, seed: int = 0
    ) -> dict[str, Any]:
        """Raw and centred phenotypes, a row for each branch, on evenly spaced images."""
        chosen = evenly_spaced(len(images.paths), most)
        parts = []
        for crops in self._read(images, chosen, transforms, seed, "Measuring invariance"):
            views = self._input(crops.views(transforms, range(len(transforms))))
            parts.append(torch.stack([self.network.embed(view).cpu() for view in views], dim=1))
        features = torch.cat(parts, dim=2)
        with_baseline = torch.stack(torch.broadcast_tensors(features[:, 0], features[-1, 0]), dim=1)
        return {
            "transforms": [transform.name for transform in transforms],
            "raw": phenotypes(features, centred=False).tolist(),
            "centred": phenotypes(features, centred=True).tolist(),
            "similarity": phenotypes(with_baseline, centred=True).flatten().tolist(),
            "images": len(chosen),
            "size": self.size,
        }

    @torch.no_grad()
    def quality(self, images: ImageFiles) -> dict[str, Any]:
        """In percent, for each branch and then for their mean. Both are None with no classifier.

        ``top1`` is None without labels. ``agreement`` is with the baseline's class; it alone is no
        reason to read a large folder, so without labels only some evenly spaced images are used.
        """
        if not self.network.spec.num_classes:
            return {"top1": None, "agreement": None}
        count = len(images.paths)
        chosen = evenly_spaced(count, count if images.labels else _MOST_UNLABELLED)
        guesses, truth = [], []
        for crops in self._read(images, chosen, (), 0, "Measuring quality"):
            probabilities = self.network.classify(self._input(crops.clean())).softmax(dim=-1)
            both = torch.cat([probabilities, probabilities.mean(dim=0, keepdim=True)])
            guesses.append(both.argmax(dim=-1))
            truth.append(crops.labels)
        guess = torch.cat(guesses, dim=1)

        def percent_equal(target: Tensor) -> list[float]:
            return (100 * (guess == target).double().mean(dim=1)).tolist()

        top1 = percent_equal(torch.cat(truth)) if images.labels else None
        return {"top1": top1, "agreement": percent_equal(guess[-2])}

    def _input(self, views: Tensor) -> Tensor:
        return self.network.normalise(views).movedim(-3, -1).contiguous().movedim(-1, -3)

    def _read(
        self,
        images: ImageFiles,
        chosen: Sequence[int],
        transforms: Sequence[Transform],
        seed: int,
        label: str,
    ) -> Iterable[Crops]:
        reader = CropReader(images, self.network.spec.preprocessing, self.size, transforms)
        work = in_batches(chosen, 8 if self.device.type == "cpu" else 32, seed)
        loaded = reader.read(work, self.device, default_workers(self.device))
        return progress(loaded, label, len(work))
