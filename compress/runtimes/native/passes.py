"""Rewrites of the native graph, each in place."""

import numpy as np

from compress.runtimes.native.nodes import Node, ordered, users_of
from compress.runtimes.native.targets import Target


def fold_affines(output: Node) -> dict[Node, Node]:
    """A per-channel scale and shift, such as BatchNorm, goes into the weights of the node that feeds only it.

    Returns the node that has taken the place of each one that it went into.
    """
    nodes = ordered(output)
    users, heirs = users_of(nodes), {}
    for node in nodes:
        source = node.inputs[0] if node.kind == "affine" else node
        if source is node or source.kind not in ("conv", "depthwise", "affine") or len(users[source]) > 1:
            continue
        scale, shift = node.arrays["scale"], node.arrays["shift"]
        arrays = dict(source.arrays)
        for name, values in arrays.items():
            if name.startswith(("weight", "scale")):
                arrays[name] = (values.T * scale).T
            elif name in ("bias", "shift"):
                arrays[name] = values * scale + shift
        node.kind, node.inputs, node.attrs, node.layer = source.kind, source.inputs, source.attrs, source.layer
        node.arrays, heirs[source] = arrays, node
    return heirs


def pad_dense_windows(output: Node) -> None:
    """A dense convolution reads each value many times, so it gets a padded copy rather than bounds checks."""
    for node in ordered(output):
        if node.kind != "conv":
            continue
        window = (node.attrs[name] for name in ("kernel", "stride", "dilation"))
        sides = zip(node.shape[:2], *window, strict=True)
        height, width = ((count - 1) * step + (side - 1) * gap + 1 for count, side, step, gap in sides)
        rows, columns = node.inputs[0].shape[:2]
        if node.attrs["padding"] != (0, 0) or height > rows or width > columns:
            attrs = {"padding": node.attrs["padding"], "planar": node.inputs[0].planar}
            node.inputs = [
                Node(
                    "pad", [source], (height, width, source.channels), attrs | {"planar": source.planar}, {}, node.layer
                )
                for source in node.inputs
            ]
            node.attrs = node.attrs | {"padding": (0, 0)}


def _grid(ranges: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The step and the level that stands for 0.0, for each channel, on a grid from 0 to 255.

    A channel's step is the geometric mean of its own and the widest channel's, as in SmoothQuant: its own would clip
    unseen values and, once folded into the weights, spread their range; the widest would waste levels.
    """
    low, high = np.minimum(ranges[:, 0], 0), np.maximum(ranges[:, 1], 0)
    widest = max(float((high - low).max()), 1e-6)
    own = np.maximum(high - low, widest / 256)
    return np.sqrt(own * widest) / 255, np.rint(-255 * low / own)


def _quantised(source: Node, step: np.ndarray, zero: np.ndarray, alone: bool) -> Node:
    """If nothing else reads a ReLU, the grid's own limits do its work, and the scale can fold into the layer before."""
    high = np.full(source.channels, 255.0)
    if alone and source.attrs.get("function") in ("relu", "relu6"):
        high = np.minimum(high, 6 / step + 0.5) if source.attrs["function"] == "relu6" else high
        source = source.inputs[0]
    grid = {"scale": (1 / step).astype(np.float32), "shift": (zero + 0.5).astype(np.float32)}
    scaled = Node("affine", [source], source.shape, {}, grid, source.layer)
    return Node("quantise", [scaled], source.shape, {}, {"high": high.astype(np.float32)}, source.layer)


def _quantise_weights(node: Node, grids: list[tuple[np.ndarray, np.ndarray]], target: Target) -> None:
    arrays, folded, zeros = node.arrays, [], []
    for number, (step, zero) in enumerate(grids):
        read, weight = arrays[f"read{number}"], arrays[f"weight{number}"]
        # The instruction takes `dot` neighbours at a time, so whole aligned runs are read, with zeros as filling.
        runs = (np.unique(read // target.dot)[:, None] * target.dot + np.arange(target.dot)).ravel()
        folded.append(np.zeros((*weight.shape[:3], len(runs))))
        np.add.at(folded[-1].T, np.searchsorted(runs, read), (weight * step[read]).T)
        zeros.append(zero.take(runs, mode="clip") - target.offset)
        arrays[f"read{number}"] = runs.astype(np.int32)
    rescale = np.max([np.abs(weight).max(axis=(1, 2, 3)) for weight in folded], axis=0).clip(1e-20) / 127
    for number, (weight, zero) in enumerate(zip(folded, zeros, strict=True)):
        integers = np.rint(weight / rescale[:, None, None, None])
        arrays[f"weight{number}"] = integers.astype(target.weights)
        arrays["bias"] = (arrays["bias"] - rescale * (integers @ zero).sum(axis=(1, 2))).astype(np.float32)
    arrays["rescale"] = rescale.astype(np.float32)


def quantise(output: Node, target: Target) -> None:
    """Dense convolutions with calibrated inputs take 8-bit activations and weights, and sum them in 32 bits."""
    nodes = ordered(output)
    convs = [node for node in nodes if "range0" in node.arrays and not node.inputs[0].planar]
    ranges: dict[Node, np.ndarray] = {}
    for node in convs:  # a tensor has one grid, however many read parts of it
        for number, source in enumerate(node.inputs):
            own = ranges.setdefault(source, np.zeros((source.channels, 2)))
            own[node.arrays[f"read{number}"]] = node.arrays.pop(f"range{number}")
    users, grids = users_of(nodes), {source: _grid(own) for source, own in ranges.items()}
    levels = {source: _quantised(source, *grid, set(users[source]) <= set(convs)) for source, grid in grids.items()}
    read = {node: [grids[source] for source in node.inputs] for node in convs}
    for node in convs:
        node.inputs = [levels[source] for source in node.inputs]
    heirs = fold_affines(output)
    for node in convs:
        _quantise_weights(heirs.get(node, node), read[node], target)
