"""Emits a jaxpr, one equation at a time, with the rule that its primitive has."""

import contextlib
import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jaxlib.mlir import ir

from grout._codegen.types import mlir_type
from grout._ir.formats import DTYPES
from grout._jax import sources
from grout._jax.jaxprs import open_jaxpr
from grout._pallas.triton import tt
from grout._pallas.triton.addresses import Block
from grout._rewrite.queries import dtype_of, is_variable

Rule = Callable[..., Any]
RULES: dict[str, Rule] = {}
"""By the primitive's name, since each JAX has primitives that others lack."""


@dataclasses.dataclass(frozen=True)
class Program:
    """One point of a kernel's grid. The axes that `vmap` added are left out."""

    platform: str
    compute_capability: int
    grid: Sequence[int]
    ids: Sequence[ir.Value]
    named_ids: Mapping[Any, ir.Value]


@dataclasses.dataclass(frozen=True)
class Context:
    """What a rule knows of its equation. A ref's value is the pointer to its whole array."""

    program: Program
    avals_in: Sequence[Any]
    avals_out: Sequence[Any]
    block_infos: Sequence[Block | None]

    replace = dataclasses.replace


def rule(*names: str) -> Callable[[Rule], Rule]:
    def register(function: Rule) -> Rule:
        RULES.update(dict.fromkeys(names, function))
        return function

    return register


def unsupported(what: str, remedy: str = "") -> NotImplementedError:
    ending = f": {remedy}." if remedy else "."
    return NotImplementedError(f"grout's Triton back end does not support {what}{ending}")


def type_of(aval: Any) -> ir.Type:
    return tt.tensor_type(aval.shape, mlir_type(aval.dtype))


def evaluate(
    program: Program, closed: Any, args: Sequence[ir.Value], blocks: Sequence[Block | None] = ()
) -> list[ir.Value]:
    """Returns the jaxpr's results. `blocks` belong to the first of `args`."""
    jaxpr, consts = open_jaxpr(closed)
    values = dict(zip(jaxpr.invars, args, strict=True))
    values |= {v: _constant(x, v.aval) for v, x in zip(jaxpr.constvars, consts, strict=True)}
    block_of = dict(zip(jaxpr.invars, blocks, strict=False))
    read = lambda atom: values[atom] if is_variable(atom) else _constant(atom.val, atom.aval)
    for eqn in jaxpr.eqns:
        avals = ([atom.aval for atom in atoms] for atoms in (eqn.invars, eqn.outvars))
        infos = [block_of.get(atom) if is_variable(atom) else None for atom in eqn.invars]
        ctx = Context(program, next(avals), next(avals), infos)
        try:
            with sources.on_behalf_of(eqn), _location(eqn):
                results = _rule_for(eqn)(ctx, *map(read, eqn.invars), **eqn.params)
        except NotImplementedError as error:
            sources.blame(error, eqn)
            raise
        results = results if eqn.primitive.multiple_results else [results]
        values.update(zip(eqn.outvars, results, strict=True))
    return list(map(read, jaxpr.outvars))


def evaluate_new(ctx: Program, jaxpr: Any, args: Any, blocks: Any = ()) -> list[ir.Value]:
    """Emits a jaxpr that has not been through the passes. The fix for casts wraps this."""
    return evaluate(ctx, jaxpr, args, blocks)


def lower_function(function: Callable[..., Any], ctx: Context, *args: Any) -> list[ir.Value]:
    """Emits a JAX function that takes `ctx.avals_in`, and returns a list of arrays."""
    is_wide = any(aval.dtype.itemsize == 8 for aval in ctx.avals_in)
    with jax.enable_x64(True) if is_wide else contextlib.nullcontext():
        jaxpr = jax.make_jaxpr(function)(*ctx.avals_in)
    return evaluate_new(ctx.program, jaxpr, args, ctx.block_infos)


def _rule_for(eqn: Any) -> Rule:
    name = eqn.primitive.name
    if name not in RULES:
        raise NotImplementedError(f"Unimplemented primitive in grout's Triton lowering: {name}.")
    for atom in eqn.outvars:
        if (dtype := dtype_of(atom)) is None or dtype not in DTYPES:
            raise unsupported(f"{name} with a result of type {atom.aval.str_short()}")
    return RULES[name]


def _constant(x: Any, aval: Any) -> ir.Value:
    elements = np.asarray(x, aval.dtype).ravel()
    if elements.tobytes() != elements[:1].tobytes() * elements.size:
        raise unsupported("a constant array", "pass it to the kernel as an input")
    return tt.operand(elements[0], aval.dtype, aval.shape)


def _location(eqn: Any) -> Any:
    """Triton's own errors and profilers show this. Inside JAX's functions, the caller's stays."""
    if frame := sources.user_frame(eqn.source_info):
        return ir.Location.file(frame.file_name, frame.start_line, frame.start_column)
    return contextlib.nullcontext()
