"""Chooses a form for every value, so that arithmetic and exchanges together cost the least."""

import dataclasses
import math
from collections.abc import Mapping, Sequence

import numpy as np

from grout._backends.gpu.groups import forms
from grout._backends.gpu.groups.forms import BARRIER, IN_MEMORY, WHOLE, Form, Option
from grout._ir.program import Op, Value
from grout._ir.unrolling import tables
from grout._loops.array_loop import ArrayLoop

_SWEEPS = 3
# A lane can read a constant of this many scalars as numbers in its code.
MAX_LITERAL_SCALARS = 64


@dataclasses.dataclass(frozen=True)
class Division:
    size: int
    """How many threads a group has."""
    options: Sequence[Option]
    """One for each of the program's operations."""
    carried: Sequence[Form]
    cost: float
    """One thread's instructions in a step."""
    constant_scalars: int
    """How many of the fixed inputs' scalars a thread reads."""


def is_table(loop: ArrayLoop, op: Op, k: int) -> bool:
    """Whether the operation's input `k` stays in the card's memory, and is indexed there."""
    return k == 0 and op.name in ("gather", "dynamic_slice") and op.inputs[0] in loop.fixed


def divide(loop: ArrayLoop, size: int) -> Division:
    batch, ops = loop.batch, loop.program.ops
    known, indices = _known_indices(loop)
    options = [
        [Option((WHOLE,) * len(op.inputs), (WHOLE,) * len(op.outputs), 0)]
        if not indices.isdisjoint(op.outputs)
        else forms.options_of(op, batch, size, has_known_indices=_reads_known(op, known))
        for op in ops
    ]
    # A carry is an operation from its first and its new value to its old one, all in one form.
    carries = [Op("carry", [x.start, x.new], [x.old]) for x in loop.carries]
    for x in loop.carries:
        held = lambda form, x=x: math.prod(form.part(batch.element(x.old)))
        options.append([Option((f, f), (f,), held(f)) for f in forms.forms_of(x.old, batch, size)])
    every = [*ops, *carries]
    makers = {x: (i, k) for i, op in enumerate(every) for k, x in enumerate(op.outputs)}
    alone = [np.array([option.cost for option in row], float) for row in options]
    pairs: dict[tuple[int, int], np.ndarray] = {}
    for j, op in enumerate(every):
        for k, value in enumerate(op.inputs):
            wanted = [option.inputs[k] for option in options[j]]
            if value in makers:
                i, output = makers[value]
                made = [option.outputs[output] for option in options[i]]
                costs = np.array([[_exchange(loop, value, a, b) for b in wanted] for a in made])
                if i != j:
                    key = min(i, j), max(i, j)
                    pairs[key] = pairs.get(key, 0) + (costs if i < j else costs.T)
            elif not is_table(loop, op, k) and (op.name, k) != ("carry", 0):
                share = 0.25 if value in loop.fixed else 1  # Most are loaded only once.
                alone[j] += [share * forms.access_cost(value, batch, form) for form in wanted]
    for value, _ in loop.writes:
        if value in makers:
            i, output = makers[value]
            alone[i] += [_exchange(loop, value, x.outputs[output], IN_MEMORY) for x in options[i]]
    choices = _least(alone, pairs)
    chosen = [row[k] for row, k in zip(options, choices, strict=True)]
    cost = sum(row[k] for row, k in zip(alone, choices, strict=True))
    cost += sum(costs[choices[i], choices[j]] for (i, j), costs in pairs.items())
    constants = {
        (value, form): math.prod(form.part(batch.element(value)))
        for op, option in zip(ops, chosen, strict=False)
        for k, (value, form) in enumerate(zip(op.inputs, option.inputs, strict=True))
        if value in loop.fixed and form != IN_MEMORY and not is_table(loop, op, k)
    }
    carried = [option.outputs[0] for option in chosen[len(ops) :]]
    return Division(size, chosen[: len(ops)], carried, cost, sum(constants.values()))


def _exchange(loop: ArrayLoop, value: Value, made: Form, wanted: Form) -> float:
    if made == wanted:
        return 0
    return BARRIER + sum(forms.access_cost(value, loop.batch, form) for form in (made, wanted))


def _indices(op: Op) -> Sequence[Value]:
    first = 2 if op.name == "dynamic_update_slice" else 1
    return op.inputs[first : 2 if "scatter" in op.name else None]


def _reads_known(op: Op, known: set[Value]) -> bool:
    is_windowed = op.name == "gather" or "scatter" in op.name
    return is_windowed and known.issuperset(_indices(op))


def _known_indices(loop: ArrayLoop) -> tuple[set[Value], set[Value]]:
    """Returns the values that follow from literals, and those of them that lead to an index.

    Every lane computes all of such an index, so that it folds into a constant.
    """
    constants = loop.program.constants.items()
    known = {x for x, held in constants if is_literal(loop, x, held)}
    for op in loop.program.ops:
        known.update(op.outputs if known.issuperset(op.inputs) else ())
    indices: set[Value] = set()
    for op in reversed(loop.program.ops):
        if op.name in tables.INDEXING and known.issuperset(_indices(op)):
            indices.update(_indices(op))
        if not indices.isdisjoint(op.outputs):
            indices.update(op.inputs)
    return known, indices


def is_literal(loop: ArrayLoop, value: Value, held: object) -> bool:
    is_small = math.prod(value.shape) <= MAX_LITERAL_SCALARS and not any(loop.batch.axes[value])
    return value not in loop.fixed or (isinstance(held, np.ndarray) and is_small)


def _least(alone: Sequence[np.ndarray], pairs: Mapping[tuple[int, int], np.ndarray]) -> list[int]:
    """Returns a choice for each variable, with a small sum of costs for each and for pairs.

    It is Kolmogorov's sequential tree-reweighted message passing, which is exact on a chain.
    """
    neighbours: list[dict[int, np.ndarray]] = [{} for _ in alone]
    for (i, j), costs in pairs.items():
        neighbours[i][j], neighbours[j][i] = costs, costs.T
    heard = [{j: np.zeros(len(alone[i])) for j in row} for i, row in enumerate(neighbours)]
    for direction in (1, -1) * _SWEEPS:
        for i in range(len(alone))[::direction]:
            ahead = [j for j in neighbours[i] if (j - i) * direction > 0]
            chains = max(len(ahead), len(neighbours[i]) - len(ahead), 1)
            belief = sum(heard[i].values(), alone[i]) / chains
            for j in ahead:
                message = ((belief - heard[i][j])[:, None] + neighbours[i][j]).min(0)
                heard[j][i] = message - message.min()
    choices: list[int] = []
    for i, row in enumerate(neighbours):
        given = (costs[:, choices[j]] if j < i else heard[i][j] for j, costs in row.items())
        choices.append(int(sum(given, alone[i]).argmin()))
    return choices
