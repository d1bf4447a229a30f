"""Turns a `scan` equation into a loop whose body stays an array program."""

import dataclasses
import math
from collections.abc import Hashable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from grout._ir import keys
from grout._ir.batch_sums import Deferred, MeshAxis, in_order
from grout._ir.declined import Declined
from grout._ir.program import Op, Value
from grout._loops import array_loop
from grout._loops.array_loop import STEP, Access, ArrayLoop, Carry, Layout
from grout._loops.control_flow import Argument, Step
from grout._loops.from_control_flow import output_of, readings, stacked_array
from grout._loops.postponed import Multiply, Sum, postpone
from grout._loops.serial_loop import Array, Input, Output
from grout._loops.task import is_static


@dataclasses.dataclass(frozen=True)
class ArraySteps:
    """A loop, and how its arrays correspond to the equation's operands and results."""

    loop: ArrayLoop
    inputs: Sequence[Input]
    outputs: Sequence[Output]
    sums: Sequence[Sum]

    def operands(self, arguments: Sequence[Any]) -> list[jax.Array]:
        return [keys.packed(x.fetch(arguments)) for x in self.inputs]

    def results(
        self, arguments: Sequence[Any], arrays: Sequence[jax.Array], multiply: Multiply
    ) -> dict[int, Any]:
        found = {out.index: out.whole(x) for out, x in zip(self.outputs, arrays, strict=True)}
        return found | {x.carried.result: x.total(arguments, found, multiply) for x in self.sums}


def array_steps(step: Step, length: Any, reverse: bool) -> ArraySteps:
    """Raises `Declined`."""
    values = [*step.program.inputs, *(x for op in step.program.ops for x in op.outputs)]
    if not all(is_static(n) for x in values for n in (length, *x.shape)):
        raise Declined("its sizes or its number of steps are not constant")
    if length >= array_loop.MAX_ROWS:
        raise Declined(f"it has {length} steps")
    step, sums = postpone(step, length)
    # An axis that only a sum or a row has would make groups repeat the recurrence.
    deferred = next(readings(step, _recurrent(step), math.inf))
    if any(isinstance(axis, MeshAxis) for axes in deferred.pending.values() for axis in axes):
        raise Declined("its devices add up their shares")
    return _steps(step, deferred, length, reverse, sums)


def _recurrent(step: Step) -> list[Value]:
    """Returns the carries that are more than sums, if there are any."""
    read: set[Value] = set()
    for op in reversed(step.program.ops):
        if op.name not in ("add", "add_any") or op.outputs[0] in read:
            read.update(op.inputs)
    carries = [x.old for x in step.carried]
    return [x for x in carries if x in read] or carries or list(step.stacked.values())


def _steps(
    step: Step, deferred: Deferred, length: int, reverse: bool, sums: Sequence[Sum]
) -> ArraySteps:
    program, batch = deferred.program, deferred.batch
    inputs: list[Input] = []
    outputs: list[Output] = []
    layouts: list[Layout] = []
    row = STEP.like(length - 1) - STEP if reverse else STEP

    def access(array: Array, value: Value, *, is_stacked: bool) -> Access:
        layouts.append(Layout.of(array.shape, array.pieces, value.dtype))
        return Access((len(layouts) - 1,), row if is_stacked else array_loop.ZERO)

    def read(value: Value, source: Any) -> Access:
        is_stacked = value in step.sequences
        inputs.append(Input(source, stacked_array(value, batch, length if is_stacked else None)))
        return access(inputs[-1].array, value, is_stacked=is_stacked)

    def write(index: int, value: Value, rows: int | None) -> Access:
        outputs.append(output_of(index, value, deferred, rows))
        return access(outputs[-1].array, value, is_stacked=rows is not None)

    sources = step.arguments | array_loop.captured_constants(program)
    accesses = {x: read(x, source) for x, source in sources.items()}
    carries, ops = [], list(program.ops)
    for x in step.carried:
        given, start = Value(x.old.shape, x.old.dtype), Value(x.old.shape, x.old.dtype)
        for twin in (given, start):
            batch.axes[twin], batch.batch_sizes[twin] = batch.axes[x.old], batch.batch_sizes[x.old]
        filled = lambda x=x: jnp.full(x.old.shape, x.start, x.old.dtype)
        accesses[given] = read(given, x.start if isinstance(x.start, Argument) else filled)
        shares: Sequence[Hashable] = in_order(deferred.pending.get(x.old, ()), batch)
        ops.append(Op("copy", [given], [start], masks={0: shares}))
        carries.append(Carry(start, x.old, x.new))
    writes = [(x, write(k, x, length)) for k, x in step.stacked.items() if 0 not in x.shape]
    last = [(x.old, write(x.result, x.new, None)) for x in step.carried if 0 not in x.old.shape]
    if not writes and not last:
        raise Declined("all its results are empty")
    loop = ArrayLoop(
        dataclasses.replace(program, ops=ops),
        batch,
        layouts,
        carries,
        streams={x: accesses.pop(x) for x in step.sequences},
        fixed=accesses,
        scalars={},
        writes=writes,
        last_writes=last,
        steps=length,
    )
    return ArraySteps(loop, inputs, outputs, sums)
