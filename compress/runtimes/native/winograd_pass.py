"""The choice between a direct convolution and Winograd's."""

from compress.runtimes.native.node import Node
from compress.runtimes.native.operators.convolution import Conv
from compress.runtimes.native.operators.integer_winograd import IntegerWinograd
from compress.runtimes.native.operators.winograd import Winograd
from compress.runtimes.native.operators.winograd_plan import best_plan
from compress.runtimes.native.passes import replace_each, same_layer
from compress.runtimes.native.targets import PORTS, Target

# A direct convolution compiles sooner, rounds less and fuses with its neighbours, so a small gain is not taken.
LEAST_SPEEDUP, LEAST_SAVED_CYCLES = 1.1, 20_000
PAIRS_SPEEDUP = 1.3  # of sums of paired bytes over sums of 16-bit values


def _is_suitable(conv: Conv, target: Target) -> bool:
    window = conv.window
    is_plain = window.kernel == (3, 3) and window.stride == window.dilation == (1, 1) and not conv.bundle
    has_kernel = target.pairs_bytes or not conv.parts[0].statistics
    channels_last = not any(node.planar for node in (conv, *conv.inputs))
    return is_plain and has_kernel and channels_last


def _is_faster(node: Winograd, target: Target) -> bool:
    work = node.work(target)
    direct = node.pixels * 9 * work.inputs * work.outputs / PORTS / (PAIRS_SPEEDUP if work.integer else 1)
    return best_plan(work).cycles(work) * LEAST_SPEEDUP + LEAST_SAVED_CYCLES < direct


def use_winograd(outputs: list[Node], target: Target) -> None:
    """In place, for the convolutions that it speeds up. They must not have been given padded inputs yet."""

    def faster(node: Node) -> Node:
        if not (isinstance(node, Conv) and _is_suitable(node, target)):
            return node
        candidate = same_layer(IntegerWinograd if node.parts[0].statistics else Winograd, node)
        return candidate if _is_faster(candidate, target) else node

    replace_each(outputs, faster)
