"""Turns masks into polygons that have few corners, and cover nearly the same pixels."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import contourpy
import numpy as np
import shapely
from pycocotools import mask as coco_masks
from scipy import ndimage
from scipy.spatial import KDTree

from qd4v_core.data.decoding.frames import Size
from qd4v_dense.data.boxes.run_lengths import Bitmap, rings_to_coco, to_coco

# Corners go if they span a triangle of less than a tolerance's square. The first that fits is used.
_TOLERANCES = (4, 2.8, 2, 1.6, 1.25, 1, 0.75, 0.55, 0.01)
_USUAL_SIDE = 640  # in a larger image the first tolerances are larger too
_OF_THE_IMAGE = 0.015  # the most pixels that may change
_OF_REGIONS, _OF_AN_OBJECT = 0.1, 0.04  # and the most that may be lost or gained
_SPECK = 2e-4  # of an image: a smaller region may join its neighbours


class Region(NamedTuple):
    """`ring` is (n, 2): x and y from the image's top left edge. It takes in the region's holes."""

    label: int
    ring: np.ndarray


def trace_classes(mask: np.ndarray) -> list[Region]:
    """Each connected region, the largest first. Neighbours share their corners, so that no pixel
    lies between them or under both.
    """
    size, counts = (mask.shape[1], mask.shape[0]), np.bincount(mask.ravel())
    wanted = {x: Bitmap.of(mask == x) for x in np.flatnonzero(counts).tolist()}
    # The commonest class hides what happens to thin ones, so one limit is on the others.
    limit = min(_OF_THE_IMAGE * mask.size, _OF_REGIONS * (mask.size - int(counts.max())))
    sieved = _without_specks(mask, 0.4 * limit)
    traced = [(x, own) for x in wanted for own in _outlines(Bitmap.of(sieved == x))]
    traced.sort(key=lambda pair: -pair[1].area)
    for rings in _simplified([polygon for _, polygon in traced], size, outer=False):
        regions = [Region(label, ring) for (label, _), ring in zip(traced, rings, strict=True)]
        each = ((x, [own.ring for own in regions if own.label == k]) for k, x in wanted.items())
        if (
            sum(_changed(*pair, size) for pair in each) <= 2 * limit
        ):  # one class's loss is another's gain
            break
    return regions


def trace_object(mask: Bitmap, size: Size) -> list[np.ndarray]:
    """A ring for each of its parts. The box around them is the mask's, to within a pixel."""
    parts = sorted(_outlines(mask), key=lambda polygon: -polygon.area)
    limit = min(_OF_THE_IMAGE * size[0] * size[1], _OF_AN_OBJECT * mask.area)
    for rings in _simplified(parts, size, outer=True):
        if not rings:
            break
        corners = np.concatenate(rings)
        moved = np.abs(np.r_[corners.min(axis=0), corners.max(axis=0)] - mask.corners).max()
        if moved < 1 and _changed(mask, rings, size) <= limit:
            break
    return rings


def joined(rings: Sequence[np.ndarray]) -> np.ndarray:
    """One ring, which goes out to each of the others and comes back the same way. It is how a
    format that has only plain polygons holds a hole, or an object in several parts.
    """
    whole = rings[0]
    for ring in rings[1:]:
        distances, nearest = KDTree(whole).query(ring)
        start = int(np.argmin(distances))
        at = int(np.asarray(nearest)[start])
        whole = np.concatenate([whole[: at + 1], ring[start:], ring[: start + 1], whole[at:]])
    return whole


def _without_specks(mask: np.ndarray, most: float) -> np.ndarray:
    """The smallest regions go, up to this many pixels in all, but never a class's largest."""
    regions, count, largest = np.zeros(mask.shape, np.int32), 0, [0]
    for label, within in enumerate(ndimage.find_objects(mask.astype(np.int16) + 1)):
        if within is not None:
            own, more = ndimage.label(inside := mask[within] == label)
            regions[within][inside] = own[inside] + count
            largest.append(count + int(np.bincount(own[inside]).argmax()))
            count += more
    areas = np.bincount(regions.ravel())
    areas[largest] = mask.size
    order, goes = areas.argsort(kind="stable"), np.zeros(len(areas), bool)
    goes[order] = (areas[order].cumsum() <= most) & (areas[order] < _SPECK * mask.size)
    specks = goes[regions]
    sieved = mask.copy()
    for ys, xs in ndimage.find_objects(ndimage.label(specks)[0]):
        around = tuple(slice(max(0, x.start - 1), x.stop + 1) for x in (ys, xs))
        if not specks[around].all():
            nearest = ndimage.distance_transform_edt(specks[around], None, False, True)
            sieved[around] = np.where(specks[around], mask[around][tuple(nearest)], sieved[around])
    return sieved


def _outlines(mask: Bitmap) -> Iterator[shapely.Polygon]:
    """Halfway between the centres of the pixels that are inside and those that are not."""
    if not mask.width:
        return
    generator = contourpy.contour_generator(z=np.pad(mask.patch(), 1), fill_type="OuterOffset")
    found: Any = generator.filled(0.5, 2)
    for points, offsets in zip(*found, strict=True):
        outer, *holes = np.split(points + np.subtract(mask[:2], 0.5), offsets[1:-1])
        yield shapely.Polygon(outer, holes)


def _simplified(
    polygons: Sequence[shapely.Polygon], size: Size, outer: bool
) -> Iterator[list[np.ndarray]]:
    """Each as one ring, with more corners every time. The last time they are exact. Without
    `outer`, the edges that no two share stay where they are, as along the image's border.
    """
    larger = max(size) / _USUAL_SIDE
    coarser = [_TOLERANCES[0] * 1.5**x for x in range(8, 0, -1) if 1.5**x <= larger]
    for tolerance in (*coarser, *_TOLERANCES):
        simple = (
            shapely.coverage_simplify(polygons, tolerance, simplify_boundary=outer)
            if polygons
            else []
        )
        yield [joined(list(map(_corners, shapely.get_rings(own)))) for own in simple]


def _corners(ring: shapely.LinearRing) -> np.ndarray:
    """Less the points on a straight line."""
    points = shapely.get_coordinates(ring)[:-1]
    before, after = (np.roll(points, step, axis=0) - points for step in (1, -1))
    return points[before[:, 0] * after[:, 1] != before[:, 1] * after[:, 0]]


def _changed(mask: Bitmap, rings: Sequence[np.ndarray], size: Size) -> int:
    if not rings:
        return mask.area
    painted: Any = rings_to_coco(rings, size)
    both: Any = [painted, to_coco(mask, size)]
    shared = int(coco_masks.area(coco_masks.merge(both, intersect=True)))
    return mask.area + int(coco_masks.area(painted)) - 2 * shared
