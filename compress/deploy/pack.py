"""A pack: one .pyz that holds compiled models and this package's own timing code."""

import json
import tempfile
import zipfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from torch import nn

from compress import runtimes
from compress.console import printable, say
from compress.errors import UserError, check_choice
from compress.files import staged
from compress.measure.corpus import Corpus
from compress.measure.entries import describe
from compress.measure.latency import TimingConfig, file_bytes
from compress.measure.timing.pack import MANIFEST
from compress.runtimes.base import Job, Unsupported
from compress.runtimes.native import system_linker
from compress.store import results, versioned

SHIPPED = (  # what timing needs, none of which imports more than NumPy until a runtime is loaded
    *("__init__.py", "errors.py", "launcher.py", "machine.py"),
    *("measure/__init__.py", "measure/timing/*.py", "runtimes/*.py"),
    *(f"runtimes/native/{name}.py" for name in ("__init__", "executable", "system_linker")),
)


def _targets(chosen: Sequence[str], precision: str) -> dict[str, tuple[str, ...]]:
    """With what each needs of a CPU, best first. By default, all that make a difference at this precision."""
    runtimes.require_native()
    from compress.runtimes.native.targets import INTEGER_ONLY, NEEDS

    for name in chosen:
        check_choice("target", name, NEEDS)
    names = chosen or [name for name in NEEDS if precision == "int8" or name not in INTEGER_ONLY]
    return {name: needs for name, needs in NEEDS.items() if name in names}


def _builds(
    job: Job, runtime: str, precision: str, targets: Sequence[str], pack: zipfile.ZipFile
) -> list[dict[str, Any]]:
    def add(job: Job, **needs: object) -> dict[str, Any]:
        artefact = runtimes.build(job, runtime, precision)
        inside = [file.relative_to(job.folder.resolve().parent).as_posix() for file in runtimes.files_of(artefact)]
        for file, name in zip(runtimes.files_of(artefact), inside, strict=True):
            if name not in pack.namelist():
                pack.write(file, name)
        engine = system_linker.__name__ if runtime == "native" else artefact.engine
        return {
            "artefact": artefact._replace(engine=engine, path=inside[0], agreement=None, cache=None),
            "file_bytes": file_bytes(artefact),
            "agreement": artefact.agreement and artefact.agreement._asdict(),
            **needs,
        }

    if runtime != "native":
        return [add(job, library=runtimes.RUNTIMES[runtime].library)]
    return [
        add(job.changed(target=name), instruction_sets=needs) for name, needs in _targets(targets, precision).items()
    ]


def write_pack(
    models: Mapping[str, nn.Module], bench: TimingConfig, corpus: Corpus | None, targets: Sequence[str], out: Path
) -> None:
    for runtime in bench.runtimes:
        if not runtimes.RUNTIMES[runtime].packed:
            raise UserError(f"A pack is for machines without PyTorch. Drop --runtime {runtime}.")
    entries, protocol = describe(models, corpus)
    result = {
        "format": results.KIND,
        "version": versioned.version_of(results.Result),
        "protocol": protocol and protocol.model_dump(),
    }
    result["models"] = [entry.model_dump() for entry in entries]
    slots, package = [], Path(__file__).parents[1]
    with staged(out) as scratch, zipfile.ZipFile(scratch, "w") as pack, tempfile.TemporaryDirectory() as folder:
        for number, (name, model) in enumerate(models.items()):
            say(f"Compiling {name}")
            job = bench.job(model, Path(folder, f"model{number}"), corpus).changed(portable=True)
            for runtime, precision in bench.pairs():
                timing, title = bench.slot(name, runtime, precision), printable(f"{name}, {runtime}, {precision}")
                slot: dict[str, Any] = {"timing": timing, "title": title, "builds": []}
                slots.append(slot)
                try:
                    slot["builds"] = _builds(job, runtime, precision, targets, pack)
                except Unsupported as error:
                    timing["skipped"] = printable(str(error))
                    say(f"Left out for {name}: {error}")
        for source in (file for pattern in SHIPPED for file in package.glob(pattern)):
            pack.write(source, source.relative_to(package.parent))
        pack.writestr("__main__.py", "from compress.measure.timing.pack import main\n\nmain()\n")
        pack.writestr(MANIFEST, json.dumps({"result": result, "slots": slots}))
