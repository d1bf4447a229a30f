"""How a tile learns the summary of all the tiles before it, which other blocks hold.

The tiles of a sequence are the leaves of a tree. Each posts its own summary, and the last child of
a node posts that node's too. With radix 10, tile 342 merges nodes 0 to 2 of hundreds, 30 to 33 of
tens, and tiles 340 and 341.

- The bracketing depends on the tile's number alone, so every run gives the same bits.
- No tile waits for a finished prefix, so waits chain only as deep as the tree.
- Tiles are drawn from a counter and wait only for earlier ones, whose blocks are therefore running.
  It cannot deadlock, however few blocks the card admits.
- Each 32-bit word travels with its own flag in one 64-bit access, so none needs a fence.

This varies decoupled look-back (Merrill and Garland, 2016), where a tile stops at the first
finished prefix that it finds, and rounding depends on timing.
"""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
from jaxlib.mlir.dialects import arith, gpu

from grout._scan.kernel import memory, scalars
from grout._scan.kernel.block import ThreadBlock
from grout._scan.kernel.builder import (
    Index,
    Int,
    Values,
    all_of,
    as_predicate,
    as_value,
    equal,
    integer_type,
    loop_while,
    select,
    updated_if,
    when,
    wide,
)
from grout._scan.kernel.exchange import scan_groups
from grout._scan.kernel.layout import slot_bytes
from grout._scan.kernel.runs import Sequences
from grout._scan.scalar.node import Node

MESSAGE_BYTES = 8
_FLAG = 1 << 32


def messages_per_summary(summary: Sequence[Node]) -> int:
    return sum(slot_bytes(scalar) // 4 for scalar in summary)


def nodes_per_sequence(time_tiles: Any, radix: int) -> Any:
    """Room for every level of the tree, and one node more. The first sequence's is the counter."""
    leaves = time_tiles - 1  # Nothing waits for the last tile.
    return leaves + leaves // (radix - 1) + 1


def draw_ticket(block: ThreadBlock, board: Index) -> Int:
    place, dtype = block.shared + block.plan.layout.ticket, np.dtype(np.int32)
    with when(equal(block.thread, 0)):
        memory.store(memory.SHARED, place, dtype, [memory.take_ticket(board)])
    gpu.barrier()
    return Int(memory.load(memory.SHARED, place, dtype)[0])


def look_back(
    sequences: Sequences, board: Index, sequence_tile: Index, time_tile: Index, total: Values
) -> list[Any]:
    """Posts the tile's summary, and returns that of the tiles before it, if there are any."""
    block, lift = sequences.block, sequences.sweep.lift
    tiling, radix = block.plan.tiling, block.plan.tiling.radix
    lanes, count = tiling.rows * tiling.width, messages_per_summary(lift)
    first_node = wide(sequence_tile) * nodes_per_sequence(block.time_tiles, radix) + 1

    def addresses(node: Index) -> list[Index]:
        first = (first_node + node) * (count * lanes) + block.row * tiling.width + block.column
        return [board + first * MESSAGE_BYTES + i * lanes * MESSAGE_BYTES for i in range(count)]

    def post(node: Index, summary: Values) -> None:
        for address, message in zip(addresses(node), _encode(lift, summary), strict=True):
            memory.post(address, message)

    def receive(node: Index) -> Values:
        def poll(_: Values) -> tuple[Any, Values]:
            messages = [memory.poll(address) for address in addresses(node)]
            return Int(functools.reduce(arith.andi, messages)) < _FLAG, messages

        return _decode(lift, loop_while(poll, lambda _: [], [], [integer_type(64)] * count))

    def climb(state: Values) -> Values:
        index, start, size = map(Int, state[:3])
        is_last_child, has_prefix, *prefix = state[3:]
        siblings = index % radix
        is_last_child = all_of(is_last_child, equal(siblings, radix - 1))

        def gather() -> Values:
            eldest = start + index - siblings
            own = updated_if(block.group < siblings, total, lambda: receive(eldest + block.group))
            earlier = scan_groups(sequences, own, siblings)(siblings - 1)
            return [
                as_predicate(True),
                *select(has_prefix, sequences.merge(earlier, prefix), earlier),
            ]

        has_prefix, *prefix = updated_if(siblings > 0, [has_prefix, *prefix], gather)
        with when(all_of(is_last_child, equal(block.group, 0))):
            post(start + size + index // radix, sequences.merge(prefix, total))
        parent = [x.value for x in (index // radix, start + size, size // radix)]
        return [*parent, is_last_child, has_prefix, *prefix]

    leaves = block.time_tiles - 1
    is_awaited = time_tile < leaves
    with when(all_of(is_awaited, equal(block.group, 0))):
        post(time_tile, total)
    leaf = [as_value(x, 32) for x in (time_tile, 0, leaves)]
    state = [*leaf, as_predicate(is_awaited), as_predicate(False), *total]
    return loop_while(lambda state: (Int(state[0]) > 0, state), climb, state)[5:]


def _encode(summary: Sequence[Node], values: Values) -> list[Any]:
    i64, messages = integer_type(64), []
    for scalar, value in zip(summary, values, strict=True):
        bits = arith.bitcast(integer_type(scalars.bits_of(scalar.dtype)), value)
        if scalar.dtype.itemsize == 8:
            words = [Int(bits) % _FLAG, Int(bits) // _FLAG]
        else:
            words = [Int(arith.extui(i64, bits))]
        messages += [(word + _FLAG).value for word in words]
    return messages


def _decode(summary: Sequence[Node], messages: Values) -> list[Any]:
    rest, values = map(Int, messages), []
    for scalar in summary:
        bits = next(rest) % _FLAG
        if scalar.dtype.itemsize == 8:
            bits += next(rest) * _FLAG
        value = as_value(bits, scalars.bits_of(scalar.dtype))
        values.append(arith.bitcast(scalars.ir_type(scalar.dtype), value))
    return values
