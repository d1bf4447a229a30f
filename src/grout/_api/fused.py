"""Runs a scan as loops, and leaves to JAX's tree the data and the derivatives that do not suit."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero

from grout._api import on_arrays, wide
from grout._api.loops import call_with_own_loops
from grout._api.lowering import request_for
from grout._api.on_arrays import Bracketing
from grout._api.route import Fused
from grout._api.scan_call import ScanCall
from grout._backends.choice import is_for_cpu, why_no_kernel
from grout._backends.plan import kernel_refusal
from grout._jax import sources
from grout._jax.lowering import Target, call_with_target, default_platform
from grout._loops import primitive
from grout._loops.rolled_tree import rolled_tree_scan
from grout._loops.serial_tree import serial_tree_scan
from grout._loops.task import is_static
from grout._loops.tree import Combine, Leaves
from grout._loops.wide_scan import replaced
from grout._report import record


def scan(call: ScanCall, route: Fused) -> Leaves:
    if route.always_differentiates:
        return _as_loops(call, route, list(route.combine.body.captured.values()))
    # What the combine closes over must be passed to `custom_jvp`, in order to be differentiated.
    tracers = [x for x in route.traced.consts if isinstance(x, jax.core.Tracer)]
    count = len(call.leaves)

    def given(args: Sequence[Any], held: Sequence[Any]) -> tuple[ScanCall, list[Any]]:
        passed = {id(old): new for old, new in zip(tracers, args[count:], strict=True)}
        return dataclasses.replace(call, leaves=args[:count]), [passed.get(id(x), x) for x in held]

    def tree(
        reason: str, *args: jax.Array, path: str = "portable", loop: Bracketing | None = None
    ) -> list[jax.Array]:
        inner, consts = given(args, route.traced.consts)
        with record.scan_on_arrays(path, reason, inner.leaves, call.axis):
            return on_arrays.scan(inner, route.traced, consts, loop)

    def outside_domain(target: Target | None, *args: jax.Array) -> list[jax.Array]:
        assert route.restriction is not None
        reason = f"the data are tested, and may not be {route.restriction.domain.description}"
        return tree(reason, *args, path="tree", loop=_loop_for_rare_data(call, route, target))

    def fused(*args: jax.Array, rare: Callable[..., Any]) -> list[jax.Array]:
        def loops(*args: jax.Array) -> list[jax.Array]:
            inner, captured = given(args, list(route.combine.body.captured.values()))
            return _as_loops(inner, route, captured)

        if route.restriction is None:
            return loops(*args)
        return _either(_keeps_to_its_domain(route, args, call.reverse), loops, rare, args)

    def on_target(target: Target, *args: jax.Array) -> list[jax.Array]:
        if reason := route.why_not_on(target):
            return tree(reason, *args)
        return fused(*args, rare=functools.partial(outside_domain, target))

    anywhere = functools.partial(fused, rare=functools.partial(outside_domain, None))

    def jvp(primals: Sequence[Any], tangents: Sequence[Any]) -> tuple[Leaves, Leaves]:
        slots = tuple(k for k, x in enumerate(tangents) if not isinstance(x, SymbolicZero))
        reason = route.why_derivative_is_unfused()
        if reason and call.method == "kernel":
            raise kernel_refusal(reason)
        # A tangent leads out of the domain, where the bracketing shows.
        if not reason and route.restriction and set(route.restriction.leaves).intersection(slots):
            reason = "it moves a leaf that must keep to a domain"

        def of_moving(*moving: jax.Array) -> Leaves:
            args = replaced(primals, slots, moving)
            if not reason:
                return anywhere(*args)
            why = f"the derivative does not fit a thread: {reason}"
            if route.is_wide and wide.suits(call, route.traced):
                inner, consts = given(args, route.traced.consts)
                return wide.scan(inner, route.traced, consts, why, "portable")
            return tree(why, *args)

        return jax.jvp(of_moving, [primals[k] for k in slots], [tangents[k] for k in slots])

    @jax.custom_jvp
    def associative_scan(*args: jax.Array) -> Leaves:
        if route.needs_kernel:
            return call_with_target(on_target, *args)
        if default_platform() != "cpu":  # Waiting for the target would only trace the tree twice.
            return anywhere(*args)
        return fused(*args, rare=functools.partial(call_with_target, outside_domain))

    associative_scan.defjvp(jvp, symbolic_zeros=True)
    return associative_scan(*call.leaves, *tracers)


def _loop_for_rare_data(call: ScanCall, route: Fused, target: Target | None) -> Bracketing | None:
    """A tree's code grows with the length, and a rare case does not repay compiling it."""
    if target and is_static(call.length) and sources.is_staging():
        request = request_for(target)
        if is_for_cpu(request) and not why_no_kernel(request):
            return _serially
    return rolled_tree_scan if route.needs_kernel else None


def _serially(combine: Combine, leaves: Leaves, axis: int, reverse: bool) -> Leaves:
    return call_with_own_loops(lambda x: serial_tree_scan(combine, x, axis, reverse), leaves)


def _as_loops(call: ScanCall, route: Fused, captured: Sequence[Any]) -> list[jax.Array]:
    results: dict[int, jax.Array] = {}
    for placed in route.loops:
        arrays = primitive.run(
            placed.operands([*call.leaves, *captured]),
            loop=placed.loop,
            frame=placed.frame,
            axis=placed.axis,
            method=call.method,
            axis_name=call.axis_name,
        )
        results |= {k: place.undo(x) for (k, place), x in zip(placed.targets, arrays, strict=True)}
    return [results[k] for k in range(len(call.leaves))]


def _keeps_to_its_domain(route: Fused, leaves: Leaves, reverse: bool) -> jax.Array:
    assert route.restriction is not None
    verdicts = []
    for placed in route.loops:
        for k, placement in placed.targets:
            if k in route.restriction.leaves:
                x = jnp.moveaxis(placement.apply(jax.lax.stop_gradient(leaves[k])), placed.axis, 0)
                verdicts.append(_all(route.restriction.domain.holds(x[::-1] if reverse else x)))
    return functools.reduce(jnp.logical_and, verdicts)


@jax.custom_batching.custom_vmap
def _all(x: jax.Array) -> jax.Array:
    return jnp.all(x)


# One verdict serves the whole batch. With one for each member, `cond` would run both branches.
_all.def_vmap(lambda _size, _is_batched, x: (_all(x), False))


def _either(
    condition: jax.Array, usual: Callable[..., Any], rare: Callable[..., Any], args: Leaves
) -> list[jax.Array]:
    if not isinstance(condition, jax.core.Tracer):  # Outside `jit`, `cond` compiles at every call.
        return (usual if condition else rare)(*args)
    # Without the checkpoint, the usual branch would fill the rare one's residuals with zeros.
    return jax.lax.cond(condition, usual, jax.checkpoint(rare), *args)
