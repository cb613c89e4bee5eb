"""Average precision, by VOC's rules and by COCO's.

Detections are rows of (image, left, top, right, bottom, score, class), and truths have their kind in place of the
score. Neither a difficult box nor a crowd has to be found. A detection is excused if it matches a difficult box as it
would any other, by IoU, or if it lies inside a crowd, by the share of its own area.
"""

import contextlib
import io
from collections.abc import Iterable

import numpy as np
from pycocotools import mask
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

COUNTED, CROWD, DIFFICULT = range(3)


def _as_xywh(rows: np.ndarray) -> np.ndarray:
    return np.hstack([rows[:, 1:3], rows[:, 3:5] - rows[:, 1:3]])


def _voc_curve(detections: np.ndarray, truths: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Recall after each detection of one class, and the best precision from there on."""
    detections, kinds = detections[np.argsort(-detections[:, 5], kind="stable")], truths[:, 5]
    match, in_crowd = np.full(len(detections), -1), np.zeros(len(detections), bool)
    for image in np.intersect1d(truths[:, 0], detections[:, 0]):
        rows, own = np.flatnonzero(detections[:, 0] == image), np.flatnonzero(truths[:, 0] == image)
        crowds = kinds[own] == CROWD
        overlap = mask.iou(_as_xywh(detections[rows]), _as_xywh(truths[own]), crowds.tolist())
        in_crowd[rows] = (overlap[:, crowds] >= 0.5).any(axis=1)
        overlap[:, crowds] = 0
        match[rows] = np.where(overlap.max(axis=1) >= 0.5, own[overlap.argmax(axis=1)], -1)
    first = np.zeros(len(match), bool)
    first[np.unique(match, return_index=True)[1]] = True  # later detections of the same box are false positives
    right = first & (match >= 0) & (kinds[match] == COUNTED)
    excused = ~right & (in_crowd | ((match >= 0) & (kinds[match] == DIFFICULT)))
    found = np.cumsum(right[~excused])
    precision = found / np.arange(1, len(found) + 1)
    return found / np.sum(kinds == COUNTED), np.maximum.accumulate(precision[::-1])[::-1]


def voc(detections: np.ndarray, truths: np.ndarray) -> dict[str, float]:
    """mAP at an IoU of 0.5, over 11 points as in VOC 2007 and over all points as in later years."""
    eleven, every = [], []
    for label in np.unique(truths[truths[:, 5] == COUNTED, 6]):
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


class _Evaluation(COCOeval):
    """pycocotools excuses any number of matches with a truth whose `iscrowd` is not 0, which suits both kinds. But it
    would measure the overlap with a difficult box as it does with a crowd."""

    def computeIoU(self, imgId: int, catId: int) -> np.ndarray | list[float]:
        truths = self._gts[imgId, catId]
        detections = sorted(self._dts[imgId, catId], key=lambda detection: -detection["score"])
        crowds = [truth["iscrowd"] == CROWD for truth in truths]
        return mask.iou([found["bbox"] for found in detections], [truth["bbox"] for truth in truths], crowds)


class Coco:
    """pycocotools' matching of detections to truths, at the first `thresholds` IoUs of 0.5, 0.55 ... 0.95."""

    def __init__(
        self, detections: np.ndarray, truths: np.ndarray, images: int, classes: int, thresholds: int = 10
    ) -> None:
        with contextlib.redirect_stdout(io.StringIO()):
            indexes = _index(truths, images, classes, "iscrowd"), _index(detections, images, classes, "score")
            self.scorer = _Evaluation(*indexes, "bbox")
            params = self.scorer.params
            # The break-down by object size and by detection limit would take four times as long.
            params.areaRng, params.iouThrs = params.areaRng[:1], params.iouThrs[:thresholds]
            params.maxDets = [len(detections)]  # decoding has set the limit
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
