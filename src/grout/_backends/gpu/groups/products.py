"""A large matrix product, from memory to shared memory, by all the warps of a group.

The result is cut into tiles. A *worker* takes every so many, both down and across, and keeps them
in registers while it goes along the contracted axis. On tensor cores a worker is a warp. Otherwise
it is a thread.
"""

import dataclasses
import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from jax import lax
from jaxlib.mlir.dialects import arith

from grout._codegen import memory, scalars
from grout._codegen.control import Values, for_loop
from grout._codegen.integers import Index, integer_type
from grout._codegen.ptx import operand_list, ptx
from grout._ir.program import Op
from grout._machine.device import WARP_THREADS, WORD_BITS, WORD_BYTES

FLOAT = np.dtype(np.float32)
# A tile's rows and columns, and how far one step goes along the contracted axis.
_TENSOR_TILE, _THREAD_TILE = (16, 8, 8), (4, 4, 4)
_MAX_SUMS = 128
# Below this, rows in registers are as fast, and need no barrier.
_MIN_SIZE = 32


class Matrix(NamedTuple):
    space: int
    address: Index
    strides: Sequence[int]
    """In scalars."""


@dataclasses.dataclass(frozen=True)
class Product:
    sizes: tuple[int, int, int]
    """The result's rows and columns, and the contracted size."""
    is_transposed: Sequence[bool]
    """Whether each factor's contracted dimension is its first."""
    on_tensor_cores: bool
    workers: tuple[int, int]

    @property
    def tile(self) -> tuple[int, int, int]:
        return _TENSOR_TILE if self.on_tensor_cores else _THREAD_TILE

    @property
    def tiles(self) -> list[int]:
        """How many a worker takes, down and across."""
        return [n // (t * w) for n, t, w in zip(self.sizes, self.tile, self.workers, strict=False)]

    @property
    def sums(self) -> int:
        """For each thread."""
        return math.prod(self.tiles) * (4 if self.on_tensor_cores else 16)

    @property
    def cost(self) -> float:
        (down, across), steps = self.tiles, self.sizes[2] // self.tile[2]
        loads = 3 * (4 * down + 2 * across) if self.on_tensor_cores else 8 * (down + across)
        return self.sums + steps * (loads + self.sums * (1 if self.on_tensor_cores else 4))


def product_of(op: Op, shapes: Sequence[Sequence[int]], group_size: int) -> Product | None:
    """Returns None unless the operation is such a product, which a group of this size can share."""
    if op.name != "dot_general" or group_size % WARP_THREADS:
        return None
    summed, batch = op.params["dimension_numbers"]
    wide = [[d for d, n in enumerate(shape) if n != 1] for shape in shapes]
    inner = [[d for d in wide[k] if d in summed[k]] for k in range(2)]
    free = [[d for d in wide[k] if d not in (*summed[k], *batch[k])] for k in range(2)]
    counts = list(map(len, (*wide, *inner, *free)))
    if counts != [2, 2, 2, 1, 1, 1, 1] or any(x.dtype != FLOAT for x in op.values):
        return None
    is_transposed = [inner[k] < free[k] for k in range(2)]
    sizes = (*(shapes[2][d] for d in wide[2]), shapes[0][inner[0][0]])
    found = []
    for on_tensor_cores in {False, _allows_tf32(op.params["precision"])}:
        count = group_size // (WARP_THREADS if on_tensor_cores else 1)
        for down in (n for n in range(1, count + 1) if count % n == 0):
            x = Product(sizes, is_transposed, on_tensor_cores, (down, count // down))  # type: ignore[arg-type]
            divides = zip(sizes, x.tile, (*x.workers, 1), strict=True)
            if all(n >= _MIN_SIZE and n % (t * w) == 0 for n, t, w in divides):
                found += [x] * (x.sums <= _MAX_SUMS)
    return min(found, key=lambda x: x.cost, default=None)


def _allows_tf32(precision: Any) -> bool:
    """On a GPU, XLA itself uses TF32 at every precision but the highest."""
    low = lax.Precision.DEFAULT, lax.Precision.HIGH
    return precision is None or (isinstance(precision, tuple) and all(x in low for x in precision))


def emit(product: Product, matrices: Sequence[Matrix], lane: Index) -> None:
    """`matrices` are the two factors and the result."""
    pairs = zip(matrices, (*product.is_transposed, False), strict=True)
    lhs, rhs, out = (x._replace(strides=x.strides[::-1]) if flips else x for x, flips in pairs)
    worker = _Warp(lane) if product.on_tensor_cores else _Thread(lane)
    starts = [
        [(own + k * count) * size for k in range(tiles)]
        for own, count, size, tiles in zip(
            divmod(worker.number, product.workers[1]),
            product.workers,
            product.tile,
            product.tiles,
            strict=False,
        )
    ]
    each = product.sums // math.prod(product.tiles)

    def advance(k: Index, sums: Values) -> Values:
        lefts = [worker.load(lhs, i, k, product.tile[0]) for i in starts[0]]
        rights = [worker.load(rhs, j, k, product.tile[1]) for j in starts[1]]
        pairs = enumerate(itertools.product(lefts, rights))
        return [x for t, (a, b) in pairs for x in worker.add(sums[t * each :][:each], a, b)]

    zeros = [scalars.zero(FLOAT)] * product.sums
    sums = for_loop(0, product.sizes[2], advance, zeros, product.tile[2])
    for t, (i, j) in enumerate(itertools.product(*starts)):
        worker.store(out, i, j, sums[t * each :][:each])


def _address(matrix: Matrix, i: Index, j: Index, down: int = 0, across: int = 0) -> Index:
    rows, columns = (stride * WORD_BYTES for stride in matrix.strides)
    return matrix.address + (i * rows + j * columns) + (down * rows + across * columns)


class _Thread:
    def __init__(self, lane: Index) -> None:
        self.number = lane

    def load(self, matrix: Matrix, free: Index, k: Index, size: int) -> Any:
        is_along_k = matrix.strides[1] == 1
        steps = [(n, 0) if is_along_k else (0, n) for n in range(size)]
        lines = [memory.load(matrix.space, _address(matrix, free, k, *n), FLOAT, 4) for n in steps]
        return lines if is_along_k else list(zip(*lines, strict=True))

    def add(self, sums: Values, lefts: Any, rights: Any) -> Values:
        fused = {"fastmath": arith.FastMathFlags.contract}
        for k in range(_THREAD_TILE[2]):
            pairs = zip(sums, itertools.product(lefts, rights), strict=True)
            sums = [arith.addf(x, arith.mulf(a[k], b[k], **fused), **fused) for x, (a, b) in pairs]
        return sums

    def store(self, matrix: Matrix, i: Index, j: Index, sums: Values) -> None:
        for row in range(4):
            memory.store(matrix.space, _address(matrix, i, j, row), FLOAT, sums[4 * row :][:4])


class _Warp:
    """Its fragments are those of PTX's `mma.m16n8k8` for TF32."""

    def __init__(self, lane: Index) -> None:
        self.number = lane // WARP_THREADS
        self.row, self.column = divmod(lane % WARP_THREADS, 4)

    def load(self, matrix: Matrix, free: Index, k: Index, size: int) -> Any:
        places = [(down, across) for across in (0, 4) for down in range(0, size, 8)]
        addresses = [_address(matrix, free + self.row, k + self.column, *x) for x in places]
        words = (memory.load(matrix.space, x, np.dtype(np.int32))[0] for x in addresses)
        text = "cvt.rna.tf32.f32 $0, $1;"
        return [ptx(text, x, results=[WORD_BITS], effects="none")[0] for x in words]

    def add(self, sums: Values, lefts: Any, rights: Any) -> Values:
        registers = ", ".join(operand_list(*x) for x in ((0, 4), (4, 4), (8, 2), (10, 4)))
        text = f"mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32 {registers};"
        words = [arith.bitcast(integer_type(WORD_BITS), x) for x in sums]
        results = ptx(text, *lefts, *rights, *words, results=[WORD_BITS] * 4)
        return [arith.bitcast(sums[0].type, x) for x in results]

    def store(self, matrix: Matrix, i: Index, j: Index, sums: Values) -> None:
        for half in range(2):
            address = _address(matrix, i + self.row, j + 2 * self.column, 8 * half)
            memory.store(matrix.space, address, FLOAT, sums[2 * half :][:2])
