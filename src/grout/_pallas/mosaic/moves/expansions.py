"""Operations that Mosaic GPU lacks, written in terms of those that it has."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from grout._ir import formats
from grout._ir.node import is_complex, is_float
from grout._jax.pallas_mosaic import LANE_RULES
from grout._machine.device import WARP_THREADS, WARPGROUP_WARPS
from grout._pallas.casts.pointwise import PARTLY_DEFINED
from grout._pallas.expand import gather, ordering, pointwise, reductions
from grout._pallas.expand.expander import Expansion, expanded
from grout._pallas.kernel import Kernel
from grout._pallas.mosaic.moves import placement, products
from grout._pallas.mosaic.moves.pick import pick
from grout._pallas.mosaic.moves.primitives import WorkingShape, move
from grout._pallas.mosaic.moves.scan import run_scan
from grout._rewrite.queries import dtype_of, is_variable
from grout._rewrite.traits import REDUCTIONS


def _reduction(eqn: Any) -> Callable[..., Any] | None:
    """`arranger` does the reductions of real numbers, where JAX cannot."""
    is_left = not is_complex(eqn.outvars[0].aval.dtype) or eqn.primitive.name == "reduce_sum"
    return None if is_left else reductions.by_halves(eqn)


def _within_warps(eqn: Any) -> Callable[..., Any] | None:
    """Gives each warp whole rows first, so that the many rounds of a sort need no barriers."""
    function, shape = ordering.EXPANSIONS[eqn.primitive.name](eqn), eqn.invars[0].aval.shape
    if len(shape) < 2 or eqn.params.get("dimension", eqn.params.get("axis")) != len(shape) - 1:
        return function
    if shape[-2] % WARPGROUP_WARPS or shape[-1] % WARP_THREADS or shape[-1] <= 2 * WARP_THREADS:
        return function
    layout, numbers = functools.partial(placement.by_rows, shape), WorkingShape(shape).numbers
    return lambda x, *others: function(move([x], numbers, layout=layout), *others)


EXPANSIONS: dict[str, Expansion] = {
    **dict.fromkeys(REDUCTIONS, _reduction),
    **dict.fromkeys(("sort", "top_k"), _within_warps),
    "dot_general": lambda eqn: None if eqn.primitive in LANE_RULES else products.expansion(eqn),
    "gather": lambda eqn: None if eqn.primitive in LANE_RULES else gather.as_pick(pick, eqn),
}


def expand(kernel: Kernel) -> Any:
    return expanded(kernel, run_scan, EXPANSIONS)


def mended(eqn: Any) -> Callable[..., Any] | None:
    """Replaces arithmetic that JAX refuses for some operands, or gives other values than XLA's.

    It applies only in a kernel that JAX cannot lower, since any other keeps its code.
    """
    name, dtype = eqn.primitive.name, dtype_of(eqn.invars[-1]) if eqn.invars else None
    if dtype is None:
        return None
    if name == "select_n" and dtype_of(eqn.invars[0]) != formats.BOOL:
        is_mended = True
    elif dtype == formats.BOOL:
        is_mended = name in ("max", "min")
    elif name == "integer_pow":
        is_mended = eqn.params["y"] < 2 and dtype not in (formats.INT4, formats.UINT4)
    elif name == "convert_element_type":  # The Lane rule does not saturate.
        is_mended = dtype in formats.WIDE_FLOATS and eqn.params["new_dtype"].kind in "iu"
    elif is_float(dtype):
        is_mended = name in ("rem", "sign")
    elif name in PARTLY_DEFINED and dtype.itemsize > 1:  # `casts` guards the narrower ones.
        last = eqn.invars[-1]
        most = formats.width(dtype) if name.startswith("shift") else np.inf
        is_mended = is_variable(last) or not 0 < last.val < most
    else:
        is_mended = False
    return pointwise.expansion(eqn, LANE_RULES) if is_mended else None
