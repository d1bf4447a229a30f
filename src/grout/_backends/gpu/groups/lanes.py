"""Unrolls an array program into one lane's scalar graph, which exchanges values through buffers."""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from grout._backends.gpu.groups import factors, forms, products
from grout._backends.gpu.groups.buffers import (
    Buffer,
    Piece,
    Place,
    View,
    place_of,
    shared_buffer,
    stream_buffer,
)
from grout._backends.gpu.groups.division import Division, is_literal, is_table
from grout._backends.gpu.groups.forms import IN_MEMORY, WHOLE, Form, Option
from grout._codegen.legalize import flat_parts
from grout._ir import graph
from grout._ir.declined import Declined
from grout._ir.graph import Nodes
from grout._ir.node import Node, constant, convert, variable
from grout._ir.program import Op, Value
from grout._ir.reader import masked
from grout._ir.unrolling.loops import index_along, size_node
from grout._ir.unrolling.rules import UNROLLINGS, Site, each, tabulate
from grout._ir.unrolling.tables import Table
from grout._loops.array_loop import ROW, Access, ArrayLoop
from grout._loops.task import Shape

_MAX_LOADED_SCALARS = 2**14


class LaneAxis(NamedTuple):
    """The batch axis that a divided dimension is taken for."""

    lanes: int


@dataclasses.dataclass(frozen=True)
class LaneProgram:
    """Its nodes are legal."""

    carry: Nodes
    start: Nodes
    updates: Nodes
    writes: Sequence[tuple[Buffer, Access]]
    last_writes: Sequence[tuple[Buffer, Access]]
    buffers: Sequence[Buffer]
    """Those that the group fills, in the program's order."""


@dataclasses.dataclass(frozen=True)
class _DividedTable(Table):
    strides: tuple[int, ...] = ()
    first: Any = None

    def flat_index(self, at: Sequence[Node]) -> Node:
        return sum((i * stride for i, stride in zip(at, self.strides, strict=True)), self.first)


def unroll(loop: ArrayLoop, division: Division) -> LaneProgram:
    lane = _Lane(loop, division.size)
    carries = list(zip(loop.carries, division.carried, strict=True))
    for x, form in carries:
        named = lambda index, x=x: variable((x.old, index), x.old.dtype)
        lane.held[x.old] = form, tabulate(form.part(loop.batch.element(x.old)), named)
    for op, option in zip(loop.program.ops, division.options, strict=True):
        lane.apply(op, option)
    carry, start, updates = (
        tuple(node for x, form in carries for node in lane.get(getattr(x, name), form).flat)
        for name in ("old", "start", "new")
    )
    writes, last_writes = (
        [(lane.shared(value), access) for value, access in rows]
        for rows in (loop.writes, loop.last_writes)
    )
    pieces = [piece for buffer in lane.buffers for piece in buffer.pieces]
    roots = [*start, *updates, *(x for piece in pieces for x in piece.values)]
    roots += [x for view in lane.views for x in view.after]
    legal = dict(zip(roots, flat_parts(graph.without_derivatives(roots)), strict=True))
    made_legal = lambda nodes: tuple(legal[x] for x in nodes)
    for piece in pieces:
        piece.values = made_legal(piece.values)
    for view in lane.views:
        view.after = made_legal(view.after)
    start, updates = made_legal(start), made_legal(updates)
    return LaneProgram(carry, start, updates, writes, last_writes, lane.buffers)


class _Lane:
    def __init__(self, loop: ArrayLoop, size: int) -> None:
        self.loop, self.size, self.element = loop, size, loop.batch.element
        self.buffers: list[Buffer] = []
        self.views: list[View] = []
        self.held: dict[Value, tuple[Form, np.ndarray]] = {}
        self.stored: dict[Value, Buffer] = {}
        self.fixed_views: dict[tuple[Buffer, int, int], View] = {}
        for value, access in loop.streams.items():
            self.stored[value] = stream_buffer(self.element(value), value.dtype, size, access)
        for value, access in loop.fixed.items():
            self.stored[value] = Buffer(self.element(value), value.dtype, 0, access, is_global=True)
        for value, node in loop.scalars.items():
            self.held[value] = WHOLE, np.array(node)
        for value, held in loop.program.constants.items():
            if is_literal(loop, value, held):
                numbers = [constant(x, value.dtype) for x in np.asarray(held).flat]
                self.held[value] = WHOLE, np.array(numbers, object).reshape(value.shape)

    def apply(self, op: Op, option: Option) -> None:
        shapes = list(map(self.element, op.values))
        if option.outputs[0] == IN_MEMORY:
            if (product := products.product_of(op, shapes, self.size)) is None:
                self.stored[op.outputs[0]] = self.buffer(op.inputs[0])
                return
            lhs, rhs = map(self.buffer, op.inputs)
            self.stored[op.outputs[0]] = result = self._new_buffer(shapes[-1], op.dtype)
            result.product = product, lhs, rhs
            return
        args = self._arguments(op, option)
        form = option.outputs[0]
        if op.name in forms.FACTORIZATIONS and form.dim >= len(shapes[0]) - 2 and form != WHOLE:
            matrix = np.array(args[0]).reshape(args[0].shape[-2:])
            index = convert(index_along(LaneAxis(form.lanes)), ROW)
            share = functools.partial(self._share, form.lanes)
            found = getattr(factors, op.name)(matrix, index, share)
            results = [x.reshape(shapes[0][:-2] + x.shape) for x in found]
        else:
            results = UNROLLINGS[op.name].values(self._site(op, option, args))
        results = results if type(results) is list else [results]
        for value, form, x in zip(op.outputs, option.outputs, results, strict=True):
            part = form.part(self.element(value))
            self.held[value] = form, np.broadcast_to(np.asarray(x, object), part)

    def _arguments(self, op: Op, option: Option) -> list[Any]:
        args: dict[int, Any] = {}
        size = lambda k: math.prod(option.inputs[k].part(self.element(op.inputs[k])))
        for k in sorted(range(len(op.inputs)), key=size):
            value, form = op.inputs[k], option.inputs[k]
            if is_table(self.loop, op, k):
                args[k] = self._table(self.stored[value], self.element(value), form)
                continue
            # With the smaller factor at hand, each scalar of the other is used up as it arrives.
            first = [x for arg in args.values() if op.name == "dot_general" for x in arg.flat]
            args[k] = masked(self.get(value, form, tuple(first)), op.masks.get(k, ()))
        return [args[k] for k in range(len(args))]

    def _site(self, op: Op, option: Option, args: Sequence[Any]) -> Site:
        # One value may be two inputs, in two forms.
        twins = [Value(x.shape, x.dtype) for x in op.values]
        sizes, axes = {}, {}
        for twin, x, form in zip(twins, op.values, option.inputs + option.outputs, strict=True):
            sizes[twin], axes[twin] = (
                list(self.loop.batch.batch_sizes[x]),
                [*self.loop.batch.axes[x]],
            )
            if form != WHOLE:
                sizes[twin][form.dim], axes[twin][form.dim] = form.lanes, LaneAxis(form.lanes)
        count = len(op.inputs)
        return Site(
            dataclasses.replace(op, inputs=twins[:count], outputs=twins[count:]), args, sizes, axes
        )

    def _table(self, buffer: Buffer, whole: Shape, form: Form) -> Table:
        shape, (offsets, stride) = form.part(whole), _steps(buffer, whole, form)
        first = size_node(0) if form == WHOLE else index_along(LaneAxis(form.lanes)) * stride
        strides = tuple(step for step, n in zip(offsets, shape, strict=True) if n != 1)
        return _DividedTable(shape, variable(buffer, buffer.dtype), strides=strides, first=first)

    def get(self, value: Value, form: Form, after: Nodes = ()) -> np.ndarray:
        """Returns the lane's part of the value."""
        if value in self.held:
            own, array = self.held[value]
            if own == form:
                return array
            if own == WHOLE and (part := self._picked(array, form)) is not None:
                return part
        return self._loaded(self.buffer(value), self.element(value), form, after)

    def buffer(self, value: Value) -> Buffer:
        if value not in self.stored:
            self.stored[value] = self._filled(self.element(value), value.dtype, *self.held[value])
        return self.stored[value]

    def shared(self, value: Value) -> Buffer:
        if not (buffer := self.buffer(value)).is_global:
            return buffer
        form = forms.forms_of(value, self.loop.batch, self.size)[0]
        return self._filled(self.element(value), value.dtype, form, self.get(value, form))

    def _share(self, lanes: int, vector: np.ndarray) -> np.ndarray:
        shape = lanes, len(vector)
        buffer = self._filled(shape, vector[0].dtype, Form(0, lanes), vector[None])
        return self._loaded(buffer, shape, WHOLE)

    def _new_buffer(self, shape: Shape, dtype: np.dtype) -> Buffer:
        self.buffers.append(shared_buffer(shape, dtype, self.size))
        return self.buffers[-1]

    def _filled(self, shape: Shape, dtype: np.dtype, form: Form, array: np.ndarray) -> Buffer:
        buffer = self._new_buffer(shape, dtype)
        steps, stride = _steps(buffer, shape, form)
        view, width = View(buffer, form.lanes, stride), buffer.width(stride)
        scalars: dict[int, Any] = {
            _offset(index, steps): array[index] for index in np.ndindex(*array.shape)
        }
        buffer.pieces = pieces = []
        while scalars:
            first, count = next(iter(scalars)), width
            while first % count or not all(first + k in scalars for k in range(count)):
                count //= 2
            pieces.append(Piece(view, first, tuple(scalars.pop(first + k) for k in range(count))))
        return buffer

    def _view(self, buffer: Buffer, lanes: int, stride: int, after: Nodes = ()) -> View:
        """Each use of shared memory loads anew, which spares registers between the uses."""
        if buffer.is_global:
            return self.fixed_views.setdefault((buffer, lanes, stride), View(buffer, lanes, stride))
        self.views.append(View(buffer, lanes, stride, after))
        return self.views[-1]

    def _loaded(self, buffer: Buffer, shape: Shape, form: Form, after: Nodes = ()) -> np.ndarray:
        steps, stride = _steps(buffer, shape, form)
        view, part = self._view(buffer, form.lanes, stride, after), form.part(shape)
        if math.prod(part) > _MAX_LOADED_SCALARS:
            raise Declined(f"a group would read all of an array of shape {shape} in each thread")
        return tabulate(part, lambda i: variable(Place(view, _offset(i, steps)), buffer.dtype))

    def _picked(self, array: np.ndarray, form: Form) -> np.ndarray | None:
        """Returns the lane's part of a whole array, if that takes no exchange.

        So it is where the lanes would get the same node, or loads that lie evenly apart.
        """
        if not array.size:
            return array.reshape(form.part(array.shape))
        view_of = functools.cache(self._view)

        def pick(*nodes: Node) -> Any:
            if len(set(nodes)) == 1:
                return nodes[0]
            places = [x for x in map(place_of, nodes) if x and x.view.lanes == 1]
            if len(places) < len(nodes) or len({x.view for x in places}) > 1:
                return None
            strides = set(np.diff([x.offset for x in places]).tolist())
            if len(strides) > 1 or min(strides) < 0:
                return None
            view = view_of(places[0].view.buffer, form.lanes, *strides)
            return variable(Place(view, places[0].offset), nodes[0].dtype)

        count = array.shape[form.dim]
        part = each(
            pick, *(array.take(range(k, count, form.lanes), form.dim) for k in range(form.lanes))
        )
        return None if any(x is None for x in part.flat) else part


def _steps(buffer: Buffer, shape: Shape, form: Form) -> tuple[list[int], int]:
    """Returns the strides within a lane's part, and the one from lane to lane."""
    rest = iter(buffer.strides)
    strides = [0 if n == 1 else next(rest) for n in shape]
    steps = [n * form.lanes if d == form.dim else n for d, n in enumerate(strides)]
    return steps, 0 if form == WHOLE else strides[form.dim]


def _offset(index: Sequence[int], steps: Sequence[int]) -> int:
    return sum(i * step for i, step in zip(index, steps, strict=True))
