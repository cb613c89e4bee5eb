"""Native against the fastest of LiteRT, ONNX Runtime and OpenVINO, and against its floor at this CPU's peak."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
from torch import nn

import compress
from benchmarks import common
from compress.card import update_card
from compress.measure.latency import TimingConfig
from compress.report.analysis import Analysis, gain
from compress.report.table import Cell, Table, number, ratio
from compress.runtimes.base import Job
from compress.runtimes.native.profile import peak_macs_per_ms
from compress.store import results
from compress.store.results import BASELINE

SWAPPED = (BASELINE, "ghost-pe", "l1")
NETWORKS = {  # the side of the input, and the methods
    "mobilenet-v2": (224, SWAPPED),
    "mobilenet-v1": (224, SWAPPED),
    "tcpd": (384, SWAPPED),
    "timm:resnet18": (224, (BASELINE,)),
    "unet": (256, (BASELINE,)),
    "yolo": (320, (BASELINE,)),
}
EXTRAS = ("onnx", "cold")
COLD_COMPILE = """
import sys, time, torch, compress
model, images = compress.create("mobilenet-v2"), torch.randn(4, 3, 224, 224)
start = time.perf_counter()
compress.compile(model, images[:1], "native", sys.argv[1], calibration=[images])
print(time.perf_counter() - start)
"""
Record = dict[str, Cell | str]


def peaks(bench: TimingConfig) -> dict[str, float]:
    """MACs a millisecond on one thread, at each precision."""
    with tempfile.TemporaryDirectory() as folder:
        job = Job(nn.Identity(), torch.zeros(1, 1, 1, 1), Path(folder), target="x86-64-avx2" if bench.avx2 else "host")
        return {precision: peak_macs_per_ms(job, precision) for precision in bench.precisions}


def rows(name: str, analysis: Analysis, precision: str, peak: float) -> list[Record]:
    """`peak` is in MACs of one image for each millisecond that a batch takes."""
    records = []
    for entry in analysis.models:
        record: Record = {"network": name, "model": entry.name, "MACs (M)": number(entry.macs, per=1e6)}
        record["floor (ms)"] = number(entry.macs / peak)
        record |= common.side_by_side(analysis, entry, precision)
        if entry is not analysis.baseline:
            gains = analysis.gains(entry, precision)
            record |= {f"{kind} gain": ratio(gains[kind]) for kind in ("method", "total")}
        records.append(record)
    return records


def from_onnx(bench: TimingConfig) -> Table:
    model = common.variant(common.network("mobilenet-v2", (224, 224)), BASELINE)
    with tempfile.TemporaryDirectory() as folder:
        compress.export(model, path := Path(folder, "model.onnx"))
        opened = compress.create(path)
        update_card(opened, trained="none")  # so that int8 leaves no layer in float in either
        analysis = common.timed({"module": model, "file": opened}, bench.model_copy(update={"runtimes": ("native",)}))
    records: list[Record] = []
    for precision in bench.precisions:
        module, file = (analysis.timed[name, "native", precision] for name in ("module", "file"))
        records.append(
            {"precision": precision, "module (ms)": number(module.ms), "ONNX file (ms)": number(file.ms)}
            | {"the file's speed": ratio(gain(module, file))}
        )
    return Table.of("onnx", "MobileNetV2 on native, from its module and from its ONNX file", records)


def cold_compiles(sources: dict[str, Path]) -> Table:
    """Each in a new process with an empty cache, which XDG_CACHE_HOME gives on Linux."""

    def seconds(source: Path, precision: str) -> float:
        with tempfile.TemporaryDirectory() as cache:
            environment = os.environ | {"XDG_CACHE_HOME": cache, "PYTHONPATH": str(source.resolve())}
            command = [sys.executable, "-c", COLD_COMPILE, precision]
            return float(subprocess.check_output(command, cwd=cache, env=environment))

    records: list[Record] = [
        {"source": name} | {f"{each} (s)": number(seconds(source, each)) for each in common.PRECISIONS}
        for name, source in sources.items()
    ]
    return Table.of("cold", "Compiling MobileNetV2 for native with an empty cache, once", records)


def main() -> None:
    parser = common.parser(__doc__, "speed")
    parser.add_argument("--networks", nargs="+", choices=NETWORKS, default=NETWORKS)
    parser.add_argument("--methods", nargs="*", choices=SWAPPED[1:], default=SWAPPED[1:])
    parser.add_argument("--extras", nargs="*", choices=EXTRAS, default=EXTRAS, help="the ONNX file; the cold compile")
    parser.add_argument("--earlier", type=Path, help="another release's source, to time its cold compile too")
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--batch", type=int, default=1)
    parser.add_argument("--avx2", action="store_true", help="hold native and OpenVINO to AVX2; the others cannot be")
    parser.add_argument("--seconds", type=float, default=15, help="for timing each network")
    arguments = parser.parse_args()
    torch.set_num_threads(1)  # so that the weights, and with them the cached conversions, are the same on each run
    settings = {key: getattr(arguments, key) for key in ("threads", "batch", "avx2", "seconds")}
    bench = TimingConfig(precisions=common.PRECISIONS, **settings)

    parts = {}
    for name in arguments.networks:
        side, methods = NETWORKS[name]
        chosen = [method for method in methods if method in (BASELINE, *arguments.methods)]
        models = {method: common.variant(common.network(name, (side, side)), method) for method in chosen}
        parts[name] = common.timed(models, bench)
        results.write(arguments.out / f"{name.rpartition(':')[2]}.json", parts[name].result)

    tables, spans = [], []
    for precision, peak in peaks(bench).items():
        rate = peak * bench.threads / bench.batch
        records = [row for name, part in parts.items() for row in rows(name, part, precision, rate)]
        floor = (
            f"The floor is the direct MACs at the measured peak of {peak / 1e6:.0f} GMAC/s a thread. Native's 3×3 "
            "layers may use Winograd's algorithm, and its 1×1 layers may skip zeros, and so beat it."
        )
        skipped = dict.fromkeys(note for part in parts.values() for note in common.left_out(part, precision))
        tables.append(Table.of(precision, precision, records, [floor, *skipped], keys=2))
        leads = sorted(lead.value for row in records if isinstance(lead := row["lead"], Cell) and lead.value)
        spans.append(f"{leads[0]:.2f}× to {leads[-1]:.2f}× in {precision}")
    if "onnx" in arguments.extras:
        tables.append(from_onnx(bench))
    if "cold" in arguments.extras:
        earlier = {"earlier": arguments.earlier} if arguments.earlier else {}
        tables.append(cold_compiles({"this": Path(compress.__file__).parents[1]} | earlier))
    answer = f"Against the fastest of {common.peers(*parts.values())}, native leads by {' and '.join(spans)}."
    title = f"Speed at batch {bench.batch} on {bench.threads} thread{'s' * (bench.threads > 1)}"
    common.publish(arguments.out, title + ", held to AVX2" * bench.avx2, answer, *tables)


if __name__ == "__main__":
    main()
