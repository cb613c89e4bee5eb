"""The function that calls a program's kernels in order. Python and the C library run the same one."""

from llvmlite import binding as llvm
from llvmlite import ir

from compress.machine_code import assemble
from compress.runtimes.native.program import KernelCall, Program

BASES = ("input", "output", "weights", "arena")  # the driver's arguments
_BYTE, _INT = ir.IntType(8), ir.IntType(64)
_POINTER = _BYTE.as_pointer()
# halide_buffer_t, as seven 64-bit words. Shapes are compiled in, so a kernel uses only the address of the data.
_BUFFER, _HOST, _DIMENSIONS = ir.ArrayType(_POINTER, 7), 2, 5
_MOST_DIMENSIONS = 6


def _define(module: ir.Module, name: str, steps: list[KernelCall]) -> ir.Function:
    function = ir.Function(module, ir.FunctionType(ir.VoidType(), [_POINTER] * len(BASES)), name)
    code = ir.IRBuilder(function.append_basic_block())
    bases = dict(zip(BASES, function.args, strict=True))
    buffers = [code.alloca(_BUFFER) for _ in range(max(len(step.arguments) for step in steps))]
    dimensions = code.bitcast(code.alloca(ir.ArrayType(_INT, 2 * _MOST_DIMENSIONS)), _POINTER)
    for buffer in buffers:
        code.store(ir.Constant(_BUFFER, None), buffer)
        code.store(dimensions, code.gep(buffer, [_INT(0), _INT(_DIMENSIONS)]))
    for step in steps:
        used = buffers[: len(step.arguments)]
        for buffer, (base, offset) in zip(used, step.arguments, strict=True):
            code.store(code.gep(bases[base], [_INT(offset)]), code.gep(buffer, [_INT(0), _INT(_HOST)]))
        signature = ir.FunctionType(ir.IntType(32), [_BUFFER.as_pointer()] * len(used))
        code.call(module.globals.get(step.symbol) or ir.Function(module, signature, step.symbol), used)
    code.ret_void()
    return function


def _emit(module: ir.Module, program: Program) -> bytes:
    foreign = program.target.triple.replace("-", "-unknown-", 1)
    module.triple = llvm.get_process_triple() if program.target.name == "host" else foreign
    return assemble(str(module))


def entry_points(program: Program, entries: dict[str, list[KernelCall]]) -> bytes:
    """Object code with a function of `BASES` for each list of steps."""
    module = ir.Module()
    for name, steps in entries.items():
        _define(module, name, steps)
    return _emit(module, program)


def standalone(program: Program, name: str) -> bytes:
    """Object code for `void name(const float *input, float *output, void *arena)`, with the weights inside."""
    module = ir.Module()
    content = ir.Constant(ir.ArrayType(_BYTE, len(program.weights)), program.weights)
    weights = ir.GlobalVariable(module, content.type, "weights")
    weights.initializer, weights.global_constant, weights.align, weights.linkage = content, True, 64, "internal"
    steps = _define(module, "steps", program.steps)
    steps.linkage = "internal"
    function = ir.Function(module, ir.FunctionType(ir.VoidType(), [_POINTER] * 3), name)
    code = ir.IRBuilder(function.append_basic_block())
    code.call(steps, [*function.args[:2], code.bitcast(weights, _POINTER), function.args[2]])
    code.ret_void()
    return _emit(module, program)
