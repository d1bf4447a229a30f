"""Elementwise operations that a back end lacks, by the route that the bodies of loops take.

The equation is read as a scalar graph, and legalized. What is left is the back end's own
arithmetic, and calls to CUDA's libdevice, which has the hardware's instruction where there is one.
"""

import functools
from collections.abc import Callable, Container
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend import core

from grout._codegen.legalize import LIBDEVICE, flat_parts, libdevice_symbol
from grout._ir import evaluate, formats, graph
from grout._ir.formulas import FORMULAS, ON_BITS
from grout._ir.node import Node, is_complex, is_float
from grout._ir.reader import trace_scalars
from grout._jax.decompositions import ON_ARRAYS
from grout._pallas.expand.forms import writable
from grout._rewrite.traits import Trait, declare

_OTHERS = """
    add_any clamp div fmuladd integer_pow is_finite logistic max min not one_minus_square
    polynomial population_count select_n sign
"""
NAMES = frozenset((*LIBDEVICE, *FORMULAS, *ON_ARRAYS, *_OTHERS.split()))

libdevice_p = core.Primitive("grout_libdevice")
"""Calls the function `symbol` on each element. Operands and result have one shape and dtype."""
libdevice_p.def_abstract_eval(lambda x, *_, symbol: jax.core.ShapedArray(x.shape, x.dtype))
declare(libdevice_p, Trait.POINTWISE | Trait.IGNORES_PADDING)


def expansion(eqn: Any, rules: Container[Any]) -> Callable[..., jax.Array] | None:
    """Returns the equation with XLA's values, in the primitives of `rules` and `libdevice_p`."""
    name, result = eqn.primitive.name, eqn.outvars[0].aval
    dtypes = [atom.aval.dtype for atom in eqn.invars]
    if name == "add_any":
        return lax.add
    if name in ("max", "min") and dtypes[0] == formats.BOOL:
        return lax.bitwise_or if name == "max" else lax.bitwise_and
    if name == "not":
        return lambda x: x ^ np.array(-1).astype(x.dtype)
    if name == "select_n":
        return _select
    if name == "population_count":
        return _count_bits
    if any(map(is_complex, dtypes)) or (name in ON_BITS and dtypes[0] in formats.NARROW_FLOATS):
        return None
    wide = [dtype if name in ON_BITS else formats.working_dtype(dtype) for dtype in dtypes]

    def function(*operands: jax.Array) -> jax.Array:
        operands = tuple(map(lax.convert_element_type, operands, wide))
        if name in ON_ARRAYS:
            value = ON_ARRAYS[name](*jnp.broadcast_arrays(*operands))
        else:
            roots = trace_scalars(functools.partial(eqn.primitive.bind, **eqn.params), wide)
            [value] = graph.interpret(flat_parts(roots), functools.partial(_value, rules, operands))
        if result.dtype in formats.NARROW_FLOATS and result.dtype != formats.E8M0:
            value = value.astype(np.float16)  # XLA computes these in float16.
        return jnp.broadcast_to(lax.convert_element_type(value, result.dtype), result.shape)

    return function


def _value(rules: Container[Any], operands: Any, node: Node, args: list[Any]) -> Any:
    if node.op == "variable":
        return operands[node.detail]
    if node.op == "constant" and node.dtype == np.uint64:
        return writable(node.value, node.dtype)
    is_library = node.op in LIBDEVICE and is_float(node.dtype)
    # The back ends' own `rem` rounds the quotient first, and Triton's `erf_inv` refuses scalars.
    if is_library and (node.op in ("rem", "erf_inv") or getattr(lax, f"{node.op}_p") not in rules):
        return libdevice_p.bind(*jnp.broadcast_arrays(*args), symbol=libdevice_symbol(node))
    return evaluate.operation(node, args)


def _select(which: jax.Array, result: jax.Array, *cases: jax.Array) -> jax.Array:
    for i, case in enumerate(cases):
        result = jnp.where(which > i, case, result)
    return result


def _count_bits(x: jax.Array) -> jax.Array:
    """Sums the bits in ever wider fields. LLVM knows this idiom, and emits one instruction."""
    word = formats.integer(max(formats.width(x.dtype), 32), signed=False).type
    bits = lax.bitcast_convert_type(x, formats.codes(x.dtype)).astype(word)
    ones = np.iinfo(word).max
    bits -= bits >> word(1) & word(ones // 3)
    bits = (bits & word(ones // 5)) + (bits >> word(2) & word(ones // 5))
    bits = (bits + (bits >> word(4))) & word(ones // 17)
    return (bits * word(ones // 255) >> word(np.iinfo(word).bits - 8)).astype(x.dtype)
