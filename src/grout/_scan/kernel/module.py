"""Builds the kernel for a plan, as a serialized Mosaic GPU module.

It takes the run-time sizes, the look-back's board and the operands, and gives the board and the
results. The sizes and the board are there only if the plan needs them.
"""

import functools
from collections.abc import Sequence

import numpy as np
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import arith, gpu, llvm

from grout._jax import scan_kernel as mosaic
from grout._scan.kernel import memory, schedules
from grout._scan.kernel.block import KernelPlan, ThreadBlock
from grout._scan.kernel.builder import Index, Int, integer_type, wide
from grout._scan.kernel.tiling import MULTIPROCESSORS, ceil_div

# With sizes unknown, this many blocks share the work in turns.
_WALKING_BLOCKS = MULTIPROCESSORS * 64
_TICKETED_BLOCKS = MULTIPROCESSORS * 8
_MAX_BLOCKS = 2**31 - 1


def symbol_count(plan: KernelPlan) -> int:
    sizes = (plan.geometry.rows, plan.geometry.length, plan.geometry.columns)
    return max((k + 1 for size in sizes for k in size.symbols), default=0)


def block_count(plan: KernelPlan) -> int:
    geometry, tiling = plan.geometry, plan.tiling
    extents = [(geometry.rows, tiling.rows), (geometry.columns, tiling.width)]
    if tiling.radix:
        extents.append((geometry.length, tiling.span))
    if any(size.symbols for size, _ in extents):
        return _TICKETED_BLOCKS if tiling.radix else _WALKING_BLOCKS
    return min(_MAX_BLOCKS, int(np.prod([ceil_div(size.factor, tile) for size, tile in extents])))


def emit_kernel(plan: KernelPlan, arrays: Sequence[ir.Value], shared: ir.Value) -> None:
    address = lambda pointer, bits: Int(llvm.ptrtoint(integer_type(bits), pointer))
    rest = iter([address(pointer, 64) for pointer in arrays])
    symbols: list[Index] = []
    if count := symbol_count(plan):
        sizes, dtype = next(rest), np.dtype(np.int32)
        symbols = [
            wide(Int(*memory.load(memory.GLOBAL, sizes + 4 * k, dtype))) for k in range(count)
        ]
    board = next(rest) if plan.tiling.radix else None
    operands = [next(rest) for _ in plan.sweep.operands]
    results = list(rest)[-len(plan.sweep.results) :]

    index = lambda value: Int(arith.index_cast(integer_type(32), value))
    thread = index(gpu.thread_id(gpu.Dimension.x))
    block_index = index(gpu.block_id(gpu.Dimension.x))
    block = ThreadBlock(plan, symbols, operands, results, address(shared, 32), thread)
    if board is None:
        schedules.walking(block, block_index, block_count(plan))
    else:
        schedules.looking_back(block, board, block_index, block_count(plan))


def array_count(plan: KernelPlan) -> int:
    extras = bool(symbol_count(plan)) + 2 * bool(plan.tiling.radix)
    return extras + len(plan.sweep.operands) + len(plan.sweep.results)


@functools.lru_cache(maxsize=256)
def build_module(plan: KernelPlan, is_for_export: bool) -> bytes:
    return mosaic.serialize_kernel(
        functools.partial(emit_kernel, plan),
        name="grout_scan",
        blocks=block_count(plan),
        threads=plan.tiling.threads,
        arrays=array_count(plan),
        shared_bytes=plan.layout.total_bytes,
        is_for_export=is_for_export,
    )
