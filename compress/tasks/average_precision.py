"""Average precision, by VOC's rules and by COCO's.

Detections are rows of (image, left, top, right, bottom, score, class), and truths have `ignore` in place of the score.
"""

import contextlib
import io
from collections.abc import Iterable

import numpy as np
import torch
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval
from torchvision.ops import box_iou


def _voc_curve(detections: np.ndarray, truths: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Recall after each detection of one class, and the best precision from there on."""
    detections = detections[np.argsort(-detections[:, 5], kind="stable")]
    match = np.full(len(detections), -1)
    for image in np.unique(truths[:, 0]):
        rows, own = np.flatnonzero(detections[:, 0] == image), np.flatnonzero(truths[:, 0] == image)
        overlap = box_iou(torch.from_numpy(detections[rows, 1:5]), torch.from_numpy(truths[own, 1:5])).numpy()
        match[rows] = np.where(overlap.max(axis=1) >= 0.5, own[overlap.argmax(axis=1)], -1)
    match = match[(match < 0) | (truths[match, 5] == 0)]  # finding a difficult box is neither right nor wrong
    first = np.zeros(len(match), bool)
    first[np.unique(match, return_index=True)[1]] = True  # later detections of the same box are false positives
    found = np.cumsum(first & (match >= 0))
    precision = found / np.arange(1, len(found) + 1)
    return found / np.sum(truths[:, 5] == 0), np.maximum.accumulate(precision[::-1])[::-1]


def voc(detections: np.ndarray, truths: np.ndarray) -> dict[str, float]:
    """mAP at an IoU of 0.5, over 11 points as in VOC 2007 and over all points as in later years."""
    eleven, every = [], []
    for label in np.unique(truths[truths[:, 5] == 0, 6]):
        recall, precision = _voc_curve(detections[detections[:, 6] == label], truths[truths[:, 6] == label])
        eleven.append(np.mean([precision[recall >= level / 10].max(initial=0) for level in range(11)]))
        every.append(np.sum(np.diff(recall, prepend=0) * precision))
    return {"map_voc07": 100 * float(np.mean(eleven)), "map_voc": 100 * float(np.mean(every))}


def _index(rows: np.ndarray, images: int, classes: int, sixth: str) -> COCO:
    index = COCO()
    index.dataset = {
        "images": [{"id": number} for number in range(images)],
        "categories": [{"id": number} for number in range(classes)],
        "annotations": [
            {
                "id": number,
                "image_id": int(image),
                "category_id": int(label),
                "bbox": [left, top, right - left, bottom - top],
                "area": (right - left) * (bottom - top),
                sixth: value,
            }
            for number, (image, left, top, right, bottom, value, label) in enumerate(rows.tolist(), start=1)
        ],
    }
    index.createIndex()
    return index


class Coco:
    """pycocotools' matching of detections to truths, at the first `thresholds` IoUs of 0.5, 0.55 ... 0.95."""

    def __init__(
        self, detections: np.ndarray, truths: np.ndarray, images: int, classes: int, thresholds: int = 10
    ) -> None:
        with contextlib.redirect_stdout(io.StringIO()):
            indexes = _index(truths, images, classes, "iscrowd"), _index(detections, images, classes, "score")
            self.scorer = COCOeval(*indexes, "bbox")
            params = self.scorer.params
            # The break-down by object size and by detection limit would take four times as long.
            params.areaRng, params.maxDets, params.iouThrs = params.areaRng[:1], [100], params.iouThrs[:thresholds]
            self.scorer.evaluate()
        self.matches = self.scorer.evalImgs

    def precision(self, without: Iterable[int] = ()) -> np.ndarray:
        """By IoU, by recall in 101 steps and by class, `without` some images. NaN for a class with no truths."""
        left_out = set(without)
        self.scorer.evalImgs = [
            match if match and match["image_id"] not in left_out else None for match in self.matches
        ]
        with contextlib.redirect_stdout(io.StringIO()):
            self.scorer.accumulate()
        precision = self.scorer.eval["precision"][..., 0, 0]
        return np.where(precision < 0, np.nan, precision)
