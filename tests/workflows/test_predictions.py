import json
import tracemalloc
from pathlib import Path

import av
import numpy as np
import pytest
import tifffile
import torch
import torch.nn.functional as F
from PIL import Image
from torch import nn

import compress
from compress.card import Card, Preprocess, set_card
from compress.data.resizing import to_canvas
from compress.data.streams import frames
from compress.tasks.answers import peaks
from compress.workflows import predictions
from tests.helpers import write

COLOURS = np.eye(3, dtype=np.uint8) * 200
NET = """import torch
def make():
    return torch.nn.Sequential(torch.nn.AdaptiveAvgPool2d(1), torch.nn.Flatten())
"""


@pytest.fixture
def brightest():
    """The arguments for a model whose label is the number of the brightest channel."""
    return f"{write(Path('net.py'), NET)}:make", "--size", 8, "--runtime", "torch"


def see_for(*layers, task="classify"):
    model = nn.Sequential(*layers)
    set_card(model, Card(task=task, trained="all", preprocess=Preprocess(size=(8, 8))))
    return compress.predictor(model, runtime="torch")


def pictures(count):
    noise = np.random.default_rng(0).integers(0, 50, (count, 32, 48, 3), np.uint8)
    return noise + COLOURS[np.arange(count) % 3, None, None]


def film(path, images, codec="libx264", layout="yuv420p", **options):
    with av.open(path, "w", options=options) as container:
        stream = container.add_stream(codec, 10, height=images.shape[1], width=images.shape[2], pix_fmt=layout)
        for image in images:
            container.mux(stream.encode(av.VideoFrame.from_ndarray(image, "rgb24" if image.ndim == 3 else layout)))
        container.mux(stream.encode())


def pages(path, images, **options):
    with tifffile.TiffWriter(path) as file:
        for image in images:
            file.write(image, photometric="rgb", **options)


WRITERS = {
    "a.mp4": lambda path, images: film(path, images, movflags="faststart"),
    "a.mkv": film,
    "a.avi": lambda path, images: film(path, images, "mjpeg", "yuvj420p"),
    "a.tif": pages,
    "deep.tif": lambda path, images: pages(path, images.astype(np.uint16) + 7000),
}


@pytest.mark.parametrize("name", WRITERS)
def test_each_frame_is_answered_and_a_cut_file_keeps_those_before_the_cut(cli, brightest, name):
    WRITERS[name](name, pictures(30))
    whole = cli("predict", *brightest, name, "--out", "whole")
    assert [(each["frame"], each["label"]) for each in whole["predictions"]] == [(n, str(n % 3)) for n in range(30)]
    assert list(map(json.loads, Path("whole/predictions.jsonl").read_text().splitlines())) == whole["predictions"]
    assert not whole["stopped"] and len(list(frames(next(Path("whole").glob("*.mp4")), "robust", 3))) == 30
    content = Path(name).read_bytes()
    Path(name).write_bytes(content[: len(content) * 2 // 3])
    cut = cli("predict", *brightest, name)
    assert 5 < cut["images"] == cut["stopped"][0]["frames"] < 30 and cut["predictions"][:5] == whole["predictions"][:5]


def test_a_thermal_video_is_stretched_as_an_image_is():
    deep = np.random.default_rng(0).integers(7000, 9000, (2, 16, 16), np.uint16)
    film("a.mkv", deep, "ffv1", "gray16le")
    see = see_for(nn.Identity(), task="imitate")
    for frame, image in zip(frames(Path("a.mkv"), "robust", 3), deep, strict=True):
        np.testing.assert_array_equal(see(frame.pixels)["outputs"]["outputs"], see(image)["outputs"]["outputs"])


def test_memory_does_not_grow_with_a_videos_length():
    see, most = see_for(nn.AdaptiveAvgPool2d(1), nn.Flatten()), []
    for count in (10, 50, 500):
        film("a.avi", pictures(count), "mjpeg", "yuvj420p")
        tracemalloc.start()
        with Path("lines").open("w") as lines:
            assert predictions.predict(see, [(Path("a.avi"), True)], lines, None) == (count, [])
        most.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert most[2] < most[1] + 100_000  # the answers alone would take 500 kB


def test_a_playlist_under_a_videos_name_leads_nowhere(cli, brightest):
    film("other.mkv", pictures(2))
    write(Path("a.mp4"), "ffconcat version 1.0\nfile other.mkv\n")
    assert "Cannot read the video" in cli.error("predict", *brightest, "a.mp4")


def test_a_path_an_image_and_an_array_get_one_answer():
    see, pixels = see_for(nn.Flatten(), nn.Linear(192, 4)), pictures(1)[0]
    exif = Image.Exif()
    exif[0x0112] = 6  # shown turned a quarter clockwise
    Image.fromarray(np.rot90(pixels)).save("a.png", exif=exif)
    with Image.open("a.png") as image:
        assert see("a.png") == see(image) == see(pixels) != see(np.rot90(pixels))


@pytest.mark.parametrize(
    "frame",
    [
        *(np.zeros(shape, np.uint8) for shape in [(), (8,), (0, 8), (8, 8, 2), (3, 8, 8), (1, 8, 8, 3)]),
        *(np.zeros((8, 8), kind) for kind in (np.float32, np.int64, bool)),
        *(None, b"bytes", [[0]], torch.zeros(8, 8), "missing.png"),
    ],
)
def test_a_frame_of_the_wrong_type_or_shape_is_refused(frame):
    with pytest.raises(compress.UserError):
        see_for(nn.Flatten())(frame)


def test_peaks_are_those_of_max_pooling():
    maps = torch.randn(7, 9, 11)
    pooled = F.max_pool2d(maps[:3], 3, 1, 1)
    for one_label, around in ((False, pooled), (True, pooled.amax(0))):
        scores = torch.where(maps[:3] == around, maps[:3].sigmoid(), 0).flatten().sort(descending=True)
        kept = scores.values > 0.7
        wanted = torch.stack([scores.values[kept], scores.indices[kept] // 99], dim=1)
        np.testing.assert_allclose(peaks(maps.numpy(), 0.7, one_label=one_label)[:, 4:], wanted, atol=1e-6)


def test_a_new_detector_pads_with_the_frames_edge_and_an_old_one_with_black():
    frame, new = np.full((9, 16, 3), 90, np.uint8), compress.create("tcpd-compressed", 2, 32).compress_card
    assert new.one_label_per_box and to_canvas(frame, new.preprocess).min() == 90
    assert not to_canvas(frame, Preprocess(size=(32, 32), fit="letterbox"))[18:].any() and not Card().one_label_per_box
