"""An exported C library or Python package as an engine, for the processes that time it."""

from pathlib import Path

import numpy as np

from compress.deploy import shared_library
from compress.runtimes.artefact import Artefact, Engine


def load(artefact: Artefact) -> Engine:
    """The artefact's path is that of one build in an export's folder."""
    library = shared_library.best_build(Path(artefact.path).parent)

    def run(images: np.ndarray) -> list[np.ndarray]:
        return [np.stack(parts) for parts in zip(*(library.run(image[None]) for image in images), strict=True)]

    return Engine(run, library.facts["builds"][library.target]["precision"])
