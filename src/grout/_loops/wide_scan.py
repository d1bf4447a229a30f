"""The primitive for a scan whose element, or whose derivative, is too wide for one thread.

It stands for the scan, for its tangent, or for that one's transpose. JAX's tree defines all three,
and their further derivatives. Its lowering is registered in `_api`, which knows the back ends.
"""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, Literal

import jax
import jax.numpy as jnp
from jax.experimental import jet
from jax.extend.core import Primitive

from grout._ir.combine import TracedCombine
from grout._jax import jaxprs, rules
from grout._loops.loop import kept
from grout._loops.tree import Leaves, tree_scan

Indices = tuple[int, ...]
"""Some of the leaves, in order."""


def _specs(arrays: Sequence[Any]) -> list[jax.ShapeDtypeStruct]:
    return [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in map(jax.typeof, arrays)]


def replaced(leaves: Leaves, indices: Indices, new: Leaves) -> list[jax.Array]:
    return list((dict(enumerate(leaves)) | dict(zip(indices, new, strict=True))).values())


def picked(leaves: Sequence[Any], indices: Indices) -> list[Any]:
    return [leaves[k] for k in indices]


@dataclasses.dataclass(frozen=True, eq=False)
class Scan:
    jaxpr: Any
    """From what the combine closes over, and two slices of length 1, to a third."""
    consts: Sequence[jax.ShapeDtypeStruct]
    leaves: Sequence[jax.ShapeDtypeStruct]
    axis: int
    reverse: bool

    @staticmethod
    def of(traced: TracedCombine, leaves: Leaves, reverse: bool) -> "Scan":
        """Its constants are those of the combine's that are arrays or tracers."""

        def combine(arrays: Leaves, left: Leaves, right: Leaves) -> Leaves:
            consts = replaced(traced.consts, traced.arrays, arrays)
            return jaxprs.evaluate_jaxpr(traced.closed, consts, *left, *right)

        consts = _specs(picked(traced.consts, traced.arrays))
        return Scan(None, consts, _specs(leaves), traced.axis, reverse).with_combine(combine)

    def __repr__(self) -> str:
        return f"({len(self.leaves)} leaves, axis {self.axis}{', reversed' * self.reverse})"

    @property
    def length(self) -> int:
        return self.leaves[0].shape[self.axis]

    @property
    def slices(self) -> list[jax.ShapeDtypeStruct]:
        one = lambda shape: (*shape[: self.axis], 1, *shape[self.axis + 1 :])
        return [jax.ShapeDtypeStruct(one(x.shape), x.dtype) for x in self.leaves]

    def combine(self, consts: Leaves, left: Leaves, right: Leaves) -> Leaves:
        held = jaxprs.open_jaxpr(self.jaxpr)[1]
        return jaxprs.evaluate_jaxpr(self.jaxpr, held, *consts, *left, *right)

    def with_combine(self, combine: Any, **changes: Any) -> "Scan":
        new = dataclasses.replace(self, **changes)
        closed = jax.make_jaxpr(combine)(list(new.consts), new.slices, new.slices)
        return dataclasses.replace(new, jaxpr=closed)

    def as_tree(self, consts: Leaves, leaves: Leaves) -> Leaves:
        def single(left: Leaves, right: Leaves) -> Leaves:
            sides = ([jnp.expand_dims(x, self.axis) for x in side] for side in (left, right))
            return [x.squeeze(self.axis) for x in self.combine(consts, *sides)]

        return tree_scan(jax.vmap(single, self.axis, self.axis), leaves, self.axis, self.reverse)

    @functools.cached_property
    def _sources(self) -> list[set[int]]:
        """For each leaf, those that it depends on, through any number of combines."""
        count = len(self.leaves)
        used = (jaxprs.used_inputs(self.jaxpr, k)[len(self.consts) :] for k in range(count))
        found = [{k, *kept([*range(count)] * 2, mask)} for k, mask in enumerate(used)]
        for k in range(count):
            found = [row | found[k] if k in row else row for row in found]
        return found

    def needed_by(self, leaves: Indices) -> Indices:
        return tuple(sorted(set().union(*picked(self._sources, leaves))))

    def moved_by(self, leaves: Indices) -> Indices:
        smooth = (k for k, x in enumerate(self.leaves) if jnp.issubdtype(x.dtype, jnp.inexact))
        return tuple(k for k in smooth if not self._sources[k].isdisjoint(leaves))

    def only(self, indices: Indices) -> "Scan":
        """Returns the scan of these leaves, which must depend on no other."""

        def combine(consts: Leaves, *sides: Leaves) -> Leaves:
            unused = [jnp.zeros(x.shape, x.dtype) for x in self.slices]
            whole = (replaced(unused, indices, side) for side in sides)
            return picked(self.combine(consts, *whole), indices)

        is_all = len(indices) == len(self.leaves)
        return self if is_all else self.with_combine(combine, leaves=picked(self.leaves, indices))

    def with_tangents(self, moved: Indices) -> "Scan":
        """Returns the scan of the leaves, and then of the tangents of these."""
        count = len(self.leaves)

        def combine(consts: Leaves, *sides: Leaves) -> Leaves:
            def of_moved(*parts: Leaves) -> tuple[Leaves, Leaves]:
                whole = (replaced(x[:count], moved, y) for x, y in zip(sides, parts, strict=True))
                return picked(results := self.combine(consts, *whole), moved), results

            primals, tangents = [picked(x, moved) for x in sides], [x[count:] for x in sides]
            _, tangents, results = jax.jvp(of_moved, primals, tangents, has_aux=True)
            return [*results, *tangents]

        return self.with_combine(combine, leaves=[*self.leaves, *picked(self.leaves, moved)])


@dataclasses.dataclass(frozen=True)
class Call:
    """The primitive's parameter. The operands are the scan's constants and its leaves.

    A derivative also takes the prefixes, and the tangents or the cotangents of the `given` leaves.
    """

    scan: Scan
    otherwise: tuple[str, str] = dataclasses.field(repr=False)
    """What a report calls JAX's tree, and why one thread cannot run the scan."""
    wanted: Indices
    """The leaves that it has a result for."""
    stage: Literal["value", "tangent", "cotangent"] = "value"
    moving: Indices = ()
    """The leaves that the program differentiates by."""
    given: Indices = ()

    def __call__(self, *arrays: Any, **changes: Any) -> list[jax.Array]:
        return wide_p.bind(*arrays, call=dataclasses.replace(self, **changes))

    def parts(self, arrays: Sequence[Any]) -> tuple[Sequence[Any], ...]:
        first, count = len(self.scan.consts), len(self.scan.leaves)
        leaves, rest = arrays[first:][:count], arrays[first + count :]
        return arrays[:first], leaves, rest[:count], rest[count:]

    def on_tree(self, *arrays: jax.Array) -> list[jax.Array]:
        consts, leaves, _, given = self.parts(arrays)
        if self.stage == "value":
            return picked(self.scan.as_tree(consts, leaves), self.wanted)
        ins, outs = (self.given, self.wanted)[:: 1 if self.stage == "tangent" else -1]
        scan = lambda xs: picked(self.scan.as_tree(consts, replaced(leaves, ins, xs)), outs)
        if self.stage == "tangent":
            return jax.jvp(scan, [picked(leaves, ins)], [list(given)])[1]
        return jax.vjp(scan, picked(leaves, ins))[1](list(given))[0]


wide_p = Primitive("grout_wide_scan")
wide_p.multiple_results = True
wide_p.def_impl(lambda *arrays, call: call.on_tree(*arrays))


@wide_p.def_abstract_eval
def _abstract_eval(*avals: Any, call: Call) -> list[Any]:
    return [x.update(weak_type=False) for x in picked(call.parts(avals)[1], call.wanted)]


def _jvp(primals: Leaves, tangents: Sequence[Any], *, call: Call) -> tuple[Leaves, Sequence[Any]]:
    slots = tuple(k for k, x in enumerate(tangents) if type(x) is not rules.Zero)
    moving = tuple(k - len(call.scan.consts) for k in slots)
    # The cotangent of what the combine closes over is a sum over all of the tree's nodes.
    if call.stage != "value" or call.moving or min(moving) < 0:
        on_tree = lambda xs: call.on_tree(*replaced(primals, slots, xs))
        return jax.jvp(on_tree, [picked(primals, slots)], [picked(tangents, slots)])
    prefixes = call(*primals, moving=moving, wanted=tuple(range(len(call.scan.leaves))))
    moved = tuple(k for k in call.scan.moved_by(moving) if k in call.wanted)
    operands = *primals, *prefixes, *picked(tangents, slots)
    found = call(*operands, stage="tangent", moving=moving, given=moving, wanted=moved)
    zeros = [rules.Zero(jax.typeof(x).to_tangent_aval()) for x in prefixes]
    return picked(prefixes, call.wanted), picked(replaced(zeros, moved, found), call.wanted)


def _transpose(cotangents: Sequence[Any], *args: Any, call: Call) -> list[Any]:
    is_given = [type(x) is not rules.Zero for x in cotangents]
    slots = tuple(k for k, x in enumerate(args) if rules.is_undefined(x))
    first, nothing = len(args) - len(call.given), [None] * len(args)
    if not any(is_given):
        return nothing
    if call.stage == "tangent" and min(slots) >= first:
        given = kept(call.wanted, is_given)
        slots = tuple(k for k in slots if call.given[k - first] in call.scan.needed_by(given))
        wanted = tuple(call.given[k - first] for k in slots)
        operands = *args[:first], *kept(cotangents, is_given)
        found = call(*operands, stage="cotangent", given=given, wanted=wanted)
    else:  # It is linear in the unknowns, so it is its own derivative, at any point.
        zeros = [rules.instantiate_zeros(rules.Zero(args[k].aval)) for k in slots]
        on_tree = lambda xs: kept(call.on_tree(*replaced(args, slots, xs)), is_given)
        (found,) = jax.vjp(on_tree, zeros)[1](kept(cotangents, is_given))
    return replaced(nothing, slots, found)  # type: ignore[arg-type]


def _batch(mapped: Any, args: Leaves, dims: Sequence[Any], *, call: Call) -> tuple[Leaves, Any]:
    if all(d is None for d in dims):
        return call(*args), [None] * len(call.wanted)
    if not all(jax.typeof(x).sharding.mesh.empty for x in args):
        return jax.vmap(call.on_tree, tuple(dims))(*args), [0] * len(call.wanted)
    scan, first = call.scan, len(call.scan.consts)
    in_front = lambda x, d: (
        jax.lax.broadcast(x, [mapped.size]) if d is None else jnp.moveaxis(x, d, 0)
    )
    args = [*args[:first], *map(in_front, args[first:], dims[first:])]
    consts, leaves = map(_specs, call.parts(args)[:2])
    combine = jax.vmap(scan.combine, (list(dims[:first]), 0, 0))
    scan = scan.with_combine(combine, consts=consts, leaves=leaves, axis=scan.axis + 1)
    return call(*args, scan=scan), [0] * len(call.wanted)


def _prune(is_wanted: list[bool], *, call: Call) -> tuple[list[bool], dict[str, Any]]:
    count = len(call.scan.consts) + len(call.scan.leaves) * (1 + (call.stage != "value"))
    smaller = dataclasses.replace(call, wanted=kept(call.wanted, is_wanted))
    return [True] * (count + len(call.given)), {"call": smaller}


def _series(primals: Leaves, series: Sequence[Leaves], *, call: Call) -> Any:
    slots = tuple(k for k, x in enumerate(primals) if jnp.issubdtype(x.dtype, jnp.inexact))
    on_tree = lambda *smooth: call.on_tree(*replaced(primals, slots, smooth))
    return jet.jet(on_tree, picked(primals, slots), picked(series, slots), factorial_scaled=False)


rules.register(
    wide_p,
    jvp=_jvp,
    transpose=_transpose,
    batch=_batch,
    prune=_prune,
    stage=lambda *arrays, call: arrays,
    series=_series,
)
