"""Native code, linked in this process."""

from collections.abc import Sequence

from compress.jit import link_objects
from compress.runtimes.artefact import Artefact, Engine
from compress.runtimes.native.executable import ENTRY, Bundle, Executable, Function


def link(bundle: Bundle, exports: Sequence[str] = ()) -> Executable:
    library = link_objects(bundle.runtime, bundle.objects, (ENTRY, *exports))
    return Executable(bundle, library, Function(library[ENTRY]))


def load(artefact: Artefact) -> Engine:
    bundle = Bundle.read(artefact.path)
    return Engine(link(bundle), bundle.facts["precision"])
