"""Rewrites a jaxpr, and those inside it, one equation at a time.

The jaxpr's own equations are never traced again. Whatever a pass leaves alone stays the same
object, down to its variables, and so lowers exactly as before.
"""

import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Self

import jax
from jax.extend import core

from grout._jax.equations import is_jaxpr, renamed_effects, replace_in_jaxpr
from grout._jax.jaxprs import open_jaxpr
from grout._jax.sources import blame
from grout._rewrite.queries import Atom, equations, is_variable

call_p = core.Primitive("grout_call")
"""In a function that is given to `Rewriter.expand`, this stands for the jaxpr `body`."""
call_p.multiple_results = True
call_p.def_abstract_eval(lambda *_, body: [atom.aval for atom in open_jaxpr(body)[0].outvars])


class Rewriter:
    """A pass overrides `equation`, and any other method of the first group below.

    One instance writes one jaxpr. `nested` makes the instances for the jaxprs inside it.
    """

    removes_dead_code = True
    """Whether a jaxpr that has changed loses the equations whose results nothing reads."""

    def __init__(self) -> None:
        self.written: list[Any] = []
        self._defined: set[Atom] = set()
        self._bodies: dict[int, tuple[Any, Any]] = {}  # A shared jaxpr stays shared.

    def equation(self, eqn: Any, operands: list[Atom]) -> Sequence[Atom] | None:
        """Writes what replaces `eqn` and returns its results, or returns None to keep it."""
        raise NotImplementedError

    def retyped(self, aval: Any) -> Any:
        """Returns the type that holds such a value from now on, or the same object."""
        return aval

    def literal(self, atom: Atom) -> Atom:
        return atom

    def parameter(self, value: Any) -> Any:
        """Returns an equation's parameter, with the jaxprs in it rewritten."""
        if type(value) is tuple and any(core.jaxprs_in_params({"": value})):
            items = tuple(map(self.parameter, value))
            return value if _are_same(items, value) else items
        if not is_jaxpr(value):
            return value
        if id(value) not in self._bodies:
            inner = self.nested()
            inner._bodies = self._bodies
            self._bodies[id(value)] = value, inner.rewrite(value)
        return self._bodies[id(value)][1]

    def nested(self) -> Self:
        return type(self)()

    def begin(self, jaxpr: Any, inputs: list[Atom]) -> None:
        """Is called before the first equation. `inputs` are the constants and the arguments."""

    def finish(self, inputs: list[Atom], outputs: list[Atom]) -> list[Atom]:
        """May write further equations, and returns the jaxpr's results."""
        return outputs

    # A pass calls the methods below.

    def rewrite(self, jaxpr: Any) -> Any:
        """Returns the new jaxpr, or the same object if nothing has changed."""
        old = open_jaxpr(jaxpr)[0]
        names = {var: self._define(var) for var in (*old.constvars, *old.invars)}
        inputs = list(names.values())
        self.begin(old, inputs)
        outputs = self.finish(inputs, self._write(old, names))
        before = (*old.constvars, *old.invars, *old.eqns, *old.outvars)
        if _are_same((*inputs, *self.written, *outputs), before):
            return jaxpr
        return replace_in_jaxpr(
            jaxpr,
            constvars=inputs[: len(old.constvars)],
            invars=inputs[len(old.constvars) :],
            outvars=outputs,
            eqns=_live(self.written, outputs) if self.removes_dead_code else self.written,
            effects=renamed_effects(old.effects, names),
        )

    def expand(
        self, eqn: Any, function: Callable[..., Any], operands: Sequence[Atom], avals: Any = None
    ) -> list[Atom]:
        """Writes `function(*operands)`, traced on `avals` or their own types, and rewrites it."""
        avals = [atom.aval for atom in operands] if avals is None else avals
        jaxpr = jax.make_jaxpr(function)(*avals).jaxpr
        located = [inner.replace(source_info=eqn.source_info) for inner in jaxpr.eqns]
        return self.inline(jaxpr.replace(eqns=located), operands)

    def inline(self, jaxpr: Any, operands: Sequence[Atom]) -> list[Atom]:
        jaxpr = open_jaxpr(jaxpr)[0]
        return self._write(jaxpr, dict(zip(jaxpr.invars, operands, strict=True)))

    def emit(self, eqn: Any, primitive: Any, operands: Sequence[Atom], **params: Any) -> Atom:
        """Writes one equation that has no effects, and does not rewrite it."""
        aval, _ = primitive.abstract_eval(*(atom.aval for atom in operands), **params)
        result = core.Var(aval)
        self.written.append(eqn.replace([*operands], [result], primitive, params, core.no_effects))
        return result

    def copy(self, eqn: Any, operands: Sequence[Atom], avals: Any = None, /, **params: Any) -> Any:
        """Writes `eqn` on these operands, and returns its results, which have `avals` if given.

        `params` replace the equation's own. The others go through `parameter`.
        """
        results = list(map(self._define, eqn.outvars, avals or [None] * len(eqn.outvars)))
        params = {k: params[k] if k in params else self.parameter(v) for k, v in eqn.params.items()}
        before = (*eqn.invars, *eqn.outvars, *eqn.params.values())
        if not _are_same((*operands, *results, *params.values()), before):
            names = {a: b for a, b in zip(eqn.invars, operands, strict=True) if is_variable(a)}
            effects = renamed_effects(eqn.effects, names)
            eqn = eqn.replace(list(operands), results, params=params, effects=effects)
        self.written.append(eqn)
        return results

    def _write(self, jaxpr: Any, names: dict[Any, Atom]) -> list[Atom]:
        read = lambda atom: names[atom] if is_variable(atom) else self.literal(atom)
        for eqn in jaxpr.eqns:
            operands = list(map(read, eqn.invars))
            try:
                if eqn.primitive is call_p:
                    results: Any = self.inline(eqn.params["body"], operands)
                elif (results := self.equation(eqn, operands)) is None:
                    results = self.copy(eqn, operands)
            except NotImplementedError as error:
                blame(error, eqn)
                raise
            names.update(zip(eqn.outvars, results, strict=True))
        return list(map(read, jaxpr.outvars))

    def _define(self, var: Atom, aval: Any = None) -> Atom:
        """Keeps the variable, unless its type changes or its jaxpr is inlined a second time."""
        aval = self.retyped(var.aval) if aval is None else aval
        if aval is not var.aval or var in self._defined:
            return type(var)(aval)
        self._defined.add(var)
        return var


def _are_same(new: Sequence[Any], old: Sequence[Any]) -> bool:
    return len(new) == len(old) and all(map(operator.is_, new, old))


def _live(eqns: list[Any], outputs: Iterable[Atom]) -> list[Any]:
    needed, kept = set(filter(is_variable, outputs)), []
    for eqn in reversed(eqns):
        if needed.intersection(eqn.outvars) or not _is_pure(eqn):
            needed.update(filter(is_variable, eqn.invars))
            kept.append(eqn)
    return kept[::-1]


def _is_pure(eqn: Any) -> bool:
    """A loop around `call_p` does not declare the effects of what was inlined there."""
    inside = (inner for body in core.jaxprs_in_params(eqn.params) for inner in equations(body))
    return bool(eqn.outvars) and not any(each.effects for each in (eqn, *inside))
