"""Wall time and peak memory of each command and library call, on small and large inputs, with a cold cache first."""

import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import av
import numpy as np
from PIL import Image

import compress
from benchmarks import common
from compress.card import example_for
from compress.report.table import Cell, Table, number
from compress.store import results

SMALL, LARGE = "mobilenet-v1 --size 40 --classes 4", "timm:efficientnet_b1 --size 260"
SEARCHED = 48  # the size of the one model that the library searches, since the larger ones take minutes
COMMANDS = (
    "--help",
    "swap --method gost-pe",
    "swap --method ghost-pe",
    "swap --method ghost-pe --out again",
    f"swap --method l1 --model {SMALL} --out small",
    "inspect small",
    f"inspect {LARGE}",
    "bench small --seconds 2 --out small.json",
    "report small.json",
    "report MANY",
    "export small",
    f"export {LARGE}",
    "export small --format c",
    "export small --format python --out small_package",
    f"export {LARGE} --format python --target host",
    "export small --format openvino --out small-openvino",
    "export small --format litert",
    "bench small_package small-openvino --seconds 2",
    "pack small --target x86-64-avx2",
    "train small --data 1000 --epochs 1 --out trained",
    "train small --data 10000 --epochs 1",
    "eval trained --data 1000",
    "eval trained --data 10000",
    "predict trained 1000/0/0.jpg",
    "predict trained 10000",
    "predict trained 1000/0/0.jpg --precision int8 --data 1000",
    "predict trained 100.mp4",
    "predict trained 10000.mp4",
    "export trained --format python --target host --out trained_package",
    "eval trained_package --data 1000",
    "search trained --data 1000 --max-loss 1 --epochs 1 --seconds 2",
    "search trained --data 1000 --max-macs 0.6 --epochs 1 --seconds 2",
)
# A child's peak memory starts at its parent's, so commands are started from a small process.
WATCHER = """
import resource, subprocess, sys, time
start = time.perf_counter()
subprocess.run(sys.argv[1:], stdout=subprocess.DEVNULL, check="gost-pe" not in sys.argv)  # that one is to be refused
print(time.perf_counter() - start, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
"""


def watched(arguments: list[str], folder: Path) -> tuple[float, float]:
    """The seconds and the peak megabytes of Python with these arguments."""
    command = [sys.executable, "-c", WATCHER, sys.executable, *arguments]
    seconds, kilobytes = map(float, subprocess.check_output(command, cwd=folder).split())
    return seconds, kilobytes / 1000


def photographs(folder: Path, count: int) -> None:
    random = np.random.default_rng(0)
    for index in range(count):
        (folder / str(index % 4)).mkdir(parents=True, exist_ok=True)
        image = Image.fromarray(random.integers(0, 256, (6, 8, 3), np.uint8)).resize((320, 240))
        image.save(folder / f"{index % 4}/{index}.jpg")


def video(path: Path, count: int) -> None:
    scene = np.asarray(
        Image.fromarray(np.random.default_rng(0).integers(0, 256, (6, 8, 3), np.uint8)).resize((320, 240))
    )
    with av.open(str(path), "w") as container:
        stream = container.add_stream("libx264", 25, {"preset": "ultrafast"}, width=320, height=240)
        for index in range(count):
            container.mux(stream.encode(av.VideoFrame.from_ndarray(np.roll(scene, index, axis=1), "rgb24")))
        container.mux(stream.encode())


def copies(source: Path, count: int) -> list[str]:
    """The same result under many labels. They only load the report, and are thrown away."""
    result, paths = results.read(source), [source.with_name(f"copy{index}.json") for index in range(count)]
    for path in paths:
        results.write(
            path, result.model_copy(update={"machine": result.machine.model_copy(update={"label": path.stem})})
        )
    return list(map(str, paths))


def command_row(command: str, folder: Path) -> dict[str, Cell | str]:
    many = "MANY" in command
    arguments = ["report", *copies(folder / "again/result.json", 200)] if many else command.split()
    seconds, megabytes = watched(["-m", "compress", *arguments], folder)
    title = "report (200 result files)" if many else command
    return {
        "compress": title,
        "seconds": number(seconds),
        "peak (MB)": number(megabytes, 0),
    }


def library_row(name: str, size: int, folder: Path) -> dict[str, Cell | str]:
    row: dict[str, Cell | str] = {"model": f"{name} at {size} px"}

    def clock(title: str, call: Callable[..., Any], *arguments: Any) -> Any:
        start = time.perf_counter()
        value = call(*arguments)
        row[title] = number(time.perf_counter() - start, 2)
        return value

    example = example_for(model := clock("create", compress.create, name, 10, size))
    small = clock("swap", compress.swap, model, "ghost-pe", example)
    clock("count", compress.count, small, example)
    clock("save", compress.save, small, folder / str(size))
    clock("load", compress.load, folder / str(size))
    clock("compile", compress.compile, small, example)
    clock("compile again", compress.compile, small, example)
    batches = [example_for(model, 4)] * 2
    clock("distil", partial(compress.distil, epochs=1), small, model, batches)
    clock("bench", partial(compress.bench, runtimes=["native"], seconds=1), {"before": model, "after": small}, example)
    clock("export", partial(compress.export, format="python", target="host"), small, folder / f"package{size}")
    see = clock("predictor", compress.predictor, folder / str(size))
    clock("a frame", see, np.zeros((480, 640, 3), np.uint8))
    if size == SEARCHED:
        clock("search", partial(compress.search, calibration=batches * 4, max_macs=0.6, epochs=1), model, example)
    return row


def main() -> None:
    out = common.parser(__doc__, "commands").parse_args().out
    with tempfile.TemporaryDirectory() as scratch:
        folder, os.environ["XDG_CACHE_HOME"] = Path(scratch), f"{scratch}/cache"
        for count in (1000, 10000):
            photographs(folder / str(count), count)
        for count in (100, 10000):
            video(folder / f"{count}.mp4", count)
        commands = [command_row(command, folder) for command in COMMANDS]
        compress.create("mobilenet-v1")  # imports are not the calls' own cost
        calls = [
            library_row(*each, folder) for each in (("mobilenet-v1", 48), ("tcpd", 448), ("timm:efficientnet_b1", 260))
        ]
    answer = "One run each, in this order. The data are generated 320×240 JPEGs and videos, named by their count."
    common.publish(
        out, "Commands", answer, Table.of("commands", "Commands", commands), Table.of("library", "Library (s)", calls)
    )


if __name__ == "__main__":
    main()
