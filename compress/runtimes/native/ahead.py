"""Compiling on the other cores. Halide holds Python's lock, so that takes processes.

Each helper fills the cache from the last kernel backwards, while the caller goes forwards. The caller never waits for
one, so a helper that fails costs only time.
"""

import contextlib
import pickle
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from compress.launcher import start_module
from compress.runtimes.native import compiler
from compress.runtimes.native.fusion import fuse
from compress.runtimes.native.node import Node, ordered
from compress.runtimes.native.pipeline import Layout
from compress.runtimes.native.targets import Target

KERNELS_EACH, MOST_HELPERS = 8, 5  # a helper takes as long to start as a few kernels take to compile
MOST_WEIGHT_BYTES = 128 << 20  # every helper holds a copy


@contextlib.contextmanager
def helpers(outputs: list[Node], target: Target, threads: int, kernels: int, cores: int) -> Iterator[None]:
    """For the last `kernels` of those that compute `outputs`."""
    nodes = ordered(outputs)  # in this order, pickle need not recurse through the graph
    count = min(cores - 1, kernels // KERNELS_EACH, MOST_HELPERS)
    if not count or sum(node.weight_bytes for node in nodes) > MOST_WEIGHT_BYTES:
        yield
        return
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder, contextlib.ExitStack() as running:
        (job := Path(folder, "graph")).write_bytes(pickle.dumps((nodes, outputs, target, threads)))
        environment = {"TMPDIR": folder, "OPENBLAS_NUM_THREADS": "1"}
        silent = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.DEVNULL)
        for number in range(count):
            helper = running.enter_context(start_module(__name__, (job, number, count), environment, **silent))
            running.callback(helper.kill)
        yield


def _compile_share(job: Path, number: int, count: int) -> None:
    _, outputs, target, threads = pickle.loads(job.read_bytes())
    for kernel in fuse(outputs)[::-1][number::count]:
        layout = Layout(kernel, target, threads)
        compiler.kernel_object(compiler.symbol(layout), layout)


if __name__ == "__main__":
    _compile_share(Path(sys.argv[1]), *map(int, sys.argv[2:]))
