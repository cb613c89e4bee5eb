"""The registry of rules.

A rule has the signature of its PyTorch function. It gets an `Op` in place of each tensor that depends on the input,
and returns the operator, or None for a use that it cannot express.
"""

from collections.abc import Callable, Sequence

from torch import Tensor

from compress.graph.ops import Op

Rule = Callable[..., Op | list[Op] | None]
RULES: dict[str, Rule] = {}


def rule(*functions: str) -> Callable[[Rule], Rule]:
    """Functions are named without the underscores around them, so `add` stands for `add_` and `__add__` too."""

    def register(handler: Rule) -> Rule:
        RULES.update(dict.fromkeys(functions, handler))
        return handler

    return register


def pair(value: int | Sequence[int]) -> tuple[int, int]:
    return (value, value) if isinstance(value, int) else (value[0], value[-1])


def are_constant(*values: object) -> bool:
    return not any(isinstance(value, Op) for value in values)


def constant(value: Tensor) -> Op:
    return Op("constant", [], {"value": value}, tuple(value.shape))
