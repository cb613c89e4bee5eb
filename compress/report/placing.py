"""Where the labels of a scatter plot go. Lengths are in points, and a box is its left, bottom, right and top.

Each label has a fixed set of spots around its marker. A spot has a cost of its own, and one for each spot of another
label that it clashes with. Labels take turns to move to their cheapest spot, until none moves.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

ANGLES = np.linspace(0, 2 * np.pi, 24, endpoint=False)
GAPS = np.array([1, 8, 13, 19, 26, 35, 46, 60, 80])  # from the marker. At all but the first, a leader joins the two
LEADER_DOTS = np.linspace(0, 1, 12)[:, None]  # a line is tested as a row of dots
STARTS, MOST_TURNS = 12, 8
NEAR = 4  # within this, a label seems to belong with a marker or with another label
# What faults cost. Each point of a gap costs 1.
HIDING = 1000  # a label, a note or a marker; or leaving the frame
STRIKING = 200  # a label through with a leader
MISLEADING = 60  # near another marker, with no leader to its own
CROSSING = 40  # a marker or a leader with a leader
COVERING_A_LINE = 30
CROWDING = 12  # near another label, or despite a leader near another marker
ASKEW = 3  # labels read best beside their markers, and an upright leader looks like an error bar


@dataclass(frozen=True)
class Plot:
    frame: np.ndarray  # the box that labels stay in
    centres: np.ndarray  # of the markers
    radii: np.ndarray
    lines: np.ndarray  # as dots
    notes: np.ndarray  # the boxes of other texts


@dataclass(frozen=True)
class Place:
    box: np.ndarray
    leader: np.ndarray | None  # its two ends
    covers_a_line: bool


@dataclass(frozen=True)
class _Spots:
    """Of one label. The first axis of each array is the spot."""

    boxes: np.ndarray
    leaders: np.ndarray  # as dots, from the marker to the box
    gaps: np.ndarray
    covers_a_line: np.ndarray
    costs: np.ndarray

    def __getitem__(self, spot: int) -> Place:
        leader = self.leaders[spot, [0, -1]] if self.gaps[spot] > GAPS[0] else None
        return Place(self.boxes[spot], leader, bool(self.covers_a_line[spot]))


def _distances(boxes: np.ndarray, dots: np.ndarray) -> np.ndarray:
    """From each box to each dot. They are zero inside."""
    outside = np.maximum(boxes[:, None, :2] - dots, dots - boxes[:, None, 2:]).clip(min=0)
    return np.hypot(outside[..., 0], outside[..., 1])


def _overlap(boxes: np.ndarray, box: np.ndarray) -> np.ndarray:
    return ((boxes[:, :2] < box[2:]) & (boxes[:, 2:] > box[:2])).all(axis=1).ravel()


def _cross(leaders: np.ndarray, leader: np.ndarray) -> np.ndarray:
    """Two lines cross if the ends of each lie on both sides of the other."""

    def parts(line: np.ndarray, other: np.ndarray) -> np.ndarray:
        along, ends = line[..., -1:, :] - line[..., :1, :], other[..., [0, -1], :] - line[..., :1, :]
        sides = along[..., 0] * ends[..., 1] - along[..., 1] * ends[..., 0]
        return sides.prod(axis=-1) < 0

    return parts(leaders, leader) & parts(leader, leaders)


def _spots(own: int, size: np.ndarray, plot: Plot) -> _Spots:
    centres, radii, frame = plot.centres, plot.radii, plot.frame
    gaps, angles = (each.ravel() for each in np.meshgrid(GAPS, ANGLES))
    directions = np.stack([np.cos(angles), np.sin(angles)], axis=1)
    starts = centres[own] + directions * radii[own]
    ends = starts + directions * gaps[:, None]
    # The box touches the end with a side or a corner, whichever faces the marker.
    middles = ends + (2 * directions).clip(-1, 1) * size / 2
    boxes = np.concatenate([middles - size / 2, middles + size / 2], axis=1)
    leaders = starts[:, None] + LEADER_DOTS * (ends - starts)[:, None]

    others, other_radii = np.delete(centres, own, axis=0), np.delete(radii, own)
    clearance = (_distances(boxes, others) - other_radii).min(axis=1, initial=np.inf)
    is_outside = (boxes[:, :2] < frame[:2]).any(axis=1) | (boxes[:, 2:] > frame[2:]).any(axis=1)
    markers_crossed = (np.linalg.norm(leaders[:, :, None] - others, axis=-1) < other_radii).any(axis=1).sum(axis=1)
    covers_a_line = (_distances(boxes, plot.lines) == 0).any(axis=1)
    is_adjacent = gaps == GAPS[0]
    costs = (
        gaps
        + HIDING * sum((is_outside, clearance < 0.5, *(_overlap(boxes, note) for note in plot.notes)))
        + MISLEADING * (is_adjacent & (clearance < NEAR))
        + CROWDING * (clearance < 2 * NEAR) * ~is_adjacent
        + CROSSING * markers_crossed * ~is_adjacent
        + COVERING_A_LINE * covers_a_line
        + ASKEW * np.where(is_adjacent, np.abs(directions[:, 1]), 2 * np.abs(directions[:, 1]) ** 8)
    )
    return _Spots(boxes, leaders, gaps, covers_a_line, costs)


def _clashes(spots: _Spots, other: _Spots, taken: int) -> np.ndarray:
    """What each spot costs, given the one that another label has."""
    box, leader = other.boxes[taken], other.leaders[taken]
    strikes = ((spots.leaders > box[:2]) & (spots.leaders < box[2:])).all(axis=2).any(axis=1)
    is_struck = (_distances(spots.boxes, leader) == 0).any(axis=1)
    return (
        HIDING * _overlap(spots.boxes, box)
        + CROWDING * _overlap(spots.boxes, box + NEAR * np.array([-1, -1, 1, 1]))
        + STRIKING * (strikes | is_struck)
        + CROSSING * _cross(spots.leaders, leader)
    )


def _settle(labels: list[_Spots], order: Sequence[int]) -> tuple[float, dict[int, int]]:
    """The total cost, and the spot of each label."""
    taken: dict[int, int] = {}
    clashes = np.zeros((len(labels), len(labels), len(labels[0].costs)))  # by label, other label and spot
    for _ in range(MOST_TURNS):
        before = dict(taken)
        for own in order:
            best = int((labels[own].costs + clashes[own].sum(axis=0)).argmin())
            if best != taken.get(own):
                taken[own] = best
                for other in set(order) - {own}:
                    clashes[other, own] = _clashes(labels[other], labels[own], best)
        if taken == before:
            break
    return sum(labels[own].costs[spot] + clashes[own, :, spot].sum() for own, spot in taken.items()), taken


def place(sizes: np.ndarray, plot: Plot) -> list[Place]:
    """For the label of each marker, given their widths and heights."""
    labels = [_spots(own, size, plot) for own, size in enumerate(sizes)]
    random = np.random.default_rng(0)
    starts = max(1, min(STARTS, STARTS * 144 // len(labels) ** 2))  # each takes time with the square of the labels
    attempts = (_settle(labels, random.permutation(len(labels)).tolist()) for _ in range(starts))
    _, taken = min(attempts, key=lambda attempt: attempt[0])
    return [spots[taken[own]] for own, spots in enumerate(labels)]
