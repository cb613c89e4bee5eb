from typing import Annotated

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
    from compress.report import tables
    from compress.report.table import Table
    from compress.workflows.survey import headline, kernel_profile, survey

    corpus = network.corpus(model, data) if data else None
    opened = network.open(model, corpus)
    facts = survey(opened)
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
        kernels, peak = kernel_profile(opened, TimingOptions().bench(None, [precision], data), corpus)
        facts |= {"profile": [kernel.model_dump() for kernel in kernels], "peak_gmacs": peak / 1e6}
        parts.append(tables.profile(kernels, peak))
    emit(json, facts, *parts)
