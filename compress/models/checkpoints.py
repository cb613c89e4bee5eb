"""Reading the tensors of a checkpoint, whichever trainer or wrapper laid them out. No pickled code is run."""

import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor

from compress.errors import UserError, first_line

State = dict[str, Tensor]

# What trainers keep beside the weights. Nothing reads these values, so each is unpickled as a placeholder.
BYSTANDERS = (
    "argparse.Namespace",
    "types.SimpleNamespace",
    *(f"numpy.{name}" for name in ("dtype", "ndarray")),
    *(f"numpy.{core}.multiarray.{name}" for core in ("core", "_core") for name in ("scalar", "_reconstruct")),
    *(f"{module}.{system}Path" for module in ("pathlib", "pathlib._local") for system in ("Posix", "Windows")),
    *(f"datetime.{name}" for name in ("date", "datetime", "timedelta")),
)
# The attributes under which DataParallel, DDP, AveragedModel, torch.compile and the like hold a module.
WRAPPERS = {"module", "_orig_mod", "_fsdp_wrapped_module", "_checkpoint_wrapped_module"}
DENSENET_LEGACY = re.compile(r"(denselayer\d+\.(?:norm|conv))\.([12]\.)")  # norm.1 was renamed to norm1
MAX_NESTING = 4


class _Placeholder:
    def __init__(self, *arguments: Any) -> None:
        pass

    def __setstate__(self, state: Any) -> None:
        pass


def _flattened(content: Mapping, seen: set[int], prefix: str = "", depth: int = 0) -> State:
    """`seen` holds the dicts above and before this one: a pickle can refer to one dict any number of times."""
    seen.add(id(content))
    tensors: State = {}
    for key, value in content.items():
        if isinstance(value, Tensor):
            tensors[f"{prefix}{key}"] = value
        elif isinstance(value, Mapping) and depth < MAX_NESTING and id(value) not in seen:
            tensors |= _flattened(value, seen, f"{prefix}{key}.", depth + 1)
    return tensors


def read_tensors(path: Path) -> State:
    """Every tensor in the file, named by its keys joined with dots."""
    if not path.is_file():
        raise UserError(f"{path} is not a file. Check the path of the weights.")
    try:
        if path.suffix.lower() == ".safetensors":
            return load_file(path)
        with torch.serialization.safe_globals([(_Placeholder, name) for name in BYSTANDERS]):
            return _flattened(torch.load(path, "cpu", weights_only=True), set())
    except Exception as error:  # the unpickler raises whatever a damaged file leads it to
        pickled = re.search(r"GLOBAL (\S+)", str(error))
        cause = f"it pickles {pickled[1]}" if pickled else first_line(error)
        raise UserError(
            f"{path} is damaged or holds more than weights ({cause[:80]}). "
            "Save them with torch.save(model.state_dict(), FILE)."
        ) from error


def plain_name(key: str) -> str:
    """A tensor's name in a module that nothing wraps."""
    *modules, tensor = DENSENET_LEGACY.sub(r"\1\2", key).split(".")
    return ".".join([*(module for module in modules if module not in WRAPPERS), tensor])


def _normalised(direction: Tensor, length: Tensor) -> Tensor:
    shared = [dim for dim in range(direction.ndim) if length.ndim == 0 or length.shape[dim] == 1]
    return direction * (length / torch.linalg.vector_norm(direction, dim=shared, keepdim=True))


# The suffixes of two tensors that PyTorch stores in place of one weight, and how they combine.
SPLIT_WEIGHTS: dict[tuple[str, str], Callable[[Tensor, Tensor], Tensor]] = {
    ("_orig", "_mask"): torch.mul,
    ("_v", "_g"): _normalised,
    (".original1", ".original0"): _normalised,
}


def with_plain_weights(state: State, kept: set[str]) -> State:
    """Multiply out pruning masks and weight normalisation, but for the tensors that the model names in `kept`."""
    state = dict(state)
    for (first, second), combine in SPLIT_WEIGHTS.items():
        stems = [key.removesuffix(first) for key in state if key.endswith(first) and key not in kept]
        for stem in stems:
            if stem + second in state:
                weight = combine(state.pop(stem + first), state.pop(stem + second))
                state[stem.replace("parametrizations.", "")] = weight
    return state
