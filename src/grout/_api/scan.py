"""`grout.associative_scan`."""

from collections.abc import Callable, Hashable
from typing import Literal, TypeVar

import jax

from grout._api import fused, on_arrays, wide
from grout._api.route import Fused, OnArrays, find_route
from grout._api.scan_call import ScanCall
from grout._jax.scan import is_in_pallas_kernel
from grout._loops.task import is_static
from grout._loops.tree import Leaves
from grout._report import record

T = TypeVar("T")
Method = Literal["auto", "kernel", "portable"]


def associative_scan(
    fn: Callable[[T, T], T],
    elems: T,
    reverse: bool = False,
    axis: int = 0,
    *,
    method: Method = "auto",
    axis_name: Hashable = None,
) -> T:
    """Like `jax.lax.associative_scan`, but at any length, symbolic too, and in one GPU kernel.

    It brackets the elements differently from JAX's, so rounding can differ. It first tries `fn` on
    sample values, and keeps JAX's bracketing if `fn` is not associative. With a `method` or an
    `axis_name`, it takes `fn` to be associative without trying.

    Args:
      fn: Combines two slices of `elems`, position by position.
      elems: A pytree of arrays that have one length along `axis`.
      reverse: Scan from the end.
      axis: The axis to scan along. A negative one counts from the first leaf's last.
      method: "auto" takes the fastest path, which `scan_plan` names. "kernel" raises
        `NotImplementedError` where the kernel cannot run, and puts it in exports. "portable" keeps
        to plain StableHLO that is the same on every platform.
      axis_name: Inside `shard_map`, the mesh axis or axes along which the sequence is split.

    Returns:
      A pytree like `elems`, whose position k is `fn` folded over positions 0 to k.
    """
    call = ScanCall.of(fn, elems, reverse, axis, method, axis_name)
    if is_in_pallas_kernel() and axis_name is None:
        return jax.lax.associative_scan(fn, elems, reverse, call.axis)
    return call.structure.unflatten(call.run(scan_leaves))


def is_trivial(call: ScanCall) -> bool:
    """Whether there is nothing to combine."""
    return call.length == 0 or (call.length == 1 and call.axis_name is None)


def scan_leaves(call: ScanCall) -> Leaves:
    if is_trivial(call):
        return call.leaves
    route = find_route(call)
    if on_arrays.splitting_mesh_axes(call) and _must_enter_the_mesh(route):
        return on_arrays.shard_by_shard(call, scan_leaves)
    if isinstance(route, Fused):
        return fused.scan(call, route)
    if route.is_wide and route.traced and wide.suits(call, route.traced):
        return wide.scan(call, route.traced, route.traced.consts, route.reason, route.path)
    with record.scan_on_arrays(route.path, route.reason, call.leaves, call.axis):
        if route.traced is None or is_static(call.length):
            return on_arrays.in_jax_order(call)
        return on_arrays.scan(call, route.traced, route.traced.consts)


def _must_enter_the_mesh(route: OnArrays | Fused) -> bool:
    """Whether an explicitly sharded sequence needs a `shard_map` to keep its shards in place."""
    if isinstance(route, OnArrays):
        return not route.is_refuted
    if route.restriction or route.always_differentiates:
        return False
    return route.why_derivative_is_unfused() is not None
