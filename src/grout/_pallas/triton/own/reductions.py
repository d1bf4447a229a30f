"""Reductions, and the running sum."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax import lax
from jaxlib.mlir import ir

from grout._ir import formats
from grout._ir.formats import INT32
from grout._pallas.expand.ordering import first_place
from grout._pallas.triton import tt
from grout._pallas.triton.own.arithmetic import convert
from grout._pallas.triton.own.evaluate import RULES, Context, lower_function, rule
from grout._rewrite.traits import REDUCTIONS


def _on_scalars(ctx: Context, function: Callable[..., Any], dtype: np.dtype) -> Any:
    """Returns the emitter of a combine, which takes two scalars."""
    avals = [jax.core.ShapedArray((), dtype)] * 2
    return functools.partial(lower_function, function, ctx.replace(avals_in=avals, block_infos=()))


def _widened(ctx: Context, x: ir.Value) -> tuple[ir.Value, np.dtype]:
    """Threads exchange nothing narrower than a byte."""
    dtype = ctx.avals_in[0].dtype
    wide = INT32 if formats.width(dtype) < 8 else dtype
    return convert(ctx, x, dtype, wide), wide


def _reduce(name: str, ctx: Context, x: ir.Value, *, axes: Sequence[int], **_: Any) -> ir.Value:
    x, wide = _widened(ctx, x)
    combine = _on_scalars(ctx, lambda a, b: [REDUCTIONS[name](a, b)], wide)
    for axis in sorted(axes, reverse=True):
        [x] = tt.reduce([x], axis, combine)
    return convert(ctx, x, wide, ctx.avals_out[0].dtype)


def _locate(extreme: Any, ctx: Context, x: ir.Value, *, axes: Any, index_dtype: Any) -> ir.Value:
    """Finds the first NaN, or else the first extreme. It needs no keys, as NaN wins here."""

    def first(x: jax.Array) -> list[jax.Array]:
        is_best = (x == lax.expand_dims(extreme(x, axes), axes)) | (x != x)
        return [first_place(is_best, lax.broadcasted_iota(INT32, x.shape, *axes), *axes)]

    return convert(ctx, lower_function(first, ctx, x)[0], INT32, index_dtype)


for _name in ("reduce_sum", "reduce_max", "reduce_min"):
    RULES[_name] = functools.partial(_reduce, _name)
RULES["argmax"] = functools.partial(_locate, lax.reduce_max)
RULES["argmin"] = functools.partial(_locate, lax.reduce_min)


@rule("cumsum")
def _cumsum(ctx: Context, x: ir.Value, *, axis: int, reverse: bool) -> ir.Value:
    x, wide = _widened(ctx, x)
    [sums] = tt.scan([x], axis, reverse, _on_scalars(ctx, lambda a, b: [a + b], wide))
    return convert(ctx, sums, wide, ctx.avals_out[0].dtype)
