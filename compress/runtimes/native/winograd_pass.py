"""The choice between a direct convolution and Winograd's."""

from compress.runtimes.native.node import Node, ordered
from compress.runtimes.native.operators.convolution import Conv
from compress.runtimes.native.operators.winograd import Winograd
from compress.runtimes.native.operators.winograd_plan import best_plan
from compress.runtimes.native.targets import PORTS, Target

# A direct convolution compiles sooner, rounds less and fuses with its neighbours, so a small gain is not taken.
LEAST_SPEEDUP, LEAST_SAVED_CYCLES = 1.1, 20_000


def _is_suitable(conv: Conv) -> bool:
    window = conv.window
    in_floats = all(part.statistics is None for part in conv.parts)
    channels_last = not any(node.planar for node in (conv, *conv.inputs))
    return window.kernel == (3, 3) and window.stride == window.dilation == (1, 1) and in_floats and channels_last


def _is_faster(node: Winograd, target: Target) -> bool:
    work = node.work(target)
    direct = node.pixels * 9 * work.inputs * work.outputs / PORTS
    return best_plan(work).cycles(work) * LEAST_SPEEDUP + LEAST_SAVED_CYCLES < direct


def use_winograd(outputs: list[Node], target: Target) -> None:
    """In place, for the convolutions that it speeds up. They must not have been given padded inputs yet."""
    swapped: dict[Node, Node] = {}
    for node in ordered(outputs):
        node.inputs = [swapped.get(source, source) for source in node.inputs]
        if isinstance(node, Conv) and _is_suitable(node):
            fields = {name: getattr(node, name) for name in ("inputs", "shape", "layer", "window", "parts", "bias")}
            if _is_faster(candidate := Winograd(**fields), target):
                swapped[node] = candidate
    outputs[:] = [swapped.get(node, node) for node in outputs]
