"""Scans with the combine as the user wrote it, on arrays, across devices too."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec

from grout._jax import scan as jax_internals
from grout._scan.combine.trace import Combine
from grout._scan.portable.any_length import any_length_scan, pick
from grout._scan.portable.short_tree import short_tree_scan
from grout._scan.portable.tree import Leaves, tree_scan
from grout._scan.request import Request
from grout._scan.shards import Line
from grout._scan.task import is_static, padded

_Scan = Callable[[Leaves], Leaves]


def in_jax_order(request: Request) -> Leaves:
    """Calls the combine on the very slices that JAX's own scan would."""
    if splitting_mesh_axes(request):
        return shard_by_shard(request, in_jax_order)
    scan = lambda leaves: tree_scan(request.combine, leaves, request.axis, request.reverse)
    return _across_devices(request, request.combine, scan)


def on_whole_elements(request: Request, combine: Combine, consts: Sequence[Any]) -> Leaves:
    axis, reverse, single = request.axis, request.reverse, combine.on_elements(consts)
    several = jax.vmap(single, axis, axis)

    def scan(leaves: Leaves) -> Leaves:
        if is_static(leaves[0].shape[axis]):
            return short_tree_scan(several, leaves, axis, reverse)
        return any_length_scan(single, leaves, axis, reverse)

    return _across_devices(request, several, scan)


def splitting_mesh_axes(request: Request) -> Any:
    """The explicit mesh axes that split the scan axis, if any do."""
    parts = (jax_internals.partitions(jax.typeof(x))[request.axis] for x in request.leaves)
    return next(filter(None, parts), None)


def shard_by_shard(request: Request, scan: Callable[[Request], Leaves]) -> Leaves:
    """Enters the mesh axes that split the scan axis. The combine must be traced inside."""
    axis, mesh_axes = request.axis, splitting_mesh_axes(request)
    avals = list(map(jax.typeof, request.leaves))
    mesh = next(x.sharding.mesh for x in avals if not x.sharding.mesh.empty)
    leaves = [
        jax.sharding.reshard(x, aval.sharding.update(mesh=mesh, spec=_with(aval, axis, mesh_axes)))
        for x, aval in zip(request.leaves, avals, strict=True)
    ]
    local = lambda leaves: scan(dataclasses.replace(request, leaves=leaves, axis_name=mesh_axes))
    spec = PartitionSpec(*[None] * axis, mesh_axes)
    names = set(mesh_axes) if isinstance(mesh_axes, tuple) else {mesh_axes}
    return jax.shard_map(local, mesh=mesh, in_specs=spec, out_specs=spec, axis_names=names)(leaves)


def _across_devices(
    request: Request, combine: Callable[[Leaves, Leaves], Leaves], scan: _Scan
) -> Leaves:
    axis, reverse = request.axis, request.reverse
    if request.axis_name is None:
        return scan(request.leaves)
    line, cut = Line(request.axis_name), 1 - request.length
    within = scan(jax_internals.varying_alike(request.leaves, request.axis_name))
    totals = [padded(x, axis, *((0, cut) if reverse else (cut, 0))) for x in within]
    # By doubling. JAX cannot transpose a gather over some of a mesh's explicit axes.
    for distance in (2**k for k in range((line.size - 1).bit_length())):
        earlier = [line.from_earlier(x, distance, reverse) for x in totals]
        totals = pick(line.rank(reverse) >= distance, combine(earlier, totals), totals)
    before = [line.from_earlier(x, 1, reverse) for x in totals]
    spread = [jnp.broadcast_to(x, own.shape) for x, own in zip(before, within, strict=True)]
    return pick(line.is_at_end(reverse), within, combine(spread, within))


def _with(aval: Any, axis: int, part: Any) -> PartitionSpec:
    parts = jax_internals.partitions(aval)
    return PartitionSpec(*parts[:axis], part, *parts[axis + 1 :])
