"""The function that calls a program's kernels in order. Python and the C library run the same one."""

from llvmlite import ir

from compress.machine_code import assemble
from compress.runtimes.native import team
from compress.runtimes.native.program import KernelCall, Program

BASES = ("input", "output", "weights", "arena")  # the driver's arguments
_BYTE, _INT32, _INT = map(ir.IntType, (8, 32, 64))
_POINTER = _BYTE.as_pointer()
# halide_buffer_t, as seven 64-bit words. Shapes are compiled in, so a kernel uses only the address of the data.
_BUFFER, _HOST, _DIMENSIONS = ir.ArrayType(_POINTER, 7), 2, 5
_MOST_DIMENSIONS = 6


def _call(code: ir.IRBuilder, symbol: str, result: ir.Type, arguments: list[ir.Value]) -> None:
    signature = ir.FunctionType(result, [argument.type for argument in arguments])
    code.call(code.module.globals.get(symbol) or ir.Function(code.module, signature, symbol), arguments)


def _in_order(module: ir.Module, name: str, steps: list[KernelCall]) -> ir.Function:
    """A function of `BASES` and the team."""
    function = ir.Function(module, ir.FunctionType(ir.VoidType(), [_POINTER] * (len(BASES) + 1)), name)
    function.linkage, code = "internal", ir.IRBuilder(function.append_basic_block())
    bases = dict(zip((*BASES, "team"), function.args, strict=True))
    buffers = [code.alloca(_BUFFER) for _ in range(max(len(step.arguments) for step in steps))]
    dimensions = code.bitcast(code.alloca(ir.ArrayType(_INT, 2 * _MOST_DIMENSIONS)), _POINTER)
    for buffer in buffers:
        code.store(ir.Constant(_BUFFER, None), buffer)
        code.store(dimensions, code.gep(buffer, [_INT(0), _INT(_DIMENSIONS)]))
    for step in steps:
        used = buffers[: len(step.arguments)]
        for buffer, (base, offset) in zip(used, step.arguments, strict=True):
            code.store(code.gep(bases[base], [_INT(offset)]), code.gep(buffer, [_INT(0), _INT(_HOST)]))
        _call(code, step.symbol, _INT32, [bases["team"], *used] if step.threads > 1 else used)
    code.ret_void()
    return function


def _define(module: ir.Module, name: str, steps: list[KernelCall]) -> ir.Function:
    in_order, threads = _in_order(module, f"{name}.in_order", steps), max(step.threads for step in steps)
    function = ir.Function(module, ir.FunctionType(ir.VoidType(), [_POINTER] * len(BASES)), name)
    code = ir.IRBuilder(function.append_basic_block())
    if threads > 1:
        _call(code, team.RUN, ir.VoidType(), [code.bitcast(in_order, _POINTER), _INT32(threads), *function.args])
    else:
        code.call(in_order, [*function.args, _POINTER(None)])
    code.ret_void()
    return function


def _emit(module: ir.Module, program: Program) -> bytes:
    module.triple = program.target.llvm_triple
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
