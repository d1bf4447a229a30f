"""Reads a `scan` or a `while` equation as one array program, which takes one step."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Literal, Var, jaxprs_in_params

from grout._ir import keys
from grout._ir.declined import Declined
from grout._ir.loop_inliner import LoopInliner
from grout._ir.program import Program, Value
from grout._ir.unrolling import tables
from grout._jax import jaxprs

# A kernel does these for nothing, where XLA would have to store their results.
_MOVES = ("broadcast_in_dim", "reshape", "squeeze", "transpose", "convert_element_type", "pvary")


@dataclasses.dataclass(frozen=True)
class Argument:
    """An array that the loop is given. Those that are computed beforehand follow the equation's."""

    index: int


@dataclasses.dataclass(frozen=True)
class Carried:
    old: Value
    new: Value
    start: Any
    """An `Argument`, or a literal's value."""
    result: int
    """Its index among the equation's results."""


@dataclasses.dataclass(frozen=True)
class Step:
    """One step of a loop. The other fields say what the program's inputs and outputs are."""

    program: Program
    arguments: dict[Value, Argument]
    """For the inputs that are not carried."""
    sequences: list[Value]
    """The inputs that are a row of their argument."""
    carried: list[Carried]
    stacked: dict[int, Value]
    """For each result that has a row from every step, that row."""
    unchanged: dict[int, int]
    """For each result that is an operand, its index."""
    test: Value | None
    """Whether a `while` loop goes on."""
    beforehand: Any
    """A jaxpr from the equation's operands to the further arguments."""


def read_step(eqn: Any, large_product: int) -> Step:
    """Raises `Declined` if the body cannot be inlined, or has a product of three larger sizes."""
    reader, operands = _Reader(eqn, large_product), list(range(len(eqn.invars)))
    if eqn.primitive.name == "scan":
        body, (first, count) = eqn.params["jaxpr"], jaxprs.loop_operand_counts(eqn)
        own = operands
    else:
        tested, held = eqn.params["cond_nconsts"], eqn.params["body_nconsts"]
        body, first, count = eqn.params["body_jaxpr"], tested + held, len(eqn.outvars)
        own = operands[tested:]
    jaxpr = jaxprs.open_jaxpr(body)[0]
    inputs = dict(zip(own, jaxpr.invars, strict=True))
    unchanged = {k: first + k for k in range(count) if jaxpr.outvars[k] is inputs[first + k]}
    for k in own:
        if k >= first and k not in unchanged.values():
            reader.moving[k] = reader.inliner.value(inputs[k].aval)
    outputs = reader.inline(body, own)
    test = None
    if eqn.primitive.name == "while":
        (test,) = reader.inline(eqn.params["cond_jaxpr"], operands[:tested] + operands[first:])

    start = lambda k: x.val if isinstance(x := eqn.invars[k], Literal) else Argument(k)
    carried = [
        Carried(reader.moving[first + k], outputs[k], start(first + k), k)
        for k in range(count)
        if k not in unchanged
    ]
    sequences = {reader.moving[k]: Argument(k) for k in operands[first + count :]}
    stacked = {k: outputs[k] for k in range(count, len(outputs))}
    arguments = reader.fixed | sequences
    program = reader.inliner.program(
        [*arguments, *(x.old for x in carried)],
        [*(x.new for x in carried), *stacked.values(), *filter(None, [test])],
    )
    beforehand = jaxprs.make_jaxpr(reader.outer, reader.hoisted, reader.equations, jaxpr)
    return Step(program, arguments, list(sequences), carried, stacked, unchanged, test, beforehand)


def all_results(
    eqn: Any, step: Step, args: Sequence[jax.Array], computed: Mapping[int, jax.Array]
) -> list[jax.Array]:
    """Returns the equation's results, given those that a kernel computed."""

    def result(k: int, aval: Any) -> jax.Array:
        if k in step.unchanged:
            return args[step.unchanged[k]]
        is_empty = k not in computed
        return (
            jnp.zeros(aval.shape, aval.dtype)
            if is_empty
            else keys.unpacked(computed[k], aval.dtype)
        )

    return [result(k, var.aval) for k, var in enumerate(eqn.outvars)]


class _Reader:
    """Inlines a loop's jaxprs, less the equations that give the same result at every step.

    Those are left to XLA, before the loop. They may be ones that a kernel cannot do.
    """

    def __init__(self, eqn: Any, large_product: int) -> None:
        self.eqn, self.inliner, self.large_product = eqn, LoopInliner(), large_product
        self.moving: dict[int, Value] = {}
        self.fixed: dict[Value, Argument] = {}
        self.outer = [Var(atom.aval) for atom in eqn.invars]
        self.equations: list[Any] = []
        self.hoisted: list[Any] = []

    def inline(self, closed: Any, operands: Sequence[int]) -> list[Value]:
        jaxpr, consts = jaxprs.open_jaxpr(closed)
        pairs = list(zip(jaxpr.invars, operands, strict=True))
        names = {var: self.outer[k] for var, k in pairs if k not in self.moving}
        arrays = {var for var, k in pairs if var in names and _is_variable(self.eqn.invars[k])}
        invariant, costly = _invariant_equations(jaxpr, set(names), arrays)
        rename = lambda atom: names.get(atom, atom) if _is_variable(atom) else atom
        self.equations += [x.replace(invars=list(map(rename, x.invars))) for x in invariant]
        rest = [x for x in jaxpr.eqns if not costly.intersection(x.outvars)]
        _check_products(rest, self.large_product)
        self.inliner.check_size(closed)
        read = filter(_is_variable, [*(atom for x in rest for atom in x.invars), *jaxpr.outvars])
        results = [var for var in dict.fromkeys(read) if var in costly]
        args = [self._operand(k) for k in operands] + [self._hoist(var) for var in results]
        held = [self.inliner.hold(v.aval, c) for v, c in zip(jaxpr.constvars, consts, strict=True)]
        variables = [*jaxpr.constvars, *jaxpr.invars, *results]
        body = jaxprs.make_jaxpr(variables, jaxpr.outvars, rest, jaxpr)
        return self.inliner.inline(body, held + args)

    def _operand(self, k: int) -> Value:
        atom = self.eqn.invars[k]
        if k in self.moving:
            return self.moving[k]
        if isinstance(atom, Literal):
            return self.inliner.hold(atom.aval, atom.val)
        self.fixed[value := self.inliner.value(atom.aval)] = Argument(k)
        return value

    def _hoist(self, var: Any) -> Value:
        value = self.inliner.value(var.aval)
        self.fixed[value] = Argument(len(self.outer) + len(self.hoisted))
        self.hoisted.append(var)
        return value


def _is_variable(atom: Any) -> bool:
    return not isinstance(atom, Literal)


def _check_products(eqns: Sequence[Any], large: int) -> None:
    """Declines a model's training loop before any time is spent on inlining it."""
    for eqn in eqns:
        if eqn.primitive.name == "dot_general":
            (summed, _), batch = eqn.params["dimension_numbers"]
            lhs, rhs = (atom.aval.shape for atom in eqn.invars)
            terms = math.prod(lhs[d] for d in summed)
            shared = terms * math.prod(lhs[d] for d in batch[0])
            sizes = [terms, *(math.prod(shape) // (shared or 1) for shape in (lhs, rhs))]
            if all(tables.exceeds([size], large) for size in sizes):
                raise Declined(f"it multiplies matrices of shapes {lhs} and {rhs}")
        elif eqn.primitive.name in ("jit", "custom_vjp_call", "custom_jvp_call", "remat2", "scan"):
            for inner in jaxprs_in_params(eqn.params):
                _check_products(inner.eqns, large)


def _invariant_equations(
    jaxpr: Any, fixed: set[Any], arrays: set[Any]
) -> tuple[list[Any], set[Any]]:
    """Returns the equations that read only `fixed` variables, and their results worth storing.

    Those are computed from `arrays`, or are tables. What is made of literals becomes constants.
    """
    indexed = {
        eqn.invars[0]
        for eqn in jaxpr.eqns
        if eqn.primitive.name in ("dynamic_slice", "gather") and _is_variable(eqn.invars[0])
        if tables.exceeds(eqn.invars[0].aval.shape, tables.MAX_UNROLLED_SCALARS)
    }
    invariant, costly = [], set()
    for eqn in jaxpr.eqns:
        if fixed.issuperset(inputs := list(filter(_is_variable, eqn.invars))):
            invariant.append(eqn)
            fixed.update(eqn.outvars)
            if reads_arrays := bool(arrays.intersection(inputs)):
                arrays.update(eqn.outvars)
            if indexed.intersection(eqn.outvars) or (
                reads_arrays and eqn.primitive.name not in _MOVES
            ):
                costly.update(eqn.outvars)
    return invariant, costly
