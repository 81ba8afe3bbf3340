"""Makes a decoded frame of a video the image that a player shows on an ordinary screen."""

import math
from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np
from PIL import Image

_PQ, _HLG, _BT709, _BT2020 = 16, 18, 1, 9  # the numbers of ITU-T H.273
_WHITE = 203  # cd/m2, at which ITU-R BT.2408 puts a white sheet in HDR
_HLG_PEAK, _HLG_GAMMA = 1000, 1.2  # of the reference screen
_LUMINANCE = np.array([0.2627, 0.6780, 0.0593], np.float32)
_TO_BT709 = np.array(
    [[1.6605, -0.5876, -0.0728], [-0.1246, 1.1329, -0.0083], [-0.0182, -0.1006, 1.1187]],
    np.float32,
)
_GAMMA = 2.2
_KNEE = 0.8  # of white. Brighter light is compressed into what is left.
_ROWS = 64  # at a time, which keeps their floats in the processor's cache


def upright(frame: Any) -> Image.Image:
    """A phone stores its frames on their side, or mirrored, with a note of how to show them."""
    image = _in_rgb(frame)
    mirrored, degrees = turn_of(frame)
    if mirrored:
        image = image.transpose(Image.Transpose.FLIP_LEFT_RIGHT)
    return image.rotate(-degrees, expand=True) if degrees else image


def turn_of(frame: Any) -> tuple[bool, int]:
    """Whether to exchange its left and right, and by how much to turn it clockwise after that."""
    from av.sidedata.sidedata import SideDataContainer

    try:  # `frame.side_data` would make a cycle, which keeps the frame until garbage is collected
        matrix = SideDataContainer(frame).get("DISPLAYMATRIX")  # type: ignore[call-arg]
    except ValueError:  # PyAV lists none of a frame's notes if it does not know one's type
        return False, -frame.rotation % 360
    if matrix is None:
        return False, 0
    # It takes (x, y) to (a x + c y, b x + d y).
    a, b, _, c, d = np.frombuffer(bytes(matrix), np.int32)[:5].tolist()
    mirrored = a * d < b * c
    angle = math.atan2(-b, -a) if mirrored else math.atan2(b, a)
    return mirrored, round(math.degrees(angle)) % 360


def _in_rgb(frame: Any) -> Image.Image:
    transfer, primaries = frame.color_trc, frame.color_primaries
    is_hdr = transfer in (_PQ, _HLG)
    if not is_hdr and primaries != _BT2020:
        return frame.to_image()
    signal = frame.to_ndarray(format="rgb48le")
    pixels = np.empty(signal.shape, np.uint8)
    for top in range(0, len(signal), _ROWS):
        light = _light_by_signal(transfer)[signal[top : top + _ROWS]]
        if transfer == _HLG:  # which records the scene's light, and leaves contrast to the screen
            light *= (light @ _LUMINANCE)[..., None] ** (_HLG_GAMMA - 1) * (_HLG_PEAK / _WHITE)
        if primaries != _BT709:
            light = (light @ _TO_BT709.T).clip(min=0)
        light = _compressed(light) if is_hdr else light.clip(max=1)
        pixels[top : top + _ROWS] = np.rint(255 * light ** (1 / _GAMMA))
    return Image.fromarray(pixels)


def _compressed(light: np.ndarray) -> np.ndarray:
    """A pixel's three channels are scaled alike, so that a highlight keeps its hue."""
    brightest = np.maximum(np.maximum(light[..., 0], light[..., 1]), light[..., 2]).clip(min=_KNEE)
    excess = (brightest - _KNEE) / (1 - _KNEE)
    shown = _KNEE + (1 - _KNEE) * excess / (1 + excess)
    return light * (shown / brightest)[..., None]


@cache
def _light_by_signal(transfer: int) -> np.ndarray:
    """For each 16-bit value. 1 is white, or for HLG the brightest that a camera records."""
    curves: dict[int, Callable[[np.ndarray], np.ndarray]] = {_PQ: _of_pq, _HLG: _of_hlg}
    signal = np.linspace(0, 1, 2**16)
    light = curves[transfer](signal) if transfer in curves else signal**_GAMMA
    return light.astype(np.float32)


def _of_pq(signal: np.ndarray) -> np.ndarray:
    """ITU-R BT.2100, table 4."""
    root = signal ** (32 / 2523)
    ratio = (root - 107 / 128).clip(min=0) / (2413 / 128 - 2392 / 128 * root)
    return ratio ** (16384 / 2610) * (10_000 / _WHITE)


def _of_hlg(signal: np.ndarray) -> np.ndarray:
    """ITU-R BT.2100, table 5."""
    bright = (np.exp((signal - 0.55991073) / 0.17883277) + 0.28466892) / 12
    return np.where(signal <= 0.5, signal**2 / 3, bright)
