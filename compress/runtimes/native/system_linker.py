"""Native code, linked by the system's C compiler: what a pack uses on a machine that has only NumPy."""

import ctypes
import subprocess
import tempfile
from pathlib import Path

from compress.runtimes.artefact import Artefact, Engine
from compress.runtimes.native.executable import ENTRY, Bundle, Executable, Function


def load(artefact: Artefact) -> Engine:
    bundle, shared = Bundle.read(artefact.path), Path(artefact.path).with_suffix(".so")
    if not shared.exists():  # an earlier process has linked it otherwise
        with tempfile.TemporaryDirectory() as folder:
            files = [Path(folder, f"{number}.o") for number in range(len(bundle.objects) + 1)]
            for file, code in zip(files, (bundle.runtime, *bundle.objects), strict=True):
                file.write_bytes(code)
            subprocess.run(["cc", "-shared", "-o", shared, *files, "-lpthread", "-ldl", "-lm"], check=True)
    library = ctypes.CDLL(str(shared))
    return Engine(Executable(bundle, library, Function((ENTRY, library))), bundle.facts["precision"])
