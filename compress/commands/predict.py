import contextlib
import itertools
import json as json_text
import sys
import tempfile
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated, Any, TextIO

from typer import Argument, Option

from compress.commands import options as o
from compress.commands.groups import ModelOptions
from compress.commands.output import emit

SHOWN_FRAMES = 20


def _write_list(lines: Iterable[str], file: TextIO, separator: str) -> None:
    """Lines of JSON as one list, without holding them all."""
    file.write("[")
    file.writelines(separator * bool(number) + line.rstrip() for number, line in enumerate(lines))
    file.write("]")


def _row(entry: dict[str, Any]) -> dict[str, Any]:
    """What a table can show of an entry."""
    place = entry["image"] + (f", frame {entry['frame']}" if "frame" in entry else "")
    return entry | {"image": place} | ({"label": ", ".join(entry["outputs"])} if "outputs" in entry else {})


def _show(lines: TextIO, facts: dict[str, Any], has_streams: bool, as_json: bool) -> None:
    from compress.report.tables import predictions as table

    if as_json:
        sys.stdout.write(json_text.dumps(facts, default=str).removesuffix("}") + ', "predictions": ')
        _write_list(lines, sys.stdout, ", ")
        print("}")
        return
    rows = [_row(json_text.loads(line)) for line in itertools.islice(lines, SHOWN_FRAMES if has_streams else None)]
    closing = [f"These are the first {len(rows)} of {facts['images']:,}."] if len(rows) < facts["images"] else []
    emit(False, {}, table(rows), *closing, *[f"Saved to {facts['out']}"] * bool(facts["out"]))


def predict(
    model: o.Model,
    images: Annotated[list[Path], Argument(help="Images, videos and multi-page TIFFs, or folders of them.")],
    threshold: Annotated[float | None, Option(min=0, max=1, help="The least score of a box. By default 0.3.")] = None,
    runtime: Annotated[
        str | None, Option(help="By default torch for a few images, since it starts soonest, and otherwise native.")
    ] = None,
    precision: Annotated[
        str | None, Option(help="fp32, or int8 calibrated on --data. By default what the folder remembers, or fp32.")
    ] = None,
    data: o.MaybeData = None,
    out: Annotated[
        Path | None,
        Option(help="A folder for the JSON and the drawings. For all but labels of images, by default under runs/."),
    ] = None,
    *,
    network: ModelOptions,
    json: o.Json = False,
) -> None:
    """Label images and videos, or find and draw boxes."""
    from compress.card import card_of
    from compress.files import staged
    from compress.workflows import predictions

    inputs, corpus = predictions.find_inputs(images), network.corpus(model, data) if data else None
    has_streams, opened = any(is_stream for _, is_stream in inputs), network.open(model, corpus, exports=True)
    card = card_of(opened)
    if out or has_streams or card.task != "classify":
        out = o.free_path(out, "predictions")
    calibration = [corpus.quantisation_images(opened)] if corpus and (precision or card.precision) == "int8" else None
    precision, batches = predictions.remembered(opened, model, precision, calibration)
    if runtime is None and precision == "fp32" and predictions.is_quickest_in_torch(opened, inputs):
        runtime = "torch"
    settings = o.given(runtime=runtime, precision=precision, calibration=batches, threshold=threshold)
    see = predictions.predictor(opened, **settings)

    with tempfile.TemporaryFile("w+", encoding="utf-8") as lines:
        with staged(out) if out else contextlib.nullcontext() as scratch:
            if scratch:
                scratch.mkdir()
            count, stops = predictions.predict(see, inputs, lines, scratch)
            if scratch:
                lines.seek(0)
                with (scratch / f"predictions.{'jsonl' if has_streams else 'json'}").open("w") as file:
                    file.writelines(lines) if has_streams else _write_list(lines, file, ",\n")
        lines.seek(0)
        _show(lines, {"images": count, "precision": precision, "stopped": stops, "out": out}, has_streams, json)
