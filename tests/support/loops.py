"""Loops as people write them, and a way to run one under `grout.fast` and count what is left."""

import contextlib
import functools
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import grout
from grout._api import loops
from grout._backends.gpu.serial import launch
from support.scan import assert_close, simulated_gpu

PATHS = ["simulated", pytest.param("kernel", marks=pytest.mark.gpu)]


def uniform(*shape, seed=0):
    return np.random.default_rng(seed).uniform(0.1, 0.9, shape).astype(np.float32)


@contextlib.contextmanager
def watching():
    """Yields the list of the decisions that are made meanwhile."""
    decisions, decide = [], loops.decide
    noting = lambda *args: decisions.append(decide(*args)) or decisions[-1]
    with mock.patch.object(loops, "decide", noting):
        yield decisions


def reasons(decisions):
    return [x for x in decisions if isinstance(x, str)]


@contextlib.contextmanager
def always_in_chunks():
    """Yields the list of the chunkings that are chosen, at any gain or loss."""
    chosen, chunking = [], launch.chunking
    noting = lambda *args: chosen.append(chunking(*args)) or chosen[-1]
    with mock.patch.multiple(launch, _LAUNCHES=-(10**9), chunking=noting):
        yield chosen


def run_fast(path, program, *args):
    """Returns the results, and the decision for each loop."""
    with contextlib.ExitStack() as stack:
        if path == "simulated":
            stack.enter_context(jax.default_device(jax.devices("cpu")[0]))
            stack.enter_context(simulated_gpu())
        decisions = stack.enter_context(watching())
        return jax.block_until_ready(grout.fast(functools.partial(program))(*args)), decisions


def on_stock(program, *args):
    with jax.default_device(jax.devices("cpu")[0]):
        return jax.jit(functools.partial(program))(*args)


def assert_fuses(path, program, *args, tolerance=2e-5):
    got, decisions = run_fast(path, program, *args)
    assert decisions
    assert reasons(decisions) == []
    want = on_stock(program, *args)
    assert jax.tree.map(jax.typeof, got) == jax.tree.map(jax.typeof, want)
    assert_close(got, want, tolerance)


def total(tree):
    floats = [x for x in jax.tree.leaves(tree) if jnp.issubdtype(x.dtype, jnp.inexact)]
    return sum(jnp.sin(x).real.sum() for x in floats)


def gradient_of(program):
    return lambda *args: jax.grad(lambda args: total(program(*args)))(args)


def gated(a, x):
    return lax.scan(lambda h, t: (t[0] * h + t[1],) * 2, jnp.zeros_like(x[0]), (a, x))


def advantages(reward, value):
    def step(carry, t):
        advantage, ahead = carry
        alive = t[0] > 0.2
        advantage = t[0] - t[1] + jnp.where(alive, 0.99 * ahead + 0.94 * advantage, 0)
        return (advantage, t[1]), advantage

    return lax.scan(step, (jnp.zeros_like(value[0]), value[-1]), (reward, value), reverse=True)[1]


def biquad(x):
    def step(s, x):
        y = 0.2 * x + s[0]
        return jnp.stack([0.4 * x + 0.37 * y + s[1], 0.2 * x - 0.2 * y]), y

    return jax.vmap(lambda x: lax.scan(step, jnp.zeros(2), x), 1)(x)


def spiking(leak, x):
    def step(v, x):
        v = leak * v + x
        spike = jax.nn.sigmoid(4 * (v - 1))
        return v * (1 - spike), spike

    return lax.scan(step, x[0], x)


def kalman(dynamics, y):
    def step(carry, y):
        mean, cov = dynamics @ carry[0], dynamics @ carry[1] @ dynamics.T + 0.1 * jnp.eye(3)
        seen = cov[:2, :2] + jnp.eye(2)
        gain, surprise = jnp.linalg.solve(seen, cov[:2]).T, y - mean[:2]
        fit = jnp.linalg.slogdet(seen)[1] + surprise @ jnp.linalg.solve(seen, surprise)
        return (mean + gain @ surprise, cov - gain @ seen @ gain.T), (mean, cov, fit)

    return jax.vmap(lambda y: lax.scan(step, (jnp.zeros(3), jnp.eye(3)), y)[1], 1)(y)


def rows_at_the_counter(a, x):
    return lax.fori_loop(1, len(x), lambda i, h: h.at[i].set(a[i] * h[i - 1] + h[i]), x)


def dense_cell(w, x):
    return lax.scan(lambda h, x: (jnp.tanh(h @ w + x),) * 2, jnp.zeros_like(x[0]), x)[1]


T, B = 70, 19
DIFFERENTIABLE = {
    "gated": (gated, uniform(T, B), uniform(T, B, seed=1)),
    "one sequence": (gated, uniform(T), uniform(T, seed=1)),
    "shared gates": (gated, uniform(T, 1), uniform(T, 3, B)),
    "complex": (gated, uniform(T, B) * np.complex64(0.6 + 0.8j), uniform(T, B) + np.complex64(1j)),
    "advantages": (advantages, uniform(T, B), uniform(T, B, seed=1)),
    "biquad": (biquad, uniform(T, B)),
    "a shared parameter": (spiking, np.float32(0.9), uniform(T, B)),
    "a parameter for each channel": (spiking, uniform(B), uniform(11, 17, B)),
    "kalman": (kalman, uniform(3, 3) / 2, uniform(9, B, 2)),
    "rows at the counter": (rows_at_the_counter, uniform(T, B), uniform(T, B, seed=1)),
    "rows under vmap": (jax.vmap(rows_at_the_counter), uniform(B, T), uniform(B, T, seed=1)),
    "a small dense cell": (dense_cell, uniform(4, 4) - 0.5, uniform(9, B, 4)),
    "map": (lambda x: lax.map(lambda row: jnp.sin(row) * 2, x), uniform(T, B)),
    "remat": (
        lambda x: lax.scan(jax.checkpoint(lambda h, x: (jnp.sin(h + x),) * 2), x[0], x),
        uniform(T, B),
    ),
    "a loss at each step": (
        lambda x: lax.scan(lambda h, x: (jnp.tanh(h + x), (h * x).mean()), x[0], x),
        uniform(9, 300),
    ),
    "nested scans": (
        lambda x: lax.scan(lambda h, x: (gated(x, jnp.cos(h) + x)[0], h), x[0, 0], x)[0],
        uniform(6, 5, B),
    ),
}


def collatz(n):
    step = lambda c: (jnp.where(c[0] % 2 == 0, c[0] // 2, 3 * c[0] + 1), c[1] + 1)
    return lax.while_loop(lambda c: c[0] > 1, step, (n, 0))


def root(x):
    return lax.while_loop(
        lambda r: abs(r * r - x) > 1e-3, lambda r: (r + x / r) / 2, jnp.ones_like(x)
    )


def guarded_root(x):
    """The branch that is not taken would never end."""
    return lax.cond(x[0] > 0, lambda: jax.vmap(root)(x), lambda: x)


def paths(seed, s):
    def step(carry, _):
        key, part = jax.random.split(carry[0])
        return (key, carry[1] * jnp.exp(0.1 * jax.random.normal(part))), jax.random.bits(part)

    walk = lambda key, s: lax.scan(step, (key, s), length=6)
    (keys, s), bits = jax.vmap(walk)(jax.random.split(jax.random.key(seed), len(s)), s)
    return jax.random.key_data(keys), s, bits


def noise_from_one_key(make, x):
    def step(h, t):
        key = jax.random.fold_in(make(7), t)
        draws = jax.random.randint(key, h.shape, 0, 9), jax.random.bernoulli(key, h)
        return jnp.abs(h - jax.random.uniform(key, h.shape)), draws

    return lax.scan(step, x, jnp.arange(6))


def machine(table, symbols):
    step = lambda state, x: (table[state, x],) * 2
    return lax.scan(step, jnp.zeros_like(symbols[0]), symbols)


def histogram(x):
    step = lambda counts, x: (counts.at[(x * 120).astype(int) - 10].add(1), counts[3])
    return jax.vmap(lambda x: lax.scan(step, jnp.zeros(90, int), x), 1)(x)


def echo(x):
    def step(carry, x):
        line, at = carry
        y = x + 0.5 * line[at]
        return (line.at[at].set(y), (at + 1) % 41), y

    return lax.scan(step, (jnp.zeros((41, B)), 0), x, unroll=3)


def traced_bounds(low, high, x):
    def step(i, carry):
        h = 0.5 * carry[0] + x[i]
        return h, lax.cond(i % 3 > 0, lambda: carry[1].at[i].set(h), lambda: carry[1])

    return lax.fori_loop(low, high, step, (x[0], -x))


def branches(x):
    step = lambda h, x: (
        lax.switch((x * 3).astype(int), [jnp.sin, jnp.cos, jnp.square], h + x) / 2,
        h,
    )
    return jax.vmap(lambda x: lax.scan(step, 0.0, x), 1)(x)


def unrelated_batches(x, y):
    step = lambda c, t: ((jnp.sin(c[0] + t[0]), jnp.cos(c[1] * t[1]), c[2] + 1), c[2])
    return lax.scan(step, (x[0], y[0], 0), (x, y))


def long_inner_loop(x):
    inner = lambda h, row: lax.scan(lambda h, x: (jnp.sin(h + x), None), h, row)[0]
    return lax.scan(lambda h, rows: (inner(h, rows),) * 2, x[0, 0], x)


def with_empty_inputs(x):
    step = lambda h, t: (jnp.sin(h + t[0]) + jnp.zeros((B, 0)) @ t[1], t[1])
    return lax.scan(step, x[0], (x, jnp.zeros((len(x), 0))))


INTEGERS = np.random.default_rng(0).integers(0, 30, (T, B), np.int32)
OTHERS = {
    "while under vmap": (jax.vmap(collatz), np.arange(1, 26, dtype=np.int32)),
    "while in scan": (
        lambda x: lax.scan(lambda h, x: (jax.vmap(root)(h + x), h), x[0], x),
        uniform(6, B),
    ),
    "while in a branch": (
        lambda x: lax.map(guarded_root, x),
        uniform(6, B) * np.float32([[1], [-1]] * 3),
    ),
    "random paths": (paths, np.int32(3), uniform(B)),
    "noise from one key": (functools.partial(noise_from_one_key, jax.random.key), uniform(3, B)),
    "noise from an old key": (
        functools.partial(noise_from_one_key, jax.random.PRNGKey),
        uniform(B),
    ),
    "a table": (machine, INTEGERS[:30, :1] * INTEGERS[30:60, 1] % 30, INTEGERS),
    "a histogram": (histogram, uniform(T, B)),
    "a delay line": (echo, uniform(100, B)),
    "traced bounds": (traced_bounds, np.int32(2), np.int32(T + 3), uniform(T, B)),
    "no steps": (traced_bounds, np.int32(2), np.int32(2), uniform(T, B)),
    "bounds under vmap": (jax.vmap(traced_bounds, (None, 0, 1)), 1, INTEGERS[0], uniform(T, B)),
    "switch": (branches, uniform(T, B)),
    "no inputs": (lambda h: lax.fori_loop(0, 37, lambda i, h: jnp.cos(h) + i / 99, h), uniform(B)),
    "unrelated batches": (unrelated_batches, uniform(9, B), uniform(9, 13)),
    "a long inner loop": (long_inner_loop, uniform(5, 300, B)),
    "empty inputs": (with_empty_inputs, uniform(9, B)),
    "an invariant product": (
        lambda w, x: lax.scan(lambda h, x: (jnp.sin(h * (w @ w).sum(0) + x), h), x[0], x),
        uniform(40, 40) / 40,
        uniform(9, 40),
    ),
}
