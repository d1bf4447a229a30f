"""Turns a `scan` or a `while` equation into serial loops, with one thread's work as their body."""

import dataclasses
import functools
import math
from collections.abc import Hashable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from grout._ir import graph
from grout._ir.batch_axes import BatchAxes
from grout._ir.batch_sums import Deferred, MeshAxis, defer_sums, in_order, unrolling
from grout._ir.declined import Declined
from grout._ir.graph import Nodes
from grout._ir.node import constant
from grout._ir.program import Value
from grout._ir.reader import Relation, masked, read_body
from grout._ir.unrolling import tables
from grout._ir.unrolling.loops import INDEX, carry_labels, goes_on, stepped
from grout._ir.unrolling.rules import DimLabels
from grout._ir.unrolling.tables import Table
from grout._loops.control_flow import Argument, Carried, Step
from grout._loops.loop import Body, Loop, Operand, Result
from grout._loops.placement import SCAN_AXIS, pieces_of
from grout._loops.serial_loop import Array, Input, Output, SerialLoop, placed
from grout._loops.task import is_static

# A thread has 255 registers. A larger carry spills, but a far larger one is a model's weights.
MAX_CARRY_SCALARS = 256
# A sum over the batch is stored for each sequence first, if that takes no more than this.
MAX_SHARES_BYTES = 2**29
# An indexed array of more scalars than these is read from memory, and not by a chain of selects.
_MAX_SELECTED_CONSTANT, _MAX_SELECTED_CARRY = 16, 32
_SHORT_AXIS = 16


def serial_loops(step: Step, length: Any, reverse: bool) -> list[SerialLoop]:
    """Returns a loop for each independent batch. Empty results are left out. Raises `Declined`."""
    reasons = []
    for deferred in readings(step, None, _SHORT_AXIS):
        try:
            return _Builder(step, deferred, length).loops(reverse)
        except Declined as declined:
            reasons.append(declined)
    raise reasons[0]


def readings(step: Step, state: Sequence[Value] | None, longest: float) -> Iterator[Deferred]:
    """Yields the ways to divide the step into sequences, the best first.

    The widest of `state` has the batch axes. Any other axis is unrolled, up to the `longest`.
    """
    updates = {x.old: x.new for x in step.carried}
    rows, test = list(step.stacked.values()), [step.test] if step.test else []
    batched = lambda batch: [x for x in updates if any(batch.axes[x])] or rows
    # Storing each sequence's share of a row takes memory, so that is tried last.
    for whole in [test + rows, test][: 1 + bool(rows)]:
        first = deferred = defer_sums(step.program, relations := _relations(step), updates, whole)
        while stray := stray_axes(deferred.batch, state or batched(deferred.batch), longest):
            relations += map(unrolling, stray)
            deferred = defer_sums(step.program, relations, updates, whole)
        yield from [deferred, first][: 1 + (deferred is not first)]


def stray_axes(batch: BatchAxes, state: Sequence[Value], longest: float) -> set[Hashable]:
    """Returns the short batch axes that the widest state lacks. Threads would repeat its work."""
    count = lambda value: math.prod(n if is_static(n) else 2**30 for n in batch.batch_sizes[value])
    own = batch.axes[max(state, key=count)] if state else ()
    pairs = (
        pair for x in batch.axes for pair in zip(batch.axes[x], batch.batch_sizes[x], strict=True)
    )
    return {axis for axis, n in pairs if axis and axis not in own and is_static(n) and n <= longest}


def _relations(step: Step) -> list[Relation]:
    test = [step.test] if step.test else []
    rank = step.test.ndim if step.test else 0
    labels = carry_labels(rank, [x.old.ndim for x in step.carried])
    values = [*test, *(x.old for x in step.carried), *(x.new for x in step.carried)]
    return [("the loop", values, DimLabels([*[range(rank)] * len(test), *labels, *labels]))]


def stacked_array(
    value: Value, batch: BatchAxes, rows: Any = None, shares: Sequence[Hashable] = ()
) -> Array:
    """Returns the value's array, with leading axes for any `rows` and for the `shares`."""
    size = lambda axis: next(
        batch.batch_sizes[x][axes.index(axis)] for x, axes in batch.axes.items() if axis in axes
    )
    leading = [(SCAN_AXIS, rows)] * (rows is not None) + [(axis, size(axis)) for axis in shares]
    return Array((*(n for _, n in leading), *value.shape), leading + pieces_of(value, batch))


def output_of(index: int, value: Value, deferred: Deferred, rows: Any = None) -> Output:
    pending, is_stacked = (
        in_order(deferred.pending.get(value, ()), deferred.batch),
        rows is not None,
    )
    shares = [axis for axis in pending if not isinstance(axis, MeshAxis)]
    array = stacked_array(value, deferred.batch, rows, shares)
    size = math.prod(array.shape) * value.dtype.itemsize
    if shares and (is_stacked or is_static(size)) and tables.exceeds([size], MAX_SHARES_BYTES):
        raise Declined("its sequences are summed at every step")
    summed = tuple(range(is_stacked, is_stacked + len(shares)))
    return Output(index, array, summed, tuple(x.name for x in pending if isinstance(x, MeshAxis)))


class _Builder:
    """Reads the step as a scalar graph, and collects the loop's operands, carry and results."""

    def __init__(self, step: Step, deferred: Deferred, length: Any) -> None:
        self.step, self.length, self.pending = step, length, deferred.pending
        self.deferred, self.batch = deferred, deferred.batch
        self.sizes = {
            axis: size
            for value, axes in self.batch.axes.items()
            for axis, size in zip(axes, self.batch.batch_sizes[value], strict=True)
        }
        self.indexed = {op.inputs[0] for op in deferred.program.ops if op.name in tables.INDEXING}
        self.old = {x.old for x in step.carried}
        in_registers = [self.batch.element(x) for x in self.old if not self._is_table(x)]
        if (scalars := sum(map(math.prod, in_registers))) > MAX_CARRY_SCALARS:
            raise Declined(f"each sequence carries {scalars} scalars, and {MAX_CARRY_SCALARS} fuse")
        self.body = read_body(deferred.program, self.batch, is_table=self._is_table)
        self.values = dict(zip(deferred.program.outputs, self.body.outputs, strict=True))
        self.operands: dict[Operand, Input] = {}
        self.results: list[tuple[Result, Nodes, Output]] = []
        self.carry: list[tuple[Any, Any, Any]] = []
        """Each scalar's variable, first value and update."""

    def _is_table(self, value: Value) -> bool:
        if value in self.old:
            limit = (
                _MAX_SELECTED_CARRY if value in self.indexed else 2 * tables.MAX_UNROLLED_SCALARS
            )
        else:
            limit = _MAX_SELECTED_CONSTANT if value in self.indexed else tables.MAX_UNROLLED_SCALARS
        return tables.exceeds(self.batch.element(value), limit)

    def _read(self, value: Value, variables: Any, source: Any) -> None:
        is_table = isinstance(variables, Table)
        scalars = (variables.source,) if is_table else tuple(variables.flat)
        array = stacked_array(
            value, self.batch, self.length if value in self.step.sequences else None
        )
        self.operands[Operand(scalars, is_table=is_table)] = Input(source, array)

    def _write(self, index: int, value: Value, nodes: Nodes, **kind: Any) -> None:
        output = output_of(index, value, self.deferred, None if kind else self.length)
        if 0 not in value.shape:
            self.results.append((Result(value.dtype, **kind), nodes, output))

    def _carry(self, x: Carried, test: np.ndarray) -> None:
        old, new = self.body.variables[x.old], self.values[x.new]
        if isinstance(old, Table):
            is_in_place = isinstance(new, Table) and dataclasses.replace(new, writes=()) == old
            if not is_in_place or x.old in self.pending or test.size > 1:
                raise Declined(
                    f"each sequence carries {math.prod(old.shape)} scalars that interact"
                )
            self._read(x.old, old, x.start)
            writes = [(old.flat_index(w.at), w.happens, w.value) for w in new.writes]
            self._write(x.result, x.new, sum(writes, ()), table=(old.source,))
            return
        if isinstance(x.start, Argument):
            start = np.array([graph.renamed(node, "initial") for node in old.flat], object)
            self._read(x.old, start, x.start)
        else:
            start = np.full(old.size, constant(x.start, x.old.dtype))
        start = masked(start, in_order(self.pending.get(x.old, ()), self.batch))
        new = stepped(test, old, tables.unrolled(new, "the carry"))
        self.carry += zip(old.flat, start.flat, new.flat, strict=True)
        self._write(x.result, x.new, tuple(old.flat), is_final=True)

    def loops(self, reverse: bool) -> list[SerialLoop]:
        step, body = self.step, self.body
        test = tables.unrolled(self.values[step.test], "the test") if step.test else np.empty(1)
        for value, source in (*step.arguments.items(), *body.captured.items()):
            self._read(value, body.variables[value], source)
        for carried in step.carried:
            self._carry(carried, test)
        for index, row in step.stacked.items():
            self._write(index, row, tuple(tables.unrolled(self.values[row], "a row").flat))
        carry, initial, updates = (tuple(x[k] for x in self.carry) for k in range(3))
        advance = Body(updates, tuple(nodes for _, nodes, _ in self.results))
        condition = (goes_on(test),) if step.test else ()
        self._read_indices_and_sizes((*advance.nodes, *initial, *condition))
        whole = Loop(
            tuple(self.operands),
            tuple(result for result, *_ in self.results),
            carry,
            advance,
            advance,
            reverse,
            initial=initial,
            condition=condition,
        ).without_derivatives()
        outputs = [output for *_, output in self.results]
        return placed(whole, list(self.operands.values()), outputs, self.length)

    def _read_indices_and_sizes(self, roots: Nodes) -> None:
        for node in graph.ordered(roots):
            match node.detail if node.op == "variable" else None:
                case ("index", MeshAxis(name)):
                    given = Input(functools.partial(_index_of_device, name), Array((), []))
                case ("index", axis):
                    array = Array((self.sizes[axis],), [(axis, self.sizes[axis])])
                    given = Input(functools.partial(jax.lax.iota, INDEX, self.sizes[axis]), array)
                case ("size", size):
                    given = Input(functools.partial(jnp.asarray, size, INDEX), Array((), []))
                case _:
                    continue
            self.operands[Operand((node,))] = given


def _index_of_device(mesh_axis: Hashable) -> jax.Array:
    return jax.lax.axis_index(mesh_axis).astype(INDEX)
