"""Artefacts that medical models are known to learn, drawn with integers alone.

Each takes pixels (size, size, 3) as int32 and returns the picture with the artefact at full
strength. Lengths count 256ths of the side, so that every image size shows the same picture.
"""

from collections.abc import Callable

import numpy as np
from numpy.random import RandomState  # NumPy promises never to change this stream.

FULL = 256
_FAINTEST = 80
_DIGITS = np.array(
    [0x7B6F, 0x2C97, 0x73E7, 0x73CF, 0x5BC9, 0x79CF, 0x79EF, 0x7249, 0x7BEF, 0x7BCF, 0x01C0]
)
"""0 to 9 and a dash, each five rows of three bits."""


def plant(pixels: np.ndarray, artefact: str, random: RandomState) -> np.ndarray:
    """`pixels` with the artefact at a random place and strength."""
    strength = random.randint(_FAINTEST, FULL + 1)
    return _blend(pixels, ARTEFACTS[artefact](pixels, random), strength)


def _stamp(pixels: np.ndarray, random: RandomState) -> np.ndarray:
    day, month, year = random.randint([1, 1, 0], [29, 13, 100])
    text = np.array([10 if c == "-" else int(c) for c in f"{day:02}-{month:02}-{year:02}"])
    dot = 4
    left = random.randint(4, FULL - 4 * dot * len(text))
    top = random.randint(4, 28) + random.randint(2) * (FULL - 32 - 5 * dot)
    x, y = _grid(pixels)
    column, row = (x - left) // dot, (y - top) // dot
    inside = (column >= 0) & (column < 4 * len(text)) & (column % 4 < 3) & (row >= 0) & (row < 5)
    bit = (14 - 3 * row - column % 4).clip(0, 14)
    lit = inside & (_DIGITS[text[(column // 4).clip(0, len(text) - 1)]] >> bit & 1 == 1)
    return np.where(lit[..., None], np.array([20, 20, 20]), pixels)


def _pen(pixels: np.ndarray, random: RandomState) -> np.ndarray:
    start = random.randint(24, FULL - 24, 2)
    towards_middle = np.where(start < FULL // 2, 1, -1)
    end = start + towards_middle * random.permutation([random.randint(70, 130), random.randint(50)])
    bend = (start + end) // 2 + random.randint(-40, 41, 2)
    t = np.arange(33)[:, None]
    points = ((32 - t) ** 2 * start + 2 * t * (32 - t) * bend + t**2 * end) // 32**2
    x, y = _grid(pixels)
    distances = ((x[..., None] - points[:, 0]) ** 2 + (y[..., None] - points[:, 1]) ** 2).min(2)
    inked = distances <= random.randint(3, 7) ** 2
    return np.where(inked[..., None], np.array([15, 90, 70]), pixels)


def _bubble(pixels: np.ndarray, random: RandomState) -> np.ndarray:
    radius = random.randint(20, 44)
    centre = random.randint(radius, FULL - radius, 2)
    x, y = _grid(pixels)
    distances = ((x - centre[0]) ** 2 + (y - centre[1]) ** 2)[..., None]
    inside = np.where(distances < (radius - 5) ** 2, _blend(pixels, 255, 130), pixels // 3)
    return np.where(distances < radius**2, inside, pixels)


def _tint(pixels: np.ndarray, random: RandomState) -> np.ndarray:
    return pixels * (np.array([205, 245, 225]) + random.randint(-10, 11, 3)) // FULL


def _blur(pixels: np.ndarray, random: RandomState) -> np.ndarray:
    size = len(pixels)
    reach = max(1, size * random.randint(3, 7) // FULL)
    padded = np.pad(pixels, [(reach, reach), (reach, reach), (0, 0)], "edge")
    shifts = range(2 * reach + 1)
    rows = np.sum([padded[shift : shift + size] for shift in shifts], 0)
    return np.sum([rows[:, shift : shift + size] for shift in shifts], 0) // len(shifts) ** 2


def _vignette(pixels: np.ndarray, random: RandomState) -> np.ndarray:
    centre = FULL // 2 + random.randint(-24, 25, 2)
    x, y = _grid(pixels)
    distances = (x - centre[0]) ** 2 + (y - centre[1]) ** 2
    return _blend(pixels, 0, ((distances - 80**2) // 140).clip(0, 170)[..., None])


def _grid(pixels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The pixels' centres: x (1, size) and y (size, 1)."""
    centres = (2 * np.arange(len(pixels), dtype=np.int32) + 1) * FULL // (2 * len(pixels))
    return centres[None], centres[:, None]


def _blend(under: np.ndarray, over: np.ndarray | int, share: np.ndarray | int) -> np.ndarray:
    return (under * (FULL - share) + over * share + FULL // 2) // FULL


ARTEFACTS: dict[str, Callable[[np.ndarray, RandomState], np.ndarray]] = {
    # In the order of drawing: what lies on the slide, then the optics, then the camera's stamp.
    "tint": _tint,
    "bubble": _bubble,
    "pen": _pen,
    "blur": _blur,
    "vignette": _vignette,
    "stamp": _stamp,
}
