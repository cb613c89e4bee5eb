"""Native against the faster of ONNX Runtime and OpenVINO on the three networks: batch 1, one thread, NumPy to NumPy."""

import compress
from benchmarks import common
from compress.measure.latency import Bench
from compress.report.analysis import Analysis, gain
from compress.report.table import Cell, Table, number, ratio
from compress.store import results
from compress.store.results import BASELINE

NETWORKS = ("mobilenet-v2", "mobilenet-v1", "tcpd")
METHODS = (BASELINE, "ghost-pe", "l1")


def only(whole: Analysis, network: str) -> Analysis:
    """One network's part of the measurement, as a result of its own."""
    names = {f"{network} {method}": method for method in METHODS}
    models = [entry.model_copy(update={"name": names[entry.name]}) for entry in whole.models if entry.name in names]
    timings = [
        each.model_copy(update={"model": names[each.model]}) for each in whole.result.timings if each.model in names
    ]
    return Analysis(whole.result.model_copy(update={"models": models, "timings": timings}))


def rows(analysis: Analysis, precision: str) -> list[dict[str, Cell | str]]:
    records: list[dict[str, Cell | str]] = []
    for entry in analysis.models:
        native, other = analysis.lead(entry, precision), analysis.best_other(entry, precision)
        assert native and other
        records.append(
            {"network": entry.source, "model": entry.name, "MACs (M)": number(entry.macs, per=1e6)}
            | {"native (ms)": number(native.ms), "best peer": other.timing.runtime, "peer (ms)": number(other.ms)}
            | {f"{kind} gain": ratio(value) for kind, value in analysis.gains(entry, precision).items()}
            | {"gain on the peer": ratio(gain(analysis.best_other(analysis.baseline, precision), other))}
        )
    return records


def main() -> None:
    parser = common.parser(__doc__, "speed")
    parser.add_argument("--avx2", action="store_true", help="hold native and OpenVINO to AVX2")
    parser.add_argument("--seconds", type=float, default=150)
    arguments = parser.parse_args()
    bench = Bench(precisions=("fp32", "int8"), seconds=arguments.seconds, avx2=arguments.avx2)
    models = {
        f"{name} {method}": common.variant(compress.create(name), method) for name in NETWORKS for method in METHODS
    }
    whole = common.timed(models, bench)
    parts = [only(whole, network) for network in NETWORKS]
    for part in parts:
        results.write(arguments.out / f"{part.baseline.source}.json", part.result)
    tables = [
        Table.of(each, each, [row for part in parts for row in rows(part, each)], keys=2) for each in bench.precisions
    ]
    totals = [part.gains(part.models[1], each)["total"] for part in parts for each in bench.precisions]
    span = sorted(total.value for total in totals if total)
    answer = f"Ghost-PE on native is {span[0]:.2f}× to {span[-1]:.2f}× as fast as the plain network on its best peer."
    common.publish(arguments.out, "Speed" + " when held to AVX2" * arguments.avx2, answer, *tables)


if __name__ == "__main__":
    main()
