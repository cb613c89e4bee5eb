import contextlib
import json
from pathlib import Path

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from PIL import Image

from compress import UserError
from compress.data import open_dataset
from compress.data.images import read_image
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


def sized(layout, width, height, corners):
    """Annotations for set/train/a.png, which state this size."""
    left, top, right, bottom = corners
    if layout == "voc":
        size = f"<size><width>{width}</width><height>{height}</height></size>"
        item = f"<object><name>x</name>{bndbox(left + 1, top + 1, right, bottom)}</object>"
        return write(Path("set/train/a.xml"), f"<annotation>{size}{item}</annotation>")
    if layout == "labelme":
        shape = {"label": "x", "points": [[right, top], [left, bottom]], "shape_type": "rectangle"}
        return write(
            Path("set/train/a.json"), json.dumps({"shapes": [shape], "imageWidth": width, "imageHeight": height})
        )
    content = {
        "images": [{"id": 0, "file_name": "a.png", "width": width, "height": height}],
        "categories": [{"id": 0, "name": "x"}],
        "annotations": [{"image_id": 0, "category_id": 0, "bbox": [left, top, right - left, bottom - top]}],
    }
    return write(Path("set/train/_annotations.coco.json"), json.dumps(content))


@pytest.mark.parametrize("layout", ["voc", "coco", "labelme"])
def test_stated_sizes(layout):
    picture(Path("set/train/a.png"))
    sized(layout, 20, 15, (2, 3, 10, 12))
    assert boxes(open_dataset("set")) == {"a": [("x", (4, 6, 20, 24), False)]}
    sized(layout, 30, 40, (2, 3, 39, 12))  # the sides were written in the wrong order
    assert boxes(open_dataset("set")) == {"a": [("x", (2, 3, 39, 12), False)]}
    sized(layout, 60, 30, (2, 3, 10, 12))
    with pytest.raises(UserError, match="a.png a size of 60×30, but it is 40×30"):
        open_dataset("set")


@pytest.mark.parametrize("layout", ["voc", "coco"])
@pytest.mark.parametrize("orientation", [5, 6, 7, 8])
def test_boxes_cover_their_object_whether_or_not_the_annotator_applied_exif(layout, orientation):
    image, exif, path = Image.new("L", (40, 30)), Image.Exif(), picture(Path("set/train/a.png"))
    image.paste(255, (2, 3, 10, 14))
    exif[0x0112] = orientation
    image.save(path, exif=exif)
    shown = read_image(path).getbbox()
    for annotated in ((40, 30, (2, 3, 10, 14)), (30, 40, shown)):
        sized(layout, *annotated)
        assert boxes(open_dataset("set")) == {"a": [("x", shown, False)]}


def item(name="cat", inside=None):
    return f"<annotation><object><name>{name}</name>{inside or bndbox(1, 1, 9, 9)}</object></annotation>"


@pytest.mark.parametrize(
    ("images", "annotations"), [("{}", "{}"), ("{}/images", "{}/xml"), ("images/{}", "annotations/{}")]
)
def test_loose_voc_files_follow_their_split(images, annotations):
    for split in ("train", "valid"):
        picture(Path("set", images.format(split), "1.jpg"))
        write(Path("set", annotations.format(split), "1.xml"), item(split))
    (sample,) = (sample for sample in open_dataset("set").splits["val"])
    assert (sample.key, sample.boxes[0].label) == (f"{images.format('valid')}/1.jpg", "valid")


def test_an_object_without_a_box_is_background_unless_it_is_placed_otherwise():
    voc(stem="b")
    write(voc(), item(inside="<pixels><id>0</id></pixels>"))
    assert boxes(open_dataset("voc/"))["a"] == []
    write(voc(), item(inside="<robndbox><cx>5</cx></robndbox>"))
    with pytest.raises(UserError, match="a.xml: 'cat' needs a bndbox"):
        open_dataset("voc/")


def test_masks_and_centre_points_are_not_taken_for_images_and_boxes():
    picture(Path("set/frames/a.png")), picture(Path("set/masks/a.png"))
    write(Path("set/annotations/bboxes/a.xml"), item())
    write(Path("set/annotations/centroids/a.xml"), item(inside="<x>5</x>"))
    (sample,) = (sample for part in open_dataset("set").splits.values() for sample in part)
    assert (sample.key, sample.boxes[0].corners) == ("frames/a.png", (0, 0, 9, 9))


def test_two_images_for_one_annotation_are_refused():
    voc(), picture(Path("voc/JPEGImages/a.png"))
    with pytest.raises(UserError, match="a.xml could belong to"):
        open_dataset("voc/")


def test_labelme_shapes():
    shapes = [
        {"label": "ball", "points": [[10, 10], [13, 14]], "shape_type": "circle"},
        {"label": "car", "points": [[1, 2], [5, 2], [3, 6]], "shape_type": "polygon", "group_id": 0},
        {"label": "car", "points": [[20, 2], [25, 2], [23, 9]], "shape_type": "polygon", "group_id": 0},
        {"label": "eye", "points": [[1, 2]], "shape_type": "point"},
    ]
    write(picture(Path("set/a.jpg")).with_suffix(".json"), json.dumps({"shapes": shapes}))
    assert boxes(open_dataset("set")) == {"a": [("ball", (5, 5, 15, 15), False), ("car", (1, 2, 25, 9), False)]}


def test_a_missing_coco_image_is_not_taken_for_its_namesake():
    picture(Path("coco/val/c.png")), picture(Path("coco/train/video/d.png")), picture(Path("coco/train/other/e.png"))
    names = "a.png", "c.png", "other/d.png"
    coco(images=[{"id": number, "file_name": name} for number, name in enumerate(names)])
    dataset = open_dataset("coco")
    assert set(boxes(dataset)) == {"a"} and "not found: 2" in dataset.summary()


def test_paths_that_exist_are_read_as_named():
    for path in ("set/train/images/a.jpg", "other/train/images/b.jpg"):
        write(picture(Path(path)).parents[1] / f"labels/{Path(path).stem}.txt", "0 .5 .5 .5 .2")
    write(Path("set/data.yaml"), "train: ../other/train/images\nnc: 2")
    dataset = open_dataset("set")
    assert (dataset.classes, boxes(dataset)) == (["0", "1"], {"b": [("0", (10, 12, 30, 18), False)]})
    write(Path("set/data.yaml"), "train: [train/images, ../moved/train/images]\nnc: 2")
    with pytest.raises(UserError, match="both lead to"):
        open_dataset("set")


@pytest.mark.parametrize(
    ("row", "settings"),
    [
        (".5 .5 .5 .2 .93", ""),  # with a confidence
        (".25 .5 .5 .4 .75 .5 .5 .6", ""),  # a rotated box
        (".5 .5 .5 .2 .1 .9", "kpt_shape: [1, 2]"),
        (".5 .5 .5 .2 .1 .9 2 0 0 0", "kpt_shape: [2, 3]"),
    ],
)
def test_other_yolo_rows_give_their_box(row, settings):
    write(picture(Path("set/train/a.jpg")).with_suffix(".txt"), f"0 {row}")
    write(Path("set/data.yaml"), f"train: train\nnames: [x]\n{settings}")
    assert boxes(open_dataset("set")) == {"a": [("x", (10, 12, 30, 18), False)]}


@pytest.mark.parametrize(
    ("image", "label", "files"),
    [
        ("images/a.jpg", "labels/a.txt", {"classes.txt": "\ufeffx\r\ny\r\n\r\n"}),
        ("train/a.jpg", "train/a.txt", {"train/_darknet.labels": "x\ny"}),
        (
            "obj/a.jpg",
            "obj/a.txt",
            {"obj.names": "x\ny", "obj.data": "classes = 2\ntrain = data/all.txt", "all.txt": "data/obj/a.jpg"},
        ),
        (
            "images/train/a.jpg",
            "labels/train/a.txt",
            {"data.yaml": "names: [x, y]\ntrain: train.txt", "train.txt": "C:\\data\\images\\train\\a.jpg"},
        ),
    ],
)
def test_yolo_as_other_tools_export_it(image, label, files):
    picture(Path("set", image))
    for name, text in (files | {label: "1 .5 .5 .5 .2"}).items():
        write(Path("set", name), text)
    assert boxes(open_dataset("set")) == {"a": [("y", (10, 12, 30, 18), False)]}


def test_a_yolo_test_split_with_no_labels_is_not_scored():
    yolo(), picture(Path("yolo/test/images/d.jpg"))
    write(Path("yolo/data.yaml"), "train: train\nval: validate\ntest: test\nnames: [a, b]")
    assert open_dataset("yolo").held_out == "val"
