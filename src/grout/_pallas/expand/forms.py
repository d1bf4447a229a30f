"""What a back end cannot take, beyond the primitives that it has no rule for."""

from typing import Any

import numpy as np
from jax import lax
from jax.extend.core import Literal

from grout._ir.formats import BF16, BOOL, F16, INT32
from grout._pallas.target import Backend
from grout._rewrite.queries import Atom, dtype_of

LEFT_TO_JAX = {("regularized_incomplete_beta", Backend.TRITON)}
"""Its expansion is a loop with a carry that only the condition reads, on which XLA crashes."""


def is_refused(eqn: Any, backend: Backend) -> bool:
    """Whether the back end's rule refuses this form of the operation."""
    params, is_triton = eqn.params, backend is Backend.TRITON
    dtype = dtype_of(eqn.invars[0]) if eqn.invars else None
    is_half = dtype is not None and dtype in (F16, BF16)
    match eqn.primitive.name:
        case "select_n":
            return len(eqn.invars) != 3
        case "cond":
            return params.get("branches_platforms") is not None
        case "argmax" | "argmin":
            return params["index_dtype"] != INT32 or dtype == BOOL
        case "clamp" | "max" | "min" | "reduce_max" | "reduce_min":
            return is_triton and dtype == BOOL
        case "erf_inv" if is_triton and not eqn.invars[0].aval.shape:
            return True
        case "div" | "erf_inv" | "logistic" | "nextafter" if is_triton and is_half:
            return True
        case "atan2" | "pow":  # Their rule for 16 bits cannot broadcast.
            shapes = {atom.aval.shape for atom in eqn.invars}
            return is_triton and is_half and (len(shapes) > 1 or shapes == {()})
        case "not":
            return is_triton and dtype == np.uint64
        case "integer_pow":  # JAX cannot invert a scalar that turns out to be a literal.
            return is_triton and params["y"] < 0 and (is_half or not eqn.invars[0].aval.shape)
    return params.get("accuracy") is not None


def is_unwritable(atom: Atom) -> bool:
    """Whether it is a literal that JAX cannot write, as MLIR takes integers to be signed."""
    is_wide = isinstance(atom, Literal) and atom.aval.dtype == np.uint64
    return is_wide and int(atom.val) >= 2**63


def writable(value: Any, dtype: np.dtype) -> Any:
    """Returns a scalar constant for a traced function, in a form that JAX can write."""
    value = np.array(value, dtype)
    is_too_large = dtype == np.uint64 and int(value) >= 2**63
    return lax.bitcast_convert_type(value.view(np.int64), dtype) if is_too_large else value
