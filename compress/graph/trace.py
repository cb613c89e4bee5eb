"""Tracing: run a module once, and record the PyTorch functions that its input flows through.

Watching real calls, rather than tracing symbolically, sees through subclasses such as timm's BatchNormAct2d and
Conv2dSame, and follows any Python that depends only on shapes.
"""

import contextlib
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map

from compress.blocks.layers import Block
from compress.errors import UserError, first_line
from compress.graph.ops import RESHAPES, RULES, Op, reshaped

COPIES = {"contiguous", "clone", "detach"}
READS_VALUES = {"bool", "int", "float", "index", "item", "tolist", "numpy", "array"}


@dataclass
class Graph:
    ops: list[Op]  # in the order they ran, the input first
    outputs: list[Op]
    calls: Counter[str]  # how often each module ran
    blocks: list[str]

    def block_of(self, op: Op) -> str | None:
        return next((name for name in self.blocks if op.layer.startswith(f"{name}.")), None)

    def editable(self, op: Op) -> bool:
        """Whether the operator's weights are just those of a standard module, which runs only here."""
        if self.calls[op.layer] != 1:
            return False
        if op.kind == "norm":
            return isinstance(op.module, nn.BatchNorm1d | nn.BatchNorm2d)
        return isinstance(op.module, nn.Conv2d | nn.Linear) and op.attrs.get("weight") is op.module.weight

    def follower(self, op: Op, kind: str) -> Op | None:
        """The operator of that kind that is the only reader of `op`."""
        alone = len(op.users) == 1 and op not in self.outputs
        return op.users[0] if alone and op.users[0].kind == kind else None


class _Recorder(TorchFunctionMode):
    def __init__(self, example: Tensor) -> None:
        super().__init__()
        self.ops: list[Op] = []
        self.stack: list[tuple[str, nn.Module | None]] = [("", None)]
        self.calls: Counter[str] = Counter()
        self.seen: dict[int, tuple[Tensor, int, Op]] = {}  # holding each tensor keeps its id from being reused
        self.record(Op("input", []), example)

    def record(self, op: Op, result: Tensor) -> None:
        if not op.shape:
            op.shape, (op.layer, op.module) = tuple(result.shape), self.stack[-1]
            self.ops.append(op)
        self.seen[id(result)] = result, result._version, op

    def resolve(self, value: Any) -> Any:
        if id(value) not in self.seen:
            return value
        _, version, op = self.seen[id(value)]
        if value._version != version:
            self.record(Op("unknown", [op], {"function": "an in-place write to a view"}), value)
        return self.seen[id(value)][2]

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", "").strip("_"), kwargs or {}
        op_args, op_kwargs = tree_map(self.resolve, (args, kwargs))
        inputs = [leaf for leaf in tree_leaves((op_args, op_kwargs)) if isinstance(leaf, Op)]
        if inputs and name in READS_VALUES:
            raise UserError(
                f"This model cannot be traced: '{self.stack[-1][0] or 'forward'}' reads a tensor's values in Python, "
                "so what it computes may depend on the image. Express that step with tensor operations."
            )
        result = func(*args, **kwargs)
        results = [leaf for leaf in tree_leaves(args[0] if name == "setitem" else result) if isinstance(leaf, Tensor)]
        unchanged = id(result) in self.seen and self.seen[id(result)][1] == result._version  # as by idle dropout
        if inputs and results and not unchanged:
            made: Op | list[Op] | None = None
            if name in COPIES:
                made = inputs[0]
            elif name in RESHAPES and result.dtype.is_floating_point:
                made = reshaped(inputs[0], tuple(result.shape))
            elif name in RULES:
                with contextlib.suppress(TypeError):  # an argument that the rule does not take, such as alpha=
                    made = RULES[name](*op_args, **op_kwargs)
            made = made or [Op("unknown", inputs, {"function": name}) for _ in results]
            for op, tensor in zip(made if isinstance(made, list) else [made], results, strict=True):
                self.record(op, tensor)
        return result

    @contextlib.contextmanager
    def watching(self, model: nn.Module) -> Iterator[None]:
        names = {module: name for name, module in model.named_modules()}

        def enter(module: nn.Module, _: Any) -> None:
            self.calls[names[module]] += 1
            self.stack.append((names[module], module))

        def leave(*_: Any) -> None:
            self.stack.pop()

        with contextlib.ExitStack() as hooks:
            for module in names:
                hooks.enter_context(module.register_forward_pre_hook(enter))
                hooks.enter_context(module.register_forward_hook(leave))
            with self:
                yield


@contextlib.contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    """Eval mode without gradients. Each module's own mode is put back afterwards."""
    modes = {module: module.training for module in model.modules()}
    model.eval()
    try:
        with torch.inference_mode(False), torch.no_grad():
            yield
    finally:
        for module, training in modes.items():
            module.training = training


def check_runs(forward: Callable[[Tensor], Any], example: Tensor) -> Any:
    try:
        return forward(example)
    except (RuntimeError, TypeError, AssertionError) as error:
        shape = "×".join(map(str, example.shape))
        raise UserError(f"The model does not run on a {shape} input: {first_line(error)}. Check the size.") from error


def trace(model: nn.Module, example: Tensor, *, training_outputs: bool = False, keep_values: bool = False) -> Graph:
    """The operators that the output depends on. `training_outputs` adds any heads that only the loss uses."""
    if any(isinstance(module, torch.jit.ScriptModule) for module in model.modules()):
        raise UserError("This model cannot be traced: it holds TorchScript. Pass the Python module it was made from.")
    forward = getattr(model, "training_outputs", model) if training_outputs else model
    with evaluating(model):
        example = example.clone()
        recorder = _Recorder(example)
        with recorder.watching(model):
            result = check_runs(forward, example)
    outputs = [op for op in map(recorder.resolve, tree_leaves(result)) if isinstance(op, Op)]
    if not outputs:
        raise UserError("This model cannot be traced: it returns no tensor that depends on its input.")
    if keep_values:
        for value, _, op in recorder.seen.values():
            op.value = value
    needed = {recorder.ops[0], *outputs}
    for op in reversed(recorder.ops):
        if op in needed:
            needed.update(op.inputs)
            for source in op.inputs:
                source.users.insert(0, op)
    blocks = [name for name, module in model.named_modules() if isinstance(module, Block)]
    return Graph([op for op in recorder.ops if op in needed], outputs, recorder.calls, blocks)
