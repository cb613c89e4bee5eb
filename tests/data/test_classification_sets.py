import json
import pickle
import shutil
from pathlib import Path

import numpy as np
import pytest
from torchvision import datasets

import compress
from compress import UserError
from compress.card import update_card
from compress.data import named, open_dataset
from compress.measure.corpus import Corpus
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
