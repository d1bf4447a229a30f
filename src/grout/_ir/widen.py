"""Moves a scalar graph's float arithmetic to other types, most often wider ones.

A tree adds numbers of like size; a loop adds small ones to a large one, and needs more bits for
the same accuracy. In bfloat16, a loop's sum of 4,096 ones is 256.
"""

from collections.abc import Mapping, Sequence

import numpy as np

from grout._ir import graph
from grout._ir.graph import Nodes
from grout._ir.node import Node, apply, convert, is_log1p_of_fraction, where

FLOAT32 = np.dtype(np.float32)
DOUBLE = {FLOAT32: np.dtype(np.float64), np.dtype(np.complex64): np.dtype(np.complex128)}

_STAYS_NARROW = (
    *("bitcast_convert_type", "nextafter", "reduce_precision"),  # These depend on the type's bits.
    # JAX's lowering of these narrows its own constants unless x64 is on, and then fails.
    *("erfc", "erf_inv", "bessel_i0e", "bessel_i1e", "igamma", "igammac", "betainc"),
)


def widen(
    roots: Sequence[Node],
    wider: Mapping[np.dtype, np.dtype],
    retyped: Mapping[Node, Node],
    *,
    narrow_exponentials: bool = True,
) -> Nodes:
    """Returns the roots, computed in the wider types.

    Variables in `retyped` are replaced; the others are converted as they are read. With
    `narrow_exponentials`, `exp` stays in float32 in a way whose rounding does not build up, since
    most GPUs take tens of times as long over a float64 one.
    """

    def wide(node: Node) -> Node:
        return convert(node, wider.get(node.dtype, node.dtype))

    exponents: dict[Node, Node] = {}

    def rule(node: Node, args: list[Node]) -> Node:
        if not node.args:
            return retyped.get(node) or wide(node)
        if node.op in _STAYS_NARROW:
            narrow = [convert(value, a.dtype) for value, a in zip(args, node.args, strict=True)]
            return wide(graph.rebuilt(node, narrow))
        if node.op == "convert_element_type":
            return convert(args[0], wider.get(node.dtype, node.dtype))
        if narrow_exponentials and node.dtype == FLOAT32 != args[0].dtype:
            if node.op == "exp":  # Near 1, only the distance from 1 is rounded.
                exponents[node] = x = convert(args[0], FLOAT32)
                is_near_1 = apply("abs", x) < 0.5
                rounded = where(is_near_1, apply("expm1", x), apply("exp", x))
                return wide(rounded) + where(is_near_1, args[0].like(1), args[0].like(0))
            # This one is small wherever its rounding could build up.
            if is_log1p_of_fraction(node) and node.args[0] in exponents:
                return wide(apply("log1p", apply("exp", exponents[node.args[0]])))
        return apply(node.op, *args, detail=node.detail)

    return graph.interpret(roots, rule)


def measures_its_rounding(roots: Sequence[Node]) -> bool:
    """Whether the graph computes (a + b) - a, as compensated sums do. Widening defeats them."""
    return any(
        node.op == "sub" and total.op == "add" and term in total.args
        for node in graph.ordered(roots)
        if len(node.args) == 2
        for total, term in (node.args, node.args[::-1])
    )
