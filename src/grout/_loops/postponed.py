"""Puts off until after a loop the large terms that its steps add to a carry that nothing reads.

The derivative of `h @ w` carries all of w's cotangent, and adds an outer product to it at every
step. That of `x[t]` carries all of x's, and adds one row. The steps can stack the factors, or the
rows and their indices, for one product or one scatter to add.
"""

import collections
import dataclasses
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from grout._ir.node import is_float
from grout._ir.program import Op, Value
from grout._loops.control_flow import Argument, Carried, Step

# A smaller product is summed in registers.
_MIN_PRODUCT_SIDE = 32
# The factors may take this much more memory than the rows that the loop reads.
_MAX_STACKED_BYTES = 2**28
_MIN_ROWS = 8
# A larger product takes long enough to repay XLA's tuning of it.
_MAX_OWN_PRODUCT = 2**16

Multiply = Callable[[jax.Array, jax.Array, Any], jax.Array]
"""Given two float32 matrices and a precision, it returns `lhs.T @ rhs`."""


@dataclasses.dataclass(frozen=True)
class Term:
    op: Op
    permutation: Sequence[int] | None = None

    @property
    def inputs(self) -> Sequence[Value]:
        return self.op.inputs[self.op.name != "dot_general" :]

    def added_to(
        self, total: jax.Array, stacks: Sequence[jax.Array], multiply: Multiply
    ) -> jax.Array:
        params, after_steps = self.op.params, lambda dims: tuple(d + 1 for d in dims)
        if self.op.name == "dot_general":
            summed, batch = params["dimension_numbers"]
            numbers: Any = [(0, *after_steps(x)) for x in summed], list(map(after_steps, batch))
            is_plain = not batch[0] and all(x.dtype == np.float32 for x in self.op.values)
            if is_plain and total.size <= _MAX_OWN_PRODUCT:
                lhs, rhs = map(_as_matrix, stacks, numbers[0])
                product = multiply(lhs, rhs, params["precision"]).reshape(self.op.outputs[0].shape)
            else:
                product = lax.dot_general(*stacks, numbers, params["precision"], self.op.dtype)
            return total + product.transpose(self.permutation or range(total.ndim))
        if self.op.name == "dynamic_update_slice":
            indices, updates, dims = jnp.stack(stacks[1:], -1), stacks[0], tuple(range(total.ndim))
            numbers, mode = lax.ScatterDimensionNumbers(dims, (), dims), "clip"
        else:
            (indices, updates), numbers, mode = stacks, params["dimension_numbers"], params["mode"]
        numbers = numbers._replace(
            update_window_dims=after_steps(numbers.update_window_dims),
            scatter_indices_batching_dims=after_steps(numbers.scatter_indices_batching_dims),
        )
        return lax.scatter_add(total, indices, updates, numbers, mode=mode)


@dataclasses.dataclass(frozen=True)
class Sum:
    """A carry that the loop no longer has."""

    carried: Carried
    terms: Sequence[Term]
    stacks: Mapping[Value, Argument | int]
    """Where the rows of each term's inputs are: in an argument, or in one of the loop's results."""

    def total(
        self, arguments: Sequence[Any], results: Mapping[int, jax.Array], multiply: Multiply
    ) -> jax.Array:
        start, like = self.carried.start, self.carried.old
        start = arguments[start.index] if isinstance(start, Argument) else start
        total = jnp.full(like.shape, start, like.dtype)
        find = lambda at: arguments[at.index] if isinstance(at, Argument) else results[at]
        for term in self.terms:
            total = term.added_to(total, [find(self.stacks[x]) for x in term.inputs], multiply)
        return total


def postpone(step: Step, length: int) -> tuple[Step, list[Sum]]:
    """Returns the step without such carries. The rows that it stacks instead have negative keys."""
    finder, kept, stacked, sums = _Finder(step), [], dict(step.stacked), []
    stacks: dict[Value, Argument | int] = {x: step.arguments[x] for x in step.sequences}
    stacks |= {x: k for k, x in stacked.items()}
    room = _MAX_STACKED_BYTES / length + 2 * sum(map(_bytes, step.sequences))
    for carried in step.carried:
        found = finder.terms(carried.new, carried.old) or []
        terms = [term for term in found if term]
        new = dict.fromkeys(x for term in terms for x in term.inputs if x not in stacks)
        if not terms or len(found) != len(terms) + 1 or sum(map(_bytes, new)) > room:
            kept.append(carried)
            continue
        for x in new:
            stacks[x] = key = -1 - len(stacked)
            stacked[key] = x
        sums.append(Sum(carried, terms, stacks))
    inputs = [*step.arguments, *(x.old for x in kept)]
    program = step.program.pruned(inputs, [*(x.new for x in kept), *stacked.values()])
    return dataclasses.replace(step, program=program, carried=kept, stacked=stacked), sums


class _Finder:
    def __init__(self, step: Step) -> None:
        self.constants, ops = step.program.constants, step.program.ops
        self.makers = {x: op for op in ops for x in op.outputs}
        self.uses = collections.Counter(step.program.outputs)
        self.uses.update(x for op in ops for x in op.inputs)

    def is_zero(self, x: Value) -> bool:
        if op := self.makers.get(x):
            return op.name == "broadcast_in_dim" and self.is_zero(op.inputs[0])
        held = self.constants.get(x, 1)
        return not isinstance(held, jax.Array) and not np.any(held)

    def terms(self, x: Value, old: Value) -> list[Term | None] | None:
        """Returns what adds up to `x`, with None for `old`, or None if not all can be put off."""
        if self.is_zero(x):
            return []
        if self.uses[x] > 1 or x not in self.makers:
            return [None] if x is old and self.uses[x] == 1 else None
        op = self.makers[x]
        if op.name in ("add", "add_any") and all(part.shape == x.shape for part in op.inputs):
            left, right = (self.terms(part, old) for part in op.inputs)
            return None if left is None or right is None else left + right
        if op.name == "transpose" and _is_large_product(inner := self.makers.get(op.inputs[0])):
            return [Term(inner, op.params["permutation"])]  # type: ignore[arg-type]
        if _is_large_product(op):
            return [Term(op)]
        is_row = op.name == "dynamic_update_slice" and self.is_zero(op.inputs[0])
        if not is_row and op.name != "scatter-add":
            return None
        before = self.terms(op.inputs[0], old)
        is_sparse = _MIN_ROWS * _bytes(op.inputs[1 if is_row else 2]) <= _bytes(x)
        return [*before, Term(op)] if is_sparse and before is not None else None


def _is_large_product(op: Op | None) -> bool:
    if op is None or op.name != "dot_general" or not is_float(op.dtype):
        return False
    sides = zip(op.inputs, *op.params["dimension_numbers"], strict=True)
    free = ([n for d, n in enumerate(x.shape) if d not in (*s, *b)] for x, s, b in sides)
    return min(map(math.prod, free)) >= _MIN_PRODUCT_SIDE


def _as_matrix(x: jax.Array, summed: Sequence[int]) -> jax.Array:
    rows = math.prod(x.shape[d] for d in summed)
    return jnp.moveaxis(x, summed, range(len(summed))).reshape(rows, -1)


def _bytes(x: Value) -> int:
    return math.prod(x.shape) * x.dtype.itemsize
