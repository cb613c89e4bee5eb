"""Fusion: which nodes share a loop nest, and which share a kernel.

A *stage* is a stored tensor, with the element-wise nodes before it inlined, and at most one heavier node, its anchor.
A *kernel* is stages that run together, a strip of rows at a time, so that only the last one reaches main memory.
"""

from dataclasses import dataclass, field
from functools import cached_property

from compress.runtimes.native.node import Node, Role, Window, ordered, users_of

MIN_STRIP_PIXELS = 400  # a smaller map stays in cache whole, and tiles better as one run of pixels than as rows
MIN_SPARSE_PIXELS = 800  # a sparse layer needs longer rows, to repay bringing each block of weights into the cache


@dataclass(eq=False, repr=False)  # which would follow every path through the graph
class Stage:
    root: Node
    anchor: Node | None
    nodes: list[Node]  # inputs first
    sources: list["Stage"] = field(default_factory=list)
    readers: list["Stage"] = field(default_factory=list)

    @property
    def lead(self) -> Node:
        """The node that decides its loops."""
        return self.anchor or self.root

    @property
    def role(self) -> Role:
        return self.lead.role

    @property
    def kind(self) -> str:
        return self.lead.kind

    def window_on(self, source: "Stage") -> Window | None:
        return self.lead.window if source.root in self.lead.inputs else None


@dataclass(eq=False)
class Kernel:
    stages: list[Stage]  # the output last

    @property
    def output(self) -> Node:
        return self.stages[-1].root

    @cached_property
    def inputs(self) -> list[Node]:
        outside = (source for stage in self.stages for source in stage.sources if source not in self.stages)
        return list(dict.fromkeys(source.root for source in outside))

    @cached_property
    def nodes(self) -> list[Node]:
        return list(dict.fromkeys(node for stage in self.stages for node in stage.nodes))


def _roots(nodes: list[Node]) -> dict[Node, Node | None]:
    """The nodes that are stored, each with its anchor."""
    users, position = users_of(nodes), {node: number for number, node in enumerate(nodes)}
    claimed: set[Node] = set()

    def is_stored(node: Node) -> bool:
        inlinable = (user.role is Role.ELEMENTWISE and user.shape == node.shape for user in users[node])
        return not (users[node] and all(inlinable))

    def epilogue_end(anchor: Node) -> Node:
        """The last element-wise node that every use of `anchor` passes through. Paths may fork, as in x·sigmoid(x)."""
        end, chain = anchor, [anchor]
        while not is_stored(chain[-1]):
            following = min(
                (user for node in chain for user in users[node] if user not in chain), key=position.__getitem__
            )
            if following in claimed:
                break
            chain.append(following)
            if all(user in chain for node in chain[:-1] for user in users[node]):
                end = following
        claimed.update(chain[: chain.index(end) + 1])
        return end

    roots: dict[Node, Node | None] = {node: None for node in nodes if node.role is Role.ELEMENTWISE and is_stored(node)}
    for anchor in reversed(nodes):  # where two chains meet at an add, the later one takes it
        if anchor.role is not Role.ELEMENTWISE:
            roots[anchor if anchor.role in (Role.INPUT, Role.COPY) else epilogue_end(anchor)] = anchor
    return roots


def _stages(outputs: list[Node]) -> list[Stage]:
    nodes = ordered(outputs)
    roots, position = _roots(nodes), {node: number for number, node in enumerate(nodes)}
    stages: dict[Node, Stage] = {}
    for root in filter(roots.__contains__, nodes):
        inlined = [root]
        for node in inlined:
            inlined += [
                source for source in dict.fromkeys(node.inputs) if source not in roots and source not in inlined
            ]
        stage = stages[root] = Stage(root, roots[root], sorted(inlined, key=position.__getitem__))
        stage.sources = list(dict.fromkeys(stages[x] for node in stage.nodes for x in node.inputs if x in roots))
        for source in stage.sources:
            source.readers.append(stage)
    return list(stages.values())


def _joins(stage: Stage, reader: Stage) -> bool:
    """Whether `stage` is better computed strip by strip inside the kernel of its only reader."""
    if stage.role in (Role.INPUT, Role.COPY, Role.WHOLE) or reader.role in (Role.COPY, Role.WHOLE):
        return False
    if reader.kind in ("upsample", "spread"):  # they read each value several times
        return False
    if reader.kind == "gather+sparse":  # it reads a little beyond its inputs, for which only the arena has a margin
        return False
    if stage.root.pixels == 1:  # a gate, and the pooling behind it
        small_sources = all(source.root.pixels == 1 for source in stage.sources)
        return stage.role is Role.POOLING or (stage.role is not Role.DENSE and small_sources)
    if reader.role is Role.POOLING:
        return False
    if stage.role in (Role.ELEMENTWISE, Role.LIGHT):  # storing it whole would be most of its cost
        return True
    window, is_sparse = reader.window_on(stage), any(each.kind.endswith("sparse") for each in (stage, reader))
    if stage.root.pixels < (MIN_SPARSE_PIXELS if is_sparse else MIN_STRIP_PIXELS) or window is None:
        return False
    if stage.role is Role.WINDOW:
        return reader.role is Role.DENSE and not reader.lead.needs_rows
    # A convolution joins the window after it, unless it already ends a kernel of its own.
    ends_kernel = any(source.role is Role.WINDOW and len(source.readers) == 1 for source in stage.sources)
    return reader.role is Role.WINDOW and window.kernel[0] > 1 and not ends_kernel


def fuse(outputs: list[Node]) -> list[Kernel]:
    """The kernels that compute `outputs`, in the order to run them."""
    stages = _stages(outputs)
    last_of: dict[Stage, Stage] = {}
    for stage in reversed(stages):
        joins = len(stage.readers) == 1 and _joins(stage, stage.readers[0])
        last_of[stage] = last_of[stage.readers[0]] if joins else stage
    computed = [stage for stage in stages if stage.role is not Role.INPUT]
    return [
        Kernel([stage for stage in computed if last_of[stage] is last]) for last in computed if last_of[last] is last
    ]
