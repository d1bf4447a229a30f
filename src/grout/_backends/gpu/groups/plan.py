"""Chooses how many threads a group has, and lays out its shared memory."""

import collections
import dataclasses
import functools
import itertools
import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from grout._backends.gpu import card
from grout._backends.gpu.groups import lanes
from grout._backends.gpu.groups.buffers import Buffer
from grout._backends.gpu.groups.division import Division, divide
from grout._backends.gpu.groups.products import product_of
from grout._backends.gpu.groups.schedule import Fetch, Schedule, schedule
from grout._backends.gpu.tiling import ceil_div
from grout._ir import graph
from grout._ir.declined import Declined
from grout._ir.graph import Nodes
from grout._ir.node import is_complex
from grout._ir.unrolling.rules import UNROLLINGS
from grout._loops.array_loop import STEP, ArrayLoop
from grout._machine.device import VECTOR_BYTES, WARP_THREADS, Gpu

MIN_SIZE, MAX_SIZE = 4, 512
# More of a thread's instructions than this in a step take too long to compile.
MAX_COST = 30_000
_MAX_ARRAYS = 400
_REGISTERS, _THREAD_REGISTERS, _ADDRESS_REGISTERS = 65_536, 255, 40
_MAX_BLOCKS = 32
# A lone warp issues an instruction this often. A multiprocessor with enough warps issues this many.
_NANOSECONDS_ALONE, _PER_NANOSECOND = 1.2, 4.5
# The card's memory answers after this long.
_MEMORY_NANOSECONDS, _MAX_AHEAD, _CROWDED_AHEAD = 800, 4, 2
# A constant that finds no register is loaded at every step, for as much as this many instructions.
_RELOAD = 4


class Demand(NamedTuple):
    """The work that a loop is planned for."""

    launches: int = 1
    chunks: int = 1
    """In all the launches together."""
    limit: float = math.inf
    """The nanoseconds for a step beyond which XLA is faster."""


@dataclasses.dataclass(frozen=True, eq=False)
class GroupPlan:
    loop: ArrayLoop
    size: int
    carry: Nodes
    start: Schedule
    step: Schedule
    end: Schedule
    kept: Sequence[Fetch]
    """The loads of constants that are done once, before the loop."""
    ahead: int
    """How many steps before its use a row is copied."""
    nanoseconds: float
    """An estimate, for one step of all the demand."""

    @property
    def threads(self) -> int:
        return max(self.size, WARP_THREADS)

    @property
    def groups(self) -> int:
        return self.threads // self.size

    @functools.cached_property
    def streams(self) -> Mapping[Buffer, int]:
        """Each one's offset in a slot of the ring. A single step needs no ring."""
        copied = [x for x in self.step.sources if not x.is_global]
        if self.loop.steps == 1:
            return {x: self.step.offsets[x] for x in copied}
        return dict(zip(copied, itertools.accumulate([0, *(x.room for x in copied)]), strict=False))

    @property
    def slots(self) -> int:
        return min(self.ahead + 1, self.loop.steps)

    @functools.cached_property
    def slot_bytes(self) -> int:
        return sum(x.room for x in self.streams if x not in self.step.offsets)

    @property
    def ring_bytes(self) -> int:
        return self.slots * self.slot_bytes

    @property
    def group_bytes(self) -> int:
        """An odd number of vectors, so that the groups of a warp start in different banks."""
        others = max(x.shared_bytes for x in (self.start, self.step, self.end))
        return (self.ring_bytes + others) | VECTOR_BYTES

    @property
    def shared_bytes(self) -> int:
        return self.groups * self.group_bytes

    def resident_blocks(self, gpu: Gpu) -> int:
        """Returns about how many run at once on the card."""
        registers = self.step.registers + sum(x.width for x in self.kept) + _ADDRESS_REGISTERS
        return gpu.multiprocessors * _resident(self.threads, self.shared_bytes, registers, gpu)

    def __str__(self) -> str:
        products = [x.product[0] for x in self.step.offsets if x.product]
        cores = ", on tensor cores" * any(x.on_tensor_cores for x in products)
        return f"a group of {self.size} threads{cores}"


def plan_groups(loop: ArrayLoop, demand: Demand, gpu: Gpu) -> GroupPlan:
    """Raises `Declined`."""
    _check(loop)
    divisions = [divide(loop, size) for size in group_sizes(loop)]
    # Where memory sets the pace, it gains nothing to spare instructions with smaller groups.
    moved = demand.chunks * loop.sequences * sum(_bytes_moved(loop))
    floor = card.nanoseconds_to_move(moved, gpu)
    division = min(divisions, key=lambda x: _nanoseconds(loop, x, demand, gpu, floor))
    if math.isinf(nanoseconds := _nanoseconds(loop, division, demand, gpu)):
        raise Declined("a group of threads lacks the registers or the shared memory for it")
    if division.cost > MAX_COST or nanoseconds > demand.limit:
        work = f"{division.cost:.0f} operations in each"
        raise Declined(f"a group of {division.size} threads would be slower than XLA, with {work}")
    lane = lanes.unroll(loop, division)
    start = schedule(lane.start, (), lane.buffers)
    step = schedule(lane.updates, lane.writes, lane.buffers, has_ring=loop.steps > 1)
    end = schedule((), lane.last_writes, lane.buffers)
    limit = _register_limit(division.size)
    if step.registers > 3 * limit:
        raise Declined(f"a group would need {step.registers} registers in each thread")
    kept = _kept_loads(loop, step, limit - step.registers - _ADDRESS_REGISTERS)
    is_crowded = demand.chunks * loop.sequences * division.size > 256 * gpu.multiprocessors
    wanted = ceil_div(_MEMORY_NANOSECONDS, int(division.cost * _NANOSECONDS_ALONE) + 1)
    for ahead in range(
        min(wanted, _CROWDED_AHEAD if is_crowded else _MAX_AHEAD, loop.steps), 0, -1
    ):
        plan = GroupPlan(
            loop, division.size, lane.carry, start, step, end, kept, ahead, nanoseconds
        )
        if plan.shared_bytes <= gpu.shared_bytes_per_block:
            return plan
    raise Declined(f"a group would need {plan.shared_bytes // 1024} KiB of shared memory")


def _check(loop: ArrayLoop) -> None:
    if len(loop.layouts) > _MAX_ARRAYS:
        raise Declined(f"it reads and writes {len(loop.layouts)} arrays")
    for op in loop.program.ops:
        if op.name in ("while_start", "while_end") or op.name not in UNROLLINGS:
            raise Declined("a group's threads could part at the inner loop")
    if any(is_complex(x.dtype) for x in loop.batch.axes):
        raise Declined("a group of threads takes no complex numbers")


def group_sizes(loop: ArrayLoop) -> list[int]:
    """Returns the sizes that are worth trying, which suit the dimensions that hold most scalars."""
    weights: collections.Counter[int] = collections.Counter()
    for shape in (loop.batch.element(x) for op in loop.program.ops for x in op.outputs):
        weights.update({n: math.prod(shape) for n in shape if n > 1})
    extents = [n for n, weight in weights.most_common(3) if 8 * weight >= max(weights.values())]
    sizes = {n // k for n in extents for k in (1, 2, 3, 4) if n % k == 0}
    for op, size in itertools.product(loop.program.ops, (64, 128, 256)):
        sizes |= {size} if product_of(op, list(map(loop.batch.element, op.values)), size) else set()
    return sorted({_filled_up(min(max(n, MIN_SIZE), MAX_SIZE)) for n in sizes or {MIN_SIZE}})


def _filled_up(size: int) -> int:
    """Gives a group the threads that would otherwise be idle. They help it to copy."""
    if size > WARP_THREADS:
        return ceil_div(size, WARP_THREADS) * WARP_THREADS
    return WARP_THREADS // (WARP_THREADS // size)


def _register_limit(size: int) -> int:
    return min(_THREAD_REGISTERS, _REGISTERS // size)


def _resident(threads: int, shared_bytes: int, registers: int, gpu: Gpu) -> int:
    limits = (
        gpu.resident_warps * WARP_THREADS // threads,
        gpu.shared_bytes_per_multiprocessor // (shared_bytes + 1024),
        _REGISTERS // (min(registers, _THREAD_REGISTERS) * threads),
    )
    return max(1, min(_MAX_BLOCKS, *limits))


def _bytes_moved(loop: ArrayLoop) -> list[int]:
    """Returns what a group reads in a step, and what it writes."""
    rows = loop.streams, [x for x, _ in loop.writes]
    return [sum(map(loop.element_bytes, values)) for values in rows]


def _nanoseconds(
    loop: ArrayLoop, division: Division, demand: Demand, gpu: Gpu, floor: float = 0
) -> float:
    size, threads = division.size, max(division.size, WARP_THREADS)
    forms = zip(loop.carries, division.carried, strict=True)
    carried = sum(math.prod(form.part(loop.batch.element(x.old))) for x, form in forms)
    free = _register_limit(size) - carried - _ADDRESS_REGISTERS
    read, written = _bytes_moved(loop)
    shared = threads // size * (2 * read + written if loop.steps > 1 else read + written // 2)
    if free < 0 or shared > gpu.shared_bytes_per_block:
        return math.inf
    copies = 3 * ((read + written) / (size * VECTOR_BYTES) + len(loop.streams) + len(loop.writes))
    cost = division.cost + copies + _RELOAD * max(0, division.constant_scalars - free)
    registers = 2 * carried + division.constant_scalars + 2 * _ADDRESS_REGISTERS
    resident = _resident(threads, shared, registers, gpu) * threads // WARP_THREADS
    rate = gpu.multiprocessors * min(_PER_NANOSECOND, resident / _NANOSECONDS_ALONE / 2)
    warps = demand.chunks * loop.sequences / (threads // size) * threads / WARP_THREADS
    # The warps of one block share a multiprocessor.
    alone = max(_NANOSECONDS_ALONE, threads / WARP_THREADS / _PER_NANOSECOND)
    return cost * demand.launches * alone + max(cost * warps / rate, floor)


def _kept_loads(loop: ArrayLoop, step: Schedule, registers: int) -> list[Fetch]:
    """Returns the loads of the smallest constants, as many as there are registers for."""
    loads: dict[Buffer, list[Fetch]] = collections.defaultdict(list)
    for x in step.instructions:
        if isinstance(x, Fetch) and (buffer := x.view.buffer).is_global and buffer.source:
            is_fixed = STEP not in graph.variables([buffer.source.row, buffer.source.which])
            loads[buffer] += [x] * is_fixed
    fetches = list(itertools.chain(*sorted(loads.values(), key=len)))
    totals = itertools.accumulate(x.width for x in fetches)
    return [x for x, total in zip(fetches, totals, strict=True) if total <= registers]
