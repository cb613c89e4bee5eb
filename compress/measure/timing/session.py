"""A whole measurement: fresh worker processes, one after another, until the ratios are precise or time is up."""

import contextlib
import json
import math
import os
import sys
import tempfile
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np

from compress.errors import UserError
from compress.launcher import Launcher
from compress.runtimes.artefact import Artefact

PROCESSES = range(6, 31)  # the fewest and the most
STANDARD_ERROR = 0.003  # of each latency beside the others: a speed-up's 99% interval is then about ±2%
NOISY = 0.05  # the spread between processes, beyond which a machine is called noisy
DEFAULT_SECONDS = 20.0
WORKER = "compress.measure.timing.worker"
WORKER_IMPORTS = ("numpy.random",)

Samples = Sequence[Sequence[float]]  # an artefact's milliseconds, from each process


class WorkerFailed(UserError):
    pass


def _spread(samples: Sequence[Samples]) -> float:
    """The largest standard deviation between processes of a log latency, less the drift that all artefacts share."""
    log_latency = np.log([[np.median(process) for process in own] for own in samples])  # artefact × process
    deviation = log_latency - log_latency.mean(axis=1, keepdims=True)
    shared_drift = np.median(deviation, axis=0) if len(samples) > 1 else 0.0  # a lone artefact shares nothing
    own_noise = deviation - shared_drift
    return float(own_noise.std(axis=1, ddof=1).max())


def _precise(samples: Sequence[Samples]) -> bool:
    standard_error = _spread(samples) / math.sqrt(len(samples[0]))
    return standard_error < STANDARD_ERROR


def noise_warning(samples: Sequence[Samples]) -> str | None:
    repeated = [own for own in samples if len(own) > 1]
    spread = _spread(repeated) if repeated else 0.0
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


def _worker(launcher: Launcher, job: dict[str, Any]) -> list[dict[str, Any]]:
    with tempfile.TemporaryDirectory() as folder:
        question, answer = Path(folder, "job.json"), Path(folder, "answer.json")
        question.write_text(json.dumps(job))
        status, last_line = launcher.run(question, answer)
        if status:
            raise WorkerFailed(f"A timing process failed ({last_line or f'exit status {status}'}).")
        return json.loads(answer.read_text())


class Workers:
    """Fresh processes, which share the runtimes' imports and nothing of any model."""

    def __init__(self, environment: Mapping[str, str] | None = None) -> None:
        self.environment = environment or {}
        self._launcher = Launcher(WORKER, WORKER_IMPORTS, {**self.environment, "OPENBLAS_NUM_THREADS": "1"})
        self._background = ThreadPoolExecutor(1)
        self._weighed: list[Future[dict[str, int]]] = []

    def run(self, artefacts: Sequence[Artefact], **job: float) -> list[dict[str, Any]]:
        engines = (artefact.engine for artefact in artefacts)
        self._launcher.imports = list(dict.fromkeys([*self._launcher.imports, *engines]))
        if self.environment:  # it may change what a library makes of a model
            artefacts = [artefact._replace(cache=None) for artefact in artefacts]
        return _worker(self._launcher, {"artefacts": artefacts, **job})

    def weigh(self, artefact: Artefact) -> None:
        """Start to measure its memory, which needs no quiet, and so can go on while others are built."""
        self._weighed.append(self._background.submit(self._memory, artefact))

    def _memory(self, artefact: Artefact) -> dict[str, int]:
        with contextlib.suppress(WorkerFailed):  # timing it will fail too, and say why
            return self.run([artefact])[0] if sys.platform == "linux" else {}
        return {}

    def memory(self) -> list[dict[str, int]]:
        """For each artefact that was weighed, its `peak_bytes` where that can be measured."""
        return [each.result() for each in self._weighed]

    def close(self) -> None:
        self._background.shutdown(cancel_futures=True)
        self._launcher.close()


def _failures(artefacts: Sequence[Artefact], environment: Mapping[str, str]) -> dict[int, str]:
    """The artefacts that stop a process even when they have it to themselves, and how."""
    failures = {}
    for number, artefact in enumerate(artefacts):
        try:
            with contextlib.closing(Workers(environment)) as alone:
                alone.run([artefact], seconds=0)
        except WorkerFailed as error:
            failures[number] = str(error)
    return failures


def _measure_all(
    artefacts: Sequence[Artefact], seconds: float, workers: Workers, watch: Callable[[range], Iterable[int]]
) -> list[dict[str, Any]]:
    samples: list[list[list[float]]] = [[] for _ in artefacts]
    facts: list[dict[str, Any]] = [{} for _ in artefacts]
    deadline = time.monotonic() + seconds
    for done in watch(range(PROCESSES[-1])):
        if done >= PROCESSES[0] and (time.monotonic() > deadline or _precise(samples)):
            break
        for number, answer in enumerate(workers.run(artefacts, seconds=min(3.0, seconds / PROCESSES[0] / 3))):
            samples[number].append(answer.pop("samples_ms"))
            facts[number] |= answer
    return [own | {"samples_ms": processes} for own, processes in zip(facts, samples, strict=True)]


def measure(
    artefacts: Sequence[Artefact],
    seconds: float = DEFAULT_SECONDS,
    workers: Workers | None = None,
    watch: Callable[[range], Iterable[int]] = iter,
) -> list[dict[str, Any]]:
    """For each artefact: `samples_ms` from each process, and `precision_used`. It closes `workers`.

    One that fails has no samples, and the reason as `skipped`. The fewest processes run however long they take. `watch`
    wraps the loop over them, for a progress bar.
    """
    check_threads(max(artefact.threads for artefact in artefacts))
    with contextlib.closing(workers or Workers()) as first:
        try:
            return _measure_all(artefacts, seconds, first, watch)
        except WorkerFailed:
            failures = _failures(artefacts, first.environment)
            if len(failures) in (0, len(artefacts)):
                raise
    sound = [artefact for number, artefact in enumerate(artefacts) if number not in failures]
    with contextlib.closing(Workers(first.environment)) as second:
        answers = iter(_measure_all(sound, seconds, second, watch))
    return [
        {"samples_ms": [], "skipped": failures[number]} if number in failures else next(answers)
        for number in range(len(artefacts))
    ]
