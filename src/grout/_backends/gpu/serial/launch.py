"""Runs a serial loop through one kernel, or an affine one in parallel over time through four."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from grout._backends.gpu import card
from grout._backends.gpu.geometry import Size, product
from grout._backends.gpu.kernel import MAX_BLOCKS, Kernel, call_kernel, stored_order
from grout._backends.gpu.serial import thread
from grout._backends.gpu.serial.plan import SerialPlan, array_of, sequences, tuned
from grout._backends.gpu.tiling import ceil_div, power_of_two
from grout._ir import subloops
from grout._loops import affine_steps
from grout._loops.chunks import Chunked
from grout._loops.loop import Loop, kept
from grout._loops.serial_loop import result_type
from grout._loops.task import Arrays, Shape, is_static
from grout._machine.device import H100, Gpu
from grout._report import record

# A symbolic length, and a symbolic batch axis, are taken to be of these sizes.
_TYPICAL_LENGTH, _TYPICAL_BATCH = 2**14, 2**12
# A summary is kept in float64 registers, and is found by trying each scalar of the carry.
_MAX_SUMMARY_SCALARS, MAX_AFFINE_CARRY = 112, 32
# On an H100, a lone warp issues an instruction every nanosecond or so. Four more launches take the
# last.
_NANOSECONDS_PER_OPERATION, _BYTES_PER_NANOSECOND, _LAUNCHES = 1.0, 3000, 10_000
_OPERATIONS_PER_NANOSECOND = 10_000


@dataclasses.dataclass(frozen=True)
class Chunking:
    chunked: Chunked
    size: int
    copies: Sequence[int]
    """For each operand that the affine form adds, the one whose array it reads."""


def typical(frame: Shape) -> list[int]:
    sizes = [_TYPICAL_LENGTH] + [_TYPICAL_BATCH] * (len(frame) - 1)
    return [n if is_static(n) else usual for n, usual in zip(frame, sizes, strict=True)]


def _enough_threads(gpu: Gpu) -> int:
    """This many keep a card's memory busy."""
    return 512 * gpu.multiprocessors


def _blocks_in_turns(gpu: Gpu) -> int:
    """With sizes unknown, this many blocks share the work."""
    return 32 * gpu.multiprocessors


def _has_no_other_state(loop: Loop) -> bool:
    """Whether a step depends on the earlier ones through the carry alone."""
    return not loop.condition and all(x.has_distinct_writes for x in loop.results if x.table)


def chunking(loop: Loop, moves: Sequence[bool], frame: Shape) -> Chunking | None:
    """Returns how to run a legal loop in parallel over time, if it can and that is faster."""
    (length, *batch), gpu = typical(frame), card.current()
    count = min(_enough_threads(gpu) // max(math.prod(batch), 1), math.isqrt(2 * length))
    if count < 8 or not _has_no_other_state(loop) or not 0 < len(loop.carry) <= MAX_AFFINE_CARRY:
        return None
    streams = [x for x, moving in zip(loop.operands, moves, strict=True) if moving]
    affine, copies = affine_steps.without_delays(loop, {s for x in streams for s in x.scalars})
    if not affine_steps.has_affine_step(affine):
        return None
    chunked, size = Chunked(affine), ceil_div(length, 32 * count) * 32
    if len(chunked.summary) > _MAX_SUMMARY_SCALARS:
        return None
    ports: list[Any] = [*streams, *(x for x in loop.results if not x.is_final and not x.table)]
    row_bytes = sum(math.prod(typical((0, *x.element))[1:]) * x.dtype.itemsize for x in ports)

    def nanoseconds(loop: Loop, steps: int, threads: int, row_bytes: int) -> float:
        nodes, moving = loop.step.nodes, 8 + row_bytes // 2
        rate = _OPERATIONS_PER_NANOSECOND * gpu.multiprocessors / H100.multiprocessors
        moved = max(row_bytes, card.float64_in_bytes(nodes, gpu)) / gpu.bandwidth
        busy = max((moving + subloops.size(nodes)) / rate, moved / _BYTES_PER_NANOSECOND)
        alone = (moving + card.lone_operations(nodes, gpu)) * _NANOSECONDS_PER_OPERATION
        return steps * max(alone, threads * busy)

    threads = sequences([length, *batch], size)
    parallel = _LAUNCHES + nanoseconds(
        chunked.carries(), count, math.prod(batch), 8 * len(chunked.summary)
    )
    resumed = affine if gpu.has_fast_float64 else chunked.resumed()
    parallel += sum(
        nanoseconds(x, size, threads, row_bytes) for x in (chunked.summaries(), resumed)
    )
    serial = nanoseconds(loop, length, math.prod(batch), row_bytes)
    return Chunking(chunked, size, copies) if parallel < serial else None


def run(loop: Loop, arrays: Arrays, frame: Shape, *, is_for_export: bool) -> Arrays:
    """Returns a legal loop's results. A final one has size 1 along the scan axis."""
    if not loop.carry and _has_no_other_state(loop):  # The steps of a `map` need no order.
        length, *batch = typical(frame)
        size = power_of_two(length * math.prod(batch) / _enough_threads(card.current()))
        return _call(loop, arrays, frame, is_for_export, min(size, length))
    if (plan := chunking(loop, [x.shape[0] != 1 for x in arrays], frame)) is None:
        return _call(loop, arrays, frame, is_for_export)
    record.restate(f"the step is affine, so chunks of {plan.size} steps run in parallel")
    chunked, arrays = plan.chunked, [*arrays, *(arrays[k] for k in plan.copies)]
    summaries = _call(chunked.summaries(), arrays, frame, is_for_export, plan.size)
    chunks = (summaries[0].shape[0], *frame[1:])
    carries = _call(chunked.carries(), [*arrays, *summaries], chunks, is_for_export)
    ends, final = carries[: 2 * len(carries) // 3], carries[2 * len(carries) // 3 :]
    *rows, is_amiss = _call(chunked.resumed(), [*arrays, *ends], frame, is_for_export, plan.size)
    written = dict(
        zip([k for k, x in enumerate(loop.results) if not x.is_final], rows, strict=True)
    )
    operands = [*arrays, *final, is_amiss.any(0, keepdims=True)]
    return _call(chunked.repair(), operands, frame, is_for_export, updating=written)


def _call(
    loop: Loop,
    arrays: Arrays,
    frame: Shape,
    is_for_export: bool,
    chunk: int = 0,
    updating: Mapping[int, jax.Array] | None = None,
) -> Arrays:
    """`updating` has the arrays in which some results are to be written."""
    loop, used = loop.pruned([True] * len(loop.results))
    arrays, rank = kept(arrays, used), len(frame)
    symbols: dict[Any, int] = {}

    def size(n: Any) -> Size:
        return Size(n) if is_static(n) else Size(1, (symbols.setdefault(n, len(symbols)),))

    def describe(port: Any, x: Any) -> Any:
        items = product(map(size, port.element))
        return array_of(x.dtype, list(map(size, x.shape[:rank])), items, port.trailing_batch_axes)

    order = lambda port: stored_order(rank, len(port.element), port.trailing_batch_axes)
    types = [result_type(x, frame, chunk) for x in loop.results]
    operands = [x.transpose(order(port)) for port, x in zip(loop.operands, arrays, strict=True)]
    results: list[Any] = []
    for k, (port, like) in enumerate(zip(loop.results, types, strict=True)):
        if updating and k in updating:
            results.append(len(operands))
            operands.append(updating[k].transpose(order(port)))
        elif port.table:
            results.append([x.scalars for x in loop.operands].index(port.table))
        else:
            results.append(jax.ShapeDtypeStruct([like.shape[d] for d in order(port)], like.dtype))
    read = tuple(map(describe, loop.operands, arrays))
    written = tuple(map(describe, loop.results, types))
    gpu = card.current()
    plan = tuned(
        SerialPlan(loop, tuple(map(size, frame)), read, written, chunk), gpu, typical(frame)
    )
    blocks = (
        _blocks_in_turns(gpu)
        if symbols
        else min(ceil_div(sequences(frame, chunk), plan.threads), MAX_BLOCKS)
    )
    kernel = Kernel("grout_loop", thread.emit, (plan, blocks), blocks, plan.threads)
    outputs = call_kernel(kernel, list(symbols), operands, results, is_for_export)
    restored = lambda port, x: jnp.transpose(x, [order(port).index(d) for d in range(x.ndim)])
    return list(map(restored, loop.results, outputs))
