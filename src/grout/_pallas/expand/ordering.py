"""Sorts, top-k and arg-extrema. They compare integers that are ordered as the values are.

A sort is Batcher's bitonic network, in the form where every exchange puts the lesser first. Blocks
of 2, 4, 8... places are merged in turn. Each place first meets its mirror image in the block, and
then the places at half the distance, a quarter, and so on. For blocks of 8:

    place     0 1 2 3 4 5 6 7
    mirror    7 6 5 4 3 2 1 0
    by 2      2 3 0 1 6 7 4 5
    by 1      1 0 3 2 5 4 7 6

An element's first place breaks ties, which makes the sort stable, and then fetches the results.
"""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from grout._ir import formats
from grout._ir.node import is_complex, is_float

_MOST_ROUNDS = 16
"""Up to this k, finding one maximum after another is less work than a sort."""


def _bits(x: jax.Array) -> tuple[jax.Array, int]:
    """Returns a float's bits as a signed integer of at least 32, and the mask of its magnitude."""
    x = x.astype(np.float32) if x.dtype in formats.NARROW_FLOATS else x
    bits = lax.bitcast_convert_type(x, formats.integer(formats.width(x.dtype), signed=True))
    return _word(bits), np.iinfo(bits.dtype).max


def _word(x: jax.Array) -> jax.Array:
    return x.astype(np.int32) if x.dtype.itemsize < 4 else x


def _key(x: jax.Array, *, nan_is_least: bool = False) -> jax.Array:
    """Returns integers in JAX's order: both zeros are equal, and so are all NaNs."""
    if not is_float(x.dtype):
        return _word(x)
    bits, most = _bits(x)
    key = jnp.where(bits < 0, -(bits & most), bits)
    return jnp.where(x != x, key.dtype.type(-most if nan_is_least else most), key)


def _keys(arrays: Sequence[jax.Array]) -> list[jax.Array]:
    parts = lambda x: (lax.real(x), lax.imag(x)) if is_complex(x.dtype) else (x,)
    return [_key(part) for x in arrays for part in parts(x)]


def _precedes(left: Sequence[jax.Array], right: Sequence[jax.Array]) -> jax.Array:
    result = left[-1] < right[-1]
    for a, b in zip(left[-2::-1], right[-2::-1], strict=True):
        result = (a < b) | ((a == b) & result)
    return result


def _places(x: jax.Array, axis: int) -> jax.Array:
    return lax.broadcasted_iota(np.int32, x.shape, axis)


def _exchanges(size: int) -> Iterator[tuple[int, int]]:
    """Yields (count, run): places meet when `count` neighbouring runs of them are reversed."""
    for level in range(1, size.bit_length()):
        yield 1 << level, 1
        yield from ((2, 1 << k) for k in reversed(range(level - 1)))


def _partners(x: jax.Array, axis: int, count: int, run: int) -> jax.Array:
    cut = (*x.shape[:axis], -1, count, run, *x.shape[axis + 1 :])
    return lax.rev(x.reshape(cut), [axis + 1]).reshape(x.shape)


def _sorted(keys: list[jax.Array], axis: int, *, with_places: bool = True) -> jax.Array:
    """Returns where each element of the sorted keys came from, or else the one sorted key."""
    length = keys[0].shape[axis]
    size = 1 << (length - 1).bit_length()
    if size > length:
        widths = [(0, size - length if d == axis else 0, 0) for d in range(keys[0].ndim)]
        keys = [lax.pad(x, x.dtype.type(np.iinfo(x.dtype).max), widths) for x in keys]
    places = _places(keys[0], axis)
    arrays = [*keys, places] if with_places else keys
    for count, run in _exchanges(size):
        others = [_partners(x, axis, count, run) for x in arrays]
        swaps = _precedes(others, arrays) ^ (places & (count * run // 2) != 0)
        arrays = list(map(functools.partial(lax.select, swaps), others, arrays))
    return lax.slice_in_dim(arrays[-1], 0, length, axis=axis)


def _fetched(x: jax.Array, places: jax.Array, axis: int) -> jax.Array:
    return jnp.take_along_axis(x, places.astype(np.uint32), axis, mode="promise_in_bounds")


def _sort(eqn: Any) -> Callable[..., Sequence[jax.Array]]:
    axis, count = eqn.params["dimension"], eqn.params["num_keys"]

    def sort(*arrays: jax.Array) -> Sequence[jax.Array]:
        first = arrays[0]
        if first.shape[axis] < 2 or not first.size:
            return arrays
        if len(arrays) == 1 and not jnp.issubdtype(first.dtype, jnp.inexact):
            return [_sorted(_keys(arrays), axis, with_places=False).astype(first.dtype)]
        places = _sorted(_keys(arrays[:count]), axis)
        return [_fetched(x, places, axis) for x in arrays]

    return sort


def first_place(is_wanted: jax.Array, places: jax.Array, axis: int) -> jax.Array:
    return lax.reduce_min(jnp.where(is_wanted, places, np.int32(places.shape[axis])), [axis])


def _arg_extreme(eqn: Any) -> Callable[[jax.Array], jax.Array]:
    [axis], is_least = eqn.params["axes"], eqn.primitive.name == "argmin"

    def function(x: jax.Array) -> jax.Array:
        key = _key(x, nan_is_least=is_least)
        best = (jnp.min if is_least else jnp.max)(key, axis, keepdims=True)
        return first_place(key == best, _places(x, axis), axis).astype(eqn.params["index_dtype"])

    return function


def _top_k(eqn: Any) -> Callable[[jax.Array], Sequence[jax.Array]]:
    """Unlike a sort, XLA's top-k orders floats by their bits: -NaN is least, and -0 is below 0."""
    k, axis = eqn.params["k"], eqn.params["axis"]

    def top_k(x: jax.Array) -> Sequence[jax.Array]:
        if not eqn.outvars[0].aval.size:
            return [lax.full(var.aval.shape, 0, var.aval.dtype) for var in eqn.outvars]
        bits, most = _bits(x) if is_float(x.dtype) else (_word(x), 0)
        flip = lambda bits: jnp.where(bits < 0, bits ^ most, bits) if most else bits
        if k > _MOST_ROUNDS:
            places = lax.slice_in_dim(_sorted([~flip(bits)], axis), 0, k, axis=axis)
            return _fetched(x, places, axis), places
        key, places, found = flip(bits), _places(x, axis), []
        for _ in range(k):
            best = jnp.max(key, axis, keepdims=True)
            place = lax.expand_dims(first_place(key == best, places, axis), [axis])
            found.append((best, place))
            is_taken = places == place  # It loses its place too, as others may have the least key.
            key = jnp.where(is_taken, key.dtype.type(np.iinfo(key.dtype).min), key)
            places = jnp.where(is_taken, np.int32(x.shape[axis]), places)
        key, places = (lax.concatenate(column, axis) for column in zip(*found, strict=True))
        return _from_bits(flip(key), x.dtype), places

    return top_k


def _from_bits(bits: jax.Array, dtype: np.dtype) -> jax.Array:
    if is_float(dtype):
        held = formats.F32 if dtype in formats.NARROW_FLOATS else dtype
        narrow = bits.astype(formats.integer(formats.width(held), signed=True))
        bits = lax.bitcast_convert_type(narrow, held)
    return bits.astype(dtype)


def _comparison(function: Callable[..., jax.Array]) -> Callable[[Any], Any]:
    return lambda _: lambda x, y: function(_keys([x]), _keys([y]))


EXPANSIONS: dict[str, Callable[[Any], Any]] = {
    "argmax": _arg_extreme,
    "argmin": _arg_extreme,
    "sort": _sort,
    "top_k": _top_k,
    "lt_to": _comparison(_precedes),
    "le_to": _comparison(lambda x, y: ~_precedes(y, x)),
}
