"""Emits a legalized scalar program as one thread's MLIR."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import arith, llvm, math

from grout._codegen.control import while_loop
from grout._codegen.integers import Int, integer_type
from grout._codegen.legalize import libdevice_symbol
from grout._codegen.ptx import ptx
from grout._codegen.types import mlir_type, shaped_like
from grout._ir import formats, graph
from grout._ir.node import COMPARISONS, Node, is_float, is_log1p_of_fraction, polynomial, variable
from grout._ir.subloops import Subloop

_FLOAT_OPS = {"add": "addf", "sub": "subf", "mul": "mulf", "div": "divf", "neg": "negf"}
# XLA uses these too. They are off by at most 2 units in the last place, and take no branch.
_APPROXIMATE = {"div": "div.full", "sqrt": "sqrt.approx"}
# A minimax fit of (log1p(x) - x) / x**2, from 0 to 1. The result is within 2 units in the last
# place, in half of libdevice's instructions.
_LOG1P_OF_FRACTION = (
    *(-0.49999648, 0.33321324, -0.24857163, 0.19153652),
    *(-0.13753796, 0.079204455, -0.03006574, 0.0053648106),
)
# "?" stands for s or u, by the type's signedness.
_INTEGER_OPS = {
    **{"add": "addi", "sub": "subi", "mul": "muli", "div": "div?i", "rem": "rem?i"},
    **{"max": "max?i", "min": "min?i", "bitwise_and": "andi", "bitwise_or": "ori"},
    **{"bitwise_xor": "xori", "shift_left": "shli"},
    **{"shift_right_logical": "shrui", "shift_right_arithmetic": "shrsi"},
}


def bits_of(dtype: np.dtype) -> int:
    return formats.width(dtype)


def _sign(dtype: np.dtype) -> str:
    return "s" if formats.is_signed_integer(dtype) else "u"


def ir_type(dtype: np.dtype) -> ir.Type:
    """LLVM has no 8-bit floats, so a thread holds their bits."""
    return mlir_type(formats.codes(dtype) if dtype in formats.NARROW_FLOATS else dtype)


def zero(dtype: np.dtype) -> ir.Value:
    return arith.constant(ir_type(dtype), 0.0 if dtype in formats.WIDE_FLOATS else 0)


def emit(roots: Sequence[Node], values: Mapping[Node, Any]) -> list[ir.Value]:
    """`values` has each variable's value. A table's is a function that loads from a flat index."""
    loops: dict[Any, list[ir.Value]] = {}

    def rule(node: Node, args: list[Any]) -> Any:
        if node.op == "variable":
            return values[node]
        if node.op == "load":
            return args[0](Int(args[1]))
        if node.op == "while":
            subloop, k = node.detail
            if (subloop, node.args) not in loops:
                loops[subloop, node.args] = _subloop(subloop, args)
            return loops[subloop, node.args][k]
        return operation(node, args)

    return list(graph.interpret(roots, rule))


def _subloop(subloop: Subloop, args: Sequence[Any]) -> list[ir.Value]:
    count = len(subloop.updates)
    named = lambda carry: dict(zip(subloop.parameters, [*carry, *args[count:]], strict=True))
    test = lambda carry: (*emit([subloop.condition], named(carry)), carry)
    return while_loop(test, lambda carry: emit(subloop.updates, named(carry)), args[:count])


def operation(node: Node, args: list[ir.Value], *, may_fuse: bool = True) -> ir.Value:
    """With `may_fuse`, a multiply and an add may become one instruction, as they do in XLA."""
    op, kind = node.op, ir_type(node.dtype)
    if op == "constant":
        if node.dtype in formats.WIDE_FLOATS:
            return arith.constant(kind, float(node.value))
        return arith.constant(kind, int(np.frombuffer(node.detail, f"i{node.dtype.itemsize}")[0]))
    source = node.args[0].dtype
    if op == "select_n":
        return arith.select(args[0], args[2], args[1])
    if op == "bitcast_convert_type":
        return arith.bitcast(kind, args[0])
    if op == "convert_element_type":
        return _convert(args[0], source, node.dtype)
    if op in COMPARISONS:
        if is_float(source):
            return arith.cmpf(arith.CmpFPredicate["UNE" if op == "ne" else f"O{op.upper()}"], *args)
        name = op if op in ("eq", "ne") else _sign(source) + op
        return arith.cmpi(arith.CmpIPredicate[name], *args)
    if is_float(source):
        return _float_operation(node, args, may_fuse)
    if op == "bitwise_not":
        return arith.xori(args[0], arith.constant(kind, -1))
    if op in ("population_count", "clz"):
        return (math.ctpop if op == "population_count" else math.ctlz)(args[0])
    return getattr(arith, _INTEGER_OPS[op].replace("?", _sign(source)))(*args)


def _float_operation(node: Node, args: list[ir.Value], may_fuse: bool) -> ir.Value:
    if node.op in _APPROXIMATE and node.dtype == np.float32:
        text = f"{_APPROXIMATE[node.op]}.f32 $0, {', '.join(['$1', '$2'][: len(args)])};"
        words = (arith.bitcast(integer_type(32), x) for x in args)
        return arith.bitcast(args[0].type, *ptx(text, *words, results=[32], effects="none"))
    if is_log1p_of_fraction(node) and node.dtype == np.float32:
        x = variable("fraction", node.dtype)
        return emit([polynomial(x, _LOG1P_OF_FRACTION) * x * x + x], {x: args[0]})[0]
    if node.op in _FLOAT_OPS:
        flags = arith.FastMathFlags.contract if may_fuse else None
        return getattr(arith, _FLOAT_OPS[node.op])(*args, fastmath=flags)
    if node.op in ("max", "min"):  # These pass NaN on.
        return (llvm.intr_maximum if node.op == "max" else llvm.intr_minimum)(*args)
    return call_libdevice(libdevice_symbol(node), args)


def enclosing_module(near: Any = None) -> ir.Operation:
    """Returns the outermost module round the operation `near`, or round the insertion point."""
    module = ir.InsertionPoint.current.block.owner.operation if near is None else near
    while module.parent is not None:
        module = module.parent
    return module


def call_libdevice(name: str, args: list[ir.Value]) -> ir.Value:
    kind, module = args[0].type, enclosing_module()
    if name not in ir.SymbolTable(module):
        signature = ir.Type.parse(f"!llvm.func<{kind} ({', '.join([str(kind)] * len(args))})>")
        with ir.InsertionPoint.at_block_begin(module.regions[0].blocks[0]):
            llvm.LLVMFuncOp(name, ir.TypeAttr.get(signature))
    return llvm.call(kind, args, [], [], callee=name)


def _convert(value: ir.Value, source: np.dtype, target: np.dtype) -> ir.Value:
    grows = bits_of(target) > bits_of(source)
    if is_float(source) and is_float(target):
        name = "extf" if grows else "truncf"
    elif is_float(source) or is_float(target):
        name = f"fpto{_sign(target)}i" if is_float(source) else f"{_sign(source)}itofp"
    elif bits_of(source) == bits_of(target):
        return value
    else:
        name = f"ext{_sign(source)}i" if grows else "trunci"
    return getattr(arith, name)(shaped_like(value, ir_type(target)), value)
