"""How quickly TCPD's default recipe learns a crowded set, beside an earlier release's default schedule.

Each run is a whole `compress train` in a new process, and the releases take turns.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import fmean

import compress
from benchmarks import common, crowds
from compress.report.table import Cell, Table, number


def train(source: Path, options: list[str]) -> tuple[float, dict]:
    """The seconds that it took, and what it printed."""
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-m", "compress", "train", "tcpd", *options, "--json"]
        start = time.perf_counter()
        printed = subprocess.check_output(command, cwd=folder, env=os.environ | {"PYTHONPATH": str(source.resolve())})
        return time.perf_counter() - start, json.loads(printed)


def record(name: str, runs: list[tuple[float, dict]]) -> dict[str, Cell | str]:
    seconds, facts = zip(*runs, strict=True)
    return {
        "recipe": name,
        "epochs": number(len(facts[0]["history"]), 0),
        "seconds": number(fmean(seconds)),
        "mAP50": number(fmean(each["map50"] for each in facts), 1),
        **{label: number(fmean(each["ap50"][label] for each in facts), 1) for label in facts[0]["ap50"]},
    }


def main() -> None:
    parser = common.parser(__doc__, "detection")
    parser.add_argument("--earlier", type=Path, required=True, help="another release's source")
    parser.add_argument("--data", type=Path, help="by default, generated street scenes at 512×640")
    parser.add_argument("--epochs", required=True, help="for this release")
    parser.add_argument("--earlier-epochs", help="by default its recipe's")
    parser.add_argument("--seeds", type=int, default=1)
    arguments = parser.parse_args()
    entrants = {
        "earlier": (arguments.earlier, ["--epochs", arguments.earlier_epochs] if arguments.earlier_epochs else []),
        "this": (Path(compress.__file__).parents[1], ["--epochs", arguments.epochs]),
    }
    runs: dict[str, list[tuple[float, dict]]] = {name: [] for name in entrants}
    with tempfile.TemporaryDirectory() as folder:
        data = ["--data", str(arguments.data.resolve() if arguments.data else crowds.write(Path(folder, "crowds")))]
        size = [] if arguments.data else ["--size", f"{crowds.HEIGHT}x{crowds.WIDTH}"]
        for seed in range(arguments.seeds):
            for name, (source, epochs) in entrants.items():
                runs[name].append(train(source, [*data, *size, *epochs, "--seed", str(seed)]))
    facts = runs["this"][0][1]
    seeds = f"{arguments.seeds} seed{'s' * (arguments.seeds > 1)}"
    answer = (
        f"From random weights, scored on the {facts['images']} {facts['split']} images of {facts['data']}, {seeds}."
    )
    table = Table.of("detection", "Score and time", [record(name, own) for name, own in runs.items()])
    common.publish(arguments.out, "Learning a crowded set", answer, table)


if __name__ == "__main__":
    main()
