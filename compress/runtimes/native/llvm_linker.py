"""Native code, linked in this process."""

import os
from collections.abc import Sequence

import numpy as np

from compress.jit import link_objects
from compress.runtimes.artefact import Artefact, Engine
from compress.runtimes.native.executable import ENTRY, Bundle, Executable, Function


def link(bundle: Bundle, exports: Sequence[str] = ()) -> Executable:
    library = link_objects(bundle.runtime, bundle.objects, (ENTRY, *exports))
    return Executable(bundle, library, Function(library[ENTRY]))


def load(artefact: Artefact) -> Engine:
    bundle = Bundle.read(artefact.path)
    if artefact.threads == 1:
        return Engine(link(bundle), bundle.facts["precision"])
    by_process = {os.getpid(): link(bundle)}

    def run(images: np.ndarray) -> list[np.ndarray]:
        """A forked child inherits a pool without its threads, which would crash or hang, so it links its own."""
        process = os.getpid()
        return (by_process.get(process) or by_process.setdefault(process, link(bundle)))(images)

    return Engine(run, bundle.facts["precision"])
