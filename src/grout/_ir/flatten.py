"""Inlines a jaxpr's calls, branches and short loops."""

from collections.abc import Sequence
from typing import Any

import jax
from jax.extend.core import Literal, jaxprs_in_params

from grout._ir.declined import Declined
from grout._ir.program import Op, Program, Value
from grout._jax import jaxprs

MAX_LOOP_STEPS = 64
# Nested loops multiply, so a body's equations are counted before any is inlined.
MAX_EQUATIONS = 12_000

_CALLS = ("jit", "pjit", "closed_call", "core_call", "remat2", "checkpoint", "eval_jaxpr")
# Differentiating these as they are unrolled would not give what JAX gives, at ties for instance.
_OWN_DERIVATIVE = (
    *("custom_jvp_call", "custom_linear_solve", "reduce_max", "reduce_min", "cummax", "cummin"),
    *("lu", "cholesky", "qr"),
)


def flatten(closed: Any) -> Program:
    """Returns the jaxpr's live operations. Raises `Declined` if a part cannot be inlined."""
    inliner = Inliner()
    inliner.check_size(closed)
    inputs = [inliner.value(aval) for aval in closed.in_avals]
    return inliner.program(inputs, inliner.inline(closed, inputs))


class Inliner:
    """Collects the operations of the jaxprs that it is given."""

    own_derivatives: Sequence[str] = _OWN_DERIVATIVE

    def __init__(self) -> None:
        self.ops: list[Op] = []
        self.constants: dict[Value, Any] = {}

    def program(self, inputs: list[Value], outputs: list[Value]) -> Program:
        return Program(inputs, outputs, self.ops, self.constants).pruned(inputs, outputs)

    def check_size(self, closed: Any) -> None:
        if (count := self.size(closed)) > MAX_EQUATIONS:
            raise Declined(f"the function and its loops unroll into {count} equations")

    def size(self, closed: Any) -> int:
        total = 0
        for eqn in jaxprs.open_jaxpr(closed)[0].eqns:
            inside = sum(map(self.size, jaxprs_in_params(eqn.params)))
            is_unrolled = eqn.primitive.name == "scan" and self.unrolls(eqn, inside)
            total += max(1, inside * (eqn.params["length"] if is_unrolled else 1))
        return total

    def unrolls(self, scan: Any, _body_size: int) -> bool:
        length = scan.params["length"]
        return isinstance(length, int) and 0 < length <= MAX_LOOP_STEPS

    def value(self, aval: Any) -> Value:
        if not isinstance(aval, jax.core.ShapedArray):
            raise Declined(f"the function handles a {aval}, which is not an array")
        return Value(aval.shape, aval.dtype)

    def hold(self, aval: Any, held: Any) -> Value:
        self.constants[value := self.value(aval)] = held
        return value

    def emit(
        self, name: str, inputs: Sequence[Value], like: Sequence[Value], params: Any
    ) -> list[Value]:
        outputs = [Value(value.shape, value.dtype) for value in like]
        self.ops.append(Op(name, inputs, outputs, params))
        return outputs

    def inline(self, closed: Any, args: Sequence[Value]) -> list[Value]:
        jaxpr, consts = jaxprs.open_jaxpr(closed)
        env = {var: self.hold(var.aval, c) for var, c in zip(jaxpr.constvars, consts, strict=True)}
        env.update(zip(jaxpr.invars, args, strict=True))
        read = lambda x: self.hold(x.aval, x.val) if isinstance(x, Literal) else env[x]
        for eqn in jaxpr.eqns:
            inputs = [read(atom) for atom in eqn.invars]
            outputs = self.equation(eqn, inputs)
            if eqn.primitive.name in self.own_derivatives:
                params = {"eqn": eqn, "debug_info": jaxpr.debug_info}
                outputs = self.emit("custom", [*outputs, *inputs], outputs, params)
            env.update(zip(eqn.outvars, outputs, strict=True))
        return [read(atom) for atom in jaxpr.outvars]

    def equation(self, eqn: Any, args: list[Value]) -> list[Value]:
        name, params = eqn.primitive.name, eqn.params
        if name in _CALLS or name == "custom_jvp_call":
            return self.inline(params.get("jaxpr") or params["call_jaxpr"], args)
        if name == "custom_linear_solve":
            lengths = params["const_lengths"]
            start = lengths.matvec + lengths.vecmat
            operands = args[start : start + lengths.solve] + args[sum(lengths) :]
            return self.inline(params["jaxprs"].solve, operands)
        if name == "cond":
            return self.branches(eqn, args[0], args[1:])
        if name == "scan":
            return self.scan(eqn, args)
        return self.emit(name, args, [self.value(var.aval) for var in eqn.outvars], params)

    def branches(self, eqn: Any, index: Value, operands: list[Value]) -> list[Value]:
        branches, platforms = eqn.params["branches"], eqn.params.get("branches_platforms")
        if platforms:
            return self.inline(branches[self.platform_branch(platforms)], operands)
        results = [self.branch(x, index, k, operands) for k, x in enumerate(branches)]
        return [
            self.emit("select_n", [index, *cases], cases[:1], {})[0]
            for cases in zip(*results, strict=True)
        ]

    def branch(self, closed: Any, _index: Value, _case: int, args: list[Value]) -> list[Value]:
        return self.inline(closed, args)

    def platform_branch(self, platforms: Sequence[Any]) -> int:
        if any(set(names or ()) - {"mosaic"} for names in platforms):
            raise Declined("the function depends on the platform")
        return -1

    def scan(self, eqn: Any, args: list[Value]) -> list[Value]:
        length, body = eqn.params["length"], eqn.params["jaxpr"]
        if not self.unrolls(eqn, 0):
            raise Declined(
                f"the function has a loop of {length} steps, and {MAX_LOOP_STEPS} unroll"
            )
        held, carried = jaxprs.loop_operand_counts(eqn)
        consts, carry, sequences = args[:held], args[held : held + carried], args[held + carried :]
        rows = [
            self.emit("unstack", [xs], [Value(xs.shape[1:], xs.dtype)] * length, {"axis": 0})
            for xs in sequences
        ]
        stacked: dict[int, list[Value]] = {}
        for i in range(length)[:: -1 if eqn.params["reverse"] else 1]:
            results = self.inline(body, [*consts, *carry, *(row[i] for row in rows)])
            carry, stacked[i] = results[:carried], results[carried:]
        columns = zip(*(stacked[i] for i in range(length)), strict=True)
        return carry + [
            self.emit("stack", ys, [self.value(var.aval)], {"axis": 0})[0]
            for ys, var in zip(columns, eqn.outvars[carried:], strict=True)
        ]
