"""Programs whose state is too wide for one thread."""

import contextlib
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.scipy import linalg

from grout._api import loops, wide
from grout._backends.gpu import card


def normal(*shape, seed=0):
    scale = shape[-1] ** -0.5
    return np.random.default_rng([seed, *shape]).normal(0, scale, shape).astype(np.float32)


def rnn(w, xs):
    return lax.scan(lambda h, x: (jnp.tanh(h @ w + x),) * 2, jnp.zeros_like(xs[0]), xs)


def gru(w, bias, xs):
    def step(h, x):
        reset, update, new = jnp.split(h @ w + bias, 3, -1)
        reset, update = jax.nn.sigmoid(reset + x), jax.nn.sigmoid(update - x)
        return ((1 - update) * jnp.tanh(x + reset * new) + update * h,) * 2

    return lax.scan(step, xs[0], xs, reverse=True)


def lstm(w, xs):
    def step(state, x):
        (h, c), n = state, len(state[0])
        z = w @ jnp.concatenate([h, x])
        c = jax.nn.sigmoid(z[:n]) * c + jax.nn.sigmoid(z[n : 2 * n]) * jnp.tanh(z[2 * n : 3 * n])
        h = jax.nn.sigmoid(z[3 * n :]) * jnp.tanh(c)
        return (h, c), h

    return jax.vmap(lambda xs: lax.scan(step, (jnp.zeros(len(w) // 4),) * 2, xs))(xs)


def delta_rule(queries, keys, values):
    def step(state, row):
        query, key, value = row
        state += 0.5 * jnp.outer(key, value - key @ state)
        return state, query @ state

    start = jnp.zeros((keys.shape[-1], values.shape[-1]))
    return jax.vmap(lambda *rows: lax.scan(step, start, rows)[1])(queries, keys, values)


def hmm(logits, likelihoods):
    """It reads its rows by their index, as dynamax does."""
    moves = jax.nn.softmax(logits)

    def step(carry, t):
        total, predicted = carry
        top = likelihoods[t].max()
        joint = predicted * jnp.exp(likelihoods[t] - top)
        norm = jnp.where(joint.sum() == 0, 1, joint.sum())
        return (total + jnp.log(norm) + top, moves.T @ (joint / norm)), joint.argmax()

    return lax.scan(step, (0.0, moves[0]), jnp.arange(len(likelihoods)))


def kalman_filter(moves, sees, ys):
    def step(carry, y):
        total, mean, cov = carry
        factor = jnp.linalg.cholesky(sees @ cov @ sees.T + jnp.eye(len(y)))
        gain, error = linalg.cho_solve((factor, True), sees @ cov).T, y - sees @ mean
        total += error @ linalg.cho_solve((factor, True), error) + jnp.log(factor.diagonal()).sum()
        mean, cov = moves @ (mean + gain @ error), moves @ (cov - gain @ sees @ cov) @ moves.T
        return (total, mean, cov + jnp.eye(len(mean))), mean

    return lax.scan(step, (0.0, jnp.zeros(len(moves)), jnp.eye(len(moves))), ys)


def solves(matrices):
    def step(x, a):
        x = jnp.tanh(jnp.linalg.solve(a, x))
        return x, jnp.linalg.slogdet(a)

    return lax.scan(step, matrices[0], matrices)


@contextlib.contextmanager
def always_in_groups():
    """Gives each loop's sequences a group of threads, at any gain or loss."""
    with (
        mock.patch.object(loops, "read", lambda eqn, _: loops.for_groups(eqn)),
        mock.patch.object(card, "xla_step_operations", lambda _: 10**9),
    ):
        yield


@contextlib.contextmanager
def watching_scans():
    """Yields the list of the plans for wide scans that are made meanwhile."""
    plans, plan = [], wide.plan
    with mock.patch.object(wide, "plan", lambda *args: plans.append(plan(*args)) or plans[-1]):
        yield plans


def cases(every, simulated):
    """Returns pairs of a path and a name. The simulator is slow, so it takes only some."""
    on_gpu = [pytest.param("kernel", name, marks=pytest.mark.gpu) for name in every]
    return pytest.mark.parametrize(
        ("path", "name"), [*(("simulated", x) for x in simulated), *on_gpu]
    )
