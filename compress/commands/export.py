from typing import Annotated

from typer import Option

from compress.commands import options as o
from compress.commands.groups import ModelOptions, TimingOptions
from compress.commands.output import emit

TARGETS = "x86-64-avx2, x86-64-avx512, x86-64-avx512-vnni, arm64 or arm64-dotprod"


def export(
    model: o.Model,
    format: Annotated[str, Option(help="onnx, openvino, or c for a static library with its header.")] = "onnx",
    out: o.Out = None,
    precision: o.Precision = "fp32",
    data: o.MaybeData = None,
    target: Annotated[str, Option(help=f"For c: host, {TARGETS}.")] = "host",
    threads: Annotated[int, Option(min=1, help="For c: the threads that each call uses.")] = 1,
    *,
    network: ModelOptions,
    json: o.Json = False,
) -> None:
    """Write a model for ONNX, OpenVINO or C."""
    from compress.card import card_of
    from compress.deploy.export import export as write
    from compress.workflows.spec import folder_name
    from compress.workflows.survey import totals

    bench, corpus = TimingOptions().bench(None, [precision], data), o.open_corpus(data)
    opened = network.open(model, corpus)
    out = o.free_path(out, folder_name(card_of(opened).title) + (".onnx" if format == "onnx" else f"-{format}"))
    images = [corpus.quantisation_images(opened)] if corpus and "int8" in bench.precisions else None
    agreement = write(
        opened, out, format=format, precision=precision, calibration=images, target=target, threads=threads
    )
    facts = {"format": format, "precision": precision, "agreement": agreement._asdict() if agreement else None}
    emit(json, totals(opened) | facts | {"out": out}, f"Saved to {out}")
