"""Rewrites of the native graph, each in place."""

import numpy as np

from compress.runtimes.native.nodes import Node, ordered, users_of
from compress.runtimes.native.targets import Target


def fold_affines(output: Node) -> None:
    """A per-channel scale and shift, such as BatchNorm, goes into the weights of the node that feeds only it."""
    nodes = ordered(output)
    users = users_of(nodes)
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
        node.arrays = arrays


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


def _grid(ranges: np.ndarray, widest: float) -> tuple[np.ndarray, np.ndarray]:
    """The step and the integer that stands for 0.0, for each channel, on a grid from -128 to 127.

    A channel's step is the geometric mean of its own and the widest channel's, as in SmoothQuant: its own would clip
    unseen values and, once folded into the weights, spread their range; the widest would waste levels.
    """
    low, high = np.minimum(ranges[:, 0], 0), np.maximum(ranges[:, 1], 0)
    own = np.maximum(high - low, widest / 256)
    step = np.sqrt(own * widest) / 255
    return step, np.rint(-128 - 255 * low / own)


def quantise(output: Node, target: Target) -> None:
    """Dense convolutions with calibrated inputs take 8-bit activations and weights, and sum them in 32 bits."""
    for node in ordered(output):
        if node.kind != "conv" or "range0" not in node.arrays or node.inputs[0].planar:
            continue
        arrays, sources = node.arrays, range(len(node.inputs))
        folded, zeros = [], []
        for number in sources:
            source, read, ranges = node.inputs[number], arrays[f"read{number}"], arrays.pop(f"range{number}")
            step, zero = _grid(ranges, max(float(np.abs(np.diff(ranges)).max()), float(np.abs(ranges).max()), 1e-6))
            zero += 128 * (target.activations == "uint8")
            grid = {name: np.zeros(source.channels, np.float32) for name in ("scale", "shift")}
            grid["scale"][read], grid["shift"][read] = 1 / step, zero
            node.inputs[number] = Node("quantise", [source], source.shape, {}, grid, node.layer)
            # The instruction takes `dot` neighbours at a time, so whole aligned runs are read, with zeros as filling.
            runs = (np.unique(read // target.dot)[:, None] * target.dot + np.arange(target.dot)).ravel()
            weight = arrays[f"weight{number}"]
            folded.append(np.zeros((*weight.shape[:3], len(runs))))
            np.add.at(folded[-1], (..., np.searchsorted(runs, read)), weight * step)
            zeros.append(np.zeros(len(runs)))
            zeros[-1][np.searchsorted(runs, read)] = zero
            arrays[f"read{number}"] = runs.astype(np.int32)
        rescale = np.max([np.abs(weight).max(axis=(1, 2, 3)) for weight in folded], axis=0).clip(1e-20) / 127
        for number in sources:
            integers = np.rint(folded[number] / rescale[:, None, None, None])
            arrays[f"weight{number}"] = integers.astype(target.weights)
            arrays["bias"] = (arrays["bias"] - rescale * (integers @ zeros[number]).sum(axis=(1, 2))).astype(np.float32)
        arrays["rescale"] = rescale.astype(np.float32)
