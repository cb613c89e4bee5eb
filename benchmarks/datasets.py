"""Build the flowers or the infrared set, as the reports use it, from its public source.

flowers: TensorFlow's flower_photos, CC BY 2.0, with the photographers in its LICENSE.txt.
infrared: the drone detection set of Svanström, Alonso-Fernandez and Englund (2021), who labelled it, CC0.
"""

import argparse
import itertools
import json
import shutil
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import av
import numpy as np
from matio import load_from_mat  # from the extra [dev]
from PIL import Image
from torch.hub import download_url_to_file

from compress.console import progress
from compress.data.dataset import SPLITS
from compress.errors import UserError
from compress.files import check_free, staged

SHORT_SIDE, FLOWER_QUALITY = 144, 75
FIRST_FRAME, FRAME_STEP, FRAME_QUALITY = 15, 30, 88  # frames count from 0
TARGETS = ("airplane", "bird", "drone", "helicopter")
SPLIT_BY_LAST_DIGIT = {"3": "val", "0": "test", "5": "test"}  # of a video's number. The others train


def _found(source: Path, pattern: str) -> list[Path]:
    if not (paths := sorted(source.rglob(pattern))):
        raise UserError(f"Found no {pattern} in {source}. Give the folder that the source was unpacked in.")
    return paths


def flowers(source: Path, out: Path) -> None:
    """Class folders with no split, so that each image's name decides its split."""
    credits = _found(source, "LICENSE.txt")[0]
    for path in progress(_found(credits.parent, "*.jpg"), "Reducing photographs"):
        with Image.open(path) as photograph:
            width, height = (round(side * SHORT_SIDE / min(photograph.size)) for side in photograph.size)
            reduced = photograph.convert("RGB").resize((width, height), Image.Resampling.LANCZOS)
        (out / path.parent.name).mkdir(exist_ok=True)
        reduced.save(out / path.parent.name / path.name, quality=FLOWER_QUALITY, optimize=True)
    shutil.copyfile(credits, out / credits.name)


def _labels(video: Path) -> np.ndarray:
    """From MATLAB's groundTruth object: a record for each frame, with a field of boxes for each class."""
    truth = load_from_mat(video.with_name(f"{video.stem}_LABELS.mat"))["gTruth"]
    return truth.properties["any"]["LabelData"][0, 0].ravel()


def _annotations(record: np.void) -> Iterator[dict[str, Any]]:
    for category, target in enumerate(TARGETS, start=1):
        for left, top, width, height in record[target.upper()].reshape(-1, 4).tolist():
            box = [round(value, 2) for value in (left - 1, top - 1, width, height)]  # MATLAB's pixels count from 1
            yield {"category_id": category, "bbox": box, "area": round(width * height, 2), "iscrowd": 0}


def _sampled(video: Path) -> Iterator[tuple[int, Image.Image, np.void]]:
    """Each chosen frame's number, image and labels."""
    with av.open(str(video)) as container:
        frames = enumerate(zip(container.decode(video=0), _labels(video), strict=False))
        for number, (frame, record) in itertools.islice(frames, FIRST_FRAME, None, FRAME_STEP):
            yield number, frame.to_image().convert("L"), record


def infrared(source: Path, out: Path) -> None:
    """The COCO layout, split by video. Frames with no box are left out."""
    videos = _found(source, "IR_*.mp4")
    categories = [{"id": number, "name": name} for number, name in enumerate(TARGETS, start=1)]
    (out / "annotations").mkdir()
    for split in SPLITS:
        (out / split).mkdir()
        images, annotations = list[dict[str, Any]](), list[dict[str, Any]]()
        own = [video for video in videos if SPLIT_BY_LAST_DIGIT.get(video.stem[-1], "train") == split]
        for video in progress(own, f"Sampling the {split} videos"):
            for number, image, record in _sampled(video):
                if not (boxes := list(_annotations(record))):
                    continue
                name = f"{video.stem}_{number:04}.jpg"
                image.save(out / split / name, quality=FRAME_QUALITY, optimize=True)
                images.append({"id": len(images) + 1, "file_name": name, "width": image.width, "height": image.height})
                for box in boxes:
                    annotations.append({"id": len(annotations) + 1, "image_id": len(images)} | box)
        content = {"images": images, "annotations": annotations, "categories": categories}
        (out / f"annotations/{split}.json").write_text(json.dumps(content))


class Source(NamedTuple):
    build: Callable[[Path, Path], None]
    url: str
    sha256: str | None = None  # GitHub's archives of one commit do not keep their bytes

    def download(self, folder: Path) -> Path:
        archive = folder / self.url.rpartition("/")[2]
        try:
            download_url_to_file(self.url, str(archive), self.sha256)
        except RuntimeError as error:
            raise UserError(f"{self.url} did not arrive as expected: {error}. Try again, or pass --source.") from error
        shutil.unpack_archive(archive, folder / "unpacked", filter="data")
        return folder / "unpacked"


SOURCES = {
    "flowers": Source(
        flowers,
        "https://storage.googleapis.com/download.tensorflow.org/example_images/flower_photos.tgz",
        "4c54ace7911aaffe13a365c34f650e71dd5bf1be0a58b464e5a7183e3e595d9c",
    ),
    "infrared": Source(
        infrared,
        "https://github.com/DroneDetectionThesis/Drone-detection-dataset/archive/"
        "442d0c6750708cc221636f7a1fd31cbd8cb0aeb8.tar.gz",
    ),
}


def build(name: str, out: Path, unpacked: Path | None = None) -> None:
    """Whole or not at all."""
    check_free(out)
    with tempfile.TemporaryDirectory() as downloads, staged(out) as scratch:
        scratch.mkdir(exist_ok=True)
        SOURCES[name].build(unpacked or SOURCES[name].download(Path(downloads)), scratch)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("name", choices=SOURCES)
    parser.add_argument("out", type=Path, help="the folder to write, for --data")
    parser.add_argument("--source", type=Path, help="the source, unpacked already. By default it is downloaded")
    arguments = parser.parse_args()
    try:
        build(arguments.name, arguments.out, arguments.source)
    except (UserError, OSError) as error:
        sys.exit(f"Error: {error}")


if __name__ == "__main__":
    main()
