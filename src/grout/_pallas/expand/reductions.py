"""Reductions that a back end lacks: it folds the upper half of an axis onto the lower, in turn."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from grout._jax.jaxprs import evaluate_jaxpr
from grout._rewrite.traits import REDUCTIONS

Arrays = Sequence[jax.Array]
Combine = Callable[[Arrays, Arrays], Arrays]


def identity(name: str, dtype: np.dtype, *, zero: float = 0.0) -> np.ndarray:
    """Returns the reduction of no elements. With `zero=-0.0`, it keeps the sign of a sum too."""
    if name in ("reduce_max", "reduce_min"):
        return np.array(_extremes(dtype)[name == "reduce_min"], dtype)
    return np.array({"reduce_prod": 1, "reduce_and": -1}.get(name, zero)).astype(dtype)


def _extremes(dtype: np.dtype) -> tuple[Any, Any]:
    if dtype == np.bool_:
        return False, True
    if jnp.issubdtype(dtype, jnp.integer):
        return jnp.iinfo(dtype).min, jnp.iinfo(dtype).max
    has_infinity = np.isinf(np.array(np.inf).astype(dtype))
    return (-np.inf, np.inf) if has_infinity else (jnp.finfo(dtype).min, jnp.finfo(dtype).max)


def combine_of(jaxpr: Any, consts: Sequence[Any] = ()) -> Combine:
    """Returns a reduction's jaxpr of scalars as a function of arrays."""
    scalar = lambda *xs: tuple(evaluate_jaxpr(jaxpr, consts, *xs))

    def combine(left: Arrays, right: Arrays) -> Arrays:
        function = scalar
        for _ in left[0].shape:
            function = jax.vmap(function)
        return function(*left, *right)

    return combine


def _folded(
    combine: Combine, arrays: Arrays, neutral: Sequence[Any], axes: Sequence[int]
) -> Arrays:
    for axis in axes:
        length = arrays[0].shape[axis]
        size = 1 << max(length - 1, 0).bit_length()
        widths = [(0, size - length if d == axis else 0, 0) for d in range(arrays[0].ndim)]
        if size > length:
            arrays = [lax.pad(x, value, widths) for x, value in zip(arrays, neutral, strict=True)]
        while size := size // 2:
            half = lambda x, start, n=size, d=axis: lax.slice_in_dim(x, start, start + n, axis=d)
            arrays = combine([half(x, 0) for x in arrays], [half(x, size) for x in arrays])
    return [lax.squeeze(x, axes) for x in arrays]


def by_halves(eqn: Any) -> Callable[[jax.Array], jax.Array]:
    name, axes, dtype = eqn.primitive.name, eqn.params["axes"], eqn.outvars[0].aval.dtype
    if dtype == np.bool_ and eqn.invars[0].aval.size:  # Counting takes the back end's own sum.
        count = lambda x: lax.reduce_sum(x.astype(np.int32), axes)
        if name in ("reduce_and", "reduce_min"):
            return lambda x: count(~x) == 0
        return lambda x: count(x) & 1 != 0 if name == "reduce_xor" else count(x) != 0
    combine = lambda left, right: [REDUCTIONS[name](*left, *right)]
    return lambda x: _folded(combine, [x], [identity(name, dtype)], axes)[0]


def _general(eqn: Any) -> Callable[..., Arrays]:
    """This is `lax.reduce`, whose initial values must be neutral."""
    count, axes = len(eqn.outvars), eqn.params["dimensions"]
    combine = combine_of(eqn.params["jaxpr"], getattr(eqn.params["jaxpr"], "consts", ()))

    def reduce(*operands: jax.Array) -> Arrays:
        results = _folded(combine, operands[:count], operands[count:], axes)
        return combine([jnp.broadcast_to(x, results[0].shape) for x in operands[count:]], results)

    return reduce


EXPANSIONS: dict[str, Callable[[Any], Any]] = {
    **dict.fromkeys(REDUCTIONS, by_halves),
    "reduce": _general,
}
