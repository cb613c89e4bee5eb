"""Parameters and multiply-accumulates (MACs), counted by PyTorch's own counter and cross-checked by fvcore and thop."""

import contextlib
import math
import warnings
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import FlopCounterMode

from compress.graph.copying import copy_model
from compress.graph.trace import check_runs, evaluating, example_like
from compress.outputs import leaves

LARGE_INPUT = 1 << 22  # values
FVCORE_PIXELS = 2**20  # its tracer has to run the model for real, and keeps the activations
FVCORE_PRODUCTS = ("conv", "linear", "addmm", "matmul", "mm", "bmm", "einsum")
RELUS = ("relu", "hardtanh")  # ReLU6 is a hardtanh
# Besides views and elementwise operators, those whose names hold one of these words multiply no weights.
WITHOUT_MACS = (
    "norm pool pool1d pool2d upsample grid pad pad1d pad2d softmax mean sum var std max min amax amin argmax topk sort "
    "cat stack split unbind view copy index gather shuffle unshuffle roll flip repeat im2col col2im fill scalar lift "
    "arange linspace empty zeros ones full eye hardswish hardsigmoid hardtanh prelu glu gelu sigmoid floor"
)


@dataclass(frozen=True)
class Counts:
    params: int  # BatchNorm and the classifier included
    macs: int  # of convolutions, linear layers and matrix products, for one image; folding BatchNorm does not change it
    conventions: dict[str, int]  # the papers' three ways to count, with any head that only training uses
    uncounted: tuple[str, ...]  # operators that might hold MACs, and that the counter has no rule for


class _Outputs(TorchDispatchMode):
    """How many numbers each operator gives out, and which operators might hold MACs."""

    def __init__(self) -> None:
        super().__init__()
        self.elements: Counter[str] = Counter()
        self.might_multiply: set[str] = set()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        name = func.overloadpacket.__name__
        self.elements[name.strip("_")] += sum(tensor.numel() for tensor in leaves(result)[:1])
        known = func.is_view or torch.Tag.pointwise in func.tags or set(name.split("_")) & set(WITHOUT_MACS.split())
        if not known:
            self.might_multiply.add(name)
        return result


def _analyse(forward: Callable[[Tensor], Any], example: Tensor) -> tuple[dict[str, int], tuple[str, ...]]:
    """The totals for one image by kind, and the operators without a rule."""
    with FlopCounterMode(display=False) as counter, _Outputs() as outputs:
        check_runs(forward, example.clone())
    macs = {op.__name__: flops // 2 for op, flops in counter.get_flop_counts().get("Global", {}).items()}
    totals = {
        "conv": sum(number for name, number in macs.items() if "conv" in name),
        "products": sum(macs.values()),
        "norm": 2 * sum(number for name, number in outputs.elements.items() if "batch_norm" in name),
        "act": sum(outputs.elements[name] for name in RELUS),
    }
    uncounted = tuple(f"aten::{name}" for name in sorted(outputs.might_multiply - macs.keys()))
    return {kind: total // len(example) for kind, total in totals.items()}, uncounted


def on_a_copy[Counted](counter: Callable[[nn.Module, Tensor], Counted], model: nn.Module, example: Tensor) -> Counted:
    """A large input goes to the meta device, where tensors have a shape and take no memory.

    A small one runs for real, which is quicker and sees weights that share memory. So does a model that reads values,
    or makes tensors on a device of its own choice.
    """

    def run_on(device: torch.device | str) -> Counted:
        with torch.inference_mode(False), warnings.catch_warnings(action="ignore"):
            twin = copy_model(model).to(device).requires_grad_(False)
            with evaluating(twin):
                return counter(twin, example.to(device))

    if example.numel() > LARGE_INPUT:
        with contextlib.suppress(Exception):  # the real run reports whatever is a fault of the model itself
            return run_on("meta")
    return run_on(example.device)


def _count(model: Any, example: Tensor) -> tuple[int, dict[str, int], tuple[str, ...]]:
    deployed, uncounted = _analyse(model, example)
    whole = _analyse(model.training_outputs, example)[0] if hasattr(model, "training_outputs") else deployed
    conventions = {
        "conv": whole["conv"],
        "conv+bn": whole["products"] + whole["norm"],
        "conv+bn+act": whole["products"] + whole["norm"] + whole["act"],
    }
    if unseen := getattr(model, "unsupported", None):  # the nodes of an ONNX file that PyTorch does not compute
        uncounted += (str(unseen),)
    return deployed["products"], conventions, uncounted


def count(model: nn.Module, example: Tensor) -> Counts:
    """Count `model` for one image of `example`'s size. The model is left exactly as it was."""
    params = sum(parameter.numel() for parameter in model.parameters())
    return Counts(params, *on_a_copy(_count, model, example_like(model, example)))


def _thop_macs(model: nn.Module, example: Tensor) -> int:
    import thop

    others = {type(module) for module in model.modules() if not any(module.children())} - {nn.Conv2d, nn.Linear}
    leaves = dict.fromkeys(others - {nn.Sequential}, lambda *_: None)  # or thop would add BatchNorm and pooling
    macs, _ = thop.profile(model, (example,), custom_ops=leaves, verbose=False)
    return int(macs) // len(example)


def thop_macs(model: nn.Module, example: Tensor) -> int:
    """thop's count of the same layers. It sees only Conv2d and Linear modules, and not their subclasses."""
    return on_a_copy(_thop_macs, model, example)


class _TensorOutputs(nn.Module):
    """fvcore fails on a None or a number among a model's outputs."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, x: Tensor) -> list[Tensor]:
        return leaves(self.model(x))


@torch.no_grad()
def fvcore_macs(model: nn.Module, example: Tensor) -> int | None:
    """fvcore's count of the same layers, or None for an input of more than `FVCORE_PIXELS`."""
    if len(example) * math.prod(example.shape[2:]) > FVCORE_PIXELS:
        return None
    with warnings.catch_warnings(action="ignore"):  # fvcore scripts a loss on import, which PyTorch has deprecated
        from fvcore.nn import FlopCountAnalysis

        analysis = FlopCountAnalysis(_TensorOutputs(copy_model(model)).eval(), example.clone())
        analysis.unsupported_ops_warnings(False).uncalled_modules_warnings(False).tracer_warnings("none")
        totals = analysis.by_operator()
    return sum(int(totals[name]) for name in FVCORE_PRODUCTS) // len(example)
