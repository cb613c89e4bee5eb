"""Turning computed weights into plain ones, which can be sliced and refitted."""

from typing import Literal

from torch import nn
from torch.nn.utils import parametrize, prune, remove_spectral_norm, remove_weight_norm
from torch.nn.utils.spectral_norm import SpectralNorm, SpectralNormLoadStateDictPreHook
from torch.nn.utils.weight_norm import WeightNorm

from compress.card import Edit
from compress.graph.trace import evaluating


class Materialise(Edit):
    """Each pruning mask, weight norm or parametrization within `layer` gives way to the weight that it computes."""

    edit: Literal["materialise"] = "materialise"
    layer: str = ""

    def apply(self, model: nn.Module) -> None:
        with evaluating(model):  # in training, a spectral norm would take one more step
            for module in list(model.get_submodule(self.layer).modules()):
                _remove_hooks(module)
                _remove_parametrizations(module)


def has_computed_weights(model: nn.Module) -> bool:
    return any(parametrize.is_parametrized(module) or _weight_hooks(module) for module in model.modules())


def _weight_hooks(module: nn.Module) -> list[prune.BasePruningMethod | WeightNorm | SpectralNorm]:
    hooks = module._forward_pre_hooks.values()
    return [hook for hook in hooks if isinstance(hook, prune.BasePruningMethod | WeightNorm | SpectralNorm)]


def _remove_hooks(module: nn.Module) -> None:
    for hook in _weight_hooks(module):
        if isinstance(hook, WeightNorm):
            remove_weight_norm(module, hook.name)
        elif isinstance(hook, SpectralNorm):
            remove_spectral_norm(module, hook.name)
            # That leaves behind a hook which would ask a checkpoint for the norm's own tensors.
            for key, wrapped in list(module._load_state_dict_pre_hooks.items()):
                if isinstance(getattr(wrapped, "hook", None), SpectralNormLoadStateDictPreHook):
                    del module._load_state_dict_pre_hooks[key]
        else:
            prune.remove(module, hook._tensor_name)


def _remove_parametrizations(module: nn.Module) -> None:
    if not parametrize.is_parametrized(module):
        return
    # A copy shares its generated class with the original, and the removal deletes a property of that class.
    shared = type(module)
    module.__class__ = type(shared.__name__, shared.__bases__, dict(vars(shared)))
    for name, _ in list(module.get_submodule("parametrizations").named_children()):
        trainable = any(p.requires_grad for p in module.get_submodule(f"parametrizations.{name}").parameters())
        parametrize.remove_parametrizations(module, name)
        if trainable:  # without gradients, a weight that is made of several comes back as a buffer
            setattr(module, name, nn.Parameter(getattr(module, name).detach()))
