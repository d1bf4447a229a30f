"""A loop whose body stays an array program, because its element is too wide for one thread.

It runs once for each sequence, and for each chunk. Which row of which array a step reads or writes
is a scalar graph of `CHUNK`, `STEP` and the loop's symbols, which are given when it is launched.
"""

import dataclasses
import math
from collections.abc import Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from grout._ir.batch_axes import BatchAxes
from grout._ir.graph import Nodes
from grout._ir.node import BOOL, Node, constant, variable
from grout._ir.program import Program, Value
from grout._loops.placement import SCAN_AXIS, Pieces, Placement, frame_of, place

ROW = np.dtype(np.int32)
MAX_ROWS = 2**30
CHUNK, STEP = variable("chunk", ROW), variable("step", ROW)
ZERO, ALWAYS = constant(0, ROW), constant(True, BOOL)


@dataclasses.dataclass(frozen=True)
class Layout:
    """An array, with its element's axes moved to the end. The others keep their order."""

    frame: Mapping[Hashable, int]
    placement: Placement
    dtype: np.dtype

    @staticmethod
    def of(shape: Sequence[int], pieces: Pieces, dtype: np.dtype) -> "Layout":
        return Layout(frame_of(pieces), place(tuple(shape), pieces, frame_of(pieces)), dtype)

    @property
    def rows(self) -> int:
        return self.frame.get(SCAN_AXIS, 1)


class Access(NamedTuple):
    """One row of one of several arrays that are laid out alike."""

    arrays: tuple[int, ...]
    row: Node = ZERO
    """Outside the array, the nearest row is read."""
    which: Node = ZERO
    happens: Node = ALWAYS
    """It matters only to a write."""


class Carry(NamedTuple):
    start: Value
    old: Value
    new: Value


@dataclasses.dataclass(frozen=True, eq=False)
class ArrayLoop:
    program: Program
    batch: BatchAxes
    layouts: Sequence[Layout]
    carries: Sequence[Carry]
    streams: Mapping[Value, Access]
    """The inputs that are read at every step."""
    fixed: Mapping[Value, Access]
    """The inputs and the constants that stay the same from step to step."""
    scalars: Mapping[Value, Node]
    writes: Sequence[tuple[Value, Access]]
    last_writes: Sequence[tuple[Value, Access]]
    """They follow the last step, and see its carry as the old one."""
    steps: int
    symbols: Nodes = ()
    """If it has any, the first is the number of chunks."""

    @property
    def frame(self) -> dict[Hashable, int]:
        """Returns the batch axes, with their sizes."""
        pairs = (pair for layout in self.layouts for pair in layout.frame.items())
        return {axis: size for axis, size in pairs if axis != SCAN_AXIS}

    @property
    def sequences(self) -> int:
        return math.prod(self.frame.values())

    def element_bytes(self, value: Value) -> int:
        return math.prod(self.batch.element(value)) * value.dtype.itemsize


def captured_constants(program: Program) -> dict[Value, Any]:
    """Returns the constants that need an array. A literal is part of the code."""
    is_literal = lambda x: isinstance(x, np.ndarray | np.generic | complex | float | int)
    pairs = program.constants.items()
    return {x: held for x, held in pairs if x.shape or not is_literal(held)}
