"""Wall time and peak memory of each command and library call, on small and large inputs, with a cold cache first."""

import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import av
import numpy as np
from PIL import Image

import compress
from benchmarks import common
from compress.card import example_for
from compress.console import say
from compress.methods import narrow
from compress.report.table import BLANK, Cell, Table, number
from compress.store import results

SMALL, LARGE = "mobilenet-v1 --width 0.25 --size 32 --classes 4", "timm:efficientnet_b1 --size 260"
LIBRARY_MODELS = (("mobilenet-v1", 32, 0.25), ("tcpd-compressed", 448, 1), ("timm:efficientnet_b1", 260, 1))
SEARCHED = 32  # the size of the one model that is searched. benchmarks/search.py times a large one
SWAP, REFUSED = "swap --method ghost-pe", "swap --method gost-pe"
RELEASE_ROUNDS = 2
COMMANDS = (
    "--help",
    REFUSED,
    SWAP,
    f"{SWAP} --out again",
    f"swap --method l1 --model {SMALL} --out small",
    f"swap --method resize+drop --model {LARGE} --dry-run",
    "inspect small",
    f"inspect {LARGE}",
    "bench small --seconds 2 --out small.json",
    "report small.json",
    "report MANY",
    "export small --out small.onnx",
    f"export {LARGE} --out large.onnx",
    "inspect large.onnx",
    "export small --format c --name small",
    "export small --format python --out small_package",
    f"export {LARGE} --format python --target host --out large_package",
    f"export {LARGE} --format c --name large",
    "export small --format openvino --out small-openvino",
    "export small --format litert",
    "export again --format litert",
    "bench small_package small-openvino --seconds 2",
    "bench large_package --seconds 2",
    "pack small --target x86-64-avx2",
    "train small --data 1000 --epochs 1 --out trained",
    "train small --data 10000 --epochs 1",
    "eval trained --data 1000",
    "eval trained --data 10000",
    "predict trained 1000/0/0.jpg",
    "predict trained 10000",
    "predict trained 1000/0/0.jpg --precision int8 --data 1000",
    "predict trained 100.tif",
    "predict trained 100.mp4",
    "predict trained 10000.mp4",
    "export trained --format python --target host --out trained_package",
    "eval trained_package --data 10000",
    "run --model trained --data 1000 --methods ghost-pe --epochs 1 --runtime native --seconds 2",
    "search trained --data 1000 --max-loss 1 --epochs 1 --seconds 2",
)
# A child's peak memory starts at its parent's, so commands are started from a small process.
WATCHER = """
import resource, subprocess, sys, time
start = time.perf_counter()
status = subprocess.call(sys.argv[1:], stdout=subprocess.DEVNULL)
usage = resource.getrusage(resource.RUSAGE_CHILDREN)
print(time.perf_counter() - start, usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1000, status)
"""


class Usage(NamedTuple):
    seconds: float
    cpu_seconds: float
    megabytes: float  # at the peak
    status: float

    def cells(self) -> dict[str, Cell | str]:
        times = {"seconds": number(self.seconds), "CPU seconds": number(self.cpu_seconds)}
        return times | {"peak (MB)": number(self.megabytes, 0)}


def usage_of(arguments: list[str], folder: Path, **environment: str) -> Usage:
    """Of Python with these arguments."""
    command = [sys.executable, "-c", WATCHER, sys.executable, *arguments]
    return Usage(*map(float, subprocess.check_output(command, cwd=folder, env=os.environ | environment).split()))


def watched(arguments: list[str], folder: Path, **environment: str) -> Usage:
    """Of a run that must succeed."""
    if (usage := usage_of(arguments, folder, **environment)).status:
        raise RuntimeError(f"python {' '.join(arguments)} failed")
    return usage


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
    """One that fails says so in its row, and costs the others nothing."""
    say(f"compress {command}")
    many = "MANY" in command
    arguments = ["report", *copies(folder / "again/result.json", 200)] if many else command.split()
    usage = usage_of(["-m", "compress", *arguments], folder)
    title = "report (200 result files)" if many else command
    return {"compress": title + " FAILED" * (bool(usage.status) != (command == REFUSED))} | usage.cells()


def beside_release(release: Path, folder: Path) -> Table:
    """The two take turns. This one's cache is warm already."""
    sources = {"the earlier release": release.resolve(), "this one": Path(compress.__file__).parents[1]}

    def swap(source: Path) -> Usage:
        return watched(["-m", "compress", *SWAP.split()], folder, PYTHONPATH=str(source))

    swap(release.resolve())
    rounds = [[swap(source) for source in sources.values()] for _ in range(RELEASE_ROUNDS)]
    means = [Usage(*mean) for mean in np.mean(rounds, axis=0).tolist()]
    rows = [
        {"source": name} | own.cells() | {"share of the time": number(own.seconds / means[0].seconds, 2)}
        for name, own in zip(sources, means, strict=True)
    ]
    return Table.of("release", f"A warm {SWAP}, the mean of {RELEASE_ROUNDS} runs", rows)


def library_row(name: str, size: int, width: float, folder: Path) -> dict[str, Cell | str]:
    row: dict[str, Cell | str] = {"model": f"{name} at {size} px" + f", width {width}" * (width != 1)}

    def clock(title: str, call: Callable[..., Any], *arguments: Any) -> Any:
        start = time.perf_counter()
        value = call(*arguments)
        row[title] = number(time.perf_counter() - start, 2)
        return value

    example = example_for(model := clock("create", compress.create, name, 10, size))
    model = model if width == 1 else narrow(model, example, width)
    small = clock("swap", compress.swap, model, "ghost-pe", example)
    clock("count", compress.count, small, example)
    clock("save", compress.save, small, folder / str(size))
    clock("load", compress.load, folder / str(size))
    clock("compile", compress.compile, small, example)
    run = clock("compile again", compress.compile, small, example)
    row["decode"] = row["search"] = BLANK
    if name.startswith("tcpd"):
        clock("decode", compress.decode, run(example))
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
    parser = common.parser(__doc__, "commands")
    parser.add_argument("--release", type=Path, help="a checkout of an earlier release, to time a warm swap beside")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        folder, os.environ["XDG_CACHE_HOME"] = Path(scratch), f"{scratch}/cache"
        for count in (1000, 10000):
            photographs(folder / str(count), count)
        for count in (100, 10000):
            video(folder / f"{count}.mp4", count)
        pages = [Image.open(path) for path in sorted(folder.glob("1000/0/*"))[:100]]
        pages[0].save(folder / "100.tif", save_all=True, append_images=pages[1:])
        tables = [Table.of("commands", "Commands", [command_row(command, folder) for command in COMMANDS])]
        if arguments.release:
            tables.append(beside_release(arguments.release, folder))
        compress.create("mobilenet-v1")  # imports are not the calls' own cost
        tables.append(Table.of("library", "Library (s)", [library_row(*each, folder) for each in LIBRARY_MODELS]))
    answer = "One run each, in this order. The data are generated 320×240 images and videos, named by their count."
    common.publish(arguments.out, "Commands", answer, *tables)


if __name__ == "__main__":
    main()
