"""A whole measurement: fresh worker processes, one after another, until the ratios are precise or time is up."""

import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from compress.engines import Artefact
from compress.errors import UserError

PROCESSES = range(6, 31)  # the fewest and the most
STANDARD_ERROR = 0.003  # of each latency beside the others: a speed-up's 99% interval is then about ±2%
NOISY = 0.05  # the spread between processes, beyond which a machine is called noisy
DEFAULT_SECONDS = 20.0


def _spread(samples: Sequence[Sequence[Sequence[float]]]) -> float:
    """The largest standard deviation between processes of a log latency, less the drift that all share."""
    logs = np.log([[np.median(process) for process in own] for own in samples])
    return float(
        (logs - np.median(logs - logs.mean(axis=1, keepdims=True), axis=0) * (len(logs) > 1)).std(1, ddof=1).max()
    )


def noise_warning(samples: Sequence[Sequence[Sequence[float]]]) -> str | None:
    spread = _spread(samples) if samples and len(samples[0]) > 1 else 0.0
    if spread <= NOISY:
        return None
    return (
        f"This machine is noisy: latencies differ by {spread:.0%} from one process to the next. Close other programs, "
        "use mains power and the 'performance' CPU governor, or raise --seconds."
    )


def check_threads(threads: int) -> None:
    cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    if threads > cores:
        raise UserError(
            f"Cannot time {threads} threads on the {cores} cores that this process may use. Lower --threads."
        )


def _worker(folder: Path, job: dict[str, Any], environment: Mapping[str, str]) -> list[dict[str, Any]]:
    (folder / "job.json").write_text(json.dumps(job))
    paths = os.pathsep.join(filter(None, (str(Path(__file__).absolute().parents[2]), os.environ.get("PYTHONPATH"))))
    done = subprocess.run(
        [sys.executable, "-m", "compress.timing.worker", "job.json", "answer.json"],
        cwd=folder,
        env={**os.environ, **environment, "PYTHONPATH": paths, "OPENBLAS_NUM_THREADS": "1"},
        capture_output=True,
        text=True,
    )
    if done.returncode:
        cause = done.stderr.strip().rpartition("\n")[2] or f"exit status {done.returncode}"
        raise UserError(f"A timing process failed ({cause}). Time fewer models or runtimes to find which.")
    return json.loads((folder / "answer.json").read_text())


def measure(
    artefacts: Sequence[Artefact],
    seconds: float = DEFAULT_SECONDS,
    environment: Mapping[str, str] | None = None,
    watch: Callable[[range], Iterable[int]] = iter,
) -> list[dict[str, Any]]:
    """For each artefact: `samples_ms` from each process, `precision_used` and, on Linux, `peak_bytes`.

    The fewest processes run however long they take. `watch` wraps the loop over them, for a progress bar.
    """
    check_threads(max(artefact.threads for artefact in artefacts))
    samples: list[list[list[float]]] = [[] for _ in artefacts]
    facts: list[dict[str, Any]] = [{} for _ in artefacts]
    deadline = time.monotonic() + seconds
    with tempfile.TemporaryDirectory() as folder:
        for done in watch(range(PROCESSES[-1])):
            if done >= PROCESSES[0] and (time.monotonic() > deadline or _spread(samples) / done**0.5 < STANDARD_ERROR):
                break
            job = {"artefacts": artefacts, "seconds": min(3.0, seconds / PROCESSES[0] / 3), "memory": done == 0}
            for number, answer in enumerate(_worker(Path(folder), job, environment or {})):
                samples[number].append(answer.pop("samples_ms"))
                facts[number] |= answer
    return [own | {"samples_ms": processes} for own, processes in zip(facts, samples, strict=True)]
