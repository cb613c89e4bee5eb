"""Requests for cache lines, at any address that a loop can work out.

Halide prefetches only what a later iteration will read, and gets the lines wrong if there are several. So the loop
pretends to read an element of each line, through a function of its own. That read is dead code, and its prefetch stays.
"""

from collections.abc import Sequence

import halide as hl


class Prefetch:
    """Of `buffer` at `index`, which is in terms of `axes`."""

    def __init__(self, buffer: hl.ImageParam, axes: Sequence[hl.Var], index: Sequence[hl.Expr | hl.Var | int]) -> None:
        self.buffer, self.axes, self.func = buffer, axes, hl.Func("prefetch")
        self.func[*axes] = buffer[*index]

    def zero(self, *place: hl.Expr | hl.Var | int) -> hl.Expr:
        """To be added to something in the loop. LLVM knows that it is zero, and Halide does not."""
        element = hl.i32(hl.reinterpret(hl.Int(self.buffer.type().bits()), self.func[*place]))
        return hl.unsafe_promise_clamped(element ^ element, 0, 0)

    def schedule(self, func: hl.Func, loop: hl.Var | hl.RVar) -> hl.Func:
        """Each iteration of `loop` starts with the requests for all the places that it names."""
        innermost, strategy = self.axes[0], hl.PrefetchBoundStrategy.NonFaulting
        self.func.prefetch(image=self.buffer, at=innermost, offset=0, strategy=strategy, **{"from": innermost})
        return self.func.compute_at(func, loop).store_in(hl.MemoryType.Stack).never_partition_all()
