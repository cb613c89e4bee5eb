"""Which channels carry nothing: no filter writes them, a scale of zero silences them, or no filter reads them."""

from enum import IntEnum

import numpy as np
import torch
from torch import Tensor

from compress.graph.channels import FILTERS, Coupling, is_dense
from compress.graph.ops import Op


class Signal(IntEnum):
    ZERO = 0
    CONSTANT = 1  # the same for every image, so a bias can make up for its removal
    VARYING = 2


def weight_sums(op: Op) -> tuple[np.ndarray, np.ndarray]:
    """The summed absolute weights that read each input channel of a layer, and that write each output channel."""
    weight, groups = op.attrs["weight"].detach(), op.attrs["groups"]
    by_group = weight.abs().float().reshape(groups, len(weight) // groups, weight.shape[1], -1).sum(dim=3).cpu()
    by_row, by_column = by_group.sum(dim=2).flatten().numpy(), by_group.sum(dim=1).flatten().numpy()
    return (by_row, by_column) if op.kind == "conv_transpose" else (by_column, by_row)


def _scaled(signal: np.ndarray, scale: Tensor | None, shift: Tensor | None) -> np.ndarray:
    def nonzero(values: Tensor) -> np.ndarray:
        return (values != 0).reshape(len(values), -1).any(dim=1).cpu().numpy()

    passed = signal if scale is None else signal * nonzero(scale)
    return passed if shift is None else np.maximum(passed, Signal.CONSTANT * nonzero(shift))


def _carried(op: Op, coupling: Coupling, signals: dict[Op, np.ndarray]) -> np.ndarray:
    """The strongest signal that the inputs have in each channel's bundle, unless it is multiplied by zero."""
    own, inputs = coupling.bundles[op], []
    for source in op.inputs:
        if source in signals:
            strongest = np.full(len(coupling.frozen), -1, dtype=np.int8)
            np.maximum.at(strongest, coupling.bundles[source], signals[source])
            inputs.append(strongest[own])
    if not inputs:
        return np.full(len(own), Signal.VARYING)
    signal = np.where(np.max(inputs, axis=0) < 0, Signal.VARYING, np.max(inputs, axis=0))
    return signal * np.all(inputs, axis=0) if op.kind == "mul" else signal


def _signal(op: Op, coupling: Coupling, signals: dict[Op, np.ndarray]) -> np.ndarray:
    signal = _carried(op, coupling, signals)
    if op.kind in FILTERS and len(signal) == op.channels:
        incoming = np.full_like(signal, Signal.VARYING) if is_dense(op) else signal
        return _scaled(incoming, torch.from_numpy(weight_sums(op)[1]), op.attrs["bias"])
    if op.kind in ("norm", "affine") and len(op.attrs["scale"]) in (1, len(signal)):
        return _scaled(signal, op.attrs["scale"], op.attrs["shift"])
    if op.kind in ("group_norm", "layer_norm") and op in coupling.layers:
        return _scaled(signal, op.attrs["weight"], op.attrs["bias"])
    return signal


def signals_read(coupling: Coupling) -> np.ndarray:
    """For each bundle, the strongest signal that a dense layer takes from it."""
    signals: dict[Op, np.ndarray] = {}
    read = np.zeros(len(coupling.frozen), dtype=np.int8)
    for op in coupling.bundles:
        signals[op] = _signal(op, coupling, signals).astype(np.int8)
        if is_dense(op) or op.kind == "reduce":
            source = op.inputs[0]
            taken = signals[source]
            if is_dense(op) and len(analysis := weight_sums(op)[0]) == len(taken):
                taken = taken * (analysis > 0)
            np.maximum.at(read, coupling.bundles[source], taken)
    return read
