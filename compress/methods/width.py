"""The control: the same network, uniformly narrower and freshly initialised."""

import numpy as np

from compress.graph.channels import Coupling
from compress.methods import pruning
from compress.methods.base import Surgery


def swap(surgery: Surgery) -> None:
    everywhere = surgery.options.layers in (("auto",), ("all",))
    layers = None if everywhere else {unit.name for unit in surgery.choose("all")}

    def decide(coupling: Coupling) -> np.ndarray:
        groups = pruning.scoped_groups(surgery, coupling, layers)
        return pruning.to_budget(surgery, coupling, groups, np.ones(len(coupling.frozen)))

    pruning.prune(surgery, decide)


def narrow(surgery: Surgery, share: float) -> None:
    """A width multiplier for any network."""
    pruning.prune(surgery, lambda coupling: pruning.to_width(coupling, pruning.scoped_groups(surgery, coupling), share))
