"""Parameters and multiply-accumulates (MACs), counted by fvcore and cross-checked by thop."""

import copy
import math
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from compress.graph.trace import check_runs

with warnings.catch_warnings(action="ignore"):  # fvcore scripts a loss on import, which PyTorch has deprecated
    from fvcore.nn import FlopCountAnalysis
    from fvcore.nn.jit_handles import get_shape

PRODUCTS = ("conv", "linear", "addmm", "matmul", "mm", "bmm", "einsum")
RELUS = ("relu", "relu_", "relu6", "relu6_", "hardtanh", "hardtanh_")
# Operators that fvcore has no rule for, and that are known to hold no products of weights and activations.
WITHOUT_MACS = (
    "add sub mul div neg mean sum sqrt rsqrt pow clamp clone silu gelu sigmoid tanh hardswish hardsigmoid leaky_relu "
    "prelu elu softmax log_softmax max_pool2d avg_pool2d adaptive_max_pool2d pad index_select channel_shuffle expand_as"
)


@dataclass(frozen=True)
class Counts:
    params: int  # BatchNorm and the classifier included
    macs: int  # of convolutions and linear layers, for one image; folding BatchNorm does not change it
    conventions: dict[str, int]  # the papers' three ways to count, with any head that only training uses
    uncounted: tuple[str, ...]  # operators that might hold MACs, and that the counter has no rule for


class _TrainingOutputs(nn.Module):
    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model

    def forward(self, x: Tensor) -> Any:
        return self.model.training_outputs(x)


def _per_element(cost: int) -> Callable[[Any, Any], int]:
    return lambda inputs, outputs: cost * math.prod(get_shape(outputs[0]) or ())


def _analyse(model: nn.Module, example: Tensor) -> tuple[dict[str, int], tuple[str, ...]]:
    analysis = FlopCountAnalysis(model, example).unsupported_ops_warnings(False).uncalled_modules_warnings(False)
    analysis.tracer_warnings("none").set_op_handle(
        **{f"aten::{name}{suffix}": None for name in WITHOUT_MACS.split() for suffix in ("", "_")},
        **{f"aten::{name}": _per_element(1) for name in RELUS},
        **{"aten::batch_norm": _per_element(2)},
    )
    with warnings.catch_warnings(action="ignore"):
        totals = analysis.by_operator()
    kinds = {"conv": ("conv",), "products": PRODUCTS, "norm": ("batch_norm",), "act": RELUS}
    sums = {kind: sum(int(totals[name]) for name in names) // len(example) for kind, names in kinds.items()}
    return sums, tuple(sorted(analysis.unsupported_ops()))


@torch.no_grad()
def count(model: nn.Module, example: Tensor) -> Counts:
    """Count `model` for one image of `example`'s size. The model is left exactly as it was."""
    model = copy.deepcopy(model).eval()
    check_runs(model, example)
    deployed, uncounted = _analyse(model, example)
    whole = _analyse(_TrainingOutputs(model).eval(), example)[0] if hasattr(model, "training_outputs") else deployed
    conventions = {
        "conv": whole["conv"],
        "conv+bn": whole["products"] + whole["norm"],
        "conv+bn+act": whole["products"] + whole["norm"] + whole["act"],
    }
    return Counts(sum(p.numel() for p in model.parameters()), deployed["products"], conventions, uncounted)


def thop_macs(model: nn.Module, example: Tensor) -> int:
    """thop's count of the same layers. It sees only Conv2d and Linear modules, and not their subclasses."""
    import thop

    others = {type(module) for module in model.modules() if not any(module.children())} - {nn.Conv2d, nn.Linear}
    leaves = dict.fromkeys(others - {nn.Sequential}, lambda *_: None)  # or thop would add BatchNorm and pooling
    with warnings.catch_warnings(action="ignore"):
        macs, _ = thop.profile(copy.deepcopy(model).eval(), (example,), custom_ops=leaves, verbose=False)
    return int(macs) // len(example)
