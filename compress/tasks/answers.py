"""From a network's outputs to labels and boxes. It needs only NumPy, and exported packages carry it."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

STRIDE = 4  # input pixels to a cell of a detector's maps
BOX_CHANNELS = 4  # after the classes' centre logits: a box's width and height, then its x and y offset, in cells
THRESHOLD = 0.3  # the least score of a detection that is shown
GUESSES = 5


def ranked(logits: np.ndarray) -> np.ndarray:
    """N × `GUESSES` × (probability, class), best first. A lone logit is the second class's against the first."""
    logits = logits.reshape(len(logits) if logits.ndim else 1, -1)
    if logits.shape[1] == 1:
        logits = np.hstack([np.zeros_like(logits), logits])
    odds = np.exp(logits - logits.max(axis=1, keepdims=True))
    probabilities = odds / odds.sum(axis=1, keepdims=True)
    images, rows = np.arange(len(logits)), np.empty((len(logits), min(GUESSES, logits.shape[1]), 2), np.float32)
    for place in range(rows.shape[1]):  # quicker than a sort, and the first of equal classes wins
        best = probabilities.argmax(axis=1)
        rows[:, place, 0], rows[:, place, 1] = probabilities[images, best], best
        probabilities[images, best] = -1
    return rows


def labelled(rows: np.ndarray, names: Sequence[str]) -> dict[str, Any]:
    """One image's `ranked` classes, ready for JSON."""
    guesses = [{"label": names[int(number)], "score": score} for score, number in rows.tolist()]
    return {**guesses[0], "top5": guesses}


def _logit(score: float) -> float:
    return -math.inf if score <= 0 else math.inf if score >= 1 else math.log(score / (1 - score))


def _local_maxima(logits: np.ndarray, least: float) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The plane, row and column of each value above `least` that none of its 8 neighbours exceeds."""
    plane, y = np.nonzero((logits > least).any(axis=2))  # in use, few rows hold anything
    rows = logits[plane, y]
    above, below = logits[plane, np.maximum(y - 1, 0)], logits[plane, np.minimum(y + 1, logits.shape[1] - 1)]
    columns = np.maximum(above, below)
    is_peak = (rows > least) & (rows >= columns)
    np.maximum(columns, rows, out=columns)
    is_peak[:, 1:] &= rows[:, 1:] >= columns[:, :-1]
    is_peak[:, :-1] &= rows[:, :-1] >= columns[:, 1:]
    row, x = is_peak.nonzero()
    return plane[row], y[row], x


def peaks(maps: np.ndarray, threshold: float = 0.0, limit: int | None = None, one_label: bool = False) -> np.ndarray:
    """One image's maps as K × (left, top, right, bottom, score, class), in input pixels and best first.

    A detection is a 3×3 local maximum of a class's centre map. With `one_label` it must top the other classes' too.
    """
    logits = maps[:-BOX_CHANNELS]
    label, y, x = _local_maxima(logits.max(axis=0, keepdims=True) if one_label else logits, _logit(threshold))
    if one_label:
        label = logits[:, y, x].argmax(axis=0)
    found = logits[label, y, x]
    best = (-found).argsort(kind="stable")[:limit]
    cells = np.array([x[best], y[best]])
    shapes = maps[-BOX_CHANNELS:, cells[1], cells[0]]
    half, centre = np.abs(shapes[:2]) / 2, cells.astype(np.float32) + shapes[2:]
    rows = np.empty((6, len(best)), np.float32)
    rows[:2], rows[2:4] = (centre - half) * STRIDE, (centre + half) * STRIDE
    rows[4], rows[5] = np.exp(-np.logaddexp(0, -found[best])), label[best]  # a sigmoid that cannot overflow
    return rows.T


def in_original(rows: np.ndarray, scale: float, size: Sequence[int]) -> np.ndarray:
    """Detections in the pixels of an image of `size` that was letterboxed by `scale`, but for those outside it."""
    height, width = size
    moved = rows.copy()
    moved[:, :4] = np.minimum(np.maximum(rows[:, :4] / np.float32(scale), 0), (width, height, width, height))
    return moved[(moved[:, 2] > moved[:, 0]) & (moved[:, 3] > moved[:, 1])]


def boxed(rows: np.ndarray, names: Sequence[str]) -> dict[str, Any]:
    """One image's detections, ready for JSON."""
    boxes = [
        {"label": names[int(label)], "score": score, "box": [round(edge, 1) for edge in corners]}
        for *corners, score, label in rows.tolist()
    ]
    return {"boxes": boxes}
