"""The command line: parse, call, print. Each command imports what it needs when it runs, so that help is instant."""

import atexit
import gc
import io
import os
import sys
import warnings
from collections.abc import Callable

import typer

from compress.commands import bench, evaluate, export, inspect, pack, predict, report, run, search, swap, train
from compress.commands.choices import checked_first
from compress.commands.groups import spelt_out
from compress.errors import UserError, ran_out_of_memory

app = typer.Typer(
    help="Make small CNNs cheaper, and measure that they are faster.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
)
COMMANDS: dict[str, Callable[..., None]] = {
    "run": run.run,
    "swap": swap.swap,
    "train": train.train,
    "eval": evaluate.evaluate,
    "inspect": inspect.inspect,
    "bench": bench.bench,
    "report": report.report,
    "search": search.search,
    "export": export.export,
    "pack": pack.pack,
    "predict": predict.predict,
}
for name, command in COMMANDS.items():
    app.command(name)(checked_first(spelt_out(command)))


def _message(error: Exception) -> str | None:
    """For a failure that the user can put right."""
    if ran_out_of_memory(error):
        return "out of memory. Use a smaller --size or --batch-size."
    if isinstance(error, OSError):
        where = f" ({error.filename})" if error.filename else ""
        return f"{error.strerror or error}{where}. Check the path, its permissions and the free space."
    return str(error) if isinstance(error, UserError) else None


def main(arguments: list[str] | None = None) -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):  # a notebook's is not
        sys.stdout.reconfigure(errors="replace")
    if not sys.warnoptions:  # libraries' warnings are for programmers, who can ask for them with -W
        warnings.simplefilter("ignore")
    # PyTorch's imports alone make half a million objects that never die, and each full collection walks them all.
    gc.set_threshold(50_000, 2, 2)
    atexit.register(gc.freeze)
    os.environ.setdefault("HF_HUB_VERBOSITY", "error")
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    try:
        app(arguments, prog_name="compress")
    except Exception as error:
        if (message := _message(error)) is None:
            raise
        from compress.console import printable_lines

        sys.exit(f"Error: {printable_lines(message)}")
