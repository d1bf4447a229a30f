"""The reader: turns an array program into a scalar graph, by taking out its batch axes."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from grout._ir import graph, linear
from grout._ir.batch_axes import BatchAxes, find_batch_axes
from grout._ir.declined import Declined, TooWide
from grout._ir.flatten import flatten
from grout._ir.graph import Nodes
from grout._ir.linear import Linear
from grout._ir.node import apply, constant, is_inexact, variable, where
from grout._ir.program import Op, Program, Value
from grout._ir.unrolling import tables
from grout._ir.unrolling.loops import index_along
from grout._ir.unrolling.rules import UNROLLINGS, DimLabels, Site, each, tabulate, unrolls
from grout._ir.unrolling.tables import Table
from grout._jax import jaxprs

# The most scalars that one value may unroll into: enough for the terms of a 12 by 12 product.
MAX_VALUE_SCALARS = 2048
# The reader gives up once all values together have this many, which no back end would take.
MAX_PROGRAM_SCALARS = 200_000

Relation = tuple[str, Sequence[Value], DimLabels]


@dataclasses.dataclass(frozen=True)
class ScalarBody:
    """Each value is an array of nodes, or a table. Its shape lacks the value's batch axes."""

    batch: BatchAxes
    variables: Mapping[Value, Any]
    """For the inputs, and then for the captured constants. They are numbered in that order."""
    captured: Mapping[Value, Any]
    """The constants that must be read when the body runs. The others are part of the graph."""
    outputs: Sequence[Any]


def read_body(
    program: Program,
    batch: BatchAxes,
    max_scalars: float = math.inf,
    is_table: Callable[[Value], bool] | None = None,
) -> ScalarBody:
    """Returns the program as a scalar graph, or raises `Declined`.

    `max_scalars` bounds the outputs together, and the captured constants together. The inputs and
    constants that `is_table` picks stay in memory. Without it, no value is a table.
    """
    in_memory = is_table or (lambda _: False)
    arrays: dict[Value, Any] = _known_constants(program, batch, in_memory)
    captured = {value: held for value, held in program.constants.items() if value not in arrays}
    for values, noun in ((program.outputs, "an element"), (captured, "what is closed over")):
        if max_scalars < math.inf and (scalars := _scalars(batch, values)) > max_scalars:
            raise TooWide(f"{noun} has {scalars} scalars, and {max_scalars} fit a thread")
    variables: dict[Value, Any] = {}
    names = itertools.count()
    for value in (*program.inputs, *captured):
        fresh = lambda _=None, dtype=value.dtype: variable(next(names), dtype)
        if in_memory(value):
            variables[value] = Table(batch.element(value), fresh())
        else:
            _scalars(batch, [value])
            variables[value] = tabulate(batch.element(value), fresh)
    outputs = _unroll(program, batch, arrays | variables, has_tables=is_table is not None)
    return ScalarBody(batch, variables, captured, outputs)


def batch_axes_of(program: Program, given: Iterable[Relation] = ()) -> BatchAxes:
    """`given` says which dimensions of the inputs and the outputs share an index."""
    for op in program.ops:
        if op.name in jaxprs.SCANS:
            raise Declined("a loop inside it is an `associative_scan`")
        if op.name not in UNROLLINGS:
            raise Declined(f"the function uses `{op.name}`, which grout cannot unroll")
    every = [*program.inputs, *program.constants]
    for value in [*every, *(v for op in program.ops for v in op.outputs)]:
        if not isinstance(value.dtype, np.dtype):
            raise Declined(f"the function handles values of type {value.dtype}")
    alone = DimLabels([[(i, d) for d in range(v.ndim)] for i, v in enumerate(every)])
    relations = [(op.name, op.values, UNROLLINGS[op.name].labels(op)) for op in program.ops]
    return find_batch_axes([("", every, alone), *relations, *given])


def _scalars(batch: BatchAxes, values: Iterable[Value]) -> int:
    count = sum(math.prod(batch.element(value)) for value in values)
    if not hasattr(count, "__index__"):
        raise Declined(f"the function works across an axis of symbolic size ({count} scalars)")
    return count


def _known_constants(
    program: Program, batch: BatchAxes, is_table: Callable[[Value], bool]
) -> dict[Value, np.ndarray]:
    known = {}
    for value, held in program.constants.items():
        is_small = not any(batch.axes[value]) and math.prod(value.shape) <= MAX_VALUE_SCALARS
        if is_small and not isinstance(held, jax.Array) and not is_table(value):
            scalars = [constant(x, value.dtype) for x in np.asarray(held).flat]
            known[value] = np.array(scalars, object).reshape(value.shape)
    return known


def _unroll(
    program: Program, batch: BatchAxes, arrays: dict[Value, Any], *, has_tables: bool
) -> list[Any]:
    total = 0
    for op in program.ops:
        args = [masked(arrays[value], op.masks.get(k, ())) for k, value in enumerate(op.inputs)]
        site = Site(op, args, batch.batch_sizes, batch.axes)
        if has_tables and (table := tables.as_table(site)) is not None:
            arrays[op.outputs[0]] = table
            continue
        indexed = int(op.name in tables.INDEXING)
        site.args = [*args[:indexed], *(tables.unrolled(x, op.name) for x in args[indexed:])]
        if not (indexed and isinstance(args[0], Table) and site.shape == args[0].shape):
            total += (size := max(_scalars(batch, [value]) for value in op.outputs))
            if size > MAX_VALUE_SCALARS or total > MAX_PROGRAM_SCALARS:
                raise TooWide(f"the function's `{op.name}` would unroll into {size} more scalars")
        results = UNROLLINGS[op.name].values(site)
        for value, x in zip(
            op.outputs, results if type(results) is list else [results], strict=True
        ):
            is_table = isinstance(x, Table)
            arrays[value] = (
                x if is_table else np.broadcast_to(np.asarray(x, object), batch.element(value))
            )
    return [arrays[value] for value in program.outputs]


def masked(array: Any, axes: Iterable[Hashable]) -> Any:
    """Returns the array in the first sequence along these batch axes, and zeros in the others."""
    for axis in axes:
        is_first = index_along(axis).equals(0)
        keep = lambda x, is_first=is_first: x if x.value == 0 else where(is_first, x, x.like(0))
        array = each(keep, tables.unrolled(array, "a sum over the batch"))
    return array


def trace_scalars(function: Callable[..., Any], dtypes: Sequence[Any]) -> Nodes:
    """Returns the results of a JAX function of scalars, in the variables 0, 1, 2 and so on."""
    closed = jax.make_jaxpr(function)(*(jax.ShapeDtypeStruct((), t) for t in dtypes))
    program = flatten(closed)
    return _results_of_rule(read_body(program, batch_axes_of(program)))


def _results_of_rule(body: ScalarBody) -> Nodes:
    if body.captured:
        raise Declined("a derivative rule in the combine closes over an array")
    return tuple(node for array in body.outputs for node in array.flat)


def _custom_labels(op: Op) -> DimLabels:
    count = len(op.outputs)
    rows = [[(i, d) for d in range(value.ndim)] for i, value in enumerate(op.inputs)]
    return DimLabels([*rows, *rows[:count]])


@unrolls("custom", labels=_custom_labels)
def _attach_derivative(site: Site) -> list[np.ndarray]:
    count, rule = len(site.op.outputs), _EquationRule(site)
    inputs = [node for array in site.args[count:] for node in array.flat]
    results: list[np.ndarray] = []
    start = 0
    for array in site.args[:count]:
        if is_inexact(site.op.outputs[len(results)].dtype):
            numbered = enumerate(array.flat, start)
            nodes = [apply("custom", node, *inputs, detail=(rule, i)) for i, node in numbered]
            array, start = np.array(nodes, object).reshape(array.shape), start + array.size
        results.append(array)
    return results


@dataclasses.dataclass(eq=False)
class _EquationRule:
    """JAX's derivative of one equation on arrays, unrolled when it is first asked for."""

    site: Site

    def __post_init__(self) -> None:
        self.inputs = self.site.op.inputs[len(self.site.op.outputs) :]
        self.name = jaxprs.name_of_jax_function(self.site["eqn"])
        self.template = functools.cache(self._template)

    def tangents(self, inputs: Nodes, moved: Sequence[Linear]) -> Sequence[Linear]:
        ends = np.cumsum([0, *(math.prod(self.site.shape_of(value)) for value in self.inputs)])
        spans = list(map(range, ends[:-1], ends[1:]))
        mask = tuple(any(moved[i] for i in span) for span in spans)
        slots = [i for span, is_moved in zip(spans, mask, strict=True) if is_moved for i in span]
        # The template's names are all replaced at once, since `inputs` may hold the same names.
        stand_ins = [variable((self, i), inputs[i].dtype) for i in slots]
        named = enumerate([*inputs, *stand_ins])
        results = graph.substitute(self.template(mask), {variable(i, x.dtype): x for i, x in named})
        return linear.at(results, {s: moved[i] for s, i in zip(stand_ins, slots, strict=True)})

    def _template(self, mask: tuple[bool, ...]) -> Nodes:
        closed = jaxprs.tangents_of_equation(self.site["eqn"], self.site["debug_info"], mask)
        program = flatten(closed)
        if any(op.name == "custom" and _solves(op) for op in program.ops):
            # Its factors are hidden from differentiation, so once transposed it would lose terms.
            raise Declined("the function's derivative solves a linear system")
        moved = [value for value, is_moved in zip(self.inputs, mask, strict=True) if is_moved]
        outputs = [value for value in self.site.op.outputs if is_inexact(value.dtype)]
        outer, inner = [*self.inputs, *moved, *outputs], [*program.inputs, *program.outputs]
        axes, batch_sizes = (
            [table[v] for v in outer] for table in (self.site.axes, self.site.batch_sizes)
        )
        cuts = {
            a: [g] for row in zip(axes, batch_sizes, strict=True) for a, g in zip(*row, strict=True)
        }
        batch = batch_axes_of(program, [("the combine", inner, DimLabels(axes, cuts))])
        found = {a for value in inner for a in batch.axes[value]} - {None}
        if [batch.batch_sizes[v] for v in inner] != batch_sizes or len(found) != len(
            cuts.keys() - {None}
        ):
            raise Declined("a derivative rule in the combine works across a batch axis")
        return _results_of_rule(read_body(program, batch))


def _solves(op: Op) -> bool:
    return op.params["eqn"].primitive.name == "custom_linear_solve"
