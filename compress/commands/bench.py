from pathlib import Path
from typing import Annotated

from typer import Option

from compress.commands import options as o
from compress.commands.groups import ModelOptions, TimingOptions
from compress.commands.output import emit


def bench(
    models: o.Models,
    runtime: o.Runtimes = None,
    precision: o.Precisions = None,
    batch: o.Batch = None,
    avx2: Annotated[bool, Option("--avx2", help="Hold native and OpenVINO to AVX2.")] = False,
    data: o.MaybeData = None,
    out: Annotated[Path | None, Option(metavar="FILE.json", help="The result file. By default under runs/.")] = None,
    *,
    network: ModelOptions,
    timing: TimingOptions,
    json: o.Json = False,
) -> None:
    """Time models side by side on this CPU.

    With --data, it also scores the very artefacts that it times.
    """
    out = o.free_path(out, "bench.json")

    from compress.report import summary, tables
    from compress.report.as_json import as_json
    from compress.report.machines import Group
    from compress.store import results
    from compress.workflows.bench import measure

    settings = timing.bench(runtime, precision, data, batch=batch, avx2=avx2)
    corpus = network.corpus(models[0], data) if data else None
    group = Group.of(measure(network.open_all(models, corpus, exports=True), settings, corpus))
    analysis = group.main
    results.write(out, analysis.result)
    parts = tables.latency({"": analysis}), summary.table(group)
    emit(json, as_json(analysis) | {"out": out}, tables.conditions(analysis), *parts, f"Saved to {out}")
