"""Weights and modules that are used in more than one place, where an edit would reach only one of them."""

from collections import Counter, defaultdict

from torch import Tensor, nn

from compress.graph.trace import Graph


def tied_layers(graph: Graph) -> set[str]:
    """The layers that hold or use a weight that another layer holds or uses too."""
    users: dict[int, set[str]] = defaultdict(set)
    for op in graph.ops:
        held = op.module.parameters(recurse=False) if op.module is not None else ()
        for tensor in (*held, op.attrs.get("weight"), op.attrs.get("bias")):
            if isinstance(tensor, Tensor) and tensor.numel():
                users[tensor.data_ptr() or id(tensor)].add(op.layer)  # a meta tensor has no memory
    return {layer for layers in users.values() if len(layers) > 1 for layer in layers}


def aliased_layers(model: nn.Module) -> set[str]:
    """The layers that are an attribute of two modules, or of one under two names."""
    everywhere = list(model.named_modules(remove_duplicate=False))
    modules = dict(everywhere)
    places = {(modules[name.rpartition(".")[0]], name.rpartition(".")[2]): module for name, module in everywhere[1:]}
    counts = Counter(places.values())
    return {name for name, module in everywhere if counts[module] > 1}
