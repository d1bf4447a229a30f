"""Arithmetic and comparisons on 8- and 4-bit types: widen, operate, narrow, as XLA does."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from grout._ir import formats
from grout._ir.formats import BOOL, E2M1, E4M3FN, E5M2, E8M0, F32, F64, INT32, NARROW_FLOATS
from grout._jax.mosaic import has_packed_float8
from grout._pallas.casts.primitive import cast, run_plan
from grout._pallas.target import Backend, KernelTarget
from grout._rewrite import traits
from grout._rewrite.queries import dtype_of, is_variable


def replacement(eqn: Any, target: KernelTarget) -> Callable[..., jax.Array] | None:
    """Returns a function that replaces `eqn`, or None.

    Mosaic GPU's `fragments` widens the operations on narrow integers that this leaves alone.
    """
    name, triton = eqn.primitive.name, target.backend is Backend.TRITON
    dtype = dtype_of(eqn.invars[0]) if eqn.invars else None
    if dtype is None or (not triton and _has_float8_instruction(eqn, target)):
        return None
    if name == "mul" and _casts_narrow_operands(eqn):
        result = eqn.params["out_dtype"]
        return lambda x, y: lax.mul(cast(x, result, target), cast(y, result, target))
    if dtype in NARROW_FLOATS and traits.has(name, traits.Trait.ARITHMETIC):
        if _stock_does_on_bits(eqn, dtype, triton=triton):
            return None
        return lambda *xs: _through_float32(eqn, target, *xs)
    if name == "not" and dtype == BOOL and target.backend is Backend.WARPGROUP:
        # JAX's rule counts on its own cast to bool, which keeps the lowest bit.
        return lambda x: lax.bitwise_xor(x, True)
    is_narrow = formats.is_narrow_integer(dtype) and (formats.width(dtype) == 4 or not triton)
    if name in PARTLY_DEFINED and is_narrow:
        return lambda x, y: _through_int32(name, target, x, y)
    return _shift_past_the_end(eqn) if name.startswith("shift") else None


def _shift_past_the_end(eqn: Any) -> Callable[..., jax.Array] | None:
    """LLVM takes such a shift for undefined, and drops all that depends on it.

    `jax.random.key` makes one, to find the high word of a 32-bit seed.
    """
    x, count = eqn.invars
    if is_variable(count) or 0 <= int(count.val) < formats.width(x.aval.dtype):
        return None
    if eqn.primitive.name == "shift_right_arithmetic":
        last = x.aval.dtype.type(formats.width(x.aval.dtype) - 1)
        return lambda x, _: lax.shift_right_arithmetic(x, last)
    return lambda x, _: lax.bitwise_xor(x, x)


def _has_float8_instruction(eqn: Any, target: KernelTarget) -> bool:
    """Whether this Blackwell GPU computes `eqn` on packed float8 arrays."""
    if eqn.primitive.name not in ("add", "sub", "mul") or not has_packed_float8(target.capability):
        return False
    result = eqn.outvars[0].aval
    are_narrow = all(dtype_of(x) in (E4M3FN, E5M2, E8M0, E2M1) for x in eqn.invars)
    return are_narrow and result.dtype in (E4M3FN, E5M2) and bool(result.shape)


def _casts_narrow_operands(eqn: Any) -> bool:
    """Whether a product with an `out_dtype` starts with casts that the back end lacks."""
    if eqn.params.get("out_dtype") is None:
        return False
    dtypes = [atom.aval.dtype for atom in (*eqn.invars, *eqn.outvars)]
    has_narrow_float = any(dtype in NARROW_FLOATS for dtype in dtypes)
    return has_narrow_float or formats.is_narrow_integer(dtypes[0])


def _stock_does_on_bits(eqn: Any, dtype: np.dtype, *, triton: bool) -> bool:
    """Whether JAX computes `eqn` on the bits, as it does `abs` and the reciprocal of e8m0.

    Mosaic GPU's `fragments` widens any other quotient of e8m0 arrays.
    """
    name = eqn.primitive.name
    if triton:
        return name == "abs" and dtype in (E4M3FN, E5M2)
    known = (name == "abs" and dtype in (E4M3FN, E5M2, E2M1)) or (name == "div" and dtype == E8M0)
    return known and bool(eqn.outvars[0].aval.shape)


def _through_float32(eqn: Any, target: KernelTarget, *xs: jax.Array) -> jax.Array:
    """Computes `eqn` in float32. The result is rounded through float16 wherever XLA's is."""
    name, dtype = eqn.primitive.name, eqn.outvars[0].aval.dtype
    rounded = F32 if dtype == E8M0 else formats.F16
    # A power rounds after each product. The back ends lack most other operations on float16.
    working = rounded if name == "integer_pow" and eqn.params["y"] > 0 else F32
    wide = [cast(x, working, target) if x.dtype in NARROW_FLOATS else x for x in xs]
    if name in _ON_FLOAT32:
        result = _ON_FLOAT32[name](*wide)
    else:
        result = eqn.primitive.bind(*wide, **eqn.params)
    if dtype not in NARROW_FLOATS:
        return result.astype(dtype)
    return cast(result.astype(rounded), dtype, target)


def _put(where: jax.Array, constant: Any, x: jax.Array) -> jax.Array:
    return lax.select(jnp.broadcast_to(where, x.shape), lax.full_like(x, constant), x)


def sign(x: jax.Array) -> jax.Array:
    is_unsigned = jnp.issubdtype(x.dtype, jnp.unsignedinteger)
    return _put(x > 0, 1, x if is_unsigned else _put(x < 0, -1, x))


def negate(x: jax.Array) -> jax.Array:
    return lax.mul(x, np.float32(-1))  # JAX's kernels negate by 0 - x, which loses the sign of 0.


def _max(x: jax.Array, y: jax.Array) -> jax.Array:
    return _put((x != x) | (y != y), np.nan, lax.max(x, y))


def _min(x: jax.Array, y: jax.Array) -> jax.Array:
    return _put((x != x) | (y != y), np.nan, lax.min(x, y))


def remainder(x: jax.Array, y: jax.Array) -> jax.Array:
    """Returns the exact remainder of widened narrow floats. LLVM's rounds the quotient first."""
    a, b = lax.abs(x).astype(F64), lax.abs(y).astype(F64)
    ratio = a / b
    quotient = jnp.where(ratio < 2.0**53, ratio.astype(np.int64).astype(F64), ratio)
    rest = (a - quotient * b).astype(F32)
    return jnp.where(a < b, x, jnp.where(x < 0, negate(rest), rest))


# The back ends' own versions of these differ from XLA's at zero or NaN.
_ON_FLOAT32: dict[str, Callable[..., jax.Array]] = {
    "sign": sign,
    "neg": negate,
    "max": _max,
    "min": _min,
    "clamp": lambda low, x, high: _min(_max(x, low), high),
    "rem": remainder,
    "is_finite": lambda x: lax.abs(x) < np.float32(np.inf),
}

PARTLY_DEFINED = ("div", "rem", "shift_left", "shift_right_logical", "shift_right_arithmetic")
"""LLVM leaves these undefined for some integers."""


def _through_int32(name: str, target: KernelTarget, x: jax.Array, y: jax.Array) -> jax.Array:
    """Computes a division or a shift in int32, with XLA's results where LLVM defines none.

    An undefined 4-bit result even spills into the elements that are packed with it.
    """
    dtype, bits = x.dtype, formats.width(x.dtype)

    def widen(value: jax.Array, *, signed: bool) -> jax.Array:
        return cast(run_plan(None, value, formats.integer(bits, signed=signed)), INT32, target)

    if name.startswith("shift"):
        x = widen(x, signed=name == "shift_right_arithmetic")
        result = getattr(lax, name)(x, lax.min(widen(y, signed=False), np.int32(bits)))
    else:
        x, y = (widen(value, signed=formats.is_signed_integer(dtype)) for value in (x, y))
        quotient = lax.div(x, _put(y == 0, 1, y))
        result = _put(y == 0, -1, quotient) if name == "div" else x - quotient * y
    return cast(result, dtype, target)
