"""A recipe's optimiser and learning-rate schedule."""

import math

from torch import nn, optim

from compress.blocks.layers import Block
from compress.tasks.recipes import Recipe

WARM_UP = 0.08  # of the steps


def build_optimiser(model: nn.Module, recipe: Recipe) -> optim.Optimizer:
    exempt = {id(weight) for block in model.modules() if isinstance(block, Block) for weight in block.undecayed()}
    if recipe.optimiser == "adamw":  # the papers' optimisers decay BatchNorm and biases too
        exempt |= {id(parameter) for parameter in model.parameters() if parameter.ndim < 2}
    groups = [
        {"params": [p for p in model.parameters() if id(p) not in exempt], "weight_decay": recipe.weight_decay},
        {"params": [p for p in model.parameters() if id(p) in exempt], "weight_decay": 0.0},
    ]
    if recipe.optimiser == "sgd":
        return optim.SGD(groups, momentum=0.9, fused=True)
    return optim.Adam(groups, decoupled_weight_decay=recipe.optimiser == "adamw", fused=True)


def peak_rate(recipe: Recipe, *, tuning: bool, features: bool) -> float:
    """`tuning` is for weights that have been trained before, and `features` for matching a teacher's insides."""
    return recipe.learning_rate * (recipe.tuning_rate if tuning else 1) * (recipe.features_rate if features else 1)


def rate_factor(recipe: Recipe, step: int, steps_per_epoch: int) -> float:
    """The share of the full learning rate that this step uses. It has no state for a checkpoint to keep."""
    if recipe.milestones is not None:
        return 0.1 ** sum(step // steps_per_epoch >= milestone for milestone in recipe.milestones)
    done = (step + 0.5) / (recipe.epochs * steps_per_epoch)
    return done / WARM_UP if done < WARM_UP else (1 + math.cos(math.pi * (done - WARM_UP) / (1 - WARM_UP))) / 2
