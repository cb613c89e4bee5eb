import re
from typing import Annotated

from typer import Option

from compress.commands import options as o
from compress.commands.choices import LINUX_TARGETS
from compress.commands.groups import ModelOptions
from compress.commands.output import emit

TARGETS = ", ".join(LINUX_TARGETS)


def export(
    model: o.Model,
    format: Annotated[
        str, Option(help="onnx, openvino, litert, c for a library with its header, or python for a package.")
    ] = "onnx",
    out: o.Out = None,
    precision: Annotated[
        str | None, Option(help="fp32, or int8 calibrated on --data. By default what the folder remembers, or fp32.")
    ] = None,
    data: o.MaybeData = None,
    target: Annotated[
        list[str] | None,
        Option(
            help=f"host, {TARGETS}, android-arm64 or android-arm64-dotprod. For c: one, by default host. "
            "For python: repeatable, by default all of this CPU's architecture."
        ),
    ] = None,
    threads: Annotated[int, Option(min=1, help="For c and python: the threads that each call uses.")] = 1,
    name: Annotated[str, Option(help="For c: gives NAME.h, libNAME.a and NAME_run().")] = "model",
    decode: Annotated[
        bool, Option("--decode", help="For onnx, openvino and litert: a detector also returns its boxes.")
    ] = False,
    *,
    network: ModelOptions,
    json: o.Json = False,
) -> None:
    """Write a model for ONNX, OpenVINO, LiteRT, C or Python."""
    from compress.card import card_of
    from compress.deploy.export import FORMATS
    from compress.deploy.export import export as write
    from compress.workflows.predictions import remembered
    from compress.workflows.spec import folder_name
    from compress.workflows.survey import totals

    corpus = network.corpus(model, data) if data else None
    opened = network.open(model, corpus)
    card = card_of(opened)
    default = folder_name(card.title) + (FORMATS[format].suffix or f"-{format}")
    out = o.free_path(out, re.sub(r"\W|^(?=\d)", "_", default) if format == "python" else default)
    calibration = [corpus.quantisation_images(opened)] if corpus and (precision or card.precision) == "int8" else None
    precision, images = remembered(opened, model, precision, calibration)
    settings = o.given(target=o.split(target), threads=threads, name=name, decode=decode)
    agreement = write(opened, out, format=format, precision=precision, calibration=images, **settings)
    facts = {"format": format, "precision": precision, "agreement": agreement._asdict() if agreement else None}
    emit(json, totals(opened) | facts | {"out": out}, f"Saved to {out}")
