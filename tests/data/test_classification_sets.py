import json
import os
import pickle
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
from torchvision import datasets

import compress
from compress import UserError
from compress.card import update_card
from compress.data import named, open_dataset
from compress.data.images import read_pixels
from compress.measure.corpus import Corpus
from compress.workflows.spec import read_study
from tests.helpers import TINY, picture, write


def keys(dataset):
    return {split: [(sample.key, sample.label) for sample in samples] for split, samples in dataset.splits.items()}


def test_splits_depend_on_each_relative_path_alone_and_junk_is_ignored():
    for number in range(100):
        picture(Path(f"my fleurs é/{'ab'[number % 2]}/{number}.JPG"))
    before = keys(open_dataset("my fleurs é"))
    shutil.move("my fleurs é", "moved")
    for junk in ("LICENSE.txt", "a/.DS_Store", "__MACOSX/a/._1.JPG"):
        write(Path("moved", junk), "junk")
    picture(Path("moved/a/new.png"))
    after = keys(open_dataset("moved"))
    assert {split: [row for row in rows if row[0] != "a/new.png"] for split, rows in after.items()} == before
    assert len(before["train"]) > len(before["test"]) > len(before["val"]) > 0


def test_classes_are_matched_by_name():
    for path in ("train/a/1.png", "train/b/1.png", "train/c/1.png", "Valid/c/2.png", "Valid/a/2.png"):
        picture(Path("set", path))
    model, corpus = compress.create(TINY, size=16), Corpus("set")
    update_card(model, class_names=("c", "b", "a"))
    assert (corpus.dataset.held_out, corpus.task(model).labels.tolist()) == ("val", [2, 0])


def test_npz_layouts_give_the_same_images():
    x, y = np.random.default_rng(0).integers(0, 256, (30, 8, 8, 3), np.uint8), np.arange(30) % 3
    np.savez("a.npz", x_train=x, y_train=y, x_test=x, y_test=y)
    other = x.transpose(0, 3, 1, 2) / 255
    np.savez("b.npz", x_train=other, y_train=y[:, None], x_test=other, y_test=np.eye(3)[y])
    first, second = open_dataset("a.npz"), open_dataset("b.npz")
    assert keys(first) == keys(second)
    np.testing.assert_array_equal(first.splits["test"][7].image, second.splits["test"][7].image)
    np.savez("c.npz", images=x)
    with pytest.raises(UserError, match="needs x_train"):
        open_dataset("c.npz")


def test_mini_imagenet_pools_its_few_shot_splits_however_they_were_saved():
    for name in ("a1", "b1", "c1"):
        picture(Path(f"mini/images/{name}.jpg"))
    write(Path("mini/train.csv"), "\ufeffFilename,Label\r\na1.jpg,a\r\n\r\nb1.jpg, b\r\n")
    write(Path("mini/test.csv"), "filename,label\nc1.jpg,c\n")
    assert open_dataset("mini").classes == ["a", "b", "c"]
    write(Path("mini/test.csv"), "filename,label\nc1.jpg,c\ngone.jpg,c\n")
    with pytest.raises(UserError, match=r"test.csv, line 3"):
        open_dataset("mini")


def test_torchvisions_loaders_read_small_copies(monkeypatch, tmp_path):
    monkeypatch.setattr(named, "_home", lambda: tmp_path)
    monkeypatch.setattr(datasets.cifar, "check_integrity", lambda *_: True)
    Path("cifar-100-python").mkdir()
    batch = {"data": np.zeros((4, 3072), np.uint8), "fine_labels": [0, 1, 1, 0], "fine_label_names": ["apple", "bee"]}
    for name in ("train", "test", "meta"):
        Path("cifar-100-python", name).write_bytes(pickle.dumps(batch))
    assert [sample.label for sample in open_dataset("cifar100").splits["test"]] == ["apple", "bee", "bee", "apple"]
    for split in ("train", "test"):
        write(Path(f"food-101/meta/{split}.json"), json.dumps({food: [f"{food}/{split}"] for food in ("pie", "soup")}))
    picture(Path("food-101/images/pie/test.jpg"))
    assert keys(open_dataset("food101"))["test"] == [("pie/test.jpg", "pie"), ("soup/test.jpg", "soup")]


def test_a_failed_download_says_where_to_unpack(monkeypatch, tmp_path):
    def offline(*_, **__):
        raise OSError("no route")

    monkeypatch.setattr(named, "_home", lambda: tmp_path)
    monkeypatch.setattr(datasets.cifar, "download_and_extract_archive", offline)
    with pytest.raises(UserError, match="no route.*unpack it in"):
        open_dataset("cifar10")


def labels(path, **options):
    return {key: label for rows in keys(open_dataset(path, **options)).values() for key, label in rows}


def pictures(*paths):
    for path in paths:
        picture(Path("set", path))


def test_train_and_test_may_be_classes():
    pictures("bus/1.png", "train/2.png", "test/3.png")
    assert labels("set") == {"bus/1.png": "bus", "train/2.png": "train", "test/3.png": "test"}


def test_split_folders_may_have_longer_names():
    pictures("train_set/a/1.png", "train_set/b/2.png", "test_set/a/3.png")
    dataset = open_dataset("set")
    assert (dataset.classes, keys(dataset)["test"]) == (["a", "b"], [("test_set/a/3.png", "a")])


def test_an_unlabelled_test_folder_is_no_class():
    pictures("train/a/1.png", "train/b/2.png", "val/a/3.png", "test/unknown/4.png")
    dataset = open_dataset("set")
    assert (dataset.classes, dataset.held_out) == (["a", "b"], "val") and "test images ignored" in dataset.summary()


def test_tiny_imagenet():
    pictures("train/n1/images/1.JPEG", "train/n2/images/2.JPEG", "val/images/3.JPEG", "test/images/4.JPEG")
    write(Path("set/train/n1/n1_boxes.txt"), "1.JPEG\t0\t0\t9\t9\n")
    write(Path("set/val/val_annotations.txt"), "3.JPEG\tn2\t0\t0\t9\t9\n")
    assert labels("set") == {"train/n1/images/1.JPEG": "n1", "train/n2/images/2.JPEG": "n2", "val/images/3.JPEG": "n2"}


@pytest.mark.parametrize(
    ("paths", "message"),
    [
        (("train/old/1.png", "train/new/2.png", "bus/old/3.png"), "could be a class like bus"),
        (("train/a/1.png", "train/b/2.png", "val/A_/3.png", "val/B_/4.png"), "none of the val split's classes"),
        (("a/1.png", "\u00a0/2.png"), "empty name"),
        (("images/1.png", "masks/1.png"), "masks annotates"),
        (("a/1.png", "a/1_mask.png", "b/2.png"), "1_mask.png annotates"),
    ],
)
def test_doubtful_folders_are_refused(paths, message):
    pictures(*paths)
    with pytest.raises(UserError, match=message):
        open_dataset("set")


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("day/p1.txt", "0 .5 .5 .1 .1"),
        ("ann/p1.png.json", '{"objects": []}'),
        ("meta/all.json", '{"annotations": [{"bbox": [1, 2, 3, 4]}]}'),
        ("cvat.xml", '<annotations><image name="p1.png"><box label="a" xtl="1"/></image></annotations>'),
        ("boxes.csv", "filename,class,xmin,ymin,xmax,ymax\np1.png,a,1,2,3,4"),
        ("list.txt", "day/p1.png 1,2,3,4,0"),
        ("labels.csv", "id,label\np1,cat\np2,dog\np3,cat"),
    ],
)
def test_a_folder_with_annotations_is_not_class_folders(name, text):
    pictures("day/p1.png", "day/p2.png", "night/p3.png")
    write(Path("set", name), text)
    with pytest.raises(UserError, match=f"{Path(name).name} annotates"):
        open_dataset("set")


def test_files_that_only_describe_class_folders_are_harmless():
    pictures("mask/p1.png", "mask/p2.png", "no_mask/p3.png")
    write(Path("set/README.txt"), "Not for segmentation , and with no bbox.\nmask/p1.png by A. Person, 2020")
    write(Path("set/index.csv"), "path,label\nmask/p1.png,1\nmask/p2.png,1\nno_mask/p3.png,0")
    write(Path("set/classes.txt"), "mask\nno_mask")
    assert open_dataset("set").classes == ["mask", "no_mask"]


def test_numbered_classes_are_in_numeric_order():
    pictures(*(f"{number}/1.png" for number in (10, 2, -1, 0)))
    assert open_dataset("set").classes == ["-1", "0", "2", "10"]


def test_names_that_look_alike_are_one_class():
    pictures("train/red fox/1.png", "train/owl/2.png", "val/red\u00a0fox/3.png", "val/owl\u200b /4.png")
    model, corpus = compress.create(TINY, size=16), Corpus("set")
    assert corpus.dataset.classes == ["owl", "red fox"]
    update_card(model, class_names=("red\u00a0fox", "owl", "other"))
    assert corpus.task(model).labels.tolist() == [1, 0]


@pytest.mark.skipif(sys.platform != "linux", reason="other systems refuse such a name")
def test_a_folder_name_that_is_not_utf8_is_escaped():
    pictures("a/1.png", os.fsdecode(b"caf\xe9/2.png"))
    assert open_dataset("set").classes == ["a", "caf\\xe9"]


def first_test_image(train, test):
    np.savez("a.npz", x_train=train, y_train=np.arange(len(train)), x_test=test, y_test=np.arange(len(test)))
    return read_pixels(open_dataset("a.npz").splits["test"][0].image, channels=1)[..., 0]


def test_npz_pixels_are_scaled_alike_in_every_split_and_keep_their_depth():
    ramp = np.tile(np.repeat(np.linspace(0, 1, 8), 2), (2, 16, 1))
    assert first_test_image(300 * ramp, 150 * ramp).max() == 255
    assert first_test_image(255 * ramp, 150 * ramp).max() == 150
    for low, high in ((20, 23), (-40, 10), (7000, 9000), (0, 1)):
        frames = low + (high - low) * ramp
        frames[0, 5, 0] = np.nan
        np.testing.assert_allclose(first_test_image(frames, frames), 255 * ramp[0], atol=0.6)


@pytest.mark.parametrize("shape", [(3, 6, 16, 16), (3, 16, 16, 6)])
def test_npz_bands(shape):
    np.savez("a.npz", x_train=np.zeros(shape, np.uint8), y_train=np.arange(3))
    assert {sample.image.shape for part in open_dataset("a.npz").splits.values() for sample in part} == {(16, 16, 6)}


@pytest.mark.parametrize(
    ("y", "message"), [([[1, 1], [0, 1]], "not one-hot"), ([0, np.inf], "inf"), (["a", " "], "empty")]
)
def test_npz_labels_are_not_guessed(y, message):
    np.savez("a.npz", x_train=np.zeros((2, 8, 8), np.uint8), y_train=y)
    with pytest.raises(UserError, match=message):
        open_dataset("a.npz")


def test_images_without_labels_are_read_only_on_request():
    pictures(*(f"{number}.png" for number in range(30)), "more/1.png")
    with pytest.raises(UserError, match="fewer than two classes"):
        open_dataset("set")
    dataset = open_dataset("set", need_labels=False)
    assert not dataset.classes and all(dataset.splits.values()) and len(labels("set", need_labels=False)) == 31


def test_a_folder_called_shapes_is_not_passed_over_for_the_built_in_set(cli):
    for number in range(20):
        picture(Path("study/shapes", "ab"[number % 2], f"{number}.png"))
    assert read_study(write(Path("study/own.toml"), 'data = "shapes"'))["data"] == str(Path("study/shapes"))
    os.chdir("study")
    assert open_dataset("shapes").classes == ["a", "b"]
    assert "hides the demo's data" in cli.error("run")
