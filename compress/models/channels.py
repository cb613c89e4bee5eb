"""How many channels a network's input has, and how they are normalised."""

import contextlib
from collections.abc import Sequence
from statistics import fmean

import torch
from torch import Tensor, nn

from compress.card import MAX_CHANNELS, Preprocess, Size
from compress.errors import UserError
from compress.files import validate
from compress.models.probe import run_once

Values = float | str | Sequence[float]  # one for all channels, or one for each; as text, joined by commas
LARGEST_MEAN = 16  # pixels run from 0 to 1, so a mean above this was measured on another scale


class _Reached(Exception):
    """Ends a forward pass at its first convolution."""


def infer_channels(model: nn.Module, size: Size) -> int:
    """From the first convolution to run. What comes before it may multiply the channels, as space-to-depth does."""
    convolutions = [module for module in model.modules() if isinstance(module, nn.Conv2d | nn.ConvTranspose2d)]
    channels = convolutions[0].in_channels if convolutions else 3

    def stop(convolution: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        nonlocal channels
        channels = max(1, 3 * int(convolution.in_channels) // inputs[0].shape[1])  # type: ignore[arg-type]
        raise _Reached

    if convolutions:
        with contextlib.ExitStack() as hooks, contextlib.suppress(Exception):  # the user's code may reject RGB sooner
            for convolution in convolutions:
                hooks.enter_context(convolution.register_forward_pre_hook(stop))
            run_once(model, torch.zeros(1, 3, *size))
    return channels


def adapt_stem(model: nn.Module, channels: int) -> None:
    """Give an RGB network's first convolution other inputs. As in timm, grey images give the outputs that they did."""
    from timm.models import adapt_input_conv

    stem = next(module for module in model.modules() if isinstance(module, nn.Conv2d) and module.in_channels == 3)
    stem.weight, stem.in_channels = nn.Parameter(adapt_input_conv(channels, stem.weight.detach())), channels


def numbers(values: Values | None, name: str) -> tuple[float, ...] | None:
    if values is None:
        return None
    try:
        parts = values.split(",") if isinstance(values, str) else torch.as_tensor(values, dtype=torch.float64).flatten()
        return tuple(map(float, parts))
    except (TypeError, ValueError) as error:
        raise UserError(f"{name} must be numbers, such as 0.5 or 0.485,0.456,0.406, and not {values!r}.") from error


def stated_channels(channels: int | None, mean: Values | None, std: Values | None) -> int | None:
    """As given, or as implied by several means or deviations."""
    if channels is not None and not 1 <= channels <= MAX_CHANNELS:
        raise UserError(f"An input has 1 to {MAX_CHANNELS} channels, not {channels}.")
    count = max(len(numbers(mean, "mean") or ()), len(numbers(std, "std") or ()))
    return channels or (count if count > 1 else None)


def normalised(preprocess: Preprocess, channels: int, mean: Values | None, std: Values | None) -> Preprocess:
    """`preprocess` for so many channels. A mean or deviation that is not given stays, averaged if it has to be."""
    changes = {}
    for name, given in {"mean": mean, "std": std}.items():
        values = numbers(given, name)
        if values is None:
            own = getattr(preprocess, name)
            values = own if len(own) == channels else (round(fmean(own), 6),)
        elif len(values) not in (1, channels):
            raise UserError(f"{name} has {len(values)} values for {channels} channels. Give one, or one for each.")
        elif name == "mean" and max(values) > LARGEST_MEAN:
            raise UserError(f"mean and std apply to pixels from 0 to 1, and {max(values):g} is not. Divide by 255.")
        changes[name] = values * (channels // len(values))
    return validate(Preprocess, dict(preprocess) | changes, "The model's input")
