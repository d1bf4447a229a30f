"""One thread's code in a loop that groups run.

A block has one warp, with as many groups as fit, or else one group. A group's shared memory holds a
ring of slots, into which the rows of the next steps are copied ahead, and then its other buffers.
"""

import dataclasses
import functools
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple

from jaxlib.mlir.dialects import gpu

from grout._backends.gpu.groups import products
from grout._backends.gpu.groups.buffers import Buffer, Piece, View, place_of
from grout._backends.gpu.groups.lanes import LaneAxis
from grout._backends.gpu.groups.plan import GroupPlan
from grout._backends.gpu.groups.schedule import Fetch, Schedule, Write, fetch_of
from grout._backends.gpu.kernel import Arguments
from grout._codegen import memory, scalars
from grout._codegen.control import Values, all_of, for_loop, select
from grout._codegen.integers import Condition, Index, Int, as_value, clamped, equal, minimum, wide
from grout._ir.node import Node
from grout._loops.array_loop import ALWAYS, CHUNK, STEP, Access
from grout._loops.placement import SCAN_AXIS


class Launch(NamedTuple):
    plan: GroupPlan
    slots: Sequence[int]
    """Each array's place among the operands and the results."""
    blocks: int
    symbols: Sequence[int]
    """They are empty if the kernel is given them when it runs."""


def emit(launch: Launch, given: Arguments) -> None:
    memory.forbid_vectorizing()
    plan, slots, blocks, _ = launch
    numbers = launch.symbols or given.symbols
    loop, pointers = plan.loop, [*given.operands, *given.results]
    group, lane = divmod(given.thread, plan.size)
    count = (numbers[0] if loop.symbols else 1) * loop.sequences
    symbols = {x: as_value(n, 32) for x, n in zip(loop.symbols, numbers, strict=True)}
    shared = given.shared + minimum(group, plan.groups - 1) * plan.group_bytes

    def run(first: Index, _: Values) -> Values:
        # Spare threads repeat a neighbour's work, since all must reach every barrier.
        number = first + minimum(group, plan.groups - 1)
        is_real = all_of(number < count, group < plan.groups)
        chunk, indices = minimum(number, count - 1), {}
        for axis, size in reversed(loop.frame.items()):
            chunk, indices[axis] = divmod(chunk, size)
        known = symbols | {CHUNK: as_value(chunk, 32)}
        arrays = [pointers[k] for k in slots]
        _run(_Group(plan, arrays, shared, lane, indices, is_real, known), plan)
        return ()

    for_loop(wide(given.block) * plan.groups, count, run, step=blocks * plan.groups)


def _run(group: "_Group", plan: GroupPlan) -> None:
    steps, ahead = plan.loop.steps, plan.ahead

    def fill_ring(step: Index, _: Values) -> Values:
        memory.await_copies(ahead)
        group.at(step).start_copies(True)
        return ()

    def advance(step: Index, carry: Values) -> Values:
        memory.await_copies(ahead - 1)
        gpu.barrier()
        if ahead < steps:
            group.at(step + ahead).start_copies(step + ahead < steps)
        return group.at(step).run(plan.step, kept | dict(zip(plan.carry, carry, strict=True)))

    gpu.barrier()  # The last chunk's buffers have been read.
    for_loop(0, ahead, fill_ring)
    kept: dict[Any, Any] = {x: group.fetch(x) for x in plan.kept}
    carry = for_loop(0, steps, advance, group.run(plan.start, dict(kept)))
    if plan.end.instructions:
        gpu.barrier()
        group.run(plan.end, dict(zip(plan.carry, carry, strict=True)))


@dataclasses.dataclass
class _Group:
    """A group as one of its threads sees it, at one step or outside the loop."""

    plan: GroupPlan
    arrays: Sequence[Index]
    shared: Index
    lane: Index
    indices: Mapping[Hashable, Index]
    is_real: Condition
    known: Mapping[Node, Any]
    slot: Index = 0

    def __post_init__(self) -> None:
        self.offsets: Mapping[Buffer, int] = {}
        self.evaluate = functools.cache(lambda x: scalars.emit([x], self.known)[0])
        self.in_array = functools.cache(self._in_array)
        self.start_of = functools.cache(self._start_of)

    def at(self, step: Index) -> "_Group":
        # LLVM would keep an address for each array in registers.
        indices = {axis: memory.recomputed(index) for axis, index in self.indices.items()}
        known = {**self.known, STEP: as_value(step, 32)}
        slot = step % self.plan.slots * self.plan.slot_bytes
        return dataclasses.replace(self, indices=indices, known=known, slot=slot)

    def _in_array(self, access: Access, size: int) -> Index:
        """Returns the address of an element of `size` bytes."""
        layout, number = self.plan.loop.layouts[access.arrays[0]], 0
        for axis, extent in layout.frame.items():
            is_row = axis == SCAN_AXIS
            row = is_row and clamped(Int(self.evaluate(access.row)), 0, extent - 1)
            number = number * extent + wide(row if is_row else self.indices[axis])
        base = self.arrays[access.arrays[0]]
        for k, array in enumerate(access.arrays[1:], 1):
            is_chosen = equal(Int(self.evaluate(access.which)), k)
            base = Int(*select(is_chosen, [self.arrays[array].value], [base.value]))
        return base + number * size

    def address(self, buffer: Buffer) -> tuple[int, Index]:
        if buffer.source is None:
            return memory.SHARED, self.shared + (self.plan.ring_bytes + self.offsets[buffer])
        if buffer.is_global:
            return memory.GLOBAL, self.in_array(buffer.source, buffer.bytes)
        return memory.SHARED, self.shared + self.slot + self.plan.streams[buffer]

    def _start_of(self, buffer: Buffer, lanes: int, stride: int) -> tuple[int, Index]:
        space, address = self.address(buffer)
        return space, address + self.lane_among(lanes) * (stride * buffer.dtype.itemsize)

    def lane_among(self, lanes: int) -> Index:
        return self.lane if lanes == self.plan.size else self.lane % lanes

    def place(self, view: View, offset: int) -> tuple[int, Index]:
        space, start = self.start_of(view.buffer, view.lanes, view.stride)
        return space, start + offset * view.buffer.dtype.itemsize

    def fetch(self, x: Fetch) -> list[Any]:
        return memory.load(*self.place(x.view, x.offset), x.view.buffer.dtype, x.width)

    def _copy(
        self, buffer: Buffer, access: Access, condition: Condition, move: Callable[..., None]
    ) -> None:
        """The lanes take the pieces of an element in turn, so that their accesses are adjacent."""
        width, turn = buffer.alignment, buffer.alignment * self.plan.size
        size = buffer.dtype.itemsize
        gaps = lambda at: at // (buffer.shape[-1] * size) * (buffer.padding * size)
        padded = lambda at: at + gaps(at) if buffer.padding else at
        own = self.lane * width
        shared = self.address(buffer)[1]
        outside = self.in_array(access, buffer.bytes) + own
        for at in range(0, buffer.bytes, turn):
            # A lane with nothing left to write out still reads, so it keeps within the buffer.
            left = buffer.bytes - at
            is_inside, first = (
                (True, own) if turn <= left else (own < left, minimum(own, left - width))
            )
            move(
                shared + padded(first) + padded(at),
                outside + at,
                width,
                all_of(condition, is_inside),
            )

    def start_copies(self, condition: Condition) -> None:
        for buffer in self.plan.streams:
            assert buffer.source is not None
            self._copy(buffer, buffer.source, all_of(condition, self.is_real), memory.start_copy)

    def write(self, buffer: Buffer, access: Access) -> None:
        """Of the sequences that share a place in an array, only the first writes it."""
        frame = self.plan.loop.layouts[access.arrays[0]].frame
        firsts = (equal(index, 0) for axis, index in self.indices.items() if axis not in frame)
        happens = access.happens is ALWAYS or self.evaluate(access.happens)
        move = lambda shared, outside, *rest: memory.copy_out(outside, shared, *rest)
        self._copy(buffer, access, all_of(self.is_real, happens, *firsts), move)

    def run(self, schedule: Schedule, values: dict[Any, Any]) -> list[Any]:
        self.offsets = schedule.offsets
        self.start_of.cache_clear()
        for item in schedule.instructions:
            if isinstance(item, Node | Fetch) and item in values:
                continue
            if isinstance(item, Node):
                values[item] = self._value(item, values)
            elif isinstance(item, Fetch):
                values[item] = self.fetch(item)
            elif isinstance(item, Piece):
                stored = [values[x] for x in item.values]
                memory.store(*self.place(item.view, item.offset), item.view.buffer.dtype, stored)
            elif isinstance(item, Write):
                self.write(*item)
            elif isinstance(item, Buffer) and item.product:
                product, *factors = item.product
                matrices = [products.Matrix(*self.address(x), x.strides) for x in (*factors, item)]
                products.emit(product, matrices, self.lane)
            else:
                gpu.barrier()
        return [values[x] for x in schedule.results]

    def _value(self, node: Any, values: Mapping[Any, Any]) -> Any:
        if (place := place_of(node)) and (fetch := fetch_of(node)):
            return values[fetch][place.offset - fetch.offset]
        if node.op == "load":
            address = values[node.args[0]] + Int(values[node.args[1]]) * node.dtype.itemsize
            return memory.load(memory.GLOBAL, address, node.dtype)[0]
        if node.op != "variable":
            return scalars.operation(node, [values[x] for x in node.args])
        match node.detail:
            case Buffer() as table:
                return self.address(table)[1]
            case ("index", LaneAxis(lanes)):
                return as_value(self.lane_among(lanes), 64)
            case ("index", axis):
                return as_value(self.indices[axis], 64)
        return self.known[node]
