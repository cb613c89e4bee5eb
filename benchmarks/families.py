"""The smallest model of each convolutional family in timm and torchvision: does it prune, and does it compile?

What has been found is kept in OUT.json, so a run that is stopped continues where it was.
"""

import contextlib
import json
import math
import multiprocessing
import tempfile
from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import timm
import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_parameter_registration_hook
from torch.overrides import TorchFunctionMode
from torchvision import models as torchvision_models

import compress
from benchmarks import common
from compress.console import hushed, say
from compress.errors import UserError, first_line
from compress.files import write_text
from compress.report.table import Table
from compress.runtimes.reference import outputs_of
from tests.weights import lively

MACS, TOLERANCE, CLASSES = 0.6, 1e-4, 10
SIDES = (64, 96, 128, 224, 256, 299)  # a model gets the first that it runs on
PRODUCTS = {"matmul", "__matmul__", "bmm", "einsum", "scaled_dot_product_attention", "multi_head_attention_forward"}
LEAST_WINDOWS = 5  # more than a stem and the steps between four stages need
PASSED = "yes"
NOTES = [
    "A family is one of the library's modules, and its model is the one with the fewest parameters, timm's test_ "
    f"models aside. It is convolutional if at least {LEAST_WINDOWS} of its convolutions have overlapping windows, and "
    "it takes no matrix products outside its linear layers, as attention does.",
    f"Prunes: l1 reaches {MACS} of the MACs, and the saved folder reloads with the same outputs.",
    f"Native: the unpruned model compiles, and is within {TOLERANCE:g} of PyTorch's largest output on a new input.",
]


def families() -> dict[str, list[str]]:
    members = defaultdict(list)
    for module in timm.list_modules():
        members[f"timm:{module}"] = [f"timm:{name}" for name in timm.list_models("", module, exclude_filters="test_*")]
    for name in torchvision_models.list_models(torchvision_models):
        module = torchvision_models.get_model_builder(name).__module__.rpartition(".")[2]
        members[f"torchvision:{module}"].append(f"torchvision:{name}")
    return dict(sorted(members.items()))


class _Sketching(TorchFunctionMode):
    """For the meta device: skips the initialisation of weights, and counts the layers that tell a family's kind."""

    windows = products = 0

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = function.__name__, kwargs or {}
        tensor = args[0] if args else kwargs.get("tensor")
        if name.endswith("_") and not name.endswith("__") and isinstance(tensor, Tensor) and tensor.is_meta:
            return tensor
        if name in ("linspace", "arange", "tensor"):  # some constructors read these values
            kwargs.setdefault("device", "cpu")
        self.products += name in PRODUCTS
        if name == "conv2d":
            stride = args[3] if len(args) > 3 else kwargs.get("stride", 1)
            self.windows += max(args[1].shape[2:]) > int(np.max(stride))
        return function(*args, **kwargs)


def _sketch(name: str, most: float = math.inf) -> nn.Module | None:
    """On the meta device. None as soon as it has more than `most` parameters."""
    total = 0

    def add(module: nn.Module, key: str, parameter: Tensor) -> None:
        nonlocal total
        total += parameter.numel()
        if total > most:
            raise OverflowError

    zoo, _, member = name.partition(":")
    create = timm.create_model if zoo == "timm" else torchvision_models.get_model
    stop_early = register_module_parameter_registration_hook(add)
    with stop_early, torch.device("meta"), _Sketching(), contextlib.suppress(OverflowError):
        return create(member)
    return None


def representative(members: list[str]) -> dict[str, Any]:
    """A family's smallest model, and the side of its input if it is convolutional."""
    fewest, chosen = math.inf, None
    for name in reversed(members):  # tiny and small sort late, and finding them early saves building the rest
        if (model := _sketch(name, fewest)) and (count := sum(map(Tensor.numel, model.parameters()))) < fewest:
            fewest, chosen = count, (name, model)
    assert chosen
    name, model = chosen
    for side in SIDES:
        with contextlib.suppress(RuntimeError, AssertionError, ValueError), torch.no_grad(), _Sketching() as seen:
            model(torch.empty(2, 3, side, side, device="meta"))  # in training mode, which sets its statistics
            return {"model": name, "side": side if seen.windows >= LEAST_WINDOWS and not seen.products else None}
    assert seen.products, f"{name} runs at none of the sizes"
    return {"model": name, "side": None}


def prunes(model: nn.Module, example: Tensor) -> str:
    small = compress.swap(model, "l1", example, macs=MACS)
    share = compress.count(small, example).macs / compress.count(model, example).macs
    if share > MACS + 0.01:
        return f"keeps {share:.2f} of its MACs"
    with tempfile.TemporaryDirectory() as folder:
        compress.save(small, Path(folder, "small"))
        return PASSED if compress.load(Path(folder, "small"))(example).equal(small(example)) else "reloads changed"


def compiles(model: nn.Module, example: Tensor) -> str:
    images = torch.randn_like(example).numpy()
    got, (wanted,) = compress.compile(model, example, "native")(images), outputs_of(model, images)
    error = np.abs(got - wanted).max() / np.abs(wanted).max()
    return PASSED if error <= TOLERANCE else f"off by {error:.1e}"


CHECKS = {"prunes": prunes, "native": compiles}


def _outcome(check: Callable[[nn.Module, Tensor], str], name: str, side: int) -> str:
    torch.manual_seed(0)
    example = torch.randn(1, 3, side, side)
    try:
        with hushed():
            return check(lively(compress.create(name, CLASSES, side), example), example)
    except UserError as error:
        return f"refused: {first_line(error)}"
    except Exception as error:
        return f"crashed: {type(error).__name__}: {first_line(error)}"


def in_child(work: Callable[[], str], seconds: float) -> str:
    context = multiprocessing.get_context("fork")
    answers = context.SimpleQueue()
    child = context.Process(target=lambda: answers.put(work()[:1000]))
    child.start()
    child.join(seconds)
    if child.is_alive():
        child.kill()
        child.join()
        return f"took more than {seconds:g} s"
    return f"crashed: exit status {child.exitcode}" if answers.empty() else answers.get()


def survey(found: dict[str, dict[str, Any]], seconds: float, retry: bool) -> Iterator[str]:
    """Fills in `found`, and yields a line after each step."""
    for family, members in families().items():
        if family not in found:
            found[family] = representative(members)
            yield f"{family}: {found[family]}"
        row = found[family]
        for column, check in CHECKS.items():
            if row["side"] and (column not in row or (retry and row[column] != PASSED)):
                row[column] = in_child(partial(_outcome, check, row["model"], row["side"]), seconds)
                yield f"{row['model']}, {column}: {row[column]}"


def main() -> None:
    parser = common.parser(__doc__, "families")
    parser.add_argument("--seconds", type=float, default=600, help="the limit for each check")
    parser.add_argument("--retry", action="store_true", help="run the checks that failed again")
    arguments = parser.parse_args()
    torch.set_num_threads(1)  # a forked child cannot use its parent's threads
    state = arguments.out.with_suffix(".json")
    found = json.loads(state.read_text()) if state.exists() else {}
    for line in survey(found, arguments.seconds, arguments.retry):
        write_text(state, json.dumps(found, indent=1))
        say(line)
    rows = [
        {"family": family, "model": row["model"].partition(":")[2], "input": f"{row['side']} px"}
        | {column: row[column] for column in CHECKS}
        for family, row in found.items()
        if row["side"]
    ]
    pruned, compiled = (sum(row[column] == PASSED for row in rows) for column in CHECKS)
    answer = (
        f"Of {len(rows)} convolutional families, {pruned} ({pruned / len(rows):.0%}) prune to {MACS} of their MACs, "
        f"and {compiled} ({compiled / len(rows):.0%}) compile on native and match PyTorch."
    )
    others = ", ".join(family for family, row in found.items() if not row["side"])
    notes = [*NOTES, f"Not convolutional: {others}."]
    common.publish(arguments.out, "Families", answer, Table.of("families", "Each family", rows, notes, keys=2))


if __name__ == "__main__":
    main()
