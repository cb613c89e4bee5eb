"""Watching the PyTorch functions that a model calls, and noting an operator for each that its input flows through."""

import contextlib
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any

from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakTensorKeyDictionary

from compress.errors import UserError
from compress.graph.ops import Op
from compress.graph.rules import RULES, moves
from compress.outputs import leaves, map_leaves

Observer = Callable[[Op, Tensor], None]  # gets each layer that has weights, and its input as the layer saw it
STOP_SOONER = "If it ends in a threshold or non-maximum suppression, pass a module that stops before that."
COPIES = {"contiguous", "clone", "detach", "data", "float", "to", "type", "type_as"}
READS_VALUES = {"__bool__", "__int__", "__float__", "__index__", "__array__", "item", "tolist", "numpy"}
# These take only a shape or a type from their first tensor, and the next from their second.
MAKE_CONSTANTS = {"zeros_like", "ones_like", "full_like", "new_zeros", "new_ones", "new_full", "new_tensor"}
SHAPED_BY_SECOND = {"to", "type_as", "view_as", "reshape_as", "expand_as"}


def _name_of(func: Any) -> str:
    name = getattr(func, "__name__", "")
    return func.__self__.__name__ if name == "__get__" else name  # a property, such as Tensor.mT


def _overwrites_first(name: str) -> bool:
    plain = name.endswith("_") and not name.endswith("__")
    return plain or name in ("__setitem__", "__iadd__", "__isub__", "__imul__", "__idiv__", "__itruediv__")


def _version(tensor: Tensor) -> int:
    """It rises with each write. A weight that was made in inference mode has none, and cannot be written to."""
    return 0 if tensor.is_inference() else tensor._version


def _operators(name: str, func: Any, args: Any, kwargs: Any, results: list[Tensor]) -> Op | list[Op] | None:
    if not results[0].is_floating_point():
        return None
    if name in COPIES:
        return args[0]
    if name in moves.RESHAPES:
        return moves.reshaped(args[0], tuple(results[0].shape))
    if name == "expand_as":
        name, func, args, kwargs = "expand", Tensor.expand, (args[0], results[0].shape), {}
    if name == "copy" and isinstance(args[1], Op):
        name, func, args, kwargs = "expand", Tensor.expand, (args[1], results[0].shape), {}
    kwargs = {"dim" if key == "axis" else key: value for key, value in kwargs.items()}  # PyTorch takes either
    with contextlib.suppress(TypeError):  # an argument that the rule does not take, such as alpha=
        if name in RULES and (made := RULES[name](*args, **kwargs)):
            return made
    return moves.moved(name, func, args, kwargs, len(results))


class Recorder(TorchFunctionMode):
    """It keeps no activation alive, so a trace takes no more memory than a plain call."""

    def __init__(self, example: Tensor, observe: Observer | None = None) -> None:
        super().__init__()
        self.ops: list[Op] = []
        self.calls: Counter[str] = Counter()  # of each module
        self._observe = observe
        self._running: list[tuple[str, nn.Module | None]] = [("", None)]
        self._made_by = WeakTensorKeyDictionary()
        self._record(Op("input", []), example)

    def resolve(self, value: Any) -> Any:
        """The operator that made `value`, or `value` itself if it does not depend on the input."""
        return self._made_by.get(value, value) if isinstance(value, Tensor) else value

    def _record(self, op: Op, result: Tensor) -> None:
        if op.number < 0:
            op.shape = tuple(result.shape)
            constants = [source for source in op.inputs if source.number < 0]
            for each in (*constants, op):
                each.number, (each.layer, each.module) = len(self.ops), self._running[-1]
                self.ops.append(each)
        self._made_by[result] = op

    def _update_aliases(self, written: Tensor) -> None:
        memory = written.untyped_storage()
        for tensor, stale in list(self._made_by.items()):
            if tensor is not written and tensor.untyped_storage() is memory:
                self._record(moves.written_through(stale, tensor, self._made_by[written], written), tensor)

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        full_name, kwargs = _name_of(func), kwargs or {}
        name = full_name.strip("_")
        op_args, op_kwargs = map_leaves(self.resolve, (args, kwargs), Tensor)
        operands = op_args[:1] if name in SHAPED_BY_SECOND else (op_args, op_kwargs)
        inputs = leaves(operands, Op)
        if not inputs or name in MAKE_CONSTANTS:
            return func(*args, **kwargs)
        if full_name in READS_VALUES:
            raise UserError(
                f"This model cannot be traced: '{self._running[-1][0] or 'forward'}' reads a tensor's values in "
                f"Python, so what it computes may depend on the image. {STOP_SOONER}"
            )
        if _overwrites_first(full_name) and isinstance(op_args[0], Tensor):  # a constant, whose old values matter
            op_args = (op_args[0].clone(), *op_args[1:])
        versions = {id(leaf): _version(leaf) for leaf in leaves((args, kwargs), Tensor)}
        result = func(*args, **kwargs)
        results = leaves(args[0] if name == "setitem" else result, Tensor)
        if not results or versions.get(id(results[0])) == _version(results[0]):  # unchanged, as by an idle dropout
            return result
        made = _operators(name, func, op_args, op_kwargs, results)
        made = made or [Op("unknown", inputs, {"function": name}) for _ in results]
        for op, tensor in zip(made if isinstance(made, list) else [made], results, strict=True):
            self._record(op, tensor)
            if id(tensor) in versions:
                self._update_aliases(tensor)
            if self._observe and op.macs and name not in COPIES:
                self._observe(op, args[0] if args else kwargs["input"])
        return result

    @contextlib.contextmanager
    def watching(self, model: nn.Module) -> Iterator[None]:
        names = {module: name for name, module in model.named_modules()}

        def enter(module: nn.Module, _: Any) -> None:
            self.calls[names[module]] += 1
            self._running.append((names[module], module))

        def leave(*_: Any) -> None:
            self._running.pop()

        with contextlib.ExitStack() as hooks:
            for module in names:
                hooks.enter_context(module.register_forward_pre_hook(enter))
                hooks.enter_context(module.register_forward_hook(leave))
            with self:
                yield
