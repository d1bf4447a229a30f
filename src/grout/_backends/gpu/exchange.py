"""Scans the summaries of a block's groups, through shared memory."""

import itertools
from collections.abc import Callable
from typing import Any

from jaxlib.mlir.dialects import gpu

from grout._backends.gpu.runs import Sequences
from grout._backends.gpu.tiling import slot_bytes
from grout._codegen import memory
from grout._codegen.control import Values, all_of, updated_if, when, while_loop
from grout._codegen.integers import Condition, Index, Int, as_value, maximum


def scan_groups(sequences: Sequences, own: Values, count: Index) -> Callable[[Index], list[Any]]:
    """Scans the first `count` groups' summaries, by doubling. Every thread must call it.

    Returns a function that reads a group's inclusive prefix, valid until the next call.
    """
    block, lift = sequences.block, sequences.form.lift
    tiling, takes_part = block.plan.tiling, block.group < count
    # The widest scalars come first, which keeps each aligned.
    order = sorted(range(len(lift)), key=lambda j: -slot_bytes(lift[j]))
    starts = itertools.accumulate((tiling.threads * slot_bytes(lift[j]) for j in order), initial=0)
    places = dict(zip(order, starts, strict=False))

    def slots(group: Index) -> list[tuple[Index, Any]]:
        thread = block.thread + (group - block.group) * tiling.width
        base = block.shared + block.plan.layout.exchange
        return [(base + thread * slot_bytes(x) + places[j], x.dtype) for j, x in enumerate(lift)]

    def read(group: Index) -> list[Any]:
        return [memory.load(memory.SHARED, *slot)[0] for slot in slots(maximum(group, 0))]

    def write(values: Values, has_changed: Condition) -> None:
        gpu.barrier()
        with when(has_changed):
            for slot, value in zip(slots(block.group), values, strict=True):
                memory.store(memory.SHARED, *slot, [value])
        gpu.barrier()

    def double(state: Values) -> Values:
        distance, *values = state
        earlier = block.group - Int(distance)
        merges = all_of(takes_part, earlier >= 0)
        values = updated_if(merges, values, lambda: sequences.merge(read(earlier), values))
        write(values, merges)
        return [(Int(distance) * 2).value, *values]

    write(own, takes_part)
    while_loop(lambda state: (Int(state[0]) < count, state), double, [as_value(1, 32), *own])
    return read
