from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from compress.commands import options as o
from compress.commands.groups import ModelOptions
from compress.commands.output import emit


def predict(
    model: o.Model,
    images: Annotated[list[Path], Argument(help="Image files, or folders of them.")],
    threshold: Annotated[float | None, Option(min=0, max=1, help="The least score of a box. By default 0.3.")] = None,
    runtime: Annotated[str, Option(help="torch, which starts soonest, or native, onnxruntime or openvino.")] = "torch",
    out: Annotated[
        Path | None, Option(help="A folder for the JSON and the drawings. For detectors, by default under runs/.")
    ] = None,
    *,
    network: ModelOptions,
    json: o.Json = False,
) -> None:
    """Label images, or find and draw boxes."""
    from compress.card import card_of, preprocess_of
    from compress.report.tables import predictions as table
    from compress.workflows import predictions

    opened = network.open(model)
    if out or card_of(opened).task == "detect":
        out = o.free_path(out, "predictions")
    found = predictions.predict(opened, images, runtime, **o.given(threshold=threshold))
    if out:
        predictions.write(found, preprocess_of(opened), out)
    emit(json, {"images": len(found), "predictions": found, "out": out}, table(found), *[f"Saved to {out}"] * bool(out))
