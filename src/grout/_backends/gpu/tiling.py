"""Chooses how the kernel divides its work.

A block of threads stages one *tile* in shared memory: `rows` outer indices, by `groups * run`
positions, by `width` columns. Each thread takes `run` consecutive positions of one column.

        width = 3                 thread = (row * groups + group) * width + column
      +---+---+---+
      | 0 | 1 | 2 |  group 0      positions 0 to run - 1
      +---+---+---+
      | 3 | 4 | 5 |  group 1      positions run to 2 * run - 1
      +---+---+---+

With enough independent sequences to fill the card, a block walks along its own and fetches a tile
ahead. With too few, each tile goes to another block, and learns its prefix by looking back.
"""

import dataclasses
import math

from grout._backends.gpu.geometry import Geometry
from grout._ir import graph
from grout._ir.node import Node
from grout._loops.parallel_form import ParallelForm
from grout._machine.device import (
    LINE_BYTES,
    SECTOR_BYTES,
    VECTOR_BYTES,
    WARP_THREADS,
    WORD_BYTES,
    Gpu,
)

TILE_BYTES = 32 * 1024
THREADS, _MAX_THREADS = 128, 1024
MAX_RUN = 64
# A tile that looks back spends longer between its load and its store, so it pays to be larger.
MAX_LOOKING_RUN, _LOOKING_TILE_BYTES = 128, 72 * 1024
MAX_RADIX = 32
# A tree with fewer branches is deep, and takes more scratch.
_MIN_RADIX = 8
# Unrolling stops at about this many operations, to bound the compile time.
UNROLLED_OPERATIONS = 200
# In a shorter strip, a lone block would spend too long waiting for its first tile.
_MIN_STRIP_LENGTH = 2048


@dataclasses.dataclass(frozen=True)
class Tiling:
    rows: int
    groups: int
    width: int
    run: int
    unroll: int
    """Positions per trip of a thread's loop. It divides `run`."""
    stages: int = 1
    """Tiles in shared memory at once."""
    radix: int = 0
    """If not 0, tiles look back, through a tree with this many branches."""
    prefetch_tiles: int = 0
    """If not 0, a tile that looks back asks the L2 cache for the one this many tickets later."""

    @property
    def threads(self) -> int:
        return self.rows * self.groups * self.width

    @property
    def span(self) -> int:
        """Positions per tile."""
        return self.groups * self.run

    def __str__(self) -> str:
        schedule = "tiles look back" if self.radix else "each block walks along its sequences"
        tile = f"{self.rows} x {self.span} x {self.width}"
        return f"tiles of {tile} (outer, length, inner), {self.threads} threads; {schedule}"


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def _round_up(a: int, multiple: int) -> int:
    return ceil_div(a, multiple) * multiple


def power_of_two(limit: float) -> int:
    """Returns the greatest power of two within the limit, or 1."""
    return 1 << max(int(limit).bit_length() - 1, 0)


def position_bytes(geometry: Geometry) -> int:
    """Returns the shared memory for one element of each stream. Results reuse operands' places."""
    sizes = [(stream.is_result, stream.bytes) for stream in geometry.staged]
    most = lambda size: max(sizes.count((False, size)), sizes.count((True, size)))
    return max(1, sum(size * most(size) for size in {size for _, size in sizes}))


def blocks_to_fill(gpu: Gpu) -> float:
    """With this many blocks, each can walk along its own sequences and the card is still busy."""
    return 1.5 * gpu.multiprocessors


def _fills_many_times(gpu: Gpu, blocks: int) -> bool:
    return blocks >= 16 * gpu.multiprocessors


def slot_bytes(scalar: Node) -> int:
    """Summaries move between threads as whole words."""
    return max(WORD_BYTES, scalar.dtype.itemsize)


def choose_tiling(
    form: ParallelForm,
    geometry: Geometry,
    gpu: Gpu,
    symbols: tuple[int, ...] = (),
    *,
    serial: bool = False,
) -> Tiling:
    """`symbols` are typical values of the sizes that are not static.

    With `serial`, a sequence has one thread, and summaries are never merged.
    """
    outer, length, inner = (
        s.value(symbols) for s in (geometry.rows, geometry.length, geometry.columns)
    )
    size = position_bytes(geometry)
    widest = max((stream.bytes for stream in geometry.staged), default=4)
    tiling, least_run = _tile(form, geometry, (outer, length, inner), widest, serial)
    tiles = ceil_div(length, tiling.span)
    blocks = ceil_div(outer, tiling.rows) * ceil_div(inner, tiling.width)
    if tiles == 1:
        return tiling
    # Symbolic rows that are known to start on a vector most likely start on a sector too.
    alignment = SECTOR_BYTES if geometry.columns.static else VECTOR_BYTES
    # Neighbouring blocks of unaligned rows share sectors, so they had better keep in step.
    is_unaligned = tiling.width < inner and geometry.columns.factor * widest % alignment != 0
    may_widen = not serial and not symbols and length >= _MIN_STRIP_LENGTH
    if may_widen and (strips := _in_wide_strips(form, geometry, gpu, widest, is_unaligned)):
        return strips
    if (blocks < blocks_to_fill(gpu) or is_unaligned) and tiles > 4 and tiling.groups > 1:
        is_large = not is_unaligned and _fills_many_times(gpu, blocks * tiles)
        return _looking_back(tiling, least_run, size, gpu.prefetch_bytes if is_large else 0)
    return _walking(tiling, least_run, gpu, size, blocks)


def _tile(
    form: ParallelForm, geometry: Geometry, shape: tuple[int, int, int], widest: int, serial: bool
) -> tuple[Tiling, int]:
    """Returns the shape of a tile, and the least to which a schedule may shorten its runs."""
    (outer, length, inner), size = shape, position_bytes(geometry)
    threads = min(THREADS, max(WARP_THREADS, power_of_two(2 * TILE_BYTES / size)))

    width = min(threads, max(4, power_of_two(LINE_BYTES / widest)))
    if inner < min(2 * width, threads) and geometry.columns.static:
        width = inner  # Whole rows are contiguous, whatever their alignment.
    width = min(width, 2 * power_of_two(inner - 0.5)) if inner > 1 and width != inner else width
    run = min(MAX_RUN, power_of_two(TILE_BYTES / size / threads))
    # A thread's run is a whole number of vectors, so that tiles keep their array's alignment.
    narrowest = min((math.gcd(VECTOR_BYTES, s.bytes * width) for s in geometry.staged), default=1)
    vector = min(run, VECTOR_BYTES // narrowest)
    unroll = min(run, power_of_two(UNROLLED_OPERATIONS / max(graph.size(form.nodes), 1)), 8)
    unroll = max(unroll, vector) if graph.size(form.nodes) < UNROLLED_OPERATIONS else unroll

    groups = 1 if serial else max(1, min(threads // width, ceil_div(length, run)))
    if groups * run > length:
        run = _round_up(ceil_div(length, groups), vector if length > vector else 1)
        unroll = max(u for u in range(1, unroll + 1) if run % u == 0)
    if run * threads * size * 2 <= TILE_BYTES:
        threads *= 2  # Short sequences make small tiles, and too few bytes in flight.
    while 2 * width * groups <= threads and width < inner:
        width = min(2 * width, inner) if geometry.columns.static else 2 * width
    rows = max(1, min(threads // (groups * width), outer))
    return Tiling(rows, groups, width, run, unroll), max(unroll, vector)


def _looking_back(tiling: Tiling, least_run: int, size: int, prefetch_bytes: int) -> Tiling:
    """The schedule for few sequences: each tile goes to another block."""
    groups, run = tiling.groups, tiling.run
    if groups < _MIN_RADIX and run % (2 * least_run) == 0:
        groups, run = 2 * groups, run // 2
    tiling = dataclasses.replace(tiling, groups=groups, run=run, radix=min(groups, MAX_RADIX))
    if not prefetch_bytes:
        return tiling
    growth = max(2, power_of_two(_LOOKING_TILE_BYTES / (run * tiling.threads * size)))
    run = min(growth * run, MAX_LOOKING_RUN)
    prefetch_tiles = max(1, prefetch_bytes // (run * tiling.threads * size))
    return dataclasses.replace(tiling, run=run, prefetch_tiles=prefetch_tiles)


def _walking(tiling: Tiling, least_run: int, gpu: Gpu, size: int, blocks: int) -> Tiling:
    """The schedule for many sequences: a block walks along its own, and loads a tile ahead.

    Tiles are shortened until all blocks run at once, so that none is left to finish alone.
    """
    run, sharing = tiling.run, min(ceil_div(blocks, gpu.multiprocessors), 6)
    may_shorten = not (_fills_many_times(gpu, blocks) and tiling.width == 1)  # Short rows are slow.
    while (
        may_shorten
        and run % (2 * least_run) == 0
        and 2 * run * tiling.threads * size * sharing > gpu.shared_bytes_per_multiprocessor
    ):
        run //= 2
    return dataclasses.replace(tiling, run=run, stages=2)


def _in_wide_strips(
    form: ParallelForm, geometry: Geometry, gpu: Gpu, widest: int, is_unaligned: bool
) -> Tiling | None:
    """Gives each multiprocessor one block, if the columns divide so and the combine is light.

    Memory serves a few long rows faster than many short ones.
    """
    outer, inner, size = geometry.rows.factor, geometry.columns.factor, position_bytes(geometry)
    operations, line = graph.size(form.nodes), power_of_two(LINE_BYTES / widest)
    summary = sum(map(slot_bytes, form.lift))
    is_plain = widest == WORD_BYTES if is_unaligned else widest <= VECTOR_BYTES
    if outer > gpu.multiprocessors or not is_plain or operations > 2 * summary:
        return None
    # Unaligned rows are copied a word at a time, which takes more threads.
    groups, multiple = (8, 1) if is_unaligned else (4, line)
    width = _round_up(ceil_div(inner, gpu.multiprocessors // outer), multiple)
    threads, is_even = groups * width, outer * inner > 0.9 * gpu.multiprocessors * width
    room = (gpu.shared_bytes_per_block / threads - summary) / size  # Positions for each thread.
    fits = THREADS <= threads <= _MAX_THREADS and room * groups >= 96 and room >= 16
    if not is_even or width < 2 * line or not fits:
        return None
    if operations < size and power_of_two(room) > 0.9 * room and not is_unaligned:
        # With so little arithmetic to hide, a larger tile gains more than loading ahead does.
        return Tiling(1, groups, width, power_of_two(room), 8)
    run = power_of_two(room / 2)
    return Tiling(1, groups, width, run, 8, stages=2 if groups * run > 32 else 3)


def smaller(tiling: Tiling) -> Tiling | None:
    """Returns a tiling that needs less shared memory, if there is one."""
    if tiling.stages > 1:
        return dataclasses.replace(tiling, stages=1)
    if tiling.run % (2 * tiling.unroll) == 0:
        return dataclasses.replace(tiling, run=tiling.run // 2)
    if tiling.rows > 1:
        return dataclasses.replace(tiling, rows=tiling.rows // 2)
    if (groups := tiling.groups // 2) > 1:
        return dataclasses.replace(tiling, groups=groups, radix=min(tiling.radix, groups))
    return dataclasses.replace(tiling, width=tiling.width // 2) if tiling.width > 1 else None
