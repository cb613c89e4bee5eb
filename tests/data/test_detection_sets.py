import contextlib
import json
from pathlib import Path

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from compress import UserError
from compress.data import open_dataset
from tests.helpers import picture, write


def boxes(dataset):
    samples = (sample for part in dataset.splits.values() for sample in part)
    return {Path(s.key).stem: [(b.label, pytest.approx(b.corners), b.ignore) for b in s.boxes] for s in samples}


def bndbox(*edges):
    return "<bndbox><xmin>{}</xmin><ymin>{}</ymin><xmax>{}</xmax><ymax>{}</ymax></bndbox>".format(*edges)


def voc(root=Path("voc"), stem="a"):
    objects = (
        f"<name>cat</name>{bndbox(2, 3.7, 20, 25)}<part><name>paw</name>{bndbox(3, 4, 5, 6)}</part>",
        f"<name>dog</name><difficult>1</difficult>{bndbox(31, 11, 99, 20)}",
        f"<name>dog</name>{bndbox(5, 5, 5, 5)}",
    )
    head = "\ufeff<annotation><filename>wrong.jpg</filename><size><width>0</width><height>0</height></size>"
    picture(root / f"JPEGImages/{stem}.JPG")
    return write(
        root / f"Annotations/{stem}.xml", f"{head}{''.join(f'<object>{o}</object>' for o in objects)}</annotation>"
    )


def coco(**changes):
    for name in "ab":
        picture(Path(f"coco/train/{name}.png"))
    content = {
        "images": [{"id": 0, "file_name": "C:\\data\\train\\a.png"}, {"id": 1, "file_name": "b.png"}],
        "categories": [{"id": 7, "name": "cat"}, {"id": 0, "name": "dog"}, {"id": 3, "name": "unused"}],
        "annotations": [{"image_id": 0, "category_id": n, "bbox": [1, 2, 10, 20]} for n in (0, 7)],
    } | changes
    text = json.dumps({key: value for key, value in content.items() if value is not None}, indent=1)
    return write(Path("coco/annotations/instances_train.json"), "\ufeff" + text.replace("\n", "\r\n"))


def yolo():
    for path in ("train/images/a.jpg", "train/images/b.jpg", "validate/images/c.jpg"):
        picture(Path("yolo", path))
    write(Path("yolo/data.yaml"), "\ufefftrain: ../train/images\r\nval: ../valid/images\r\nnames: [no, '007']\r\n")
    write(Path("yolo/train/labels/orphan.txt"), "0 .5 .5 .1 .1")
    write(Path("yolo/validate/labels/c.txt"), "5 .5 .5 .1 .1")
    return write(Path("yolo/train/labels/a.txt"), "\ufeff0 0.5 0.5 0.5 0.2\r\n\r\n1 0.1 0.1 0.9 0.2 0.5 1.0\r\n")


def test_untidy_voc():
    voc()
    write(Path("voc/ImageSets/Main/train.txt"), "\ufeffa\r\n\r\n")
    dataset = open_dataset("voc/")
    assert boxes(dataset) == {"a": [("cat", (1, 2.7, 20, 25), False), ("dog", (30, 10, 40, 20), True)]}
    assert "no area inside the image: 1" in dataset.summary() and "clipped to the image: 1" in dataset.summary()


def test_two_voc_years_are_pooled():
    for year, lists in (("2007", {"trainval": "a", "test": "b"}), ("2012", {"trainval": "c"})):
        for name, stem in lists.items():
            voc(Path(f"VOCdevkit/VOC{year}"), stem)
            write(Path(f"VOCdevkit/VOC{year}/ImageSets/Main/{name}.txt"), stem)
    dataset = open_dataset("VOCdevkit")
    assert set(boxes(dataset)) == set("abc") and [sample.image.stem for sample in dataset.splits["test"]] == ["b"]


def test_untidy_coco():
    coco()
    assert boxes(open_dataset("coco")) == {"a": [(name, (1, 2, 11, 22), False) for name in ("dog", "cat")], "b": []}


def test_untidy_yolo():
    yolo()
    dataset = open_dataset("yolo")
    assert boxes(dataset) == {"a": [("no", (10, 12, 30, 18), False), ("007", (4, 3, 36, 30), False)], "b": [], "c": []}
    assert "no name in the YAML file: 1" in dataset.summary()
    assert "kept as background: 1" in dataset.summary() and "having no image: 1" in dataset.summary()


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: coco(annotations=None), "yields no boxes"),
        (lambda: coco(categories=[]), "category_id 0"),
        (lambda: write(coco(), "[" * 100_000), "nested too deeply"),
        (lambda: write(yolo(), "0 .5 .5 .1 .1\n9 .5 .5 .1 .1"), r"a.txt, line 2: class 9"),
        (lambda: write(yolo(), "0 20 15 10 10"), "scaled from 0 to 1"),
        (lambda: write(voc(), '<!DOCTYPE a [<!ENTITY b "c">]><annotation>&b;</annotation>'), "never expanded"),
        (lambda: write(voc(), "<annotation>\n<object>"), r"a.xml.*line 2"),
    ],
)
def test_faults_are_named(make, message):
    with pytest.raises(UserError, match=message):
        open_dataset(Path(make().parts[0]))


@pytest.mark.parametrize("make", [voc, coco, yolo])
@settings(max_examples=40, derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck))
@given(
    st.integers(0, 500),
    st.integers(0, 4),
    st.sampled_from([b"nan", b"-", b"1e999", b'"', b"<", b"\n"]) | st.binary(max_size=3),
)
def test_damage_gives_a_message_or_boxes_inside_the_image(make, start, length, patch):
    path = make()
    content = path.read_bytes()
    start %= len(content)
    path.write_bytes(content[:start] + patch + content[start + length :])
    with contextlib.suppress(UserError):
        for sample in (sample for part in open_dataset(Path(path.parts[0])).splits.values() for sample in part):
            assert all(0 <= a < c <= 40 and 0 <= b < d <= 30 for a, b, c, d in (box.corners for box in sample.boxes))
