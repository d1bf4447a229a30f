"""Scans a costly combine in two passes over memory, with one thread to a block of positions.

That is two merges an element, where a single pass does several. Each level of summaries is stored
as the user's elements are, so that two kernels serve all levels.
"""

import functools
import math

from grout._backends.gpu.card import float64_in_bytes
from grout._ir import graph
from grout._ir.graph import Nodes
from grout._loops.blocks import in_levels, one_array_per_dtype
from grout._loops.loop import Operand
from grout._loops.parallel_form import ParallelForm
from grout._loops.task import Arrays, Runner, Task
from grout._machine.device import Gpu

# Past this many operations in a merge, arithmetic costs more than memory.
MAX_ONE_PASS_OPERATIONS = 300
# A tile holds fewer wide elements, so a single pass merges each more often.
MAX_ONE_PASS_OPERATIONS_TIMES_BYTES = 16_000
# Where float64 is slow, a merge may take as long as this many reads of its element.
MAX_ONE_PASS_FLOAT64_READS = 2
BLOCK = 16
SYMBOLIC_REACH = BLOCK**5


def needs_two_passes(form: ParallelForm, gpu: Gpu) -> bool:
    operations = graph.size(form.merge)
    size = sum(len(x.scalars) * x.dtype.itemsize for x in form.operands)
    return (
        operations > MAX_ONE_PASS_OPERATIONS
        or operations * size > MAX_ONE_PASS_OPERATIONS_TIMES_BYTES
        or float64_in_bytes(form.merge, gpu) > MAX_ONE_PASS_FLOAT64_READS * size
    )


def in_two_passes(task: Task, run: Runner) -> Arrays:
    grouping = functools.partial(_like_operands, task.form)
    return in_levels(task, [BLOCK], SYMBOLIC_REACH, grouping, run, run, in_kernels=True)


def _like_operands(form: ParallelForm, scalars: Nodes) -> list[Operand]:
    """Groups scalars that stand for the start of a summary."""
    elements = {x.scalars: x.element for x in form.operands}
    groups, start = [], 0
    while start < len(scalars):
        rest = form.lift[start : len(scalars)]
        element = next((e for held, e in elements.items() if rest[: len(held)] == held), None)
        if element is None:
            break
        groups.append(Operand(scalars[start : start + math.prod(element)], element))
        start += math.prod(element)
    return groups + one_array_per_dtype(scalars[start:])
