"""Sets of values on which a combine may be associative, although it is not on all values."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterable
from typing import Any

import jax.numpy as jnp
import numpy as np

from grout._ir.node import is_float


@dataclasses.dataclass(frozen=True)
class Domain:
    """Its functions take arrays whose first axis is a sequence, and whose last are an element."""

    description: str
    """Worded to follow "the leaf is"."""
    suits: Callable[[np.dtype, tuple[int, ...]], bool]
    """Whether a leaf of this dtype and element can be restricted to the domain."""
    project: Callable[[np.ndarray], np.ndarray]
    """Moves sample values into the domain."""
    holds: Callable[[Any], Any]
    """Tests each value of a NumPy or a JAX array."""


def _is_real(dtype: np.dtype, _element: tuple[int, ...]) -> bool:
    return is_float(dtype) or dtype.kind in "iu"


def _is_square(dtype: np.dtype, element: tuple[int, ...]) -> bool:
    return is_float(dtype) and len(element) == 2 and element[0] == element[1]


def _is_symmetric(x: Any) -> Any:
    # A covariance that was computed in TF32 is symmetric to about three digits.
    tolerance = 2.0**-26 if x.dtype == np.float64 else 2.0**-8
    if x.shape[-1] > 8:
        return abs(x - x.mT) <= tolerance * abs(x).max((-2, -1), keepdims=True)
    # XLA makes one pass of this form, but is slow to compile it for a large matrix.
    pairs = itertools.combinations_with_replacement(range(x.shape[-1]), 2)
    entries = [(x[..., i, j], x[..., j, i]) for i, j in pairs]
    largest = functools.partial(functools.reduce, x.__array_namespace__().maximum)
    gap = largest(abs(upper - lower) for upper, lower in entries)
    return gap <= tolerance * largest(abs(upper) for upper, _ in entries)


def _triangle(name: str, keep: Callable[[np.ndarray], np.ndarray]) -> Domain:
    holds = lambda x: (x == 0) | keep(np.ones((1,) * (x.ndim - 2) + x.shape[-2:], bool))
    return Domain(f"{name} triangular", _is_square, keep, holds)


def _below(bound: int) -> Domain:
    suits = lambda dtype, _: dtype.kind in "iu" and bound <= jnp.iinfo(dtype).max
    holds = lambda x: (x >= 0) & (x < bound)
    return Domain(f"from 0 to {bound - 1}", suits, lambda x: x % bound, holds)


_FLAGS = Domain(
    "0 or 1", _is_real, lambda x: (x > 0).astype(x.dtype), lambda x: (x == 0) | (x == 1)
)
_WIDEST_FIRST = (
    Domain("symmetric", _is_square, lambda x: np.tril(x) + np.tril(x, -1).mT, _is_symmetric),
    _triangle("lower", np.tril),
    _triangle("upper", np.triu),
    Domain(
        "not negative",
        _is_real,
        lambda x: np.where(x < 0, ~x if x.dtype.kind == "i" else -x, x),
        lambda x: x >= 0,
    ),
    Domain("ascending", _is_real, lambda x: np.sort(x, 0), lambda x: x[:-1] <= x[1:]),
    Domain("descending", _is_real, lambda x: np.sort(x, 0)[::-1], lambda x: x[:-1] >= x[1:]),
)


def candidates(integers: Iterable[int]) -> list[Domain]:
    """Returns the domains to try. The combine's integers may hold a cap or a modulus."""
    bounds = sorted({n + k for n in integers for k in (0, 1) if n > 2}, reverse=True)[:4]
    return [*_WIDEST_FIRST, *map(_below, bounds), _FLAGS]
