"""Finding a model's weights in a checkpoint, and loading all of them or none."""

import hashlib
import re
from pathlib import Path

from safetensors.torch import save
from torch import nn

from compress.console import say
from compress.errors import UserError, first_line
from compress.models.checkpoints import State, plain_name, read_tensors, with_plain_weights

# Where a checkpoint holds the model more than once, the first of these entries is taken, as timm does.
PREFERRED = ("state_dict_ema", "model_ema", "state_dict", "model")
# Old checkpoints lack BatchNorm's counter, and torchvision drops the auxiliary heads that only training runs.
OPTIONAL = re.compile(r".*num_batches_tracked|(aux1|aux2|AuxLogits)\..*")
# What AveragedModel, thop and a loss inside a Lightning module add to a state dict.
IGNORED = re.compile(r"n_averaged|(.*\.)?total_(ops|params)|(criterion|loss|loss_fn|loss_func)\..*")


def serialise(model: nn.Module) -> bytes:
    """The content of a safetensors file."""
    return save({key: value.detach().cpu().contiguous().clone() for key, value in model.state_dict().items()})


def fingerprint(model: nn.Module) -> str:
    """Equal for two models only if their weights are."""
    return hashlib.sha256(serialise(model)).hexdigest()[:16]


def _first_of(keys: list[str]) -> str:
    return f"'{keys[0]}'" + (f" and {len(keys) - 1} more" if len(keys) > 1 else "")


def _own_state(model: nn.Module) -> State:
    return {plain_name(key): value for key, value in model.state_dict().items()}


def misfit(model: nn.Module, state: State) -> str | None:
    """Why the weights are not this model's, if they are not."""
    own = _own_state(model)
    needed = [key for key in own if not OPTIONAL.fullmatch(key)]
    if missing := [key for key in needed if key not in state]:
        return f"it lacks {_first_of(missing)}"
    if extra := [key for key in state if key not in own and not IGNORED.fullmatch(key) and not OPTIONAL.fullmatch(key)]:
        return f"the model has no {_first_of(extra)}"
    for key in needed:
        if state[key].shape != own[key].shape:
            return f"its '{key}' has shape {list(state[key].shape)}, and the model's has {list(own[key].shape)}"
    return None


def load_state(model: nn.Module, state: State) -> None:
    """Through the model's own state dict, which carries the version numbers that modules such as MNASNet insist on."""
    own = model.state_dict()
    for key, value in own.items():
        given = state.get(plain_name(key))
        if given is not None and given.shape == value.shape:
            own[key] = given
    model.load_state_dict(own)


def _copies(tensors: State, own: State) -> dict[str, State]:
    """The parts of a checkpoint that may be the model, by the prefix of their keys. The likeliest comes first."""
    first_layer = "." + next(iter(own), "").partition(".")[0]
    starts = ((key, found.start() + 1) for key in tensors for found in re.finditer(re.escape(first_layer), key))
    prefixes = {"", *(key[:start] for key, start in starts)}
    copies = {}
    for prefix in sorted(prefixes):
        part = {key.removeprefix(prefix): value for key, value in tensors.items() if key.startswith(prefix)}
        copies[prefix] = with_plain_weights(part, set(own))
    return dict(sorted(copies.items(), key=lambda copy: -len(copy[1].keys() & own.keys())))


def _rank(prefix: str) -> int:
    entry = prefix.partition(".")[0]
    return PREFERRED.index(entry) if entry in PREFERRED else len(PREFERRED)


def _choose(copies: dict[str, State], own: State, path: Path) -> State:
    best = min(map(_rank, copies))
    chosen, *rivals = (prefix for prefix in copies if _rank(prefix) == best)
    needed = [key for key in own if not OPTIONAL.fullmatch(key)]
    if any(not copies[chosen][key].equal(copies[rival][key]) for rival in rivals for key in needed):
        choices = " or ".join(f"{path}#{prefix.rstrip('.')}" for prefix in (chosen, *rivals))
        raise UserError(f"{path} holds this model more than once. Name the one to load: {choices}.")
    if len(copies) > 1 + len(rivals):
        say(f"{path} holds this model more than once: taking '{chosen.rstrip('.')}'.")
    return copies[chosen]


def load_weights(model: nn.Module, path: Path) -> None:
    """`path` may end in #ENTRY, to load only what the checkpoint holds under that key."""
    entry = ""
    if not path.exists() and "#" in path.name:
        name, _, entry = path.name.rpartition("#")
        path = path.parent / name
    tensors = {plain_name(key): value for key, value in read_tensors(path).items()}
    if entry:
        tensors = {key: value for key, value in tensors.items() if key.startswith(plain_name(f"{entry}."))}
    own = _own_state(model)
    try:
        copies = _copies(tensors, own)
        if fitting := {prefix: state for prefix, state in copies.items() if not misfit(model, state)}:
            return load_state(model, _choose(fitting, own, path))
        cause = misfit(model, next(iter(copies.values())))
    except (RuntimeError, IndexError) as error:  # tensors that cannot be combined or copied
        cause = first_line(error)
    raise UserError(f"{path} does not fit this model: {cause}. Check the model, --classes, --channels and --form.")
