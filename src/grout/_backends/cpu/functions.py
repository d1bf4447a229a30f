"""Writes `exp`, `log` and their kin as arithmetic, which vectorizes. Each is within 4 ulp or so."""

import fractions
import functools
import math
from collections.abc import Callable, Sequence

import numpy as np

from grout._ir import graph
from grout._ir.graph import Nodes
from grout._ir.node import Node, apply, bitcast, convert, is_log1p_of_fraction, polynomial, where

# The first part is short enough that its product with any exponent is exact.
_LN2_PARTS = {
    4: (0.693359375, -2.1219444005469057e-4),
    8: (0.6931471803691238, 1.9082149292705877e-10),
}
_HALF_PI = fractions.Fraction("1.57079632679489661923132169163975144209858469968755291048747")
# The polynomials of Giles, "Approximating the erfinv function", for the middle and for the tails.
_ERF_INV = (
    (1.50140941, 0.246640727, -0.00417768164, -0.00125372503, 0.00021858087, -4.39150654e-6,
     -3.5233877e-6, 3.43273939e-7, 2.81022636e-8),
    (2.83297682, 1.00167406, 0.00943887047, -0.0076224613, 0.00573950773, -0.00367342844,
     0.00134934322, 0.000100950558, -0.000200214257),
)  # fmt: skip


def _clamped(x: Node, low: float, high: float) -> Node:
    """Passes NaN on."""
    x = where(x < low, x.like(low), x)
    return where(x > high, x.like(high), x)


def _bits(x: Node) -> Node:
    return bitcast(x, np.dtype(f"i{x.dtype.itemsize}"))


def _signed_shift(x: Node, count: int) -> Node:
    return apply("shift_right_arithmetic", x, x.like(count))


def _power_of_two(n: Node, like: Node) -> Node:
    limits = np.finfo(like.dtype)
    return bitcast((n + (limits.maxexp - 1)) << limits.nmant, like.dtype)


def _rounded(x: Node) -> tuple[Node, Node]:
    """Returns the nearest whole number to a small one, as a float and as an integer."""
    large = x.like(1.5 * 2.0 ** np.finfo(x.dtype).nmant)
    return x + large - large, _bits(x + large) - _bits(large)


def _exponential(x: Node) -> tuple[Node, Node]:
    """Returns n and q, where exp(x) = 2**n * (1 + q)."""
    high, low = _LN2_PARTS[x.dtype.itemsize]
    reach = math.log(2) * np.finfo(x.dtype).maxexp
    x = _clamped(x, -1.2 * reach, reach + 0.25)
    whole, n = _rounded(x * math.log2(math.e))
    r, degree = x - whole * high - whole * low, 7 if x.dtype == np.float32 else 13
    return n, r * r * polynomial(r, [1 / math.factorial(k) for k in range(2, degree + 1)]) + r


def _scaled(x: Node, n: Node) -> Node:
    half = _signed_shift(n, 1)  # 2**n itself may be out of range.
    return x * _power_of_two(half, x) * _power_of_two(n - half, x)


def _exp(x: Node) -> Node:
    n, q = _exponential(x)
    return _scaled(q + 1, n)


def _expm1(x: Node) -> Node:
    n, q = _exponential(x)
    half = _power_of_two(apply("max", n, n.like(-60)) - 1, x)
    return where(apply("abs", x) < 1e-20, x, (half * q + (half - 0.5)) * 2)


def _tanh(x: Node) -> Node:
    grown = _expm1(_clamped(x, -20, 20) * 2)
    return grown / (grown + 2)


def _log_near_1(s: Node, terms: int) -> Node:
    """Returns R, where log((1 + s) / (1 - s)) = 2s + sR."""
    return s * s * polynomial(s * s, [2 / (2 * k + 3) for k in range(terms)])


def _log(x: Node, correction: Node | None = None) -> Node:
    digits, (high, low) = np.finfo(x.dtype).nmant, _LN2_PARTS[x.dtype.itemsize]
    n = _signed_shift(_bits(x) - _bits(x.like(math.sqrt(0.5))), digits)
    f = bitcast(_bits(x) - (n << digits), x.dtype) - 1
    s, whole = f / (f + 2), convert(convert(n, np.int32), x.dtype)
    small = whole * low + correction if correction else whole * low
    series = _log_near_1(s, 4 if x.dtype == np.float32 else 10)
    result = whole * high + (f - (s * (f - series) - small))
    edge = where(x.equals(0), x.like(-np.inf), where(x < 0, x.like(np.nan), x))
    return where((x > 0) & (x < np.inf), result, edge)


def _log1p(x: Node) -> Node:
    u = x + 1
    return where(u.equals(1), x, _log(u, (x - (u - 1)) / u))


def _log1p_of_fraction(x: Node) -> Node:
    """Is for x from 0 to 1, as in `logaddexp` and `softplus`, and takes a third of the work."""
    s = x / (x + 2)
    return x - s * (x - _log_near_1(s, 6 if x.dtype == np.float32 else 16))


def _erf_inv(x: Node) -> Node:
    w = -_log1p(-x * x)
    is_middle = w < 5
    coefficients = [where(is_middle, x.like(a), x.like(b)) for a, b in zip(*_ERF_INV, strict=True)]
    slope = polynomial(where(is_middle, w - 2.5, apply("sqrt", w) - 3), coefficients)
    return x * where(apply("abs", x).equals(1), x.like(np.inf), slope)


def _pow(x: Node, y: Node) -> Node:
    """Is for float32. In float64 the logarithm has the digits that a large power needs."""
    size, is_whole = apply("abs", x), lambda y: apply("floor", y).equals(y)
    exponent = _log(convert(size, np.float64)) * convert(y, np.float64)
    result = convert(_exp(exponent), x.dtype)
    result = where(y.equals(0) | size.equals(1), x.like(1), result)
    result = where((_bits(x) < 0) & is_whole(y) & ~is_whole(y * 0.5), -result, result)
    return where((x < 0) & (size < np.inf) & ~is_whole(y), x.like(np.nan), result)


def _sine(op: str, x: Node) -> Node:
    """Takes "sin" or "cos". The C library reduces the rare angles that are too large for this."""
    is_single, r, rest = x.dtype == np.float32, x, _HALF_PI
    whole, n = _rounded(x * (2 / math.pi))
    for _ in range(3):
        part = x.like(float(rest))
        r, rest = apply("fma", -whole, part, r), rest - fractions.Fraction(float(part.value))
    series = lambda first: [
        (-1) ** (k // 2) / math.factorial(k) for k in range(first, 11 if is_single else 19, 2)
    ]
    sine = r * (r * r) * polynomial(r * r, series(3)) + r
    n = n + 1 if op == "cos" else n
    size = where((n & 1).equals(0), sine, r * r * polynomial(r * r, series(2)) + 1)
    is_large = apply("abs", x) > (2.0**16 if is_single else 2.0**30)
    result = where((n & 2).equals(0), size, -size)
    result = where(x.equals(0), x, result) if op == "sin" else result
    return where(is_large, apply(op, x, is_large), result)


_ANY_WIDTH: dict[str, Callable[[Node], Node]] = {
    "exp": _exp,
    "expm1": _expm1,
    "tanh": _tanh,
    "sin": functools.partial(_sine, "sin"),
    "cos": functools.partial(_sine, "cos"),
    "log": _log,
    "log1p": _log1p,
    "rsqrt": lambda x: x.like(1) / apply("sqrt", x),
}
_FLOAT32_ONLY: dict[str, Callable[..., Node]] = {"erf_inv": _erf_inv, "pow": _pow}


def is_expanded(node: Node) -> bool:
    return node.op in _ANY_WIDTH or (node.op in _FLOAT32_ONLY and node.dtype == np.float32)


def expanded(roots: Sequence[Node]) -> Nodes:
    """A `sin` or a `cos` that is left has a second argument, which says where it is needed."""

    def rule(node: Node, args: list[Node]) -> Node:
        if is_log1p_of_fraction(node):
            return _log1p_of_fraction(*args)
        if is_expanded(node):
            return (_ANY_WIDTH | _FLOAT32_ONLY)[node.op](*args)
        return graph.rebuilt(node, args)

    return graph.interpret(roots, rule)
