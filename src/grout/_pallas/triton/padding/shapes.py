"""Shapes rounded up to powers of two, and masks for the part of them that counts."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax import lax

from grout._pallas.expand.forms import writable

Shape = tuple[int, ...]


def rounded(size: int) -> int:
    return 1 << max(size - 1, 0).bit_length()


def padded(shape: Sequence[int]) -> Shape:
    return tuple(map(rounded, shape))


def can_join(shape: Shape) -> bool:
    """Whether Triton's join can make this shape. XLA may squeeze a lone pair, and then crashes."""
    return shape[-1] == 2 and math.prod(shape) > 2


def positions(size: int) -> jax.Array:
    return lax.iota(np.int32, rounded(size))


def along(vector: jax.Array, axis: int, shape: Shape) -> jax.Array:
    return lax.broadcast_in_dim(vector, shape, (axis,))


def inside(shape: Shape, axes: Sequence[int]) -> jax.Array:
    """Returns a mask that is true where a padded array is inside `shape` along `axes`."""
    odd = [d for d in axes if shape[d] != rounded(shape[d])]
    masks = [along(positions(shape[d]) < shape[d], d, padded(shape)) for d in odd]
    return functools.reduce(lax.bitwise_and, masks) if masks else lax.full(padded(shape), True)


def filled(x: jax.Array, shape: Shape, axes: Sequence[int], value: Any) -> jax.Array:
    """Returns `x`, which is padded from `shape`, with `value` in its padding along `axes`."""
    if all(shape[d] == x.shape[d] for d in axes):
        return x
    return lax.select(inside(shape, axes), x, lax.full(x.shape, writable(value, x.dtype)))
