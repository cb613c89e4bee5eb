"""A name for what a model computes, which takes one run of it to find."""

import hashlib
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.weak import WeakIdKeyDictionary

from compress.graph.copying import tensors_in
from compress.graph.trace import evaluating
from compress.outputs import leaves, names

LIBRARIES = ("torch.nn.", "timm.", "torchvision.", "compress.")


class _Calls(TorchDispatchMode):
    """Hashes each operator with its arguments. A tensor is spelt by its number, and a constant by its values too."""

    def __init__(self, example: Tensor) -> None:
        super().__init__()
        self.digest = hashlib.sha256(repr((example.shape, example.dtype)).encode())
        self.numbers, self.count = WeakIdKeyDictionary({example: 0}), 0
        self.all_read = True

    def _number(self, tensor: Tensor) -> None:
        self.count += 1
        self.numbers[tensor] = self.count

    def spelt(self, value: Any) -> Any:
        if isinstance(value, dict):
            return [(key, self.spelt(item)) for key, item in value.items()]
        if isinstance(value, list | tuple):
            return [self.spelt(item) for item in value]
        if not isinstance(value, Tensor):
            return value
        if value.is_quantized or value.layout != torch.strided:
            self.all_read = False
        elif value not in self.numbers:
            self._number(value)
            self.digest.update(value.detach().flatten().contiguous().view(torch.uint8).numpy().data)
        return self.numbers.get(value), value.shape, value.dtype

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.digest.update(repr((str(func), self.spelt(args), self.spelt(kwargs))).encode())
        result = func(*args, **(kwargs or {}))
        for tensor in tensors_in(result):
            self._number(tensor)
        return result


def _runs_library_code(module: nn.Module) -> bool:
    has_additions = module._forward_hooks or module._forward_pre_hooks or any(map(callable, vars(module).values()))
    return type(module).__module__.startswith(LIBRARIES) and not has_additions


def computation_digest(model: nn.Module, example: Tensor) -> str | None:
    """Of the operators that run on `example`, their weights, and the modules' names. Not of the example's values.

    None for a model with tensors of no plain layout, or with a user's own code. One run does not show all that such
    code means to an exporter: a TorchScript function holds branches that were not taken, and `.data` runs as `detach`.
    """
    if not all(map(_runs_library_code, model.modules())):
        return None
    calls = _Calls(example := example.clone())
    with evaluating(model), calls:
        outputs = model(example)
    modules = [(name, type(module).__qualname__) for name, module in model.named_modules()]
    calls.digest.update(repr((calls.spelt(leaves(outputs)), names(outputs), modules)).encode())
    return calls.digest.hexdigest() if calls.all_read else None
