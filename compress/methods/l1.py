"""L1-norm filter pruning. Li et al., "Pruning Filters for Efficient ConvNets", ICLR 2017."""

import numpy as np

from compress.graph.channels import Coupling
from compress.methods import pruning
from compress.methods.base import Surgery


def worth(coupling: Coupling) -> np.ndarray:
    """The L1 norm of the filters that write each bundle, relative to the mean of their layer."""
    total = np.zeros(len(coupling.frozen))
    for op in coupling.layers:
        if op.macs and not op.depthwise:
            norms = op.attrs["weight"].detach().abs().flatten(1).sum(dim=1).cpu().numpy()
            np.add.at(total, coupling.bundles[op], norms / (norms.mean() or 1))
    return total


def swap(surgery: Surgery) -> None:
    """By default it thins the expansions, which costs least accuracy, and turns to all layers if those cannot do."""
    candidates: list[set[str] | None] = [None]
    if surgery.options.layers == ("auto",):
        expansions = [unit for unit in surgery.units if unit.role == "expand" and surgery.in_scope(unit.name)]
        candidates.insert(0, {unit.name for unit in expansions if unit.obstacle in (None, "inside a block")})
    elif surgery.options.layers != ("all",):
        candidates = [{unit.name for unit in surgery.choose("expand")}]

    def decide(coupling: Coupling) -> np.ndarray:
        for layers in candidates:
            groups, norms = pruning.scoped_groups(surgery, coupling, layers), worth(coupling)
            if surgery.options.keep:
                return pruning.to_width(
                    coupling, [pruning.ranked(group, norms) for group in groups], surgery.options.keep
                )
            alive = pruning.to_budget(surgery, coupling, groups, norms)
            if pruning.reaches_budget(surgery, coupling, alive):
                break
        return alive

    pruning.prune(surgery, decide)
