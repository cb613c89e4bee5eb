"""The input of a module that is being saved, where its card does not say or the user says otherwise."""

import contextlib

import torch
from torch import Tensor, nn

from compress.card import DEFAULT_SIZE, Preprocess, card_of, default_preprocess, parse_size
from compress.console import say
from compress.errors import UserError
from compress.models.channels import Values, infer_channels, normalised, stated_channels
from compress.models.probe import run_once

USUAL_SIDES = (224, 256, 128, 96, 64, 32, 28)


def _first_that_runs(model: nn.Module, channels: int) -> Preprocess | None:
    for side in USUAL_SIDES:
        with contextlib.suppress(Exception):  # whatever the user's code raises
            run_once(model, torch.zeros(1, channels, side, side))
            say(f"This model has no input size on record, so it is saved for {side}×{side}. Pass example= to set one.")
            return default_preprocess((side, side), channels)
    return None


def input_of(model: nn.Module, example: Tensor | None, mean: Values | None, std: Values | None) -> Preprocess | None:
    """None for a module that takes no batch of images."""
    preprocess = card_of(model).preprocess
    if example is not None:
        if example.ndim != 4:
            raise UserError("example must be a batch of images, N×channels×height×width.")
        size, channels = parse_size((example.shape[2], example.shape[3])), example.shape[1]
        preprocess = (preprocess or default_preprocess(size)).model_copy(update={"size": size})
    elif preprocess:
        channels = preprocess.channels
    else:
        channels = stated_channels(None, mean, std) or infer_channels(model, DEFAULT_SIZE)
        preprocess = _first_that_runs(model, channels)
        if preprocess is None and (mean is not None or std is not None):
            raise UserError("This model has no input size on record to go with mean and std. Pass example=.")
    return preprocess and normalised(preprocess, channels, mean, std)
