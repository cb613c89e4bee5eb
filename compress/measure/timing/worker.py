"""One fresh, pinned process of a measurement: `python -m compress.measure.timing.worker JOB.json ANSWER.json`."""

import ctypes
import gc
import json
import os
import random
import re
import sys
from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np

from compress.measure.timing.loop import interleave
from compress.runtimes.artefact import Artefact


def _pin(threads: int) -> None:
    """To the fastest kind of core, and first to the one that the system found idle enough to start this process on."""

    def preference(core: int) -> tuple[int, bool]:
        capacity = Path(f"/sys/devices/system/cpu/cpu{core}/cpu_capacity")
        return int(capacity.read_text()) if capacity.exists() else 0, core == current

    current = ctypes.CDLL(None).sched_getcpu()
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0), key=preference)[-threads:])


def _images(artefact: Artefact) -> np.ndarray:
    return np.random.default_rng(0).standard_normal(artefact.shape, np.float32)


def _peak_bytes(artefact: Artefact) -> int:
    """What loading and running the model adds to a process that has only imported the runtime."""

    def high_water() -> int:
        return 1024 * int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0])

    import_module(artefact.engine)
    before = high_water()
    artefact._replace(cache=None).load().timed_call(_images(artefact))()
    return high_water() - before


def work(artefacts: list[Artefact], seconds: float) -> list[dict[str, Any]]:
    answers: list[dict[str, Any]] = [{} for _ in artefacts]
    if sys.platform == "linux":
        _pin(max(artefact.threads for artefact in artefacts))
    # Where a model lands in memory sways its speed a little, so that too differs from process to process.
    engines = {number: artefacts[number].load() for number in random.sample(range(len(artefacts)), len(artefacts))}
    calls = [engines[number].timed_call(_images(artefact)) for number, artefact in enumerate(artefacts)]
    gc.disable()
    for number, samples in enumerate(interleave(calls, seconds)):
        answers[number] |= {"samples_ms": samples, "precision_used": engines[number].precision}
    return answers


if __name__ == "__main__":
    job = json.loads(Path(sys.argv[1]).read_text())
    given = [Artefact(*fields) for fields in job["artefacts"]]
    answer = work(given, job["seconds"]) if "seconds" in job else [{"peak_bytes": _peak_bytes(*given)}]
    Path(sys.argv[2]).write_text(json.dumps(answer))
