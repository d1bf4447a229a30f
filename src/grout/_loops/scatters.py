"""Puts off until after a loop the rows that its steps add into a carried array.

A body that reads `x[t]` has a derivative that carries all of x's cotangent, and adds one row to it
at every step. The steps can stack those rows and their indices instead, for one scatter to add.
"""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from grout._ir.program import Op, Value
from grout._loops.control_flow import Argument, Carried, Step


@dataclasses.dataclass(frozen=True)
class Scatter:
    result: int
    start: Any
    """The carry's first value."""
    op: Op
    stacked: Sequence[int]
    """Where the loop's results have the operation's inputs, but for its first."""

    def applied(self, arguments: Sequence[Any], results: Mapping[int, jax.Array]) -> jax.Array:
        start = arguments[self.start.index] if isinstance(self.start, Argument) else self.start
        target = jnp.broadcast_to(results.get(self.result, start), self.op.outputs[0].shape)
        rows, dims = [results[k] for k in self.stacked], tuple(range(target.ndim))
        if self.op.name == "dynamic_update_slice":
            indices, updates = jnp.stack(rows[1:], -1), rows[0]
            numbers, mode = lax.ScatterDimensionNumbers(dims, (), dims), "clip"
        else:
            indices, updates = rows
            numbers, mode = self.op.params["dimension_numbers"], self.op.params["mode"]
        after_steps = lambda dims: tuple(d + 1 for d in dims)
        numbers = numbers._replace(
            update_window_dims=after_steps(numbers.update_window_dims),
            scatter_indices_batching_dims=after_steps(numbers.scatter_indices_batching_dims),
        )
        return lax.scatter_add(target.astype(updates.dtype), indices, updates, numbers, mode=mode)


def postponed(step: Step) -> tuple[Step, list[Scatter]]:
    """Returns the step without such carries. The rows that it stacks instead have negative keys."""
    program = step.program
    makers = {x: op for op in program.ops for x in op.outputs}
    uses = [*program.outputs, *(x for op in program.ops for x in op.inputs)]

    def is_zero(x: Value) -> bool:
        if x in makers:
            return makers[x].name == "broadcast_in_dim" and is_zero(makers[x].inputs[0])
        held = program.constants.get(x, 1)
        return not isinstance(held, jax.Array) and not np.any(held)

    def terms(x: Value, carried: Carried) -> list[Op | None] | None:
        """Returns what adds up to `x`, with None for the old carry, or None if all is not known."""
        if is_zero(x):
            return []
        if uses.count(x) > 1 or (x not in makers and x is not carried.old):
            return None
        if x is carried.old:
            return [None]
        op = makers[x]
        if op.name in ("add", "add_any"):
            left, right = (terms(part, carried) for part in op.inputs)
            return None if left is None or right is None else left + right
        if op.name == "scatter-add" or (
            op.name == "dynamic_update_slice" and is_zero(op.inputs[0])
        ):
            before = terms(op.inputs[0], carried)
            return None if before is None else [*before, op]
        return None

    kept, stacked, scatters = [], dict(step.stacked), []
    for carried in step.carried:
        found = terms(carried.new, carried) or []
        ops = [op for op in found if op]
        is_sparse = all(
            8 * _size(op.inputs[1 + ("scatter" in op.name)]) <= _size(op.outputs[0]) for op in ops
        )
        if not ops or len(found) != len(ops) + 1 or not is_sparse:
            kept.append(carried)
            continue
        for op in ops:
            places = [-1 - len(stacked) - k for k in range(len(op.inputs) - 1)]
            stacked.update(zip(places, op.inputs[1:], strict=True))
            scatters.append(Scatter(carried.result, carried.start, op, places))
    inputs = [*step.arguments, *(x.old for x in kept)]
    program = program.pruned(inputs, [*(x.new for x in kept), *stacked.values()])
    return dataclasses.replace(step, program=program, carried=kept, stacked=stacked), scatters


def _size(x: Value) -> int:
    return int(np.prod(x.shape))
