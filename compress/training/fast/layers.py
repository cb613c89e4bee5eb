"""Which modules have a faster equal, and lending it to them for the length of a call."""

import contextlib
from collections.abc import Callable, Iterator
from functools import cache, partial
from typing import Any

import torch
import torch.nn.functional as F
from timm.layers import BatchNormAct2d
from torch import Tensor, nn

from compress.blocks import Ghost
from compress.blocks.layers import ConvUnit
from compress.training.fast.depthwise import Depthwise
from compress.training.fast.linking import pixels
from compress.training.fast.norm import Norm, Parts, moments

Forward = Callable[[Tensor], Tensor]
MOST = torch.finfo(torch.float32).max  # not infinity, which Halide assumes away
CLAMPS: dict[type, tuple[float, float]] = {nn.Identity: (-MOST, MOST), nn.ReLU: (0, MOST), nn.ReLU6: (0, 6)}


@cache
def _parts(mix: Callable[..., Any]) -> Parts:
    """A block's `mix` is linear in each argument, so three calls give its coefficients."""
    return tuple((a, b, gated - b) for a, b, gated in zip(mix(1, 0, 0), mix(0, 1, 0), mix(0, 1, 1), strict=True))


def _is_usual(norm: nn.Module) -> bool:
    return isinstance(norm, nn.BatchNorm2d) and norm.affine and norm.track_running_stats and norm.momentum is not None


def _fusable(norm: nn.Module, act: nn.Module) -> bool:
    hooked = any(module._forward_hooks or module._forward_pre_hooks for module in (norm, act))  # they would not run
    return type(norm) is nn.BatchNorm2d and _is_usual(norm) and type(act) in CLAMPS and not hooked


def _normalise(norm: nn.BatchNorm2d, act: nn.Module, x: Tensor, block: Ghost | None = None) -> Tensor:
    """BatchNorm and `act`, or with `block` everything from its main half to its output."""
    assert norm.running_mean is not None and norm.running_var is not None and norm.num_batches_tracked is not None
    ones = torch.ones(x.shape[1])
    weight = block.cheap.conv.weight.view(-1) if block else ones
    gate = block.gate.weight.view(-1) if block and block.gate else ones * 0
    if norm.training:
        means, mean, variance = moments(x)
        count = x.numel() // x.shape[1]
        with torch.no_grad():
            norm.running_mean.lerp_(mean * weight, norm.momentum or 0)
            norm.running_var.lerp_(variance * weight.square() * (count / (count - 1)), norm.momentum or 0)
            norm.num_batches_tracked.add_(1)
    else:
        means, mean, variance = torch.zeros(x.shape[:2]), norm.running_mean, norm.running_var
    numbers = block.offset if block else 0, norm.eps, *CLAMPS[type(act)]
    vectors = means, mean, variance, weight, norm.weight, norm.bias, gate
    return Norm.apply(_parts(block.mix) if block else ((0, 1, 0),), numbers, x, *vectors)


def _norm_act(norm: nn.BatchNorm2d, act: nn.Module, x: Tensor) -> Tensor:
    if not norm.training and torch.is_grad_enabled():  # the kernel's gradient is that of the batch's own statistics
        return act(nn.BatchNorm2d.forward(norm, x))
    return _normalise(norm, act, x) if type(act) in CLAMPS else act(_normalise(norm, nn.Identity(), x))


def _chain(modules: list[nn.Module], x: Tensor) -> Tensor:
    while modules:
        if len(modules) > 1 and isinstance(modules[0], nn.BatchNorm2d) and _fusable(*modules[:2]):
            x, modules = _norm_act(modules[0], modules[1], x), modules[2:]
        else:
            x, modules = modules[0](x), modules[1:]
    return x


def _ghost(block: Ghost, x: Tensor) -> Tensor:
    norm = block.cheap.norm
    if not (isinstance(norm, nn.BatchNorm2d) and norm.training):
        return Ghost.forward(block, x)
    return block.order(_normalise(norm, block.cheap.act, block.main(x), block))


def _pointwise(conv: nn.Conv2d, x: Tensor) -> Tensor:
    return F.linear(pixels(x), conv.weight.flatten(1), conv.bias).permute(0, 3, 1, 2)


def _convolution(conv: nn.Conv2d) -> Forward | None:
    pairs = conv.kernel_size, conv.stride, conv.padding
    if conv.padding_mode != "zeros" or conv.dilation != (1, 1) or any(len(set(pair)) > 1 for pair in pairs):
        return None
    window = tuple(pair[0] for pair in pairs)
    if conv.groups == 1 and window == (1, 1, 0):
        return partial(_pointwise, conv)
    if conv.groups == conv.in_channels == conv.out_channels and conv.bias is None and conv.kernel_size[0] <= 5:
        return lambda x: Depthwise.apply(window, x, conv.weight.flatten(1).contiguous())
    return None


def _faster(module: nn.Module) -> Forward | None:
    """Modules are told by their class's own forward(), so that a subclass that computes anything else is left alone."""
    own = type(module).forward
    match module:
        case nn.Conv2d() if type(module) is nn.Conv2d:
            return _convolution(module)
        case BatchNormAct2d(drop=nn.Identity()) if own is BatchNormAct2d.forward and _is_usual(module):
            return partial(_norm_act, module, module.act)
        case nn.BatchNorm2d() if own is nn.BatchNorm2d.forward and _is_usual(module):
            return partial(_norm_act, module, nn.Identity())
        case ConvUnit():
            return partial(_chain, [module.conv, module.norm, module.act])
        case nn.Sequential() if own is nn.Sequential.forward:
            return partial(_chain, list(module))
        case Ghost(cheap=cheap, bounded=False) if cheap.conv.kernel_size == (1, 1) and _fusable(cheap.norm, cheap.act):
            return partial(_ghost, module)
    return None


def _either(module: nn.Module, forward: Forward, *args: Any, **kwargs: Any) -> Any:
    match args:
        case (Tensor(ndim=4, dtype=torch.float32) as x,) if not kwargs and not torch.is_autocast_enabled("cpu"):
            return forward(x)
    return type(module).forward(module, *args, **kwargs)


class FastLayers:
    """For models on the CPU. They compute the same, up to rounding, and are not changed outside `installed`."""

    def __init__(self, model: nn.Module) -> None:
        modules = (module for module in model.modules() if "forward" not in vars(module))
        self.forwards = {
            module: partial(_either, module, forward) for module in modules if (forward := _faster(module))
        }

    @contextlib.contextmanager
    def installed(self) -> Iterator[None]:
        for module, forward in self.forwards.items():
            vars(module)["forward"] = forward
        try:
            yield
        finally:
            for module in self.forwards:
                del vars(module)["forward"]
