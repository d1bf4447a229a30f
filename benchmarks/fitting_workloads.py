"""Programs with wide states, and the gradients by which such models are fitted."""

import dataclasses
import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
import scan_workloads
from jax import lax


@dataclasses.dataclass(frozen=True)
class Workload:
    program: Callable
    data: Callable
    """It returns the program's arguments, in float32."""
    label: str
    precision: str = "highest"


def scan(name, **changes):
    workload = dataclasses.replace(scan_workloads.WORKLOADS[name], **changes)
    program = lambda x: workload.program(lax.associative_scan)(x)
    return Workload(program, lambda: [workload.elements()], str(workload.shape))


def normal(*shape):
    return np.random.default_rng(shape).normal(0, shape[-1] ** -0.5, shape).astype(np.float32)


def dynamax_kalman(routine, states, steps):
    def likelihood(moves, drift, sees, noise, emissions):
        from dynamax import linear_gaussian_ssm as ssm

        zeros = lambda *shape: jnp.zeros(shape, moves.dtype)
        params = ssm.ParamsLGSSM(
            ssm.ParamsLGSSMInitial(zeros(states), jnp.eye(states, dtype=moves.dtype)),
            ssm.ParamsLGSSMDynamics(moves, zeros(states), zeros(states, 0), jnp.diag(drift)),
            ssm.ParamsLGSSMEmissions(sees, zeros(len(sees)), zeros(len(sees), 0), jnp.diag(noise)),
        )
        return getattr(ssm, routine)(params, emissions).marginal_loglik

    seen, ones = states // 2, functools.partial(np.ones, dtype=np.float32)
    moves, sees = normal(states, states) / 2, normal(seen, states)
    data = lambda: [moves, ones(states), sees, ones(seen), normal(steps, seen)]
    return Workload(jax.grad(likelihood, (0, 1, 2, 3)), data, f"{steps:,} steps")


def dynamax_hmm(routine, states, steps):
    def likelihood(logits, means, emissions):
        from dynamax import hidden_markov_model

        moves, fits = jax.nn.softmax(logits), -((emissions[:, None] - means) ** 2).sum(-1)
        return getattr(hidden_markov_model, routine)(moves[0], moves, fits).marginal_loglik

    data = lambda: [normal(states, states) * 4, normal(states, 2), normal(steps, 2)]
    return Workload(jax.grad(likelihood, (0, 1)), data, f"{steps:,} steps")


def rnn(weights, xs):
    return lax.scan(lambda h, x: (jnp.tanh(h @ weights + x),) * 2, jnp.zeros_like(xs[0]), xs)[1]


def gru(weights, xs):
    def step(h, x):
        (r, z, n), (xr, xz, xn) = jnp.split(h @ weights, 3, -1), jnp.split(x, 3, -1)
        r, z = jax.nn.sigmoid(r + xr), jax.nn.sigmoid(z + xz)
        return ((1 - z) * jnp.tanh(xn + r * n) + z * h,) * 2

    return lax.scan(step, jnp.zeros_like(xs[0, :, : len(weights)]), xs)[1]


def lstm(weights, xs):
    def step(state, x):
        i, f, g, o = jnp.split(state[0] @ weights + x, 4, -1)
        c = jax.nn.sigmoid(f) * state[1] + jax.nn.sigmoid(i) * jnp.tanh(g)
        h = jax.nn.sigmoid(o) * jnp.tanh(c)
        return (h, c), h

    return lax.scan(step, (jnp.zeros_like(xs[0, :, : len(weights)]),) * 2, xs)[1]


def delta_rule(rows):
    def step(state, row):
        query, key, value = row
        state += 0.5 * jnp.outer(key, value - key @ state)
        return state, query @ state

    start = jnp.zeros(rows.shape[-1:] * 2, rows.dtype)
    return jax.vmap(lambda rows: lax.scan(step, start, tuple(rows))[1], 2, 1)(rows)


def cell(program, gates, steps=4096, sequences=128, size=64):
    data = lambda: [
        normal(size, gates * size) * gates**0.5 / 2,
        normal(steps, sequences, gates * size),
    ]
    return Workload(program, data, f"{steps:,} x {sequences}")


def with_gradient(name, workload):
    loss = lambda args: (workload.program(*args) ** 2).sum()
    gradient = dataclasses.replace(workload, program=lambda *args: jax.grad(loss)(args))
    return {name: workload, f"{name}_grad": gradient}


SUITES = {
    "scans": {
        **{name: scan(name) for name in scan_workloads.WIDE},
        "mat64_tf32": dataclasses.replace(scan("mat64", fn=jnp.matmul), precision="default"),
    },
    "dynamax": {
        **{f"kalman{n}_grad": dynamax_kalman("lgssm_filter", n, 1000) for n in (4, 8)},
        **{f"hmm{n}_grad": dynamax_hmm("hmm_filter", n, 4000) for n in (16, 64)},
        # XLA aborts while it compiles stock JAX's filter for 8 states, or its HMM for 2**16 steps.
        "parallel_kalman4_grad": dynamax_kalman("parallel_lgssm_filter", 4, 2**16),
        "parallel_hmm16_grad": dynamax_hmm("parallel_hmm_filter", 16, 50_000),
    },
    "cells": {
        **with_gradient("rnn64", cell(rnn, 1)),
        **with_gradient("gru64", cell(gru, 3, 1024)),
        **with_gradient("lstm64", cell(lstm, 4, 1024)),
        **with_gradient(
            "delta64", Workload(delta_rule, lambda: [normal(3, 512, 64, 64)], "512 x 64")
        ),
    },
}
WORKLOADS = {name: workload for suite in SUITES.values() for name, workload in suite.items()}


def prepared(name):
    """Returns the workload, having set this process up for it."""
    jax.config.update("jax_default_matmul_precision", WORKLOADS[name].precision)
    if name in SUITES["dynamax"]:
        __import__("dynamax.hidden_markov_model")  # It must not be imported while JAX traces.
        __import__("dynamax.linear_gaussian_ssm")
    return WORKLOADS[name]
