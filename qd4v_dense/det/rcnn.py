"""The meta-architecture: one backbone pass, a Faster R-CNN on each branch, and their fusion."""

import math
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from detectron2.config import CfgNode, configurable
from detectron2.layers import paste_masks_in_image
from detectron2.modeling import META_ARCH_REGISTRY, detector_postprocess
from detectron2.structures import Boxes, ImageList, Instances
from torch import Tensor, nn
from torch.nn import functional as F

from qd4v_core.devices import choose_dtype
from qd4v_core.errors import require
from qd4v_core.models.features import Compute, FeatureExtractor, Maps
from qd4v_dense.boxes.fusion import BoxFusion
from qd4v_dense.boxes.keypoints import read_heatmaps
from qd4v_dense.boxes.refiner import Refiner
from qd4v_dense.boxes.shape_votes import Vote
from qd4v_dense.data.boxes.detections import Detections
from qd4v_dense.det.backbone import QDBackbone, build_qd_backbone, shapes_of
from qd4v_dense.det.branch import BranchDetector
from qd4v_dense.det.fast_layers import use_fast_layers
from qd4v_dense.det.kept import STEPS, Quantiser
from qd4v_dense.det.refining import build_refiner

BatchedInputs = Sequence[Mapping[str, Any]]
PLAINLY: Compute = FeatureExtractor.compute  # in place of a bank's, which keeps the frozen maps


class Detected(NamedTuple):
    """In one image: the fused objects, and each branch's own. An image that a fusion is fitted on
    may also have `votes` on some of its objects, and the fused objects `outlined` by a refiner
    that has not yet changed them.
    """

    fused: Detections
    branches: list[Detections]
    votes: Sequence[Vote] = ()
    outlined: Detections | None = None


@META_ARCH_REGISTRY.register()
class QDRCNN(nn.Module):
    """Takes and gives what GeneralizedRCNN does. Losses are numbered by branch, as ``loss_cls/0``.
    A prediction's ``instances`` are the fused objects, and its ``outputs`` each detector's own.

    Args:
        refiner: It changes the fused objects, and not the detectors' own.
        quantise: Standardise the frozen maps, and round them to bytes. Their statistics are those
            of the first training batch, unless `measure` was called.
        precision: ``float32``, or ``auto`` for bfloat16 where the hardware has it.
    """

    pixel_mean: Tensor
    pixel_std: Tensor

    @configurable
    def __init__(
        self,
        *,
        backbone: QDBackbone,
        detectors: Sequence[nn.Module],
        fusion: BoxFusion,
        pixel_mean: Sequence[float],
        pixel_std: Sequence[float],
        refiner: Refiner | None = None,
        quantise: bool = False,
        precision: str = "float32",
    ) -> None:
        super().__init__()
        self.backbone, self.fusion, self.precision = backbone, fusion, precision
        self.detectors: Any = nn.ModuleList(map(use_fast_layers, detectors))
        self.refiner = refiner
        pairs: Any = zip(backbone.levels, self.detectors, strict=True)
        # The names of the maps that each detector reads, by Detectron2's names for them.
        self.reads = [{k: own[k].name for k in x.backbone.in_features} for own, x in pairs]
        self._wanted = {name for own in self.reads for name in own.values()}
        widths = {part.name: part.channels for part in backbone.parts_of(self._wanted)}
        self.quantiser = Quantiser(widths) if quantise else None
        self.size_divisor = math.lcm(32, backbone.size_divisibility or 1)
        self.register_buffer("pixel_mean", torch.tensor(pixel_mean).view(3, 1, 1), False)
        self.register_buffer("pixel_std", torch.tensor(pixel_std).view(3, 1, 1), False)

    @classmethod
    def from_config(cls, cfg: CfgNode) -> dict[str, Any]:
        levels = list(cfg.MODEL.FPN.IN_FEATURES)
        require(levels[-1:] == ["res5"], "MODEL.FPN.IN_FEATURES", levels, "levels up to res5")
        backbone = build_qd_backbone(cfg)
        count, most = len(backbone.levels), cfg.TEST.DETECTIONS_PER_IMAGE
        classes = cfg.MODEL.ROI_HEADS.NUM_CLASSES
        each = zip(backbone.levels, backbone.have_pyramids, strict=True)
        return {
            "backbone": backbone,
            "detectors": [BranchDetector(cfg, shapes_of(own), plain) for own, plain in each],
            "fusion": BoxFusion(count, cfg.QD4V.FUSION.IOU_THRESH, most, classes),
            "pixel_mean": cfg.MODEL.PIXEL_MEAN,
            "pixel_std": cfg.MODEL.PIXEL_STD,
            "refiner": build_refiner(cfg),
            "quantise": cfg.QD4V.QUANTISE and backbone.frozen,
            "precision": cfg.QD4V.PRECISION,
        }

    @property
    def device(self) -> torch.device:
        return self.pixel_mean.device

    @property
    def dtype(self) -> torch.dtype:
        return choose_dtype(self.precision, self.device)

    def forward(self, inputs: BatchedInputs) -> Any:
        """An input that has ``maps``, from `frozen_maps`, skips the frozen layers."""
        if self.training:
            if "maps" not in inputs[0]:
                self.measure(inputs)
            results = self._run(inputs, [x["instances"].to(self.device) for x in inputs])
            return {f"{k}/{i}": v for i, losses in results.items() for k, v in losses.items()}
        sizes = map(_output_size, inputs)
        return [
            {"instances": _instances(fused, size), "outputs": [_instances(x, size) for x in each]}
            for (fused, each, *_), size in zip(self.detect(inputs), sizes, strict=True)
        ]

    @torch.no_grad()
    def detect(
        self, inputs: BatchedInputs, each: bool = True, compute: Compute = PLAINLY
    ) -> list[Detected]:
        """Masks stay within their boxes. Without `each`, only the fused objects get masks and
        keypoints, and a branch that has no weight is not run and finds nothing.
        """
        results = self._run(inputs, None, compute, None if each else self.with_weight())
        found = []
        for index, entry in enumerate(inputs):
            size, scale = _output_size(entry), self._scale_of(entry)
            own = [_nothing(self.device)] * len(self.detectors)
            features = {}
            for branch, (instances, maps) in results.items():
                own[branch] = as_detections(detector_postprocess(instances[index], *size))
                features[branch] = {name: x[index : index + 1] for name, x in maps.items()}
            fused = self._with_shapes(self.fusion(own), features, scale, None)
            fused = self.refine(entry["image"].to(self.device), size[::-1], fused, compute)
            if each:
                own = [self._with_shapes(x, features, scale, i) for i, x in enumerate(own)]
            found.append(Detected(fused, own))
        return found

    def refine(
        self, image: Tensor, size: Sequence[Any], found: Detections, compute: Compute = PLAINLY
    ) -> Detections:
        """`image` is an input's, and `size` the width and height that it was resized from."""
        if self.refiner is None or not self.refiner.runs:
            return found
        colours = image.flip(0) if self.backbone.reverse else image
        return self.refiner(colours, size, found, self.dtype, compute)

    @torch.no_grad()
    def each_chances(
        self, entry: Mapping[str, Any], found: Detections, compute: Compute
    ) -> dict[str, Tensor]:
        """Of masks and of keypoints: every branch's `chances`, stacked on the second axis."""
        found = Detections(*(x.to(self.device) for x in (found.boxes, found.scores, found.classes)))
        features = [maps for _, maps in self._run([entry], None, compute).values()]
        scale = self._scale_of(entry)
        each = {}
        for kind in self.detectors[0].shapes:
            own = [self.chances(kind, found, features, scale, {i: 1}) for i in range(len(features))]
            each[kind] = torch.stack(own, dim=1)
        return each

    def _scale_of(self, entry: Mapping[str, Any]) -> Tensor:
        """What a box's corners are multiplied by, from the image to the input."""
        size, (height, width) = _output_size(entry), entry["image"].shape[1:]
        return self.pixel_mean.new_tensor([width / size[1], height / size[0]] * 2)

    def measure(self, entries: Iterable[Mapping[str, Any]], compute: Compute = PLAINLY) -> None:
        """The statistics that quantising needs, from these inputs, unless they are known."""
        if self.quantiser is not None and not self.quantiser.measured:
            each = (self.images_of([entry]).tensor for entry in entries)
            self.quantiser.measure(
                self.backbone.start(images, self._wanted, self.dtype, compute) for images in each
            )

    def frozen_maps(self, entry: Mapping[str, Any], compute: Compute = PLAINLY) -> Maps:
        """All that later layers read of one input, which is padded as it would be alone."""
        return self._frozen(self.images_of([entry]), compute, self._wanted)

    def maps_of(
        self, images: ImageList, started: Maps | None = None, branches: Iterable[int] | None = None
    ) -> Maps:
        """The levels that some or all `branches` read, perhaps from the images' `frozen_maps`."""
        wanted = self._read_by(branches)
        started = started or self._frozen(images, PLAINLY, wanted)
        maps = self.backbone.finish(started, wanted, images.tensor.shape[2:])
        if self.quantiser is None:
            return maps
        return {name: x.to(self.dtype).mul_(1 / STEPS) for name, x in maps.items()}

    def _read_by(self, branches: Iterable[int] | None) -> set[str]:
        if branches is None:
            return self._wanted
        return {name for index in branches for name in self.reads[index].values()}

    def _frozen(self, images: ImageList, compute: Compute, wanted: Collection[str]) -> Maps:
        maps = self.backbone.start(images.tensor, wanted, self.dtype, compute)
        return maps if self.quantiser is None else self.quantiser(maps)

    def _run(
        self,
        inputs: BatchedInputs,
        truth: list[Instances] | None,
        compute: Compute = PLAINLY,
        branches: Sequence[int] | None = None,
    ) -> dict[int, Any]:
        """What each of the `branches` gives, or each of all."""
        if "maps" in inputs[0]:
            sizes = [tuple(entry["image"].shape[1:]) for entry in inputs]
            padded = (-(-max(x) // self.size_divisor) * self.size_divisor for x in zip(*sizes))  # noqa: B905
            images = ImageList(self.pixel_mean.expand(len(inputs), 3, *padded), sizes)
            started = _join([entry["maps"] for entry in inputs])
        else:
            images = self.images_of(inputs)
            started = self._frozen(images, compute, self._read_by(branches))
        maps = self.maps_of(images, started, branches)
        results = {}
        for index in branches or range(len(self.detectors)):
            read = {level: maps[name] for level, name in self.reads[index].items()}
            results[index] = self.detectors[index](images, read, truth, self.dtype)
        return results

    def images_of(self, inputs: BatchedInputs) -> ImageList:
        images = [(x["image"].to(self.device) - self.pixel_mean) / self.pixel_std for x in inputs]
        return ImageList.from_tensors(images, self.size_divisor)

    def _with_shapes(
        self, found: Detections, features: Mapping[int, Maps], scale: Tensor, branch: int | None
    ) -> Detections:
        """From one branch's heads, or the weighted mean of what all give for the same boxes."""
        for kind in self.detectors[0].shapes:
            weights = {branch: 1.0} if branch is not None else self.voters(kind)
            chances = self.chances(kind, found, features, scale, weights)
            if kind == "mask":
                found = found._replace(masks=(255 * chances).round().byte())
            else:
                found = found._replace(keypoints=read_heatmaps(chances, found.boxes))
        return found

    def chances(
        self,
        kind: str,
        found: Detections,
        features: Any,
        scale: Tensor,
        weights: Mapping[int, float],
    ) -> Tensor:
        """Of masks or of keypoints within the boxes. `features` and `weights` are by branch."""
        total: Any = 0
        for i, weight in weights.items():
            logits = self.detectors[i].shape_logits(
                kind, features[i], found.boxes * scale, self.dtype
            )
            total = total + weight * _chances(kind, logits, found.classes)
        return total

    def voters(self, kind: str = "box") -> dict[int, float]:
        """The branches that have any weight in the fusion of this kind, with that weight."""
        weights = self.fusion.weights_for(kind).tolist()
        return {index: weight for index, weight in enumerate(weights) if weight > 0}

    def with_weight(self) -> list[int]:
        """The branches that have any, in boxes, masks or keypoints."""
        kinds = ("box", *self.detectors[0].shapes)
        return sorted({index for kind in kinds for index in self.voters(kind)})

    @property
    def gives_masks(self) -> bool:
        return "mask" in self.detectors[0].shapes or bool(self.refiner and self.refiner.gives_masks)


def _nothing(device: torch.device) -> Detections:
    none = torch.zeros(0, device=device)
    return Detections(none.view(0, 4), none, none.long())


def _chances(kind: str, logits: Tensor, classes: Tensor) -> Tensor:
    if kind == "keypoint":
        return logits.flatten(2).softmax(dim=2).view_as(logits)
    own = classes.clamp(max=logits.shape[1] - 1)  # a head may have one mask for all classes
    return logits[torch.arange(own.shape[0], device=own.device), own].sigmoid()


def as_detections(instances: Instances) -> Detections:
    return Detections(instances.pred_boxes.tensor, instances.scores.float(), instances.pred_classes)


def _instances(found: Detections, size: tuple[int, int]) -> Instances:
    boxes = Boxes(found.boxes)
    instances = Instances(size, pred_boxes=boxes, scores=found.scores, pred_classes=found.classes)
    if found.masks is not None:
        instances.pred_masks = paste_masks_in_image(found.masks / 255, boxes, size).bool()
    if found.keypoints is not None:
        instances.pred_keypoints = found.keypoints
    return instances


def _output_size(entry: Mapping[str, Any]) -> tuple[int, int]:
    height, width = entry["image"].shape[1:]
    return entry.get("height", height), entry.get("width", width)


def _join(each: Sequence[Maps]) -> Maps:
    joined = {}
    for name in each[0]:
        maps = [one[name] for one in each]
        height, width = (max(x.shape[axis] for x in maps) for axis in (2, 3))
        padded = [F.pad(x, (0, width - x.shape[3], 0, height - x.shape[2])) for x in maps]
        joined[name] = torch.cat(padded).contiguous(memory_format=torch.channels_last)
    return joined
