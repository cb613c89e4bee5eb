"""Fusion: which nodes share a loop nest, and which share a kernel.

A *stage* is a stored tensor, with the element-wise nodes before it inlined, and at most one heavier node, its anchor.
A *kernel* is stages that run together, a strip of rows at a time, so that only the last one reaches main memory.
"""

from dataclasses import dataclass, field

from compress.runtimes.native.nodes import ELEMENTWISE, Node, ordered, users_of

WINDOWS = ("depthwise", "maxpool")
MIN_STRIP_PIXELS = 400  # a smaller map stays in cache whole, and tiles better as one run of pixels than as rows


@dataclass(eq=False)
class Stage:
    root: Node
    anchor: Node | None
    nodes: list[Node]  # inputs first
    sources: list["Stage"] = field(default_factory=list)
    readers: list["Stage"] = field(default_factory=list)

    @property
    def kind(self) -> str:
        return self.anchor.kind if self.anchor else "elementwise"

    def slides_over(self, source: "Stage") -> bool:
        """Whether a row of this stage needs several rows of `source`."""
        return bool(self.anchor and source.root in self.anchor.inputs and self.anchor.attrs.get("kernel", (1,))[0] > 1)


@dataclass(eq=False)
class Kernel:
    stages: list[Stage]  # the output last

    @property
    def output(self) -> Node:
        return self.stages[-1].root

    @property
    def inputs(self) -> list[Node]:
        outside = (source for stage in self.stages for source in stage.sources if source not in self.stages)
        return list(dict.fromkeys(source.root for source in outside))

    @property
    def nodes(self) -> list[Node]:
        return list(dict.fromkeys(node for stage in self.stages for node in stage.nodes))


def _roots(nodes: list[Node]) -> dict[Node, Node | None]:
    """The nodes that are stored, each with its anchor."""
    users = users_of(nodes)

    def stored(node: Node) -> bool:
        return not users[node] or any(user.kind not in ELEMENTWISE or user.shape != node.shape for user in users[node])

    roots: dict[Node, Node | None] = {node: None for node in nodes if node.kind in ELEMENTWISE and stored(node)}
    claimed: set[Node] = set()
    for anchor in reversed(nodes):  # where two chains meet at an add, the later one takes it
        if anchor.kind in ELEMENTWISE:
            continue
        end = anchor
        takes_epilogue = anchor.kind not in ("input", "gather")
        while takes_epilogue and not stored(end) and len(users[end]) == 1 and users[end][0] not in claimed:
            claimed.add(end := users[end][0])
        roots[end] = anchor
    return roots


def _stages(output: Node) -> list[Stage]:
    nodes = ordered(output)
    roots, position = _roots(nodes), {node: number for number, node in enumerate(nodes)}
    stages: dict[Node, Stage] = {}
    for root in filter(roots.__contains__, nodes):
        inlined = [root]
        for node in inlined:
            inlined += [source for source in node.inputs if source not in roots and source not in inlined]
        stage = stages[root] = Stage(root, roots[root], sorted(inlined, key=position.__getitem__))
        stage.sources = list(dict.fromkeys(stages[x] for node in stage.nodes for x in node.inputs if x in roots))
        for source in stage.sources:
            source.readers.append(stage)
    return list(stages.values())


def _light(stage: Stage) -> bool:
    """Whether it costs little more than a copy, so that storing it whole would be most of its cost."""
    return stage.kind in ("elementwise", "pad", "upsample")


def _joins(stage: Stage, reader: Stage) -> bool:
    """Whether `stage` is better computed strip by strip inside the kernel of its only reader."""
    if stage.kind in ("input", "gather") or reader.kind in ("gather", "upsample"):
        return False
    if stage.root.pixels == 1:  # a gate, and the mean behind it
        return stage.kind != "conv" and all(source.root.pixels == 1 or stage.kind == "mean" for source in stage.sources)
    if reader.kind == "mean":
        return False
    if _light(stage):
        return True
    if stage.root.pixels < MIN_STRIP_PIXELS:
        return False
    if stage.kind in WINDOWS:
        return reader.anchor is not None and reader.anchor.pointwise and stage.root in reader.anchor.inputs
    # A convolution joins the window after it, unless it already ends a kernel of its own.
    ends_kernel = any(source.kind in WINDOWS and len(source.readers) == 1 for source in stage.sources)
    return stage.kind == "conv" and reader.kind in WINDOWS and reader.slides_over(stage) and not ends_kernel


def fuse(output: Node) -> list[Kernel]:
    """The kernels that compute `output`, in the order to run them."""
    stages = _stages(output)
    home: dict[Stage, Stage] = {}
    for stage in reversed(stages):
        homes = {home[reader] for reader in stage.readers}
        joins = len(homes) == 1 and len(stage.readers) == 1 and _joins(stage, stage.readers[0])
        home[stage] = homes.pop() if joins else stage
    kernels = {last: Kernel([]) for last in stages if home[last] is last and last.kind != "input"}
    for stage in stages:
        if stage.kind != "input":
            kernels[home[stage]].stages.append(stage)
    return list(kernels.values())
