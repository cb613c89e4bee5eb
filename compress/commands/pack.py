from typing import Annotated

from typer import Option

from compress.commands import options as o
from compress.commands.export import TARGETS
from compress.commands.groups import ModelOptions, TimingOptions
from compress.commands.output import emit


def pack(
    models: o.Models,
    out: o.Out = None,
    runtime: o.Runtimes = None,
    precision: o.Precisions = None,
    target: Annotated[list[str] | None, Option(help=f"For native: {TARGETS}. Repeatable. By default all.")] = None,
    threads: o.Threads = None,
    batch: o.Batch = None,
    data: o.MaybeData = None,
    *,
    network: ModelOptions,
    json: o.Json = False,
) -> None:
    """Make one file that times models on another machine."""
    out = o.free_path(out, "bench.pyz")

    from compress.deploy.pack import write_pack
    from compress.runtimes import RUNTIMES

    bench = TimingOptions().bench(runtime, precision, data, batch=batch)
    bench = bench.model_copy(update=o.given(threads=threads))  # the other machine may have more cores than this one
    corpus = network.corpus(models[0], data) if data else None
    opened = network.open_all(models, corpus)
    write_pack(opened, bench, corpus, o.split(target) or (), out)
    libraries = dict.fromkeys(RUNTIMES[name].library for name, _ in bench.pairs() if name != "native") or ["numpy"]
    there = f"On the other machine: pip install {' '.join(libraries)} && python {out.name} --out there.json"
    emit(json, {"out": out, "models": list(opened), "bytes": out.stat().st_size}, f"Saved to {out}", there)
