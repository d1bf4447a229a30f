"""Runs a scan of wide elements with groups of threads on a GPU, and as JAX's tree elsewhere."""

import functools
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp

from grout._api.lowering import request_for
from grout._api.scan_call import ScanCall
from grout._backends import gpu
from grout._ir.combine import TracedCombine
from grout._ir.declined import Declined
from grout._jax import sources
from grout._jax.lowering import Target, register_lowering
from grout._loops.array_loop import MAX_ROWS
from grout._loops.task import is_static
from grout._loops.tree import Leaves
from grout._loops.wide_scan import Call, Indices, Scan, picked, replaced, wide_p
from grout._report import record

if TYPE_CHECKING:
    from grout._backends.gpu.groups.scans import WideScan

# A shorter tree takes XLA few launches.
_MIN_LENGTH = 16


def suits(call: ScanCall, traced: TracedCombine) -> bool:
    """Whether the scan may go through the primitive, which knows nothing of meshes and symbols.

    Outside `jit`, its kernel would be compiled at every call.
    """
    avals = [jax.typeof(x) for x in (*call.leaves, *traced.consts)]
    if not all(x.sharding.mesh.empty and all(map(is_static, x.shape)) and x.size for x in avals):
        return False
    is_plain = call.method == "auto" and call.axis_name is None and not traced.closed.effects
    return is_plain and _MIN_LENGTH <= call.length < MAX_ROWS and sources.is_staging()


def scan(
    call: ScanCall, traced: TracedCombine, consts: Sequence[Any], reason: str, path: str
) -> Leaves:
    """`reason` says why one thread cannot run it, and `path` what to call JAX's tree then."""
    every = tuple(range(len(call.leaves)))
    run = Call(Scan.of(traced, call.leaves, call.reverse), (path, reason), every)
    return run(*picked(consts, traced.arrays), *call.leaves)


def plan(scan: Scan, target: Target, needed: Indices, moved: Indices = ()) -> "WideScan | str":
    """Returns the kernels for the `needed` leaves, or the reason that there are none."""
    if reason := gpu.why_unavailable(request_for(target)):
        return reason
    if target.devices > 1:
        return "XLA cannot partition the kernel of a wide element"
    return _planned(scan, needed, tuple(j for j, k in enumerate(needed) if k in moved))


@functools.lru_cache(maxsize=16)
def _planned(scan: Scan, needed: Indices, active: Indices) -> "WideScan | str":
    from grout._backends.gpu.groups.scans import WideScan  # It imports Mosaic, which takes a while.

    try:
        return WideScan.of(scan.only(needed), active)
    except Declined as declined:
        return str(declined)


def answer(
    call: ScanCall,
    traced: TracedCombine,
    target: Target,
    reason: str,
    path: str,
    *,
    is_backward: bool = False,
) -> tuple[str, str]:
    """Returns the path that `scan` takes on the target, or that its derivative does, and why."""
    whole, every = Scan.of(traced, call.leaves, call.reverse), tuple(range(len(call.leaves)))
    kernels = plan(whole, target, every, whole.moved_by(every) if is_backward else ())
    return _answer(kernels, (path, reason), is_backward)


def _answer(
    kernels: "WideScan | str", otherwise: Sequence[str], is_backward: bool
) -> tuple[str, str]:
    if isinstance(kernels, str):
        return otherwise[0], f"{otherwise[1]}, and {kernels}"
    return "kernel", kernels.describe(is_backward)


def _lower(target: Target, *arrays: jax.Array, call: Call) -> Leaves:
    consts, leaves, prefixes, given = call.parts(arrays)
    scan, wanted, moved = call.scan, call.wanted, call.scan.moved_by(call.moving)
    if call.stage == "tangent":
        tangents = replaced(list(map(jnp.zeros_like, leaves)), call.given, given)
        wanted = tuple(len(leaves) + moved.index(k) for k in wanted)
        scan, leaves, moved = scan.with_tangents(moved), [*leaves, *picked(tangents, moved)], ()
    needed = scan.needed_by(call.given if call.stage == "cotangent" else wanted)
    # A derivative on JAX's tree needs the tree's own values, so then those serve the scan too.
    kernels = plan(scan, target, needed, moved)
    is_backward = call.stage == "cotangent"
    fused = () if isinstance(kernels, str) else kernels.operations(is_backward)
    record.scan_compiled(*_answer(kernels, call.otherwise, is_backward), leaves, scan.axis, fused)
    if isinstance(kernels, str):
        return call.on_tree(*arrays)
    with jax.enable_x64(True):  # The kernel's symbols have 64 bits.
        if is_backward:
            active = tuple(k for k in needed if k in moved)
            cotangents = replaced(list(map(jnp.zeros_like, leaves)), call.given, given)
            rows = picked(leaves, needed), picked(prefixes, needed), picked(cotangents, active)
            found = kernels.pulled_back(consts, *rows, target.is_for_export)
        else:
            active, found = (
                needed,
                kernels.prefixes(consts, picked(leaves, needed), target.is_for_export),
            )
    return [found[active.index(k)] for k in wanted]


register_lowering(wide_p, _lower)
