"""Copying any model."""

import copy

from torch import Tensor, nn


def copy_model[Model: nn.Module](model: Model) -> Model:
    """`copy.deepcopy`, also for modules that hold a tensor computed from their parameters, which it refuses.

    `torch.nn.utils.prune` and `weight_norm` leave such a `weight`, and compute it afresh before each call.
    """
    held = (value for module in model.modules() for value in tensors_in(vars(module)))
    detached = {id(tensor): tensor.detach().clone() for tensor in held if not tensor.is_leaf}
    return copy.deepcopy(model, detached)


def float_copy[Model: nn.Module](model: Model) -> Model:
    """On the CPU, in float32 and in eval mode."""
    twin = copy_model(model).cpu().float()
    twin.eval()  # which returns None if the model overrides train() and returns nothing
    return twin


def tensors_in(value: object) -> list[Tensor]:
    """The tensors at any depth of dicts, lists and tuples."""
    if isinstance(value, dict):
        value = list(value.values())
    if isinstance(value, list | tuple):
        return [tensor for item in value for tensor in tensors_in(item)]
    return [value] if isinstance(value, Tensor) else []
