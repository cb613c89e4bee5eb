from typing import Annotated

from typer import Option

from compress.commands import options as o
from compress.commands.export import TARGETS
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
    classes: o.Classes = None,
    size: o.Size = None,
    pretrained: o.Pretrained = None,
    weights: o.Weights = None,
    form: o.Form = None,
    trust_code: o.TrustCode = False,
    json: o.Json = False,
) -> None:
    """Make one file that times models on another machine."""
    out = o.free_path(out, "bench.pyz")

    from compress.deploy.pack import write_pack

    bench = o.bench_for(runtime, precision, data is not None, batch=batch).model_copy(update=o.given(threads=threads))
    corpus = o.open_corpus(data)
    opened = o.open_models(
        models, corpus, trust_code, classes=classes, size=size, pretrained=pretrained, weights=weights, form=form
    )
    write_pack(opened, bench, corpus, o.split(target) or (), out)
    there = f"On the other machine: pip install onnxruntime && python {out.name} --out there.json"
    emit(json, {"out": out, "models": list(opened), "bytes": out.stat().st_size}, f"Saved to {out}", there)
