import tempfile
from pathlib import Path
from typing import Annotated, Any

from typer import Option

from compress.commands import options as o
from compress.commands.groups import ModelOptions, TimingOptions
from compress.commands.output import emit


def inspect(
    model: o.Model,
    profile: Annotated[bool, Option("--profile", help="Add the time of each native kernel.")] = False,
    precision: o.Precision = "fp32",
    data: o.MaybeData = None,
    *,
    network: ModelOptions,
    json: o.Json = False,
) -> None:
    """Count each layer, and show which can be swapped."""
    from compress import runtimes
    from compress.card import example_for
    from compress.graph.counts import fvcore_macs, thop_macs
    from compress.report import tables
    from compress.report.table import Table
    from compress.workflows.survey import headline, layers, totals

    corpus = o.open_corpus(data)
    opened = network.open(model, corpus)
    facts: dict[str, Any] = totals(opened) | {
        "layers": layers(opened),
        "thop_macs": thop_macs(opened, example_for(opened)),
        "fvcore_macs": fvcore_macs(opened, example_for(opened)),
    }
    conventions = ", ".join(f"{name} {value:,}" for name, value in facts["conventions"].items())
    fvcore = "" if facts["fvcore_macs"] is None else f", and fvcore {facts['fvcore_macs']:,}"
    parts: list[str | Table] = [
        tables.layers(facts["layers"]),
        headline(facts),
        f"thop counts {facts['thop_macs']:,} MACs{fvcore}. As the papers count: {conventions}.",
    ]
    if facts["uncounted"]:
        parts.append(f"Not counted, for want of a rule: {', '.join(facts['uncounted'])}.")
    if profile:
        runtimes.require_native()
        from compress.runtimes.native import profile as profiler

        with tempfile.TemporaryDirectory() as folder:
            job = TimingOptions().bench(None, [precision], data).job(opened, Path(folder), corpus)
            kernels, peak = profiler.profile(job, precision), profiler.peak_macs_per_ms(job, precision)
        facts |= {"profile": [kernel.model_dump() for kernel in kernels], "peak_gmacs": peak / 1e6}
        parts.append(tables.profile(kernels, peak))
    emit(json, facts, *parts)
