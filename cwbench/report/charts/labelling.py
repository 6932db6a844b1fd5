"""Puts each point's name near it, clear of the other names and points."""

from dataclasses import dataclass

import numpy as np

_HEIGHT = 13
_BESIDE = 7
_REACHES = (_BESIDE, 16, 26, 38, 52, 70, 92, 120, 150)
_ANGLES = np.arange(20) * np.pi / 10
_ROUNDS = 6
# In pixels of leader that are worth as much.
_COLLISION, _THROUGH_A_NAME, _CROSSING, _NEAR_MISS, _ON_A_LINE = 1000, 120, 45, 25, 30


@dataclass(frozen=True)
class Placed:
    centre: tuple[float, float]
    leader: tuple[float, float] | None
    """Where the line from the point ends, if the name is too far away to do without one."""


def place(
    points: np.ndarray, widths: np.ndarray, frame: np.ndarray, taken: np.ndarray, lines: np.ndarray
) -> list[Placed]:
    """(n, 2) points with names of (n,) widths. Names stay within the (4,) `frame`, keep off the
    (m, 4) boxes that are `taken`, and would rather not lie on the (l, 4) level or upright `lines`.
    All are given as left, top, right and bottom.

    Each name in turn moves to the cheapest of some places around its point, until none moves.
    """
    ways = np.tile(np.stack([np.cos(_ANGLES), np.sin(_ANGLES)], 1), (len(_REACHES), 1))
    reach = np.repeat(_REACHES, len(_ANGLES))
    ends = points[:, None] + ways * reach[:, None]  # (n, places, 2)
    halves = np.stack([widths / 2 + 2, np.full(len(widths), _HEIGHT / 2)], 1)[:, None]
    centres = ends + halves * np.clip(ways * (4, 1.2), -1, 1)
    boxes = np.concatenate([centres - halves, centres + halves], 2)
    outside = ((boxes[..., :2] < frame[:2]) | (boxes[..., 2:] > frame[2:])).any(2)
    fixed = reach + 3 * abs(ways[:, 1]) + _COLLISION * outside
    for i, point in enumerate(points):
        others = np.delete(points, i, 0)
        markers = np.hstack([others - 5, others + 5])
        fixed[i] += _COLLISION * _overlaps(boxes[i], np.vstack([markers, taken]))
        fixed[i] += _ON_A_LINE * _overlaps(boxes[i], lines)
        fixed[i] += _NEAR_MISS * _pierces(point, ends[i], markers).sum(1)
        # Without a leader, a name must not seem to be a neighbour's.
        near = _overlaps(boxes[i], np.hstack([others - 11, others + 11]))
        fixed[i] += _NEAR_MISS * near * (reach == _BESIDE)

    crowding = (np.linalg.norm(points[:, None] - points, axis=2) < 40).sum(1)
    chosen: dict[int, int] = {}
    for _ in range(_ROUNDS):
        before = dict(chosen)
        for i in np.argsort(-crowding, kind="stable").tolist():
            chosen.pop(i, None)
            rest, at = list(chosen), list(chosen.values())
            names, starts, stops = boxes[rest, at], points[rest], ends[rest, at]
            cost = fixed[i] + _COLLISION * _overlaps(boxes[i], names)
            cost += _THROUGH_A_NAME * _pierces(points[i], ends[i], names).sum(1)
            cost += _THROUGH_A_NAME * _pierces(starts, stops, boxes[i]).sum(0)
            cost += _CROSSING * _crossings(points[i], ends[i], starts, stops)
            chosen[i] = int(cost.argmin())
        if chosen == before:
            break
    return [
        Placed(tuple(centres[i, at]), tuple(ends[i, at]) if reach[at] > _BESIDE else None)
        for i, at in sorted(chosen.items())
    ]


def along(line: np.ndarray, width: float, lines: np.ndarray) -> np.ndarray:
    """(4,) the box for the name of a level `line`: the leftmost that the fewest `lines` enter."""
    left, y, right, _ = line
    boxes = np.array(
        [
            (x, top, x + width + 4, top + _HEIGHT)
            for x in np.arange(left, max(right - width, left + 1), 8)
            for top in (y - _HEIGHT - 2, y + 2)
        ]
    )
    return boxes[_overlaps(boxes + np.array([-8, -3, 8, 3]), lines).argmin()]


def _overlaps(boxes: np.ndarray, others: np.ndarray) -> np.ndarray:
    """(a,) how many of the (b, 4) `others` each of the (a, 4) `boxes` overlaps."""
    apart = (boxes[:, None, :2] >= others[:, 2:]) | (boxes[:, None, 2:] <= others[:, :2])
    return (~(apart[..., 0] | apart[..., 1])).sum(1)


def _pierces(starts: np.ndarray, stops: np.ndarray, boxes: np.ndarray) -> np.ndarray:
    """(a, b) whether each of a segments passes through each of b boxes."""
    starts = np.broadcast_to(starts, stops.shape)[:, None]
    steps = stops[:, None] - starts + 1e-9
    near, far = (boxes[:, :2] - starts) / steps, (boxes[:, 2:] - starts) / steps
    enters, leaves = np.minimum(near, far), np.maximum(near, far)
    first = np.maximum(enters[..., 0], enters[..., 1]).clip(0)
    return first < np.minimum(leaves[..., 0], leaves[..., 1]).clip(max=1)


def _crossings(
    start: np.ndarray, ends: np.ndarray, starts: np.ndarray, stops: np.ndarray
) -> np.ndarray:
    """(a,) how many of the b other segments each of the a from `start` crosses."""

    def side(origin: np.ndarray, tip: np.ndarray, point: np.ndarray) -> np.ndarray:
        along, to = tip - origin, point - origin
        return along[..., 0] * to[..., 1] - along[..., 1] * to[..., 0]

    ends = ends[:, None]
    parts_theirs = side(start, ends, starts) * side(start, ends, stops) < 0
    return (parts_theirs & (side(starts, stops, start) * side(starts, stops, ends) < 0)).sum(1)
