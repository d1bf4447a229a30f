"""Places each stream in shared memory, and picks the widest copies that its alignment allows.

A stream's buffer is a list of *chunks*, one for each (row, group). A chunk holds `run` positions of
`width` elements, in memory's order, then padding that keeps a warp's reads in different banks.
"""

import collections
import dataclasses
import math

import numpy as np

from grout._backends.gpu.geometry import Geometry, Stream
from grout._backends.gpu.tiling import Tiling, slot_bytes
from grout._loops.parallel_form import ParallelForm
from grout._machine import banks
from grout._machine.device import VECTOR_BYTES


@dataclasses.dataclass(frozen=True)
class Copy:
    """How a stream moves between its array and a tile."""

    unit: int
    """Bytes per instruction."""
    is_flat: bool
    """Whether all of a tile's positions are contiguous in the array."""
    has_tail: bool = False
    """Whether the sequence can end inside a unit."""


@dataclasses.dataclass(frozen=True)
class Buffer:
    start: int
    chunk_stride: int
    access: int
    """Bytes per instruction with which a thread reads or writes its own elements."""


@dataclasses.dataclass(frozen=True)
class SharedLayout:
    copies: dict[Stream, Copy]
    buffers: dict[Stream, Buffer]
    stage_bytes: int
    exchange: int
    """Where the threads' summaries start."""
    ticket: int
    total_bytes: int


def plan_layout(form: ParallelForm, geometry: Geometry, tiling: Tiling) -> SharedLayout:
    copies = {s: _copy(s, geometry, tiling, form.reverse) for s in geometry.staged}
    # A thread reads an element before it writes one, so a result can take an operand's place.
    sharing: dict[tuple[int, int], list[Stream]] = collections.defaultdict(list)
    seen: collections.Counter[tuple[bool, int]] = collections.Counter()
    for stream in geometry.staged:
        sharing[stream.bytes, seen[stream.is_result, stream.bytes]].append(stream)
        seen[stream.is_result, stream.bytes] += 1

    buffers, end = {}, 0
    for streams in sharing.values():
        buffer = _buffer(end, streams[0].bytes, max(copies[s].unit for s in streams), tiling)
        buffers.update(dict.fromkeys(streams, buffer))
        end = _aligned(end + buffer.chunk_stride * tiling.rows * tiling.groups)
    exchange = end * tiling.stages
    slots = tiling.threads * sum(map(slot_bytes, form.lift)) if tiling.groups > 1 else 0
    ticket = _aligned(exchange + slots)
    total = ticket + VECTOR_BYTES if tiling.radix else ticket
    return SharedLayout(copies, buffers, end, exchange, ticket, total)


def _aligned(offset: int) -> int:
    return -(-offset // VECTOR_BYTES) * VECTOR_BYTES


def _copy(stream: Stream, geometry: Geometry, tiling: Tiling, reverse: bool) -> Copy:
    def unit(*scalars: int) -> int:
        starts = [size.factor for size in (stream.offset, *stream.outer)]
        return math.gcd(VECTOR_BYTES, math.gcd(*starts, *scalars) * stream.dtype.itemsize)

    row = tiling.width * stream.count
    is_dense = geometry.has_dense_rows(stream)
    if is_dense and geometry.columns.static == tiling.width and stream.time.static == row:
        aligned = unit(tiling.run * row, stream.shift * row)
        whole = unit(tiling.run * row, stream.shift * row, geometry.length.factor * row)
        # Reversed, the tiles are counted from the end, which must be aligned too.
        if reverse or stream.shift or tiling.rows > 1:
            return Copy(whole, is_flat=True)
        return Copy(aligned, is_flat=True, has_tail=whole < aligned)
    strides = [stream.time.factor, row]
    if is_dense:
        strides.append(geometry.columns.factor * stream.count)
    elif stream.inner[-1].static == stream.count:
        strides += [
            geometry.inner[-1].factor * stream.count,
            *(s.factor for s in stream.inner[:-1]),
        ]
    else:
        strides += [stream.count, *(s.factor for s in stream.inner)]
    return Copy(unit(*strides), is_flat=False)


def _buffer(start: int, element: int, unit: int, tiling: Tiling) -> Buffer:
    access = math.gcd(VECTOR_BYTES, element * (tiling.unroll if tiling.width == 1 else 1))
    chunk, step = tiling.run * tiling.width * element, max(unit, access)
    strides = range(-(-chunk // step) * step, chunk + banks.BANK_ROW_BYTES, step)
    conflicts = lambda stride: _passes(stride, element, access, tiling.width)
    # Padding a short chunk would cost more memory than its conflicts cost time.
    affordable = [s for s in strides if s <= max(strides[0], chunk * 5 // 4 + step)]
    return Buffer(start, min(affordable, key=conflicts), access)


def _passes(chunk_stride: int, element: int, access: int, width: int) -> int:
    """Returns the passes that neighbouring threads take to read `access` bytes each."""
    thread = np.arange(banks.lanes_per_pass(access))
    return banks.bank_passes(thread // width * chunk_stride + thread % width * element, access)
