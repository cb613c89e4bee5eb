"""Which PyTorch functions stand for which operators. Importing a module here registers its rules."""

from compress.graph.rules import dense, elementwise, moves, norms, reductions, windows
from compress.graph.rules.base import RULES

__all__ = ["RULES", "dense", "elementwise", "moves", "norms", "reductions", "windows"]
