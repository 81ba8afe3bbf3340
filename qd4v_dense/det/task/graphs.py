"""A detector as one graph: tiles, preprocessing, the members, their fusion and the refiner."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from detectron2.config import CfgNode
from detectron2.modeling.poolers import ROIPooler, assign_boxes_to_levels
from detectron2.structures import Boxes, ImageList, Instances
from torch import Tensor, nn
from torch.nn import functional as F

from qd4v_core.exporting.resizing import bilinear
from qd4v_dense.boxes.keypoints import read_heatmaps
from qd4v_dense.data.boxes.detections import Detections
from qd4v_dense.det.config import tiling_of
from qd4v_dense.det.rcnn import QDRCNN
from qd4v_dense.exporting.boxes import fused, pasted
from qd4v_dense.exporting.tiles import merged, tiles_of, whole_in


class Plain(nn.Module):
    """`inference.detect_whole`. Detectron2's proposals and heads are traced as they are. With one
    branch, the graph has no loop.
    """

    def __init__(self, model: QDRCNN, cfg: CfgNode) -> None:
        super().__init__()
        self.model, self.cfg = model, cfg
        self.voters = {kind: model.voters(kind) for kind in ("box", *model.detectors[0].shapes)}
        self.branches = model.with_weight()
        for parent in list(model.modules()):
            for name, child in list(parent.named_children()):
                if isinstance(child, ROIPooler):
                    setattr(parent, name, _Pooler(child))

    def forward(self, image: Any) -> tuple[Tensor, ...]:
        size = torch.stack([image.shape[2], image.shape[1]])
        found = self._in_tile(image, size, self._working_size(size.double()))
        found = found.select(slice(-1))
        return tuple(x for x in (*found[:3], found.keypoints, found.masks) if x is not None)

    def _in_tile(self, image: Tensor, size: Any, seen: Any) -> Detections:
        """Both are a width and a height. The last object is none, and has a score of 0."""
        model = self.model
        x = bilinear(image, [seen[1], seen[0]]).permute(0, 3, 1, 2).float()
        x = resized = x.flip(1) if self.cfg.INPUT.FORMAT == "BGR" else x
        more = (seen + model.size_divisor - 1) // model.size_divisor * model.size_divisor - seen
        x = F.pad((x - model.pixel_mean) / model.pixel_std, [0, more[0], 0, more[1]])
        maps = model.maps_of(images := ImageList(x, [(seen[1], seen[0])]), None, self.branches)
        features, outputs, scale = {}, [], (seen / size).repeat(2)
        for index in self.branches:
            read = {level: maps[name] for level, name in model.reads[index].items()}
            features[index] = model.detectors[index].backbone(read)
        for index in self.voters["box"]:
            own = self._detect(model.detectors[index], images, features[index])
            boxes = (own.pred_boxes.tensor / scale).clamp(min=0).minimum(size.repeat(2).float())
            kept = (boxes[:, 2] > boxes[:, 0]) & (boxes[:, 3] > boxes[:, 1])
            outputs.append((index, Detections(boxes, own.scores, own.pred_classes).select(kept)))
        found = fused(model.fusion, outputs)
        for kind in model.detectors[0].shapes:
            chances = model.chances(kind, found, features, scale, self.voters[kind])
            if kind == "mask":
                found = found._replace(masks=(255 * chances).round().byte())
            else:
                found = found._replace(keypoints=read_heatmaps(chances, found.boxes))
        return model.refine(resized[0], size, found)

    def _working_size(self, sides: Tensor) -> Tensor:
        """As `working_size`. The exporter would narrow a scalar, and so round otherwise."""
        least, most = self.cfg.INPUT.MIN_SIZE_TEST, self.cfg.INPUT.MAX_SIZE_TEST
        seen = sides * (torch.full_like(sides, least) / sides.minimum(sides.flip(0)))
        seen = seen * (torch.full_like(sides, most) / seen.maximum(seen.flip(0))).clamp(max=1)
        if zooms := tiling_of(self.cfg).zooms:
            lowest, highest = (sides * torch.tensor([x, x], dtype=torch.float64) for x in zooms)
            seen = seen.maximum(lowest).minimum(highest)
        return (seen + 0.5).long().clamp(min=1)

    def _detect(self, detector: Any, images: ImageList, features: Any) -> Instances:
        """The heads split their outputs by a count that a trace would fix. So the last proposal is
        repeated up to the most that there can be, and non-maximum suppression drops its copies.
        """
        boxes = detector.proposal_generator(images, features, None)[0][0].proposal_boxes.tensor
        places = torch.arange(self.cfg.MODEL.RPN.POST_NMS_TOPK_TEST).clamp(max=boxes.shape[0] - 1)
        proposals = Instances(images.image_sizes[0], proposal_boxes=Boxes(boxes[places]))
        return detector.roi_heads(images, features, [proposals], None)[0][0]


class InTiles(Plain):
    """`inference.detect`. It is traced for the first tile, and `loops.looped` repeats that."""

    def forward(self, image: Any) -> tuple[Tensor, ...]:
        size = torch.stack([image.shape[2], image.shape[1]])
        tiles = tiles_of(tiling_of(self.cfg), size, self._working_size(size.double()))
        box = (tile := tiles[0])[:6].long()
        part = image[:, box[1] : box[3], box[0] : box[2]]
        own = self._in_tile(part, box[2:4] - box[:2], box[4:])
        boxes, scores, classes, masks, points = own[:5]
        boxes = boxes + tile[:2].repeat(2)
        points = None if points is None else points + F.pad(tile[:2], (0, 1))
        shapes = [x for x in (masks, points) if x is not None]
        columns = [
            boxes,
            scores[:, None],
            classes[:, None].float(),
            *(x.flatten(1).float() for x in shapes),
        ]
        rows = torch.cat(columns, dim=1)[whole_in(tile, boxes, size) & (scores > 0)]

        # A last row of zeros, so that no layer gets an empty batch.
        found = merged(F.pad(rows, (0, 0, 0, 1)), tiles)
        results = [found[:-1, :4], found[:-1, 4], found[:-1, 5].long()]
        start, box_masks = 6, []
        for field in shapes:
            shape = [int(side) for side in field.shape[1:]]
            values = found[:, start : start + math.prod(shape)].reshape(-1, *shape)[:-1]
            start += math.prod(shape)
            if field is masks:
                box_masks = [values.byte()]
                values = pasted(box_masks[0], results[0], size)
            results.append(values)
        return (*results, *box_masks, tiles, tile, rows)


class _Pooler(nn.Module):
    """`ROIPooler` for one image, with any number of boxes."""

    def __init__(self, pooler: ROIPooler) -> None:
        super().__init__()
        self.levels = pooler.level_poolers
        sizes = (pooler.canonical_box_size, pooler.canonical_level)
        self.assigning = (pooler.min_level, pooler.max_level, *sizes)

    def forward(self, maps: Sequence[Tensor], boxes: Sequence[Boxes]) -> Tensor:
        levels = assign_boxes_to_levels(boxes, *self.assigning)
        rois = F.pad(boxes[0].tensor, (1, 0))
        chosen = [(levels == level).nonzero()[:, 0] for level in range(len(maps))]
        pooled = [
            pool(x, rois[own]) for pool, x, own in zip(self.levels, maps, chosen, strict=True)
        ]
        return torch.cat(pooled)[torch.cat(chosen).sort().indices]
