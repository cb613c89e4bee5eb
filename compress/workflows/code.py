"""A digest of what a model's code does, which its weights cannot show."""

import hashlib
import re
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from compress.card import example_for
from compress.graph.trace import check_runs, evaluating

_PLAIN = bool | int | float | str | slice | torch.dtype | None


class _Calls(TorchFunctionMode):
    """Writes down each PyTorch call that gives a tensor, with its settings and the calls that its tensors came from."""

    def __init__(self, model: nn.Module, example: Tensor) -> None:
        super().__init__()
        self.lines: list[str] = []
        known = {"input": example, **model.state_dict(keep_vars=True)}
        self.names = {id(tensor): (name, weakref.ref(tensor)) for name, tensor in known.items()}

    def _spelt(self, value: Any) -> object:
        if isinstance(value, Tensor):
            name, tensor = self.names.get(id(value), ("", lambda: None))
            if tensor() is value:  # and not an earlier tensor of the same id
                return name
            return tuple(value.shape), f"{value.double().abs().sum().item():.4g}"  # a constant outside the weights
        if isinstance(value, list | tuple):
            return [self._spelt(each) for each in value]
        return value if isinstance(value, _PLAIN) else type(value).__name__

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        call = getattr(func, "__name__", ""), self._spelt(args), self._spelt(sorted((kwargs or {}).items()))
        result = func(*args, **kwargs or {})
        tensors = [
            each for each in (result if isinstance(result, list | tuple) else [result]) if isinstance(each, Tensor)
        ]
        if tensors or call[0] == "__setitem__":
            self.lines.append(repr(call))
        for place, tensor in enumerate(tensors):
            self.names[id(tensor)] = f"{len(self.lines)}.{place}", weakref.ref(tensor)
        return result


def code_fingerprint(model: nn.Module) -> str:
    """Changes with an activation, a stride or the wiring, and not with a comment, the weights or the machine."""
    example = example_for(model)
    calls = _Calls(model, example)
    with evaluating(model), torch.random.fork_rng(devices=[]), calls:
        check_runs(getattr(model, "training_outputs", model), example)
    # Settings that act only in training, such as a rate of stochastic depth, show in how a module describes itself.
    descriptions = [re.sub(r" at 0x\w+", "", module.extra_repr()) for module in model.modules()]
    return hashlib.sha256(ascii((calls.lines, descriptions)).encode()).hexdigest()[:16]
