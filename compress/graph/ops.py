"""The small vocabulary of operators that a trace is written in. `rules/` says which PyTorch functions become which.

| kind | computes | attrs |
|---|---|---|
| input, constant | the image; a tensor that does not depend on it | constant: `value` |
| conv, conv_transpose, conv1d | a convolution | `weight`, `bias`, `groups`, `stride`, `padding`, `dilation` |
| linear | a dense layer along the last axis | `weight`, `bias`, `groups` |
| norm | BatchNorm with its running statistics | `scale`, `shift` |
| group_norm | GroupNorm, or InstanceNorm with a group for each channel | `groups`, `weight`, `bias`, `eps` |
| layer_norm | LayerNorm over the last `axes` axes | `axes`, `weight`, `bias`, `eps` |
| act | an activation that a block can take over | `function` |
| unary | any other function of each element alone | `function`, `arguments` |
| prelu | a leaky ReLU with learnt slopes | `weight` |
| affine | arithmetic with a `constant` that varies along one axis at most | `scale`, `shift`, `axis`, `constant` |
| add, mul | of two maps, or of a map and a number for each of its channels | |
| binary | any other arithmetic on two tensors, with broadcasting | `function` |
| pool, adaptive_pool | the maximum or average of windows | `function`; pool: `kernel`, `stride`, `padding` |
| mean | global average pooling | |
| reduce, softmax | the sum, mean, maximum or minimum over `axes`; a softmax along `axis` | `function` |
| upsample | nearest or bilinear resizing | `function`, `align_corners` |
| pad | a constant border around a map | `padding` (top, left), `value` |
| concat, select | channels joined; channels picked by `index` | select: `index`, `parts` |
| flatten, reshape | a map as one vector; sides of 1 added or dropped | |
| move | any other rearrangement of elements | `function`, `apply`, `arguments`; a transpose's `order` |
| unknown | anything else | `function` |

A move's `apply` takes a tensor in the shape of each input and rearranges those in the same way, so running it on
tensors of indices shows where every element goes.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from torch import nn


@dataclass(eq=False)
class Op:
    kind: str
    inputs: list["Op"]
    attrs: dict[str, Any] = field(default_factory=dict)
    shape: tuple[int, ...] = ()
    axis: int = 1  # the one that holds the channels: the last, in a channels-last map
    number: int = -1  # its place among all that were recorded, which is the same in every trace at one input size
    layer: str = ""  # the innermost module that was running
    module: nn.Module | None = None
    users: list["Op"] = field(default_factory=list)

    def __repr__(self) -> str:
        return f"{self.attrs.get('function', self.kind)} in '{self.layer or 'forward'}'"

    @property
    def channels(self) -> int:
        return self.shape[self.axis] if len(self.shape) > self.axis else 1

    @property
    def depthwise(self) -> bool:
        return self.kind in ("conv", "conv_transpose") and self.attrs["groups"] == self.inputs[0].channels > 1

    @property
    def macs(self) -> int:
        """For one image."""
        if self.kind not in ("conv", "conv1d", "linear", "conv_transpose"):
            return 0
        # A transposed convolution has a filter for each input value, and the others for each output value.
        values = self.inputs[0].shape if self.kind == "conv_transpose" else self.shape
        return math.prod(values[1:]) * self.attrs["weight"][0].numel()


def convolutions_of(op: Op, channels: list[int] | None = None) -> Iterator[tuple[Op, list[int]]]:
    """Those that read these of its channels as they are, through padding and selection, with the channels of each."""
    channels = list(range(op.channels)) if channels is None else channels
    for user in op.users:
        if user.kind == "conv":
            yield user, channels
        elif user.kind == "pad":
            yield from convolutions_of(user, channels)
        elif user.kind == "select":
            yield from convolutions_of(user, [channels[each] for each in user.attrs["index"]])
