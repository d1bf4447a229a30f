"""Elements in memory, through which the lanes of a group exchange values."""

import dataclasses
import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from grout._ir.graph import Nodes
from grout._ir.node import Node
from grout._loops.array_loop import Access
from grout._machine.device import SECTOR_BYTES, VECTOR_BYTES, WORD_BYTES

if TYPE_CHECKING:
    from grout._backends.gpu.groups.products import Product


@dataclasses.dataclass(eq=False)
class Buffer:
    """It is in shared memory, unless it `is_global`. Offsets and strides count scalars.

    Its shape has no 1, so values whose shapes differ only by those can share it.
    """

    shape: tuple[int, ...]
    dtype: np.dtype
    padding: int = 0
    """After each row. It keeps lanes that read different rows out of one another's banks."""
    source: Access | None = None
    is_global: bool = False
    pieces: Sequence["Piece"] = ()
    product: "tuple[Product, Buffer, Buffer] | None" = None

    def __post_init__(self) -> None:
        self.shape = squeezed(self.shape)

    @property
    def strides(self) -> tuple[int, ...]:
        sizes = [*self.shape[:-1], *(n + self.padding for n in self.shape[-1:])]
        return tuple(math.prod(sizes[d + 1 :]) for d in range(len(sizes)))

    @property
    def bytes(self) -> int:
        """Without the padding."""
        return math.prod(self.shape) * self.dtype.itemsize

    @property
    def room(self) -> int:
        padding = math.prod(self.shape[:-1]) * self.padding * self.dtype.itemsize
        return -(-(self.bytes + padding) // VECTOR_BYTES) * VECTOR_BYTES

    @property
    def alignment(self) -> int:
        """Of the element in its array, in bytes."""
        return math.gcd(self.bytes, VECTOR_BYTES)

    def width(self, lane_stride: int) -> int:
        """Returns how many scalars one access can move, if lanes start this far apart."""
        widest = self.alignment if self.is_global else VECTOR_BYTES
        return math.gcd(lane_stride, widest // self.dtype.itemsize)


def squeezed(shape: Sequence[int]) -> tuple[int, ...]:
    return tuple(n for n in shape if n != 1)


def shared_buffer(shape: tuple[int, ...], dtype: np.dtype, group_size: int) -> Buffer:
    shape = squeezed(shape)
    row, copied = math.prod(shape[-1:]) * dtype.itemsize, group_size * VECTOR_BYTES
    # A copy's addresses stay simple if the group copies whole rows, or a row in whole turns.
    is_padded = row % (2 * SECTOR_BYTES) == 0 and 0 in (row % copied, copied % max(row, 1))
    is_padded &= math.prod(shape[:-1]) > 1
    return Buffer(shape, dtype, VECTOR_BYTES // dtype.itemsize * is_padded)


def stream_buffer(
    shape: tuple[int, ...], dtype: np.dtype, group_size: int, source: Access
) -> Buffer:
    buffer = shared_buffer(shape, dtype, group_size)
    buffer.source = source
    buffer.is_global = buffer.alignment < WORD_BYTES  # No less can be copied ahead.
    return buffer


@dataclasses.dataclass(eq=False)
class View:
    """Each of the first `lanes` lanes starts `stride` after the one before it."""

    buffer: Buffer
    lanes: int = 1
    stride: int = 0
    after: Nodes = ()
    """What is computed before any of it is loaded."""


class Place(NamedTuple):
    """The name of a variable that is loaded."""

    view: View
    offset: int


@dataclasses.dataclass(eq=False)
class Piece:
    """What one instruction stores."""

    view: View
    offset: int
    values: Nodes


def place_of(node: Node) -> Place | None:
    return node.detail if isinstance(node.detail, Place) else None
