"""How often a measurement errs: a model against itself, and against 10% more of the same work."""

import contextlib
import subprocess
import sys
import tempfile
from collections import Counter
from pathlib import Path

import compress
from benchmarks import common
from compress import runtimes
from compress.card import example_for
from compress.measure.statistics import speedup
from compress.measure.timing import session
from compress.report.table import Cell, Table, number
from compress.runtimes.base import Job

VERDICTS = ("faster", "slower", "no difference", "inconclusive")


def main() -> None:
    parser = common.parser(__doc__, "trust")
    parser.add_argument("--runs", type=int, default=20)
    parser.add_argument("--seconds", type=float, default=5)
    arguments = parser.parse_args()
    model, records = common.variant(compress.create("mobilenet-v2", 10, 80), "ghost-pe"), list[dict[str, Cell | str]]()
    with tempfile.TemporaryDirectory() as folder:
        ten = runtimes.build(Job(model, example_for(model, 10), Path(folder)), "native", "fp32")
        eleven = ten._replace(shape=(11, *ten.shape[1:]))  # native runs a batch image by image
        for condition in ("quiet", "another core busy"):
            with contextlib.ExitStack() as stack:
                if condition != "quiet":
                    spinner = stack.enter_context(
                        subprocess.Popen([sys.executable, "-c", "while True: sorted(range(10**6))"])
                    )
                    stack.callback(spinner.kill)
                runs = [session.measure([ten, ten, eleven], arguments.seconds) for _ in range(arguments.runs)]
            for place, name in ((1, "itself"), (2, "10% more work")):
                counts = Counter(speedup(run[0]["samples_ms"], run[place]["samples_ms"]).verdict for run in runs)
                records.append(
                    {"machine": condition, "against": name} | {each: number(counts[each], 0) for each in VERDICTS}
                )
    answer = f"Verdicts in {arguments.runs} measurements of {arguments.seconds:g} s each."
    common.publish(arguments.out, "Trust", answer, Table.of("trust", "Verdicts", records, keys=2))


if __name__ == "__main__":
    main()
