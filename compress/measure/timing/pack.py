"""The program inside a pack: it times the packed models on this machine, and writes a result file."""

import argparse
import datetime
import json
import shutil
import sys
import tempfile
import zipfile
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np

from compress import machine
from compress.errors import UserError
from compress.measure.timing import session
from compress.runtimes.artefact import Artefact

MANIFEST = "manifest.json"


def _obstacle(build: dict[str, Any]) -> str | None:
    if "library" in build:
        return None if find_spec(build["library"]) else f"it needs `pip install {build['library']}`"
    if sys.platform != "linux" or not set(build["instruction_sets"]) <= set(machine.instruction_sets()):
        return "the pack has no build for this CPU and system: see `compress pack --target`"
    return None if shutil.which("cc") else "there is no `cc` to link it with"


def _choose(slot: dict[str, Any], folder: Path) -> Artefact | None:
    """The first of a slot's builds that runs here. They are listed best first."""
    for build in slot["builds"]:
        slot["timing"]["skipped"] = _obstacle(build)
        if not slot["timing"]["skipped"]:
            artefact = Artefact(*build["artefact"])
            slot["timing"] |= {"file_bytes": build["file_bytes"], "agreement": build["agreement"]}
            return artefact._replace(path=str(folder / artefact.path))
    return None


def _run(manifest: dict[str, Any], folder: Path, label: str | None, seconds: float) -> dict[str, Any]:
    chosen = [(slot["timing"], artefact) for slot in manifest["slots"] if (artefact := _choose(slot, folder))]
    if not chosen:
        reasons = sorted({slot["timing"]["skipped"] for slot in manifest["slots"]})
        raise UserError(f"None of the packed runtimes can run here: {'; '.join(reasons)}.")
    workers, artefacts = session.Workers(), [artefact for _, artefact in chosen]
    for artefact in artefacts:
        workers.weigh(artefact)
    memory, answers = workers.memory(), session.measure(artefacts, seconds, workers)
    for (timing, _), own_memory, answer in zip(chosen, memory, answers, strict=True):
        timing |= own_memory | answer
    if warning := session.noise_warning([timing["samples_ms"] for timing, _ in chosen]):
        print(warning, file=sys.stderr)
    here = {"date": datetime.date.today().isoformat(), "machine": machine.describe(label)}
    return manifest["result"] | here | {"timings": [slot["timing"] for slot in manifest["slots"]]}


def main() -> None:
    parser = argparse.ArgumentParser(description="Time the packed models on this machine.")
    parser.add_argument("--out", type=Path, required=True, help="the result file, for `compress report`")
    parser.add_argument("--label", help="a name for this machine")
    parser.add_argument("--seconds", type=float, default=3 * session.DEFAULT_SECONDS, help="the time budget")
    arguments = parser.parse_args()
    try:
        if arguments.out.exists():
            raise UserError(f"{arguments.out} already exists. Choose another --out, or remove it first.")
        arguments.out.parent.mkdir(parents=True, exist_ok=True)
        # Beside the output, because small boards often forbid running code from their temporary folder.
        with tempfile.TemporaryDirectory(dir=arguments.out.parent) as scratch, zipfile.ZipFile(sys.argv[0]) as pack:
            pack.extractall(scratch)
            manifest = json.loads(pack.read(MANIFEST))
            result = _run(manifest, Path(scratch).resolve(), arguments.label, arguments.seconds)
            Path(scratch, "result.json").write_text(json.dumps(result))
            Path(scratch, "result.json").replace(arguments.out)
    except (UserError, OSError) as error:
        sys.exit(f"Error: {error}")
    for slot, timing in zip(manifest["slots"], result["timings"], strict=True):
        outcome = timing["skipped"] or f"{np.median(np.concatenate(timing['samples_ms'])):.3g} ms"
        print(f"{slot['title']}: {outcome}")
