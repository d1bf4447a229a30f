"""Decides, while a scan is traced, how much of its combine grout can use."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
from jax.custom_derivatives import SymbolicZero

from grout._jax.scan_primitive import Target
from grout._scan import differentiation, lowering, primitive, unfused
from grout._scan.combine.groups import Reading, read_combine
from grout._scan.combine.trace import Combine, trace_combine
from grout._scan.declined import Declined
from grout._scan.linear_sweep import linear_sweep
from grout._scan.portable.tree import Leaves
from grout._scan.recurrence import Recurrence
from grout._scan.request import Request
from grout._scan.running_totals import compares_running_totals
from grout._scan.scalar import graph
from grout._scan.scalar.node import is_inexact
from grout._scan.task import is_static

# XLA takes longer to compile a larger scalar program than the combine's own array operations.
MAX_PORTABLE_OPERATIONS = 700
# A derivative's summary is a vector and a matrix. A wider one spills, and is slower than the tree.
MAX_DERIVATIVE_SCALARS = 80
# The derivative of a carry this small always fits: it has a vector and a square matrix.
_ALWAYS_NARROW = 4
# JAX's functions that have a derivative of their own, made of operations that always unroll.
_PLAIN_RULES = ("logaddexp", "_logaddexp", "logaddexp2", "_logaddexp2", "relu", "logit", "xlogy")


@dataclasses.dataclass(frozen=True)
class Route:
    combine: Combine | None = None
    """None if the combine must be called as JAX's own scan would call it."""
    reading: Reading | None = None
    """None if the combine stays on arrays."""
    reason: str = ""
    """Why either is None."""


def likely_target(request: Request) -> Target:
    """JAX names the platform only when it lowers. A symbolic shape means an export, for any."""
    if not all(is_static(n) for x in request.leaves for n in x.shape):
        return Target("cuda", is_for_export=True)
    return Target({"gpu": "cuda"}.get(backend := jax.default_backend(), backend))


def find_route(request: Request, target: Target) -> Route:
    combine = None
    try:
        combine = trace_combine(request.combine, request.leaves, request.axis)
        reading = read_combine(combine, request.length, request.reverse)
    except Declined as declined:
        if request.method == "kernel":
            raise lowering.refusal(declined) from declined
        if combine is None and not is_static(request.length):
            raise NotImplementedError(
                f"associative_scan cannot run at the symbolic length {request.length}, because "
                f"{declined}. Write the combine so that it treats each position alike, with no "
                "side effects (`jax.vmap` of a function of two elements does), or fix the length."
            ) from declined
        return Route(combine, reason=str(declined))
    size = max(
        graph.size(graph.without_derivatives(g.recurrence.step.carry)) for g in reading.groups
    )
    is_large = size > MAX_PORTABLE_OPERATIONS and request.method != "kernel"
    if is_large and (reason := lowering.why_no_kernel(target, request.method)):
        return Route(combine, reason=f"only the kernel fuses {size} operations, and {reason}")
    return Route(combine, reading)


def follow_route(request: Request, route: Route) -> Leaves:
    if route.combine is None:
        return unfused.in_jax_order(request)
    reading, target = route.reading, likely_target(request)
    if reading and all(_always_differentiates(group.recurrence) for group in reading.groups):
        return _fused(request, reading, reading.constants)
    if unfused.splitting_mesh_axes(request) and (
        reading is None or why_derivative_is_unfused(reading, request.method, target)
    ):
        inside = lambda shard: follow_route(shard, find_route(shard, target))
        return unfused.shard_by_shard(request, inside)
    if reading is None:
        return unfused.on_whole_elements(request, route.combine, route.combine.consts)
    return _fused_with_fallback(request, route.combine, reading)


def _fused(request: Request, reading: Reading, constants: Sequence[Any]) -> Leaves:
    inputs, results = [*request.leaves, *constants], {}
    for group in reading.groups:
        arrays = primitive.run(
            [placement.apply(jax.numpy.asarray(inputs[k])) for k, placement in group.sources],
            recurrence=group.recurrence,
            frame=group.frame,
            axis=group.axis,
            method=request.method,
            axis_name=request.axis_name,
        )
        results.update(
            {k: place.undo(x) for (k, place), x in zip(group.targets, arrays, strict=True)}
        )
    return [results[k] for k in range(len(request.leaves))]


def _always_differentiates(recurrence: Recurrence) -> bool:
    """If so it needs no wrapper, which would hide its broadcast operands and unused results."""
    if sum(is_inexact(x.dtype) for x in recurrence.carry) > _ALWAYS_NARROW:
        return False
    if compares_running_totals(recurrence):
        return False
    nodes = graph.ordered(recurrence.step.nodes)
    return all(node.detail[0].name in _PLAIN_RULES for node in nodes if node.op == "custom")


def why_derivative_is_unfused(reading: Reading, method: str, target: Target) -> str | None:
    for group in reading.groups:
        recurrence = group.recurrence
        if method != "kernel" and compares_running_totals(recurrence):
            return "the combine compares running totals, for which a tree is more accurate"
        try:
            moving = [is_inexact(operand.dtype) for operand in recurrence.operands]
            tangent = differentiation.linearize(recurrence, moving).tangent.without_derivatives()
            size = graph.size(linear_sweep(tangent, MAX_DERIVATIVE_SCALARS).nodes) // 3
        except Declined as declined:
            return str(declined)
        if size > MAX_PORTABLE_OPERATIONS and (reason := lowering.why_no_kernel(target, method)):
            return f"only the kernel fuses a derivative of {size} operations, and {reason}"
    return None


def _fused_with_fallback(request: Request, combine: Combine, reading: Reading) -> Leaves:
    """Differentiates the combine on arrays if its derivative turns out not to fuse."""
    consts = combine.consts
    traced = [k for k, const in enumerate(consts) if isinstance(const, jax.core.Tracer)]
    count, target = len(request.leaves), likely_target(request)

    def scan(is_fused: bool, *args: jax.Array) -> Leaves:
        new = {id(consts[k]): x for k, x in zip(traced, args[count:], strict=True)}
        current = lambda held: [new.get(id(x), x) for x in held]
        inner = dataclasses.replace(request, leaves=args[:count])
        if is_fused:
            return _fused(inner, reading, current(reading.constants))
        return list(unfused.on_whole_elements(inner, combine, current(consts)))

    def jvp(primals: Sequence[Any], tangents: Sequence[Any]) -> tuple[Leaves, Leaves]:
        reason = why_derivative_is_unfused(reading, request.method, target)
        if reason and request.method == "kernel":
            raise lowering.refusal(reason)
        slots = [k for k, tangent in enumerate(tangents) if not isinstance(tangent, SymbolicZero)]

        def of_moving(*moving: jax.Array) -> Leaves:
            args = dict(enumerate(primals)) | dict(zip(slots, moving, strict=True))
            return scan(reason is None, *args.values())

        return jax.jvp(of_moving, [primals[k] for k in slots], [tangents[k] for k in slots])

    @jax.custom_jvp
    def associative_scan(*args: jax.Array) -> Leaves:
        return scan(True, *args)

    associative_scan.defjvp(jvp, symbolic_zeros=True)
    return associative_scan(*request.leaves, *(consts[k] for k in traced))
