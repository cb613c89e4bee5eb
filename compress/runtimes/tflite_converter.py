"""litert-torch as a program: `python -m compress.runtimes.tflite_converter MODEL.pickle OUT.tflite N C H W`."""

import gc
import sys

import torch
import torch.fx.config
from torch import Tensor, nn

from compress.errors import first_line
from compress.outputs import leaves
from compress.runtimes.eager import unpickled


class ChannelsLast(nn.Module):
    """Takes N×H×W×C, and returns a flat tuple in which each output with four axes is channels-last too."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, images: Tensor) -> tuple[Tensor, ...]:
        outputs = leaves(self.model(images.permute(0, 3, 1, 2).contiguous()))  # the converter cancels these moves
        return tuple(output.permute(0, 2, 3, 1) if output.ndim == 4 else output for output in outputs)


def convert(pickled: str, out: str, *shape: str) -> None:
    import litert_torch

    gc.disable()  # tracing makes millions of objects, and this process ends soon
    torch.fx.config.do_not_emit_stack_traces = True
    batch, channels, height, width = map(int, shape)
    example = torch.zeros(batch, height, width, channels)
    litert_torch.convert(ChannelsLast(unpickled(pickled)).eval(), (example,)).export(out)


if __name__ == "__main__":
    try:
        convert(*sys.argv[1:])
    except Exception as error:
        sys.exit(f"\n{first_line(error)}")
