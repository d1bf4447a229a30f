"""Loops whose sequences each take a group of threads give stock JAX's values."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import grout
from grout._api import loops
from support import wide
from support.cards import having
from support.loops import assert_fuses, gradient_of, run_fast
from support.scan import assert_close
from support.wide import always_in_groups, cases, normal

pytestmark = pytest.mark.usefixtures("stock")


def noisy_rnn(w, xs):
    def step(carry, x):
        key, part = jax.random.split(carry[0])
        h = jnp.tanh(carry[1] @ w + x + jax.random.uniform(part, x.shape))
        return (key, h), h > 0

    (key, h), signs = lax.scan(step, (jax.random.key(0), xs[0]), xs)
    return jax.random.key_data(key), h, signs


def viterbi(moves, fits):
    def step(best, fit):
        scores = best[:, None] + moves
        return scores.max(0) + fit, scores.argmax(0).astype(jnp.uint8)

    return lax.scan(step, fits[0], fits)


def batch_of_hmms(logits, fits):
    return jax.vmap(wide.hmm, (None, 0))(logits, fits)


def matrix_state(w, xs):
    return lax.scan(lambda s, x: (jnp.tanh(w.T @ s @ x.T + x), s.trace()), xs[0], xs)


def indefinite(matrices):
    """Every other matrix has no Cholesky factor, and gives NaN."""
    step = lambda sign, a: (-sign, jnp.linalg.cholesky(sign * (a @ a.T + jnp.eye(len(a)))))
    return lax.scan(step, 1.0, matrices)


halved = lambda *arrays: [x.astype(jnp.bfloat16) for x in arrays]
PROGRAMS = {
    "rnn": (wide.rnn, normal(64, 64), normal(9, 20, 64)),
    "rnn_grad": (gradient_of(wide.rnn), normal(32, 32), normal(6, 3, 32)),
    "rnn_odd_grad": (gradient_of(wide.rnn), normal(37, 37), normal(40, 300, 37)),
    "rnn_small_grad": (gradient_of(wide.rnn), normal(10, 10), normal(6, 5, 10)),
    "rnn_large_grad": (gradient_of(wide.rnn), normal(256, 256), normal(20, 4, 256)),
    "rnn_bfloat16": (wide.rnn, *halved(normal(21, 21), normal(7, 2, 21))),
    "noisy_rnn": (noisy_rnn, normal(18, 18), normal(6, 18)),
    "gru_grad": (gradient_of(wide.gru), normal(32, 96), normal(96), normal(30, 7, 32)),
    "lstm_grad": (gradient_of(wide.lstm), normal(32, 12), normal(2, 5, 4)),
    "lstm_large_grad": (gradient_of(wide.lstm), normal(256, 80), normal(5, 30, 16)),
    "delta_rule_grad": (
        gradient_of(wide.delta_rule),
        *(normal(3, 20, 32, seed=k) for k in (0, 1, 2)),
    ),
    "hmm_grad": (gradient_of(wide.hmm), normal(12, 12), normal(9, 12)),
    "hmms_grad": (gradient_of(batch_of_hmms), normal(48, 48), normal(3, 20, 48)),
    "viterbi": (viterbi, normal(40, 40), normal(30, 40)),
    "kalman": (wide.kalman_filter, normal(8, 8), normal(6, 8), normal(5, 6)),
    "kalman_grad": (gradient_of(wide.kalman_filter), normal(12, 12), normal(8, 12), normal(9, 8)),
    "kalman_large": (wide.kalman_filter, normal(32, 32), normal(16, 32), normal(9, 16)),
    "solves": (wide.solves, normal(5, 8, 8) + np.eye(8, dtype="f")[::-1] * 2),
    "solves_large": (wide.solves, normal(5, 24, 24) + np.eye(24, dtype="f")[::-1] * 2),
    "indefinite": (indefinite, normal(5, 12, 12)),
    "matrix_state": (matrix_state, normal(32, 32), normal(5, 32, 32)),
}
SIMULATED = ("rnn_grad", "rnn_bfloat16", "lstm_grad", "hmm_grad", "kalman", "solves")


@cases(PROGRAMS, SIMULATED)
def test_a_group_gives_stock_values(path, name):
    with always_in_groups():
        assert_fuses(path, *PROGRAMS[name], tolerance=2e-2 if "bfloat" in name else 1e-4)


LONG_PRODUCTS = {
    "ragged": (150, 33, 70),
    "long": (100_003, 64, 64),
    "wide": (5_000, 200, 32),
    "short": (7, 256, 256),
}


@cases(LONG_PRODUCTS, ["ragged"])
def test_a_long_product_is_numpys(path, name):
    from grout._backends.gpu.groups import long_product

    rows, m, n = LONG_PRODUCTS[name]
    lhs, rhs = normal(rows, m), normal(rows, n, seed=1)
    lhs[-1, -1] = np.inf  # The steps past the end read the last block again.

    def program(lhs, rhs):
        with jax.enable_x64(True):
            return long_product.multiply(lhs, rhs, "highest", is_for_export=False)

    # So few groups take several blocks each, and the last group fewer.
    with having(90, 2):
        got, _ = run_fast(path, program, lhs, rhs)
    assert_close(got, (lhs.T.astype(float) @ rhs).astype("f"), 1e-6)


def decisions_about(program, *args):
    rows = grout.report(program, *args, platform="cuda").rows
    return [run.reason for row in rows for run in row.forward + row.backward]


def test_a_dense_cell_and_its_gradient_get_a_group_unasked():
    reasons = decisions_about(gradient_of(wide.rnn), normal(64, 64), normal(50, 128, 64))
    assert reasons == ["each of its 128 sequences fits a group of 64 threads"] * 2


def test_independent_averages_keep_their_parallel_chunks():
    step = lambda hs, xs: ([0.9 * h + x for h, x in zip(hs, xs, strict=True)],) * 2
    averages = lambda *xs: lax.scan(step, [x[0] for x in xs], xs)
    specs = [jax.ShapeDtypeStruct((2**16, n), "f") for n in (70, 99)]
    (reason,) = decisions_about(averages, *specs)
    assert "run in parallel" in reason


def test_a_cell_that_fills_the_card_with_products_is_left_to_xla():
    specs = [jax.ShapeDtypeStruct(x, "f") for x in ((128, 128), (50, 2**16, 128))]
    (reason,) = decisions_about(wide.rnn, *specs)
    assert "would be slower than XLA" in reason


STEPS = [
    lambda a, b, v: (a @ b, b, v),
    lambda a, b, v: (a, jnp.tanh(a.T @ b.T), v),
    lambda a, b, v: (a + a.T, b * v, v),
    lambda a, b, v: (a, b, v @ a + b @ v),
    lambda a, b, v: (jnp.outer(v, b[1]) - a, b, a.diagonal()),
    lambda a, b, v: (jax.nn.softmax(a, 0), b - b.mean(1, keepdims=True), a.max(1)),
    lambda a, b, v: (jnp.roll(a, 1, 0), b[::-1], v.cumsum() / len(v)),
    lambda a, b, v: (jnp.tril(a) + jnp.diag(v), b, v),
    lambda a, b, v: (jnp.concatenate([a[2:], b[:2]]), b, jnp.pad(v[2:], (1, 1))),
    lambda a, b, v: (a.ravel()[::-1].reshape(a.shape), b, v),
    lambda a, b, v: (a, jnp.linalg.solve(a @ a.T + jnp.eye(len(a)), b), v),
    lambda a, b, v: (jax.nn.logsumexp(a[:, :, None] + b, 1) / 3, b, v),
    lambda a, b, v: (a.at[1].set(v), b, b[v.argmax()]),
    lambda a, b, v: (jnp.where(v > 0, a, b), b, jnp.einsum("ij,ji->i", a, b)),
]


@cases(range(48), range(2))
def test_a_random_body_gives_stock_values(path, name):
    random = np.random.default_rng(name)
    size, chain = (4, 6, 7, 8, 10, 12)[name % 6], random.choice(STEPS, 4)

    def step(carry, x):
        state = carry[0], x, carry[1]
        for function in chain:
            state = function(*state)
        return (jnp.sin(state[0] / size), jnp.sin(state[2] / size)), state[1]

    one = lambda xs: lax.scan(step, (xs[0], xs[0, 0]), xs, reverse=name % 4 == 1)
    program = jax.vmap(one, random.integers(2).item())
    with always_in_groups():
        program = gradient_of(program) if name % 5 == 4 else program
        assert_fuses(path, program, normal(5, 5, size, size), tolerance=1e-3)


@cases(["rnn"], [])
def test_many_runs_give_the_same_bits(path, name):
    args = normal(64, 64), normal(300, 500, 64)
    first, (decision,) = run_fast(path, wide.rnn, *args)
    assert isinstance(decision, loops.GroupedLoop)
    again = jax.jit(grout.fast(wide.rnn))
    assert all(np.array_equal(again(*args)[1], first[1]) for _ in range(5))
