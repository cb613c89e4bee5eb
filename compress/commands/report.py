from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from compress.commands import options as o
from compress.commands.output import emit


def report(
    paths: Annotated[list[Path], Argument(help="Run folders and result files, from any number of CPUs.")],
    max_loss: Annotated[float, Option(min=0, help="The points of accuracy that the fastest variant may lose.")] = 1.0,
    out: o.Out = None,
    json: o.Json = False,
) -> None:
    """Write tables and plots from results."""
    out = o.free_path(out, "report")

    from compress.files import staged
    from compress.report import document

    sections = document.compose(paths, max_loss)
    with staged(out) as scratch:
        document.write(sections, scratch)
    parts = (part for section in sections for part in section.digest)
    emit(json, document.as_json(sections) | {"out": out}, *parts, f"The report is in {out / 'report.html'}")
