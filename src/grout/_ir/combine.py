"""Traces a scan's combine on single elements, and reads it as a scalar graph."""

import dataclasses
import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
import numpy as np

from grout._ir import graph
from grout._ir.declined import Declined, TooWide
from grout._ir.flatten import flatten
from grout._ir.graph import Nodes
from grout._ir.program import Op, Program, Value
from grout._ir.reader import ScalarBody, batch_axes_of, read_body
from grout._ir.unrolling.rules import UNROLLINGS, DimLabels
from grout._jax import jaxprs, sharding

Leaves = Sequence[jax.Array]
_PROBE_LENGTHS = (5, 7)
# A GPU thread keeps three elements in its 255 registers.
MAX_ELEMENT_SCALARS = 80
MAX_OPERATIONS = 6000


@dataclasses.dataclass(frozen=True)
class TracedCombine:
    closed: Any
    """A jaxpr from two slices of length 1 to a third. JAX's own scan always makes such a call."""
    axis: int

    @property
    def consts(self) -> list[Any]:
        return list(jaxprs.open_jaxpr(self.closed)[1])

    @property
    def arrays(self) -> tuple[int, ...]:
        """Returns which of the constants are JAX's arrays or tracers, and so are not known."""
        return tuple(k for k, x in enumerate(self.consts) if isinstance(x, jax.Array))

    def on_elements(self, consts: Sequence[Any]) -> Callable[[Leaves, Leaves], Leaves]:
        """Returns the combine as a function of leaves without their scan axis."""

        def combine(left: Leaves, right: Leaves) -> Leaves:
            args = [jax.lax.expand_dims(x, [self.axis]) for x in (*left, *right)]
            results = jaxprs.evaluate_jaxpr(self.closed, consts, *args)
            return [jax.lax.squeeze(x, [self.axis]) for x in results]

        return combine


def trace_combine(
    combine: Callable[[Leaves, Leaves], Leaves], leaves: Leaves, axis: int
) -> TracedCombine:
    """Raises `Declined` if the combine's result can depend on how the scan calls it."""

    def trace(length: int) -> Any:
        avals = [sharding.resized(jax.typeof(x), axis, length) for x in leaves]
        return jax.make_jaxpr(combine)(avals, avals)

    try:
        closed = trace(1)
    except (jax.errors.JAXTypeError, jax.errors.JAXIndexError) as error:
        raise Declined(f"the combine needs concrete values ({type(error).__name__})") from error
    if jaxprs.has_effects(closed):
        raise Declined("the combine has side effects")
    try:
        probes = [trace(length) for length in _PROBE_LENGTHS]
    except (TypeError, ValueError) as error:
        raise Declined("the combine works on slices of some lengths only") from error
    try:
        flats = [flatten(probe) for probe in probes]
    except Declined:  # What cannot be read is trusted, as an operation that grout does not know is.
        return TracedCombine(closed, axis)
    _check_independence(*flats)
    return TracedCombine(closed, axis)


@dataclasses.dataclass(frozen=True)
class ScalarCombine:
    """A combine as a scalar graph. Each list has an entry for each leaf."""

    program: Program
    body: ScalarBody
    earlier: Sequence[Value]
    later: Sequence[Value]
    axis: int

    def scalars(self, values: Iterable[Value]) -> tuple[Nodes, ...]:
        return tuple(tuple(self.body.variables[value].flat) for value in values)

    @property
    def results(self) -> tuple[Nodes, ...]:
        return tuple(tuple(array.flat) for array in self.body.outputs)

    @functools.cached_property
    def operations(self) -> int:
        return graph.size(graph.without_derivatives(sum(self.results, ())))


def read_combine(
    traced: TracedCombine,
    *,
    aligns_leaves: bool = False,
    limits: tuple[int, int] = (MAX_ELEMENT_SCALARS, MAX_OPERATIONS),
) -> ScalarCombine:
    """Raises `Declined` if the combine does not unroll, or `TooWide` if it is too large.

    With `aligns_leaves`, the leaves share a batch axis wherever they have one in the same place.
    """
    program = flatten(traced.closed)
    count = len(program.outputs)
    earlier, later = program.inputs[:count], program.inputs[count:]
    if any(0 in value.shape for value in (*earlier, *program.constants)):
        raise Declined("the combine handles an empty array")
    leaves = list(zip(earlier, later, program.outputs, strict=True))
    alike = [
        ("the combine", group, DimLabels([range(value.ndim) for value in group]))
        for group in ([sum(leaves, ())] if aligns_leaves else leaves)
    ]
    body = read_body(program, batch_axes_of(program, alike), limits[0])
    combine = ScalarCombine(program, body, earlier, later, traced.axis)
    if (size := combine.operations) > limits[1]:
        raise TooWide(f"the combine unrolls into {size} operations, and {limits[1]} fit a thread")
    return combine


def _check_independence(short: Program, long: Program) -> None:
    """A dimension carries the scan axis if its size differs between the two traces."""
    outline = lambda program: ([op.name for op in program.ops], len(program.constants))
    if outline(short) != outline(long) or not all(
        map(_are_equal, short.constants.values(), long.constants.values())
    ):
        raise Declined("the combine depends on the length of the slices that it is given")
    for ours, theirs in zip(short.ops, long.ops, strict=True):
        if _mixes_positions(ours, theirs):
            raise Declined(f"the combine's `{ours.name}` works along the scan axis")


def _are_equal(a: Any, b: Any) -> bool:
    if a is b or isinstance(a, jax.Array) or isinstance(b, jax.Array):
        return np.shape(a) == np.shape(b)  # Reading a device's array would wait for it.
    return np.shape(a) == np.shape(b) and np.asarray(a).tobytes() == np.asarray(b).tobytes()


def _mixes_positions(op: Op, twin: Op) -> bool:
    # A reshape may fold the scan axis into another batch axis, and unfold it later.
    if op.name not in UNROLLINGS or op.name in ("reshape", "custom"):
        return False
    dims = UNROLLINGS[op.name].labels(op)
    for value, other, labels in zip(op.values, twin.values, dims.rows, strict=True):
        for size, other_size, label in zip(value.shape, other.shape, labels, strict=False):
            is_cut = label is None or any(c not in (0, size) for c in dims.cuts.get(label, ()))
            if size != other_size and is_cut:
                return True
    return False
