"""The one interface that every runtime has."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import nn

from compress.errors import UserError


class Unsupported(UserError):
    """A runtime cannot run this model, or not at this precision. A study notes why, and measures the others."""
