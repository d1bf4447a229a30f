"""Runs a task through the kernel."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from grout._jax import scan_kernel as mosaic
from grout._scan.declined import Declined
from grout._scan.kernel import lookback, two_passes
from grout._scan.kernel.block import KernelPlan, tiles_covering
from grout._scan.kernel.geometry import geometry_of
from grout._scan.kernel.legalize import legal_sweep
from grout._scan.kernel.module import build_module, symbol_count
from grout._scan.kernel.tiling import choose_tiling, smaller
from grout._scan.kernel.variants import Variant, variants_for
from grout._scan.scalar import graph
from grout._scan.scalar.node import is_complex, variable
from grout._scan.task import Arrays, Task

MAX_SHARED_BYTES = 99 * 1024  # The least that any GPU of compute capability 9.0 or later offers.

_legal_sweep = functools.lru_cache(maxsize=256)(legal_sweep)


def plan_kernel(task: Task, variant: Variant, *, serial: bool) -> KernelPlan:
    """Raises `Declined` if the kernel cannot run the task."""
    sweep, rank = _legal_sweep(task.sweep), len(task.frame)
    spans = [
        [n != 1 or m == 1 for n, m in zip(x.shape[:rank], task.frame, strict=True)]
        for x in task.arrays
    ]
    geometry = geometry_of(sweep, variant.frame, task.axis, spans)
    tiling = choose_tiling(sweep, geometry, variant.typical, serial=serial)
    plan = KernelPlan(sweep, geometry, tiling)
    while (size := plan.layout.total_bytes) > MAX_SHARED_BYTES:
        if (less := smaller(plan.tiling)) is None:
            raise Declined(f"the kernel would need {size} bytes of shared memory")
        plan = KernelPlan(sweep, geometry, less)
    return plan


def describe(task: Task) -> str:
    """Says how the kernel would run the task, or raises `Declined`."""
    task, is_twice = _canonical(task), two_passes.pay(task.sweep)
    variants = _variants(task, serial=is_twice)
    tilings = [plan_kernel(task, variant, serial=is_twice).tiling for variant in variants]
    operations, scalars = graph.size(task.sweep.merge), len(task.sweep.lift)
    tiles = tilings[0] if len(tilings) == 1 else "tiled by the sizes it is called with"
    passes = "two passes" if is_twice else f"one pass, {tiles}"
    return f"the combine unrolls (operations: {operations}, scalars: {scalars}); {passes}"


def through_kernel(task: Task, *, is_for_export: bool = False) -> Arrays:
    is_twice = two_passes.pay(task.sweep)
    run = functools.partial(_one_pass, serial=is_twice, is_for_export=is_for_export)
    return two_passes.in_two_passes(task, run) if is_twice else run(task)


def _canonical(task: Task) -> Task:
    """Without unread operands, and with the rest in a set order under set names.

    Tasks that differ in nothing else then share one kernel.
    """
    sweep = task.sweep
    places = {node: k for k, node in enumerate(graph.ordered(sweep.nodes))}
    place = lambda x: min((places[s] for s in x.scalars if s in places), default=-1)
    pairs = [pair for pair in zip(sweep.operands, task.arrays, strict=True) if place(pair[0]) >= 0]
    pairs.sort(key=lambda pair: place(pair[0]))
    names = {
        scalar: variable(("operand", k, j), scalar.dtype)
        for k, (x, _) in enumerate(pairs)
        for j, scalar in enumerate(x.scalars)
    }
    operands = (
        dataclasses.replace(x, scalars=tuple(map(names.__getitem__, x.scalars))) for x, _ in pairs
    )
    sweep = dataclasses.replace(sweep.substituted(names), operands=tuple(operands))
    return dataclasses.replace(task, sweep=sweep, arrays=[array for _, array in pairs])


def _variants(task: Task, *, serial: bool) -> list[Variant]:
    widest = max((len(x.scalars) * x.dtype.itemsize for x in task.sweep.operands), default=4)
    return variants_for(task.frame, task.axis, widest, shares_code=serial)


def _one_pass(task: Task, *, serial: bool, is_for_export: bool) -> Arrays:
    task = _canonical(task)
    variants = _variants(task, serial=serial)
    plans = [plan_kernel(task, variant, serial=serial) for variant in variants]
    calls = [
        functools.partial(_call, task, *pair, is_for_export)
        for pair in zip(variants, plans, strict=True)
    ]
    if len(calls) == 1:
        return calls[0]()
    # The sizes are constants by the time XLA compiles this, and only one branch survives.
    return lax.switch(jnp.argmax(jnp.stack([variant.applies for variant in variants])), calls)


def _call(task: Task, variant: Variant, plan: KernelPlan, is_for_export: bool) -> list[jax.Array]:
    rank, frame = len(task.frame), task.frame_with(1) if task.sweep.last_only else task.frame
    # The kernel reads a complex array as it lies, so only the real ones can have an inset.
    inset = lambda port: 0 if is_complex(port.dtype) else port.inset
    stored = lambda port: _stored_order(rank, len(port.element), inset(port))
    operands = [
        x.transpose(stored(p)) for p, x in zip(task.sweep.operands, task.arrays, strict=True)
    ]
    results = [
        jax.ShapeDtypeStruct([(*frame, *port.element)[d] for d in stored(port)], port.dtype)
        for port in task.sweep.results
    ]
    extras, aliases = [], {}
    if count := symbol_count(plan):
        extras.append(jnp.stack([jnp.asarray(n, jnp.int32) for n in variant.symbols[:count]]))
    if plan.tiling.radix:
        aliases[len(extras)] = 0
        extras.append(jnp.zeros(_board_shape(plan, variant.symbols), jnp.uint32))
        results.insert(0, jax.ShapeDtypeStruct(extras[-1].shape, jnp.uint32))
    outputs = mosaic.call_kernel(
        build_module(plan, is_for_export), [*extras, *operands], results, aliases
    )
    return [
        x.transpose([stored(port).index(d) for d in range(x.ndim)])
        for port, x in zip(task.sweep.results, outputs[len(aliases) :], strict=True)
    ]


def _stored_order(rank: int, element_rank: int, inset: int) -> list[int]:
    """The axes as the user's array had them, so that XLA cancels the two transposes."""
    split = rank - inset
    return [*range(split), *range(rank, rank + element_rank), *range(split, rank)]


def _board_shape(plan: KernelPlan, symbols: Sequence[Any]) -> tuple[Any, ...]:
    geometry, tiling = plan.geometry, plan.tiling
    # A symbolic size can turn out to be 0, and the counter still needs its place.
    tiles = lambda size, tile: jax.core.max_dim(1, tiles_covering(size.value(symbols), tile))
    words = lookback.messages_per_summary(plan.sweep.lift) * lookback.MESSAGE_BYTES // 4
    return (
        tiles(geometry.rows, tiling.rows),
        tiles(geometry.columns, tiling.width),
        lookback.nodes_per_sequence(tiles(geometry.length, tiling.span), tiling.radix),
        tiling.rows * tiling.width * words,
    )
