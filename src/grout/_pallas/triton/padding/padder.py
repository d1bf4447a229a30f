"""The pass that gives every value a shape whose sizes are powers of two.

A value lies at the start of each axis, and the padding after it holds anything. Most operations
never look across places, and run on the padded arrays as they are. Those that do (reductions,
products, accesses to refs) get a mask. In

    jnp.pad(x, ((0, 0), (2, 0)))[:, :-2]        x has shape (16, 32)

the (16, 34) result of the pad is held as (16, 64), and the slice takes 32 columns from that.
"""

import functools
from collections.abc import Callable, Container, Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp

from grout._pallas.expand.reductions import identity
from grout._pallas.kernel import Kernel
from grout._pallas.triton.padding import access, segments
from grout._pallas.triton.padding.moves import MOVES, spread
from grout._pallas.triton.padding.segments import Row, Segment
from grout._pallas.triton.padding.shapes import can_join, filled, padded, rounded
from grout._rewrite.queries import Atom, array_shapes, can_inline, equations, has_body
from grout._rewrite.rewriter import Rewriter
from grout._rewrite.traits import Trait, has

_HAVE_SHAPE = ("broadcast_in_dim", "broadcast_to", "iota")


def pad(kernel: Kernel) -> Any:
    return _Padder(kernel.target.rules).rewrite(kernel.jaxpr)


class _Padder(Rewriter):
    def __init__(self, rules: Container[Any]) -> None:
        super().__init__()
        self._rules = rules
        self._rows: dict[tuple[Atom, int], Row] = {}

    def nested(self) -> Self:
        return type(self)(self._rules)

    def retyped(self, aval: Any) -> Any:
        if not isinstance(aval, jax.core.ShapedArray) or aval.shape == padded(aval.shape):
            return aval
        return jax.core.ShapedArray(padded(aval.shape), aval.dtype, weak_type=aval.weak_type)

    def equation(self, eqn: Any, operands: list[Atom]) -> Sequence[Atom] | None:
        name = eqn.primitive.name
        odd = [shape for shape in array_shapes(eqn) if shape != padded(shape)]
        if _needs_expansion(eqn):
            if name not in MOVES:
                return [self._by_segments(eqn, operands)]
            shapes = [atom.aval.shape for atom in eqn.invars]
            return self.expand(eqn, functools.partial(MOVES[name], shapes, **eqn.params), operands)
        if can_inline(eqn) and any(map(_needs_expansion, equations(eqn.params["jaxpr"]))):
            return self.inline(eqn.params["jaxpr"], operands)
        if not odd or has_body(eqn) or eqn.primitive not in self._rules:
            return None
        if name in _HAVE_SHAPE:
            return self.copy(eqn, operands, shape=padded(eqn.params["shape"]))
        if name in access.NAMES:
            return self.expand(eqn, access.masked(eqn), operands)
        if fills := _fills(eqn):
            for i, fill in fills.items():
                [operands[i]] = self.expand(eqn, fill, [operands[i]])
        elif not has(name, Trait.IGNORES_PADDING):
            raise NotImplementedError(
                f"{name} of an array of shape {odd[0]} is not supported in Triton kernels, where it"
                f" needs sizes that are powers of two: pad the array to {padded(odd[0])} first."
            )
        return None

    def _by_segments(self, eqn: Any, operands: list[Atom]) -> Atom:
        name, params, x = eqn.primitive.name, eqn.params, operands[0]
        if name == "concatenate":
            axis = params["dimension"]
            lengths = (atom.aval.shape[axis] for atom in eqn.invars)
            rows = [self._row(y, axis, n) for y, n in zip(operands, lengths, strict=True)]
            return self._assemble(eqn, x, axis, [segment for row in rows for segment in row])
        for axis, length in enumerate(eqn.invars[0].aval.shape):
            row = self._row(x, axis, length)
            if name == "slice":
                bounds = params["start_indices"], params["limit_indices"], params["strides"]
                new = segments.sliced(row, *(int(each[axis]) for each in bounds if each))
            elif name == "rev":
                new = segments.flipped(row) if axis in params["dimensions"] else row
            else:
                low, high, interior = map(int, params["padding_config"][axis])
                if interior and length > 1:
                    spacing = {"length": length, "step": interior + 1, "axis": axis}
                    [x] = self.expand(eqn, functools.partial(spread, **spacing), [x, operands[1]])
                    row = self._row(x, axis, length * (interior + 1))
                    high -= interior
                new = segments.padded_with(row, operands[1], low, high)
            if not segments.same(new, row):
                x = self._assemble(eqn, x, axis, new)
        return x

    def _row(self, x: Atom, axis: int, length: int) -> Row:
        """Returns the segments of `x`. `length` is unpadded: a slice may share its padded array."""
        row = self._rows.get((x, axis), [Segment(x, range(length))])
        return segments.sliced(row, 0, length)

    def _assemble(self, eqn: Any, x: Atom, axis: int, row: Row) -> Atom:
        """Writes the array that has `row` along `axis`, and the sizes of `x` along the others."""
        shape = (*x.aval.shape[:axis], rounded(segments.length(row)), *x.aval.shape[axis + 1 :])
        if not (sources := segments.sources(row)):
            return self.expand(eqn, lambda: jnp.zeros(shape, x.aval.dtype), [])[0]
        [result] = self.expand(eqn, functools.partial(segments.assemble, row, axis, shape), sources)
        if not any(result is source for source in sources):
            self._rows[result, axis] = row
        return result


def _needs_expansion(eqn: Any) -> bool:
    if eqn.primitive.name not in (*MOVES, "slice", "rev", "pad", "concatenate"):
        return False
    return any(shape != padded(shape) for shape in array_shapes(eqn)) or not _jax_moves(eqn)


def _jax_moves(eqn: Any) -> bool:
    """Whether JAX lowers this movement between shapes that are powers of two."""
    if eqn.primitive.name == "reshape":
        return eqn.params["dimensions"] is None
    shape = eqn.outvars[0].aval.shape
    joins_two = eqn.primitive.name == "concatenate" and len(eqn.invars) == 2 and len(shape) > 1
    return joins_two and eqn.params["dimension"] == len(shape) - 1 and can_join(shape)


def _fills(eqn: Any) -> dict[int, Callable[[jax.Array], jax.Array]]:
    """Returns, for each operand whose padding would matter, a function that neutralizes it."""
    name, avals = eqn.primitive.name, [atom.aval for atom in eqn.invars]
    fill = lambda i, axes, value: lambda x: filled(x, avals[i].shape, axes, value)
    if name in ("reduce_sum", "reduce_max", "reduce_min", "argmax", "argmin"):
        zero = -0.0 if avals[0].size else 0.0
        neutral = identity(name.replace("arg", "reduce_"), avals[0].dtype, zero=zero)
        return {0: fill(0, eqn.params["axes"], neutral)}
    if name == "dot_general":
        contracted, _ = eqn.params["dimension_numbers"]
        return {i: fill(i, axes, 0) for i, axes in enumerate(contracted)}
    if name in ("div", "rem") and jnp.issubdtype(avals[1].dtype, jnp.integer):
        return {1: fill(1, range(avals[1].ndim), 1)}  # LLVM assumes that no divisor is zero.
    return {}
