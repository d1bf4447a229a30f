"""Elementwise operations. Where LLVM leaves a result undefined, they give XLA's.

`_pallas.expand` writes every other one in terms of these.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax import lax
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import arith, math

from grout._codegen import scalars
from grout._codegen.legalize import LIBDEVICE, flat_parts, libdevice_symbol
from grout._codegen.types import mlir_type, shaped_like
from grout._ir import formats, graph
from grout._ir.casts import plan_cast
from grout._ir.formats import BOOL, F32, F64, INT32, NARROW_FLOATS, WIDE_FLOATS
from grout._ir.node import COMPARISONS, Node, apply, variable
from grout._jax import pallas_call
from grout._pallas.casts.pointwise import PARTLY_DEFINED, sign
from grout._pallas.target import Backend, KernelTarget
from grout._pallas.triton import tt
from grout._pallas.triton.own.evaluate import (
    RULES,
    Context,
    lower_function,
    rule,
    type_of,
    unsupported,
)

_IS = arith.CmpIPredicate
# Triton has these for 16-bit floats too. The extrema pass NaN on.
_ON_FLOATS = {"add": arith.addf, "sub": arith.subf, "mul": arith.mulf, "abs": math.absf}
_ON_FLOATS |= {"max": arith.maximumf, "min": arith.minimumf}
_BITWISE = {"and": arith.andi, "or": arith.ori, "xor": arith.xori}
_IN_WIDE_FLOATS = {"div", *LIBDEVICE} - {"abs", "erf_inv", "nextafter", "round"}


def convert(ctx: Context, x: ir.Value, source: np.dtype, dtype: np.dtype) -> ir.Value:
    hardware = KernelTarget(Backend.TRITON, ctx.program.compute_capability).hardware_float8
    if source != dtype and dtype in hardware and source in (formats.F16, formats.BF16, F32):
        # It saturates, as it did in JAX's back end. `exact_casts` leaves no such cast.
        return tt.convert_float8(shaped_like(x, mlir_type(dtype)), x)
    plan = plan_cast(source, np.dtype(dtype), hardware, in_software=not tt.shape_of(x))
    return tt.EMITTER.cast(plan, x, np.dtype(dtype))


@rule("convert_element_type")
def _convert(ctx: Context, x: ir.Value, *, new_dtype: np.dtype, **_: Any) -> ir.Value:
    return convert(ctx, x, ctx.avals_in[0].dtype, new_dtype)


@rule("bitcast_convert_type")
def _bitcast(ctx: Context, x: ir.Value, *, new_dtype: np.dtype) -> ir.Value:
    if formats.width(ctx.avals_in[0].dtype) != formats.width(new_dtype):
        raise unsupported(f"a bitcast from {ctx.avals_in[0].dtype} to {new_dtype}")
    return tt.bitcast(type_of(*ctx.avals_out), x)


def _operands(ctx: Context, xs: Any, dtype: np.dtype) -> list[ir.Value]:
    """Returns the operands in the result's shape. A power's exponent may come as an integer."""
    alike = (convert(ctx, x, aval.dtype, dtype) for x, aval in zip(xs, ctx.avals_in, strict=True))
    return [tt.broadcast(x, ctx.avals_out[0].shape) for x in alike]


def _elementwise(name: str, ctx: Context, *xs: ir.Value, **params: Any) -> ir.Value:
    dtype = params.get("out_dtype") or ctx.avals_in[0].dtype  # A product may ask for another.
    if dtype in WIDE_FLOATS and name in _IN_WIDE_FLOATS:
        return _in_wide_floats(name, ctx, xs, dtype)
    args = _operands(ctx, xs, dtype)
    if name == "abs" and dtype in NARROW_FLOATS:
        bits = tt.bitcast(shaped_like(args[0], mlir_type(formats.UINT8)), args[0])
        return tt.bitcast(args[0].type, arith.andi(bits, tt.like(bits, 0x7F)))
    if name in COMPARISONS:
        return _as_in_loops(name, dtype, *args)
    if dtype not in WIDE_FLOATS:
        return _on_integers(name, dtype, *args)
    if name == "neg":  # Subtracting from zero would lose the sign of a zero.
        return arith.mulf(args[0], tt.like(args[0], -1))
    return _ON_FLOATS[name](*args)


def _in_wide_floats(name: str, ctx: Context, xs: Any, dtype: np.dtype) -> ir.Value:
    wide = F64 if dtype == F64 else F32
    args = _operands(ctx, xs, wide)
    if name == "div":
        result = arith.divf(*args)
    else:
        symbol = libdevice_symbol(apply(name, variable(0, wide)))
        result = tt.libdevice(symbol, args[0].type, *args)
    return convert(ctx, result, wide, dtype)


def _as_in_loops(name: str, dtype: np.dtype, x: ir.Value, y: ir.Value) -> ir.Value:
    return scalars.operation(apply(name, variable(0, dtype), variable(1, dtype)), [x, y])


def _on_integers(name: str, dtype: np.dtype, x: ir.Value, y: ir.Value | None = None) -> ir.Value:
    is_signed, bits = formats.is_signed_integer(dtype), formats.width(dtype)
    match name:
        case _ if formats.is_float(dtype):
            raise unsupported(f"{name} on {dtype}", "cast to float32 first")
        case "and" | "or" | "xor":
            return _BITWISE[name](x, y)
        case "not":
            return arith.xori(x, tt.like(x, -1))
        case "neg":
            return arith.subi(tt.like(x, 0), x)
        case "abs":
            return arith.maxsi(x, arith.subi(tt.like(x, 0), x)) if is_signed else x
        case "div" | "rem":
            return _divide(name, dtype, x, y)
        # These guards become part of PTX's shifts, and those of `legalize` do not.
        case "shift_right_arithmetic":
            return arith.shrsi(x, arith.minui(y, tt.like(x, bits - 1)))
        case "shift_left" | "shift_right_logical":
            is_within = arith.cmpi(_IS.ult, y, tt.like(x, bits))
            return arith.select(is_within, _as_in_loops(name, dtype, x, y), tt.like(x, 0))
    return _as_in_loops(name, dtype, x, y)


def _divide(name: str, dtype: np.dtype, x: ir.Value, y: ir.Value) -> ir.Value:
    """Emits the guards that the bodies of loops have. A constant `y` folds them away."""

    def emit(node: Node, args: list[ir.Value]) -> ir.Value:
        if node.op == "constant":
            return tt.operand(node.value, node.dtype, tt.shape_of(x))
        return (x, y)[node.detail] if node.op == "variable" else scalars.operation(node, args)

    roots = flat_parts([apply(name, variable(0, dtype), variable(1, dtype))])
    return graph.interpret(roots, emit)[0]


for _name in {
    *_ON_FLOATS,
    *_BITWISE,
    *PARTLY_DEFINED,
    *COMPARISONS,
    *_IN_WIDE_FLOATS,
    "not",
    "neg",
}:
    RULES[_name] = functools.partial(_elementwise, _name)
RULES["add_any"] = RULES["add"]


@rule("clz")
def _leading_zeros(ctx: Context, x: ir.Value) -> ir.Value:
    dtype = ctx.avals_in[0].dtype
    bits = formats.width(dtype)
    x = convert(ctx, x, formats.codes(dtype), formats.integer(max(bits, 32), signed=False))
    count = tt.libdevice("__nv_clz" + "ll" * (bits == 64), shaped_like(x, mlir_type(INT32)), x)
    return convert(ctx, arith.subi(count, tt.like(count, max(32 - bits, 0))), INT32, dtype)


@rule("select_n")
def _select(ctx: Context, *operands: ir.Value) -> ir.Value:
    which, result, *others = (tt.broadcast(x, ctx.avals_out[0].shape) for x in operands)
    for number, case in enumerate(others, 1):
        is_plain = ctx.avals_in[0].dtype == BOOL
        is_chosen = which if is_plain else arith.cmpi(_IS.eq, which, tt.like(which, number))
        result = arith.select(is_chosen, case, result)
    return result


@rule("elementwise_inline_asm", "elementwise_inline_asm_p")
def _inline_asm(ctx: Context, *xs: Any, asm: str, constraints: str, pack: int, **_: Any) -> Any:
    if "tanh.approx.f64" in asm:
        raise TypeError("approx_tanh does not support float64: PTX has no such instruction.")
    text: Any = {"asm_string": asm, "constraints": constraints, "packed_element": pack}
    results = list(map(type_of, ctx.avals_out))
    return list(tt.create("elementwise_inline_asm", results, *xs, pure=True, **text).results)


def _integer_pow(x: jax.Array, *, y: int) -> jax.Array:
    if y < 0:
        return lax.div(lax.full_like(x, 1), _integer_pow(x, y=-y))
    if y < 2:
        return x if y else lax.full_like(x, 1)
    even = _integer_pow(x * x, y=y // 2)
    return x * even if y % 2 else even


def _polynomial(x: jax.Array, *coefficients: jax.Array, **_: Any) -> jax.Array:
    return functools.reduce(lambda total, c: total * x + c, reversed(coefficients))


def _in_float32(function: Callable[[jax.Array], jax.Array]) -> Callable[..., jax.Array]:
    return lambda x, **_: function(x if x.dtype == F64 else x.astype(F32)).astype(x.dtype)


_IN_OTHER_TERMS: dict[str, Callable[..., jax.Array]] = {
    "clamp": lambda low, x, high: lax.min(lax.max(x, low), high),
    "erf_inv": _in_float32(pallas_call.erf_inv),  # It has XLA's polynomial, and so its normals.
    "integer_pow": _integer_pow,
    "logistic": _in_float32(lambda x: 1 / (1 + lax.exp(-x))),
    "polynomial": _polynomial,
    "sign": sign,
    "square": lambda x: x * x,
}


def _in_other_terms(function: Callable[..., Any], ctx: Context, *xs: Any, **params: Any) -> Any:
    return lower_function(lambda *arrays: [function(*arrays, **params)], ctx, *xs)[0]


for _name, _function in _IN_OTHER_TERMS.items():
    RULES[_name] = functools.partial(_in_other_terms, _function)
