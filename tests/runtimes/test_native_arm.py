import re
import shutil
import subprocess
from pathlib import Path

import pytest
import torch
from torch import nn

from compress.runtimes.base import Job
from tests.helpers import Residual, Shuffled, needs_native

OBJDUMP = "aarch64-linux-gnu-objdump"
pytestmark = [needs_native, pytest.mark.skipif(not shutil.which(OBJDUMP), reason="needs Arm tools")]


def innermost_loops(code):
    """The instructions from each backward branch's target to the branch, if no other branch lies between."""
    Path("kernel.o").write_bytes(code)
    listing = subprocess.check_output([OBJDUMP, "-d", "--no-show-raw-insn", "kernel.o"], text=True)
    for section in listing.split("Disassembly of section"):
        block = {}
        for address, instruction in re.findall(r"^ +([0-9a-f]+):\t(.*)$", section, re.MULTILINE):
            block[int(address, 16)] = instruction
            if branch := re.match(r"(?:b|b\.\w+|[ct]bn?z)\t.*?([0-9a-f]+) <", instruction):
                if (start := int(branch[1], 16)) in block:
                    yield [text for place, text in block.items() if place >= start]
                block = {}


@pytest.mark.parametrize(
    ("target", "precision", "multiply"),
    [("arm64", "fp32", "fmla"), ("arm64-dotprod", "int8", "sdot"), ("arm64", "int8", "smlal")],
)
def test_no_dense_loop_spills_and_most_multiply_by_lane(target, precision, multiply):
    from compress.runtimes.native.program import compile_program

    wide = nn.Conv2d(16, 116, 1, 2), Shuffled(116), nn.Conv2d(116, 96, 1), Residual(96, 576)
    deep = nn.Conv2d(96, 464, 3), Shuffled(464), Shuffled(464), Shuffled(464)
    x = torch.randn(1, 3, 28, 28)
    job = Job(nn.Sequential(nn.Conv2d(3, 16, 1), Residual(16, 96), *wide, *deep), x, Path("job"), 1, x, target)
    program = compile_program(job, precision)
    kernels = {step.symbol for step in program.steps if "conv" in step.operators}
    loops = [loop for symbol in kernels for loop in innermost_loops(program.objects[symbol])]
    dense = [loop for loop in loops if sum(text.startswith(multiply) for text in loop) >= 12]
    assert len(dense) >= 8 and not [text for loop in dense for text in loop if "[sp" in text]
    multiplies = [text for loop in dense for text in loop if text.startswith(multiply)]
    assert sum(text.endswith("]") for text in multiplies) > 0.8 * len(multiplies)
