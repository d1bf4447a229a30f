"""Scans a sequence in blocks: summarise each, scan the summaries, and resume each block.

The blocks may be a new axis of the arrays, or the shards on several devices.
"""

import dataclasses
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import jax

from grout._ir import graph
from grout._ir.graph import Nodes
from grout._ir.node import BOOL, variable, where
from grout._loops.loop import Body, Operand, kept
from grout._loops.parallel_form import FIRST, LAST, ParallelForm
from grout._loops.task import Arrays, Runner, Task, is_static, padded, shifted

Grouping = Callable[[Nodes], Sequence[Operand]]


def one_array_each(scalars: Nodes) -> list[Operand]:
    """XLA fuses this grouping best."""
    return [Operand((scalar,)) for scalar in scalars]


def one_array_per_dtype(scalars: Nodes) -> list[Operand]:
    """A kernel, or a collective, moves this grouping best."""
    runs = (tuple(run) for _, run in itertools.groupby(scalars, lambda scalar: scalar.dtype))
    return [Operand(run, (len(run),)) for run in runs]


def fresh(task: Task, tag: str, like: Nodes) -> Nodes:
    """Returns variables that none of the task's operands has."""
    taken = {scalar.detail for x in task.form.operands for scalar in x.scalars}
    n = next(n for n in itertools.count() if (tag, n, 0) not in taken)
    return tuple(variable((tag, n, j), node.dtype) for j, node in enumerate(like))


def _writing(
    form: ParallelForm, carry: Nodes, written: Sequence[Operand], **changes: Any
) -> ParallelForm:
    """Returns a form with this new carry, which it also writes as its results."""
    rest = iter(carry)
    results = tuple(tuple(next(rest) for _ in x.scalars) for x in written)
    kinds = tuple(x.as_result() for x in written)
    return dataclasses.replace(form, step=Body(carry, results), results=kinds, **changes)


def _merged_in(form: ParallelForm, lift: Nodes) -> Nodes:
    merged = graph.substitute(form.merge, dict(zip(form.right, lift, strict=True)))
    return tuple(where(FIRST, alone, both) for alone, both in zip(lift, merged, strict=True))


@dataclasses.dataclass(frozen=True)
class Block:
    """A task that is one stretch of a longer sequence.

    In its form, FIRST and LAST are the stretch's ends, which `step` no longer treats as special.
    """

    task: Task
    grouping: Grouping

    @staticmethod
    def of(task: Task, grouping: Grouping, is_first: jax.Array, is_last: Any = None) -> "Block":
        for flag, array in ((FIRST, is_first), (LAST, is_last)):
            if flag in graph.variables(task.form.nodes):
                (gate,) = fresh(task, "gate", (flag,))
                task = task.with_operands(
                    {Operand((gate,)): array}, task.form.substituted({flag: flag & gate})
                )
        return Block(task, grouping)

    def summary(self) -> Task:
        """Returns the task that computes the block's summary."""
        form = self.task.form
        carry = _merged_in(form, form.lift)
        summing = _writing(form, carry, self.grouping(form.left), last_only=True)
        return dataclasses.replace(self.task, form=summing)

    def carries(self, summaries: Arrays, axis: int, *, entering: bool = False) -> Task:
        """Returns the task that scans summaries along `axis`, into the carry after each block.

        With `entering` it gives the carry before each, which for the first block is meaningless.
        """
        form, read = self.task.form, graph.variables(self.task.form.merge)
        lift = fresh(self.task, "summary", form.lift)
        is_read = [not read.isdisjoint(x.scalars) for x in form.operands]
        scanning = _writing(
            form,
            _merged_in(form, lift)[: len(form.carry)],
            self.grouping(form.carry),
            operands=(*kept(form.operands, is_read), *self.grouping(lift)),
            lift=lift,
            last_only=False,
        )
        if entering:
            before = _writing(scanning, form.carry, self.grouping(form.carry)).step.results
            scanning = dataclasses.replace(scanning, step=Body(scanning.step.carry, before))
        frame = summaries[0].shape[: len(self.task.frame)]
        return Task(scanning, [*kept(self.task.arrays, is_read), *summaries], frame, axis)

    def resumed(self, incoming: Arrays) -> Task:
        """Returns the task that computes the block's results from the carry that enters it."""
        form = self.task.form
        given = fresh(self.task, "incoming", form.carry)
        entering = {c: where(FIRST, x, c) for c, x in zip(form.carry, given, strict=True)}
        step = form.step.rewritten(lambda nodes: graph.substitute(nodes, entering))
        first = graph.substitute(form.step.carry, dict(zip(form.carry, given, strict=True)))
        lift = tuple(where(FIRST, a, b) for a, b in zip(first, form.lift, strict=False))
        resuming = dataclasses.replace(form, step=step, lift=lift + form.lift[len(lift) :])
        return self.task.with_operands(
            dict(zip(self.grouping(given), incoming, strict=True)), resuming
        )


def in_levels(
    task: Task,
    sizes: Sequence[int],
    reach: int,
    grouping: Grouping,
    run: Runner,
    run_rest: Runner,
    *,
    in_kernels: bool = False,
) -> Arrays:
    """Scans in blocks, and scans their summaries in the same way until one block is left.

    Level k has blocks of `sizes[k]`, or of the last size. A symbolic length gets the levels that
    shorten it by `reach`, and `run_rest` scans what remains. With `in_kernels`, even the last
    level of summaries has the shape of the others, and no copy shifts a level's carries.
    """
    length = task.length

    def level(task: Task, depth: int, shortened: int) -> Arrays:
        size = sizes[min(depth, len(sizes) - 1)]
        if is_static(length) and task.length <= size and not (depth and in_kernels):
            return run(task)
        if not is_static(length) and shortened >= reach:
            return run_rest(task)
        # This divides the whole length, since JAX is slow to reason about nested divisions.
        span = shortened * size
        deeper = lambda rest: level(rest, depth + 1, span)
        return in_blocks(task, (length + span - 1) // span, size, grouping, run, deeper, in_kernels)

    return level(task, 0, 1)


def in_blocks(
    task: Task,
    count: Any,
    size: int,
    grouping: Grouping,
    run_blocks: Runner,
    run_rest: Runner,
    in_kernels: bool = False,
) -> list[jax.Array]:
    """Runs the task as `count` blocks of `size` positions, which together cover it."""
    axis, reverse = task.axis, task.form.reverse
    if task.form.last_only:  # The last block's summary would take in its padding.
        whole = dataclasses.replace(task, form=dataclasses.replace(task.form, last_only=False))
        cut = (0, 1 - task.length) if reverse else (1 - task.length, 0)
        results = in_blocks(whole, count, size, grouping, run_blocks, run_rest, in_kernels)
        return [padded(x, axis, *cut) for x in results]
    task = task.unshifted()
    if LAST in graph.variables(task.form.nodes):  # The last block may end in padding.
        (at_end,) = fresh(task, "end", (variable("", BOOL),))
        flags = task.positions() == (0 if reverse else task.length - 1)
        task = task.with_operands(
            {Operand((at_end,)): flags}, task.form.substituted({LAST: at_end})
        )
    spare = count * size - task.length
    before, after = (spare, 0) if reverse else (0, spare)

    def split(x: jax.Array) -> jax.Array:
        if x.shape[axis] == 1:
            return jax.lax.expand_dims(x, [axis])
        return padded(x, axis, before, after).reshape(
            *x.shape[:axis], count, size, *x.shape[axis + 1 :]
        )

    def join(x: jax.Array) -> jax.Array:
        whole = x.reshape(*x.shape[:axis], count * size, *x.shape[axis + 2 :])
        return padded(whole, axis, -before, -after)

    blocks = Task(task.form, list(map(split, task.arrays)), task.frame_with(count, size), axis + 1)
    numbers = dataclasses.replace(blocks, axis=axis).positions()
    block = Block.of(blocks, grouping, numbers == (count - 1 if reverse else 0))
    incoming: Arrays = []
    if count == 1:  # The only block ignores what enters it.
        incoming = [
            jax.numpy.zeros((*blocks.frame_with(1), *x.element), x.dtype)
            for x in grouping(task.form.carry)
        ]
    elif task.form.carry:
        # The barriers stop XLA from recomputing each level inside the next.
        summaries = jax.lax.optimization_barrier(run_blocks(block.summary()))
        carries = run_rest(block.carries(summaries, axis, entering=in_kernels))
        incoming = jax.lax.optimization_barrier(carries)
        if not in_kernels:
            incoming = [shifted(x, axis, 1 if reverse else -1) for x in incoming]
    return [join(x) for x in run_blocks(block.resumed(incoming))]
