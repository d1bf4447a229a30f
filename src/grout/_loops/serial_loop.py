"""Gives a serial loop its frame, and says how its arrays correspond to an equation's."""

import dataclasses
from collections.abc import Hashable, Sequence
from typing import Any

import jax

from grout._ir import graph, keys
from grout._ir.declined import Declined
from grout._loops import counters
from grout._loops.control_flow import Argument
from grout._loops.loop import Loop, Result, kept
from grout._loops.placement import SCAN_AXIS, Pieces, Placement, frame_of, place
from grout._loops.task import Shape, is_static


@dataclasses.dataclass(frozen=True)
class Array:
    """One of the user's arrays, before the frame is chosen."""

    shape: tuple[Any, ...]
    pieces: Pieces

    @property
    def axes(self) -> set[Hashable]:
        return set(frame_of(self.pieces)) - {SCAN_AXIS}


@dataclasses.dataclass(frozen=True)
class Input:
    source: Any
    """An `Argument`, an array, or a function that returns one."""
    array: Array

    def fetch(self, arguments: Sequence[Any]) -> Any:
        if isinstance(self.source, Argument):
            return arguments[self.source.index]
        return self.source() if callable(self.source) else self.source


@dataclasses.dataclass(frozen=True)
class Output:
    index: int
    """Which of the equation's results it is."""
    array: Array
    summed: tuple[int, ...]
    """The axes that hold each sequence's share of a sum."""
    mesh_axes: tuple[Hashable, ...]
    """The mesh axes whose devices each hold a share."""

    def whole(self, x: jax.Array) -> jax.Array:
        x = x.sum(self.summed, dtype=x.dtype) if self.summed else x
        return jax.lax.psum(x, self.mesh_axes) if self.mesh_axes else x


@dataclasses.dataclass(frozen=True)
class SerialLoop:
    """A loop, and how its operands and results correspond to an equation's."""

    loop: Loop
    frame: tuple[Any, ...]
    """It starts with the length, which is 1 for a `while` loop."""
    inputs: Sequence[tuple[Input, Placement]]
    outputs: Sequence[tuple[Output, Placement]]

    def operands(self, arguments: Sequence[Any]) -> list[jax.Array]:
        return [place.apply(keys.packed(x.fetch(arguments))) for x, place in self.inputs]

    def results(self, arrays: Sequence[jax.Array]) -> dict[int, jax.Array]:
        pairs = zip(self.outputs, arrays, strict=True)
        return {out.index: out.whole(place.undo(x)) for (out, place), x in pairs}


def result_type(result: Result, frame: Shape, chunk: int = 0) -> jax.ShapeDtypeStruct:
    final_rows = (frame[0] + chunk - 1) // chunk if chunk else 1
    rows = 1 if result.table else final_rows if result.is_final else frame[0]
    batch = (1 if d in result.lacks else n for d, n in enumerate(frame) if d)
    return jax.ShapeDtypeStruct((rows, *batch, *result.element), result.dtype)


def placed(
    whole: Loop, inputs: Sequence[Input], outputs: Sequence[Output], length: Any
) -> list[SerialLoop]:
    """Returns a loop for each set of batch axes that no other result's set contains."""
    count = len(outputs)

    def arrays(mask: Sequence[bool]) -> list[Array]:
        return [x.array for x in (*kept(outputs, mask), *kept(inputs, whole.pruned(mask)[1]))]

    axes_of = lambda mask: [frozenset(x.axes) for x in arrays(mask)]
    masks, every = [[True] * count] * bool(count), axes_of([True] * count)
    if count and frozenset().union(*every) not in every:
        if any(result.table for result in whole.results):
            raise Declined("it updates an array in place, beside a batch of another shape")
        needs = [frozenset().union(*axes_of([j == k for j in range(count)])) for k in range(count)]
        widest = [max((b for b in needs if a <= b), key=len) for a in needs]
        masks = [[axes == chosen for axes in widest] for chosen in dict.fromkeys(widest)]
    loops = []
    for mask in masks:
        loop, used = whole.pruned(mask)
        loops.append(
            _simplified(_in_one_frame(loop, kept(inputs, used), kept(outputs, mask), length))
        )
    return loops


def _in_one_frame(
    loop: Loop, inputs: Sequence[Input], outputs: Sequence[Output], length: Any
) -> SerialLoop:
    # The arrays that have a row for each step set the order of the axes, so need no transpose.
    weight = lambda x: (len(x.axes), SCAN_AXIS in frame_of(x.pieces))
    frame: dict[Hashable, Any] = {SCAN_AXIS: length}
    arrays = [x.array for x in outputs] + [x.array for x in inputs]
    for array in sorted(arrays, key=weight, reverse=True):
        frame |= frame_of(array.pieces)
    put = lambda ports: [(x, place(x.array.shape, x.array.pieces, frame)) for x in ports]
    read, written, sizes = put(inputs), put(outputs), tuple(frame.values())
    results = []
    for result, (_, placement) in zip(loop.results, written, strict=True):
        lacks = tuple(d for d in range(1, len(sizes)) if placement.placed[d] != sizes[d])
        if lacks and result.table and graph.variables(loop.nodes).intersection(result.table):
            raise Declined("its sequences share an array that they read and write")
        results.append(dataclasses.replace(placement.shaped(result), lacks=lacks))
    operands = [placement.shaped(x) for x, (_, placement) in zip(loop.operands, read, strict=True)]
    loop = dataclasses.replace(loop, operands=tuple(operands), results=tuple(results))
    return SerialLoop(loop, sizes, read, written)


def _simplified(serial: SerialLoop) -> SerialLoop:
    loop, inputs, length = serial.loop, list(serial.inputs), serial.frame[0]
    still = kept(loop.operands, [placement.placed[0] == 1 for _, placement in inputs])
    fixed = {scalar for x in still for scalar in x.scalars}
    loop = counters.in_terms_of_position(loop, fixed - {m for x in loop.results for m in x.table})
    if is_static(length) and not loop.condition:
        loop, copies = counters.without_rereads(loop, length)
        inputs += [inputs[k] for k in copies]
    loop, used = loop.pruned([True] * len(loop.results))
    return dataclasses.replace(serial, loop=loop, inputs=kept(inputs, used))
