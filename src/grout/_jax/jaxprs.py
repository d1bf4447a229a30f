"""Opens, evaluates and differentiates jaxprs and their equations."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax._src import core, effects, sharding_impls, source_info_util
from jax._src.interpreters import partial_eval
from jax._src.random import threefry2x32

FAST_CALL = "grout_fast"
"""The name of the primitive behind `grout.fast`."""
CANDIDATE = "grout_candidate"
"""The name of the primitive that holds an equation, which grout may lower in another way."""
SCANS = ("grout_scan", "grout_wide_scan")
"""The names of the primitives that an `associative_scan` becomes."""


def open_jaxpr(jaxpr: Any) -> tuple[Any, Sequence[Any]]:
    """Returns the open jaxpr and its constants, given a closed or an open one."""
    return getattr(jaxpr, "jaxpr", jaxpr), getattr(jaxpr, "consts", ())


def evaluate_jaxpr(closed: Any, consts: Sequence[Any], *args: Any) -> list[Any]:
    return core.eval_jaxpr(open_jaxpr(closed)[0], consts, *args)


def has_effects(closed: Any) -> bool:
    return any(not isinstance(effect, core.NamedAxisEffect) for effect in closed.effects)


def loop_operand_counts(eqn: Any) -> tuple[int, int]:
    """Returns how many of a `scan` equation's operands are constants, and how many are carried."""
    if "num_consts" in eqn.params:  # JAX 0.10
        return eqn.params["num_consts"], eqn.params["num_carry"]
    consts, carry, _ = eqn.params["ft_in"].update(eqn.invars).unpack()
    return len(list(consts)), len(list(carry))


def tangents_of_equation(eqn: Any, debug_info: Any, is_moved: Sequence[bool]) -> Any:
    """Returns a jaxpr for the tangents of the equation's inexact outputs.

    It takes the equation's inputs, and then a tangent for each input that `is_moved` marks.
    """
    inputs = [core.Var(atom.aval) for atom in eqn.invars]
    outputs = [core.Var(var.aval) for var in eqn.outvars]
    inexact = [var for var in outputs if jnp.issubdtype(var.aval.dtype, jnp.inexact)]
    alone = [eqn.replace(invars=inputs, outvars=outputs)]
    jaxpr = core.Jaxpr(
        [], inputs, inexact, alone, effects.no_effects, debug_info.with_unknown_names()
    )
    slots = [i for i, moved in enumerate(is_moved) if moved]

    def tangents(args: list[Any], moved: list[Any]) -> list[Any]:
        def function(*chosen: Any) -> list[Any]:
            replaced = dict(enumerate(args)) | dict(zip(slots, chosen, strict=True))
            return core.eval_jaxpr(jaxpr, (), *replaced.values())

        return jax.jvp(function, [args[i] for i in slots], moved)[1]

    avals = [var.aval for var in inputs]
    with eqn.ctx.manager:
        return jax.make_jaxpr(tangents)(avals, [avals[i].to_tangent_aval() for i in slots])


def name_of_jax_function(eqn: Any) -> str | None:
    """Names the function behind a `custom_jvp_call` equation, if it is one of JAX's own."""
    if "call_jaxpr" not in eqn.params:
        return None
    info = open_jaxpr(eqn.params["call_jaxpr"])[0].debug_info
    return info.func_name if (info.func_filename or "").startswith(jax.__path__[0]) else None


def producer(tracer: Any) -> tuple[Any, Sequence[Any], dict[str, Any]] | None:
    """Returns the primitive, operands and parameters that made a value that is being traced."""
    eqn = getattr(tracer, "parent", None)
    return eqn and (eqn.primitive, eqn.in_tracers, eqn.params)


def unrolled_threefry(*words: Any) -> Any:
    """JAX's hash of a key's two words and a counter's two, as plain arithmetic."""
    return threefry2x32._threefry2x32_lowering(*words, use_rolled_loops=False)


def make_jaxpr(
    inputs: Sequence[Any], outputs: Sequence[Any], eqns: Sequence[Any], like: Any
) -> Any:
    """Returns a jaxpr of equations that have no effects, and that come from the jaxpr `like`."""
    info = like.debug_info.with_unknown_names()
    return core.Jaxpr([], list(inputs), list(outputs), list(eqns), effects.no_effects, info)


def without_dead_code(jaxpr: Any) -> Any:
    return partial_eval.dce_jaxpr(jaxpr, [True] * len(jaxpr.outvars), instantiate=True)[0]


def used_inputs(closed: Any, output: int) -> list[bool]:
    jaxpr = partial_eval.convert_constvars_jaxpr(open_jaxpr(closed)[0])
    used = partial_eval.dce_jaxpr(jaxpr, [k == output for k in range(len(jaxpr.outvars))])[1]
    return used[len(used) - len(closed.in_avals) :]


def call_equation(function: Callable[..., Any], operands: Sequence[Any], like: Any) -> Any:
    """Returns an equation with the results of `like`, which calls `function` on these atoms."""
    avals = [[atom.aval for atom in atoms] for atoms in operands]
    with like.ctx.manager, source_info_util.user_context(like.source_info.traceback):
        (call,) = jax.make_jaxpr(jax.jit(function))(*avals).eqns
    inputs = [atom for atoms in operands for atom in atoms]
    return call.replace(invars=inputs, outvars=like.outvars, source_info=like.source_info)


# The bodies of these are lowered as part of the program. That of a `pallas_call` is not.
_LOWERED_INLINE = {
    *("jit", FAST_CALL, "closed_call", "core_call", "eval_jaxpr", "remat2", "checkpoint"),
    *("custom_jvp_call", "custom_vjp_call", "custom_vmap_call"),
    *("cond", "while", "scan", "shard_map"),
}


def has_inline_bodies(eqn: Any) -> bool:
    return eqn.primitive.name in _LOWERED_INLINE


def plain_call_body(eqn: Any) -> Any:
    """Returns the jaxpr of a call that means no more than its body, once derivatives are taken."""
    name, params = eqn.primitive.name, eqn.params
    if name in ("jit", FAST_CALL):
        placed = (*params["in_shardings"], *params["out_shardings"])
        is_plain = all(isinstance(x, sharding_impls.UnspecifiedValue) for x in placed)
        is_plain &= not any((*params["in_layouts"], *params["out_layouts"]))
    elif name in ("remat2", "checkpoint"):
        is_plain = not (params["differentiated"] and params["prevent_cse"])
    else:
        is_plain = name in ("closed_call", "eval_jaxpr", "custom_jvp_call", "custom_vjp_call")
    if not is_plain or is_offloaded(eqn) or has_effects(eqn):
        return None
    body = params.get("jaxpr") or params["call_jaxpr"]
    return None if open_jaxpr(body)[0].constvars else body


def is_offloaded(eqn: Any) -> bool:
    # In JAX 0.12, `compute_on` is a call of its own.
    return getattr(eqn.ctx, "compute_type", None) not in (None, "device")
