import json
import shutil
from pathlib import Path

import av
import numpy as np
import pytest
from PIL import Image

from benchmarks import datasets
from compress import UserError
from compress.data import open_dataset


def test_flowers_are_unpacked_reduced_and_credited(monkeypatch, tmp_path):
    for name, size in (("daisy/a.jpg", (320, 263)), ("roses/b.jpg", (240, 320))):
        (path := Path("flower_photos", name)).parent.mkdir(parents=True)
        Image.new("RGB", size).save(path)
    Path("flower_photos/LICENSE.txt").write_text("credits")
    url = Path(shutil.make_archive("photos", "gztar", tmp_path, "flower_photos")).resolve().as_uri()
    monkeypatch.setitem(datasets.SOURCES, "flowers", datasets.SOURCES["flowers"]._replace(url=url))
    with pytest.raises(UserError, match="hash"):
        datasets.build("flowers", Path("out"))
    monkeypatch.setitem(datasets.SOURCES, "flowers", datasets.SOURCES["flowers"]._replace(sha256=None))
    datasets.build("flowers", Path("out"))
    assert [Image.open(path).size for path in sorted(Path("out").glob("*/*"))] == [(175, 144), (144, 192)]
    assert Path("out/LICENSE.txt").read_text() == "credits" and open_dataset("out").classes == ["daisy", "roses"]


def test_infrared_takes_every_thirtieth_labelled_frame_and_splits_by_video(monkeypatch):
    with av.open("IR_BIRD_001.mp4", "w") as container:
        stream = container.add_stream("libx264", 30, {"qp": "0"}, width=32, height=32)
        for number in range(80):
            container.mux(stream.encode(av.VideoFrame.from_ndarray(np.full((32, 32, 3), 3 * number, "u1"), "rgb24")))
        container.mux(stream.encode())
    for number in (3, 10):
        shutil.copy("IR_BIRD_001.mp4", f"IR_BIRD_{number:03}.mp4")
    labels = [{target.upper(): np.empty((0, 0)) for target in datasets.TARGETS} for _ in range(80)]
    labels[15]["BIRD"], labels[75]["DRONE"] = np.array([[1, 2, 3, 4], [5, 6, 7, 8]]), np.array([[9, 9, 2, 2]])
    monkeypatch.setattr(datasets, "_labels", lambda video: labels)
    datasets.build("infrared", Path("out"), Path())
    for split, number in (("train", 1), ("val", 3), ("test", 10)):
        content = json.loads(Path(f"out/annotations/{split}.json").read_text())
        assert [each["file_name"] for each in content["images"]] == [f"IR_BIRD_{number:03}_00{n}.jpg" for n in (15, 75)]
        boxes = [(each["image_id"], each["category_id"], each["bbox"]) for each in content["annotations"]]
        assert boxes == [(1, 2, [0, 1, 3, 4]), (1, 2, [4, 5, 7, 8]), (2, 3, [8, 8, 2, 2])]
    assert np.mean(Image.open("out/val/IR_BIRD_003_0075.jpg")) == pytest.approx(225, abs=1.5)
    assert len(open_dataset("out").split("test")) == 2


def test_a_wrong_source_leaves_nothing():
    with pytest.raises(UserError, match="Found no IR_"):
        datasets.build("infrared", Path("out"), Path())
    assert not list(Path().iterdir())
