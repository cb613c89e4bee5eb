import numpy as np
import pytest
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from compress.tasks.average_precision import COUNTED, CROWD, DIFFICULT, Coco, voc


def test_voc_by_hand_with_a_duplicate_and_a_difficult_box():
    a, b, hard, missed, nothing = ([x, 0, x + 10, 10] for x in range(0, 100, 20))
    truths = np.array([[0, *box, DIFFICULT if box is hard else COUNTED, 0] for box in (a, b, hard, missed)], float)
    ranked = a, hard, a, nothing, b  # right, ignored, a duplicate, wrong, right: precision 1 to recall ⅓, then ½ to ⅔
    detections = np.array([[0, *box, 0.9 - place / 10, 0] for place, box in enumerate(ranked)], float)
    assert voc(detections, truths) == pytest.approx(
        {"map_voc07": 100 * (4 + 3 / 2) / 11, "map_voc": 100 * (1 + 1 / 2) / 3}
    )


def test_coco_scores_equal_pycocotools_own_summary():
    random = np.random.default_rng(0)
    images, labels, crowd = random.integers(0, 8, 60), random.integers(0, 3, 60), random.random(60) < 0.1
    true = np.hstack([random.uniform(0, 100, (60, 2)), random.uniform(15, 120, (60, 2))])
    found, scores = np.tile(true, (2, 1)) + random.normal(0, 4, (120, 4)), random.random(120)

    def records(boxes, **extra):
        return [
            {
                "id": n + 1,
                "image_id": int(images[n % 60]),
                "category_id": int(labels[n % 60]),
                "bbox": box,
                "area": box[2] * box[3],
            }
            | {key: values[n].item() for key, values in extra.items()}
            for n, box in enumerate(boxes.tolist())
        ]

    def rows(boxes, sixth):
        own = np.resize(images, len(boxes)), np.resize(labels, len(boxes))
        return np.column_stack([own[0], boxes[:, :2], boxes[:, :2] + boxes[:, 2:], sixth, own[1]])

    index = COCO()
    index.dataset = {"images": [{"id": n} for n in range(8)], "categories": [{"id": n} for n in range(3)], "info": {}}
    index.dataset["annotations"] = records(true, iscrowd=crowd)
    index.createIndex()
    reference = COCOeval(index, index.loadRes(records(found, score=scores)), "bbox")
    reference.evaluate(), reference.accumulate(), reference.summarize()
    precision = Coco(rows(found, scores), rows(true, crowd), 8, 3).precision()
    assert [np.nanmean(precision), np.nanmean(precision[0])] == pytest.approx(reference.stats[:2])


@pytest.mark.parametrize(
    ("kind", "extra", "wanted"),
    [
        (DIFFICULT, [[0, 0, 9, 9]], 50),  # inside it, but no match
        (DIFFICULT, [[0, 0, 50, 50], [0, 0, 49, 49]], 100),
        (CROWD, [[0, 0, 9, 9], [20, 20, 29, 29]], 100),
        (CROWD, [[45, 45, 60, 60]], 50),  # mostly outside it
    ],
)
def test_both_scores_excuse_a_match_with_a_difficult_box_and_anything_inside_a_crowd(kind, extra, wanted):
    truths = np.array([[0, 0, 0, 50, 50, kind, 0], [0, 80, 80, 90, 90, COUNTED, 0]], float)
    detections = np.array([*([0, *box, 0.9, 0] for box in extra), [0, 80, 80, 90, 90, 0.5, 0]], float)
    coco = 100 * Coco(detections, truths, 1, 1, 1).precision().mean()
    assert [coco, voc(detections, truths)["map_voc"]] == pytest.approx([wanted, wanted])
