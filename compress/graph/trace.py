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

from compress.blocks.layers import Block
from compress.errors import UserError, first_line
from compress.graph.ops import Op
from compress.graph.recorder import STOP_SOONER, Observer, Recorder
from compress.graph.rules.base import constant
from compress.models.probe import like_weights
from compress.outputs import leaves

# The modules whose weights an edit can change, by the kind of operator that they run.
STANDARD_MODULES: dict[str, Any] = {
    "conv": nn.Conv2d,
    "conv_transpose": nn.ConvTranspose2d,
    "linear": nn.Linear,
    "norm": nn.BatchNorm1d | nn.BatchNorm2d,
    "group_norm": nn.GroupNorm | nn.InstanceNorm2d,
    "layer_norm": nn.LayerNorm,
    "prelu": nn.PReLU,
}


class TraceFailed(UserError):
    """`ops` are all that had been recorded when the model's own code failed."""

    def __init__(self, message: str, ops: list[Op] | None = None) -> None:
        super().__init__(message)
        self.ops = ops or []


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
        if self.calls[op.layer] != 1 or not isinstance(op.module, STANDARD_MODULES.get(op.kind, ())):
            return False
        return op.kind == "norm" or op.attrs["weight"] is getattr(op.module, "weight", None)

    def follower(self, op: Op, kind: str) -> Op | None:
        """The operator of that kind that is the only reader of `op`."""
        alone = len(op.users) == 1 and op not in self.outputs
        return op.users[0] if alone and op.users[0].kind == kind else None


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


def example_like(model: nn.Module, example: Any) -> Tensor:
    """A user's example, which may be an array or in float64, as a tensor that the model takes."""
    if not hasattr(example, "shape"):
        raise UserError("example must be a batch of images, such as torch.randn(1, 3, 224, 224).")
    return like_weights(model, torch.as_tensor(example).detach())


def check_runs(forward: Callable[[Tensor], Any], example: Tensor) -> Any:
    try:
        return forward(example)
    except UserError:
        raise
    except (RuntimeError, TypeError, ValueError, IndexError, AssertionError) as error:
        shape = "×".join(map(str, example.shape))
        raise UserError(f"The model does not run on a {shape} input: {first_line(error)}. Check the size.") from error


def trace(
    model: nn.Module,
    example: Tensor,
    *,
    training_outputs: bool = False,
    observe: Observer | None = None,
    rewrite: contextlib.AbstractContextManager[Any] | None = None,
) -> Graph:
    """The operators that the outputs depend on. `training_outputs` adds any heads that only the loss uses.

    `rewrite` is a TorchFunctionMode that sees the model's calls first, so what it calls in their place is recorded.
    """
    if any(isinstance(module, torch.jit.ScriptModule) for module in model.modules()):
        raise UserError("This model cannot be traced: it holds TorchScript. Pass the Python module it was made from.")
    if any("_orig_mod" in dict(module.named_children()) for module in model.modules()):
        raise UserError("This model cannot be traced under torch.compile. Pass the module that it was made from.")
    forward = getattr(model, "training_outputs", model) if training_outputs else model
    with evaluating(model):
        example = example.clone()
        recorder = Recorder(example, observe)
        with recorder.watching(model), rewrite or contextlib.nullcontext():
            try:
                result = check_runs(forward, example)
            except UserError as error:
                raise TraceFailed(str(error), recorder.ops) from error
    returned = [recorder.resolve(leaf) for leaf in leaves(result)]
    if not any(isinstance(each, Op) for each in returned):
        raise UserError(f"This model cannot be traced: it returns no tensor that depends on its input. {STOP_SOONER}")
    outputs = [each if isinstance(each, Op) else constant(each) for each in returned]  # such as a detector's anchors
    recorded = [*recorder.ops, *(op for op in outputs if op.number < 0)]
    needed = {recorded[0], *outputs}
    for op in reversed(recorded):
        if op in needed:
            needed.update(op.inputs)
            for source in op.inputs:
                source.users.insert(0, op)
    blocks = [name for name, module in model.named_modules() if isinstance(module, Block)]
    return Graph([op for op in recorded if op in needed], outputs, recorder.calls, blocks)
