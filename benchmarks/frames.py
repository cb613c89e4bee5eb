"""From a 640×480 frame to the answer: an exported package against LiteRT with OpenCV, and how soon a package starts."""

import importlib
import math
import subprocess
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any
from unittest import mock

import cv2
import numpy as np
from ai_edge_litert.interpreter import Interpreter
from torch import nn

import compress
from benchmarks import common
from benchmarks.commands import watched
from compress.card import Preprocess, example_for, preprocess_of
from compress.data import resizing
from compress.measure.timing.loop import interleave
from compress.report.table import Cell, Table, number
from compress.runtimes import int8
from compress.store.results import BASELINE
from compress.tasks import answers

MODELS = {
    "TCPD at 256×320": ("tcpd", (256, 320), 4, BASELINE),
    "MobileNetV2 + Ghost-PE at 224": ("mobilenet-v2", (224, 224), 1000, "ghost-pe"),
}
HEIGHT, WIDTH = 480, 640
BOXES = 5  # the threshold is set to find this many, since the weights are random
REPEATS = 9
FIRST_ANSWER = "import numpy, {}; {}.load({})(numpy.zeros((480, 640, 3), 'uint8'))"
Row = dict[str, Cell | str]


def frames() -> dict[str, np.ndarray]:
    coarse = np.random.default_rng(0).integers(0, 256, (HEIGHT // 8, WIDTH // 8, 3), np.uint8)
    rgb = cv2.resize(coarse, (WIDTH, HEIGHT), interpolation=cv2.INTER_CUBIC)
    return {"RGB": rgb, "grey": rgb[..., 0].copy(), "16-bit grey": rgb[..., 0].astype(np.uint16) * 8 + 7000}


class Peer:
    """What a careful user would write: one cheap resize, and a table from bytes to the network's int8 input."""

    def __init__(self, file: Path, preprocess: Preprocess, names: list[str], threshold: float) -> None:
        self.preprocess, self.names, self.threshold = preprocess, names, threshold
        self.interpreter = Interpreter(str(file), num_threads=1, experimental_default_delegate_latest_features=True)
        self.interpreter.allocate_tensors()
        (self.source,), (self.sink,) = self.interpreter.get_input_details(), self.interpreter.get_output_details()
        step, zero = self.source["quantization"]
        levels = (np.arange(256)[:, None, None] / 255 - preprocess.mean) / preprocess.std
        self.table = np.clip(np.rint(levels / step) + zero, -128, 127).astype(np.int8)

    def __call__(self, frame: np.ndarray) -> dict[str, Any]:
        height, width = self.preprocess.size
        is_detector = self.preprocess.fit == "letterbox"
        if frame.dtype == np.uint16:
            frame = cv2.normalize(frame, None, 0, 255, cv2.NORM_MINMAX, cv2.CV_8U)
        scale = resizing.letterbox_scale((HEIGHT, WIDTH), (height, width))
        if is_detector:
            image = cv2.resize(frame, (round(WIDTH * scale), round(HEIGHT * scale)))
            image = cv2.copyMakeBorder(image, 0, height - len(image), 0, width - image.shape[1], cv2.BORDER_REPLICATE)
        else:
            side = round(HEIGHT * self.preprocess.crop)
            image = cv2.resize(frame[(HEIGHT - side) // 2 :, (WIDTH - side) // 2 :][:side, :side], (width, height))
        image = image if image.ndim == 3 else cv2.cvtColor(image, cv2.COLOR_GRAY2RGB)
        self.interpreter.set_tensor(self.source["index"], cv2.LUT(image, self.table)[None])
        self.interpreter.invoke()
        step, zero = self.sink["quantization"]
        output = self.interpreter.get_tensor(self.sink["index"])
        output = (np.moveaxis(output, -1, 1).astype(np.float32, order="C") - zero) * step
        if not is_detector:
            return answers.labelled(answers.ranked(output)[0], self.names)
        rows = answers.peaks(output[0], self.threshold, limit=BOXES, one_label=True)
        return answers.boxed(answers.in_original(rows, scale, (HEIGHT, WIDTH)), self.names)


def export(model: nn.Module, package: Path) -> None:
    """With every layer in int8 on both sides: random weights have no answers to keep."""
    settings = {"precision": "int8", "calibration": [example_for(model, 4)]}
    with mock.patch.object(int8, "LEAST_SQNR_DB", -math.inf):
        compress.export(model, package, format="python", **settings)
        compress.export(model, package.with_suffix(".tflite"), format="litert", **settings)


def milliseconds(calls: list[Callable[[], object]], seconds: float) -> list[float]:
    rounds = [list(map(median, interleave(calls, seconds / REPEATS))) for _ in range(REPEATS)]
    return np.median(rounds, axis=0).tolist()


def speed_rows(title: str, model: nn.Module, package: Path, seconds: float) -> list[Row]:
    see, preprocess, rows = importlib.import_module(package.name).load(), preprocess_of(model), []
    for kind, frame in frames().items():
        if scores := [box["score"] for box in see(frame, 0).get("boxes", ())]:
            see.threshold = scores[BOXES]
        peer = Peer(package.with_suffix(".tflite"), preprocess, see.class_names, see.threshold)
        network = partial(see.network, example_for(model).numpy())
        calls = [partial(see, frame), network, partial(peer, frame), peer.interpreter.invoke]
        whole, alone, theirs, theirs_alone = milliseconds(calls, seconds)
        rows.append(
            {
                "model": title,
                "frame": kind,
                "package (ms)": number(whole),
                "its network (ms)": number(alone),
                "added (%)": number(100 * (whole / alone - 1), 0),
                "LiteRT + OpenCV (ms)": number(theirs),
                "LiteRT alone (ms)": number(theirs_alone),
                "lead (×)": number(theirs / whole, 2),
            }
        )
    return rows


def start_row(title: str, package: Path) -> Row:
    programs = "import numpy", FIRST_ANSWER.format(package.name, package.name, 1)
    subprocess.run([sys.executable, "-m", "compileall", "-q", package], check=True)
    runs = [[watched(["-c", program], package.parent) for program in programs] for _ in range(REPEATS)]
    (numpy_seconds, *_), (seconds, _, megabytes, _) = np.median(runs, axis=0).tolist()
    return {
        "model": title,
        "first answer (ms)": number(1000 * seconds, 0),
        "import numpy (ms)": number(1000 * numpy_seconds, 0),
        "ratio": number(seconds / numpy_seconds, 2),
        "peak (MB)": number(megabytes, 0),
    }


def main() -> None:
    parser = common.parser(__doc__, "frames")
    parser.add_argument("--seconds", type=float, default=5, help="the most for each model and kind of frame")
    arguments, speeds, starts = parser.parse_args(), [], []
    cv2.setNumThreads(1)
    with tempfile.TemporaryDirectory() as folder:
        sys.path.insert(0, folder)
        for place, (title, (name, size, classes, method)) in enumerate(MODELS.items()):
            model, package = common.variant(common.network(name, size, classes), method), Path(folder, f"net{place}")
            export(model, package)
            importlib.invalidate_caches()
            speeds += speed_rows(title, model, package, arguments.seconds)
            starts.append(start_row(title, package))
    answer = (
        "int8 on one thread, with random weights; medians of interleaved calls. The package resizes as in training. "
        "The peer takes OpenCV's bilinear and a plain min-max stretch, which are cheaper and give other pixels."
    )
    tables = Table.of("frames", "Frame to answer", speeds, keys=2), Table.of("start", "From starting Python", starts)
    common.publish(arguments.out, "Frames", answer, *tables)


if __name__ == "__main__":
    main()
