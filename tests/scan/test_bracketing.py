"""A combine that is not associative keeps JAX's bracketing, and no path makes up a pair."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import grout
from grout._loops import domains
from grout._loops.rolled_tree import rolled_tree_scan
from grout._loops.serial_tree import serial_tree_scan
from support.scan import CASES, assert_close, export_symbolically, kalman, kalman_elements, run_on

pytestmark = pytest.mark.usefixtures("stock")

NOT_ASSOCIATIVE = {
    "smoothing": lambda p, q: 0.9 * p + 0.1 * q,
    "a slight decay": lambda p, q: (1 - 1e-5) * p + q,
    "clipped far out": lambda p, q: jnp.clip(p + q, -300, 300),
    "never below zero": lambda p, q: jnp.maximum(p + q, 0),
    "distance": lambda p, q: jnp.abs(p - q),
    "reset at a threshold": lambda p, q: jnp.where(p > 250, q, p + q),
    "reset at a tie": lambda p, q: jnp.where(p == q, 0, p + q),
    "an unknown function": lambda p, q: jax.lax.bessel_i0e(p) + q,
}


def stock_scan(fn, elems, reverse=False):
    return jax.jit(lambda x: jax.lax.associative_scan(fn, x, reverse))(elems)


@pytest.mark.parametrize("name", NOT_ASSOCIATIVE)
def test_keeps_stocks_values(name):
    fn, x = NOT_ASSOCIATIVE[name], np.float32(np.random.default_rng(0).integers(-4, 6, 43) * 80)
    got = run_on(["jit", "symbolic"][len(name) % 2], lambda scan, x: scan(fn, x), x)
    assert_close(got, stock_scan(fn, x), 1e-6)


def test_jaxs_own_call_keeps_its_values_under_fast_and_in_an_export():
    smooth = lambda x: jax.lax.associative_scan(NOT_ASSOCIATIVE["smoothing"], x)
    x = np.arange(37, dtype=np.float32)
    want = jax.jit(smooth)(x)
    grout.install(fast=True)
    assert_close(jax.jit(smooth)(x), want)
    assert_close(export_symbolically(jax.jit(smooth), [x]).call(x), want)


@functools.cache
def bracketing_at_any_length(reverse):
    """Each bracketing of these integers gives other bits."""
    fn = lambda p, q: [p[0] * 31 + q[0] * 17 + (p[0] >> 3)]
    program = jax.jit(lambda x: rolled_tree_scan(fn, [x[1:]], 0, reverse)[0])
    spec = jax.ShapeDtypeStruct(jax.export.symbolic_shape("n"), np.int32)
    return fn, jax.export.export(program)(spec).call


@pytest.mark.parametrize("length", [0, 1, 2, 3, 15, 16, 33, 48, 127, 1024, 2311])
def test_the_rolled_tree_brackets_as_jax_does(length):
    reverse = length % 3 == 0
    fn, call = bracketing_at_any_length(reverse)
    x = np.random.default_rng(0).integers(0, 2**30, length + 1, np.int32)
    want = list(x[1:][:: -1 if reverse else 1])
    for distance in [*(2**k for k in range(12)), *(-(2**k) for k in range(11, -1, -1))]:
        step = abs(distance)
        for i in range((2 if distance > 0 else 3) * step - 1, length, 2 * step):
            want[i] = fn([np.array([want[i - step]])], [np.array([want[i]])])[0][0]
    np.testing.assert_array_equal(call(x), want[:: -1 if reverse else 1])
    if length == 33:
        np.testing.assert_array_equal(call(x), stock_scan(fn, [x[1:]], reverse)[0])


@pytest.mark.parametrize("length", [2, 3, 4, 7, 16, 33, 48])
def test_the_serial_tree_brackets_as_the_rolled_one_does(length):
    reverse = length % 3 == 0
    fn, call = bracketing_at_any_length(reverse)
    x = np.random.default_rng(0).integers(0, 2**30, (2, length + 1), np.int32)
    [got] = grout.fast(serial_tree_scan)(fn, [x[:, 1:]], 1, reverse)
    np.testing.assert_array_equal(got, [call(row) for row in x])


def spec(*shape, dtype=np.float32):
    return jax.ShapeDtypeStruct((99, *shape), dtype)


def float_flags(p, q):
    return jnp.maximum(p[0], q[0]), p[1] * (1 - q[0]) + q[1]


def online_softmax(p, q):
    top = jnp.maximum(p[0], q[0])
    return top, p[1] * jnp.exp(p[0] - top) + q[1] * jnp.exp(q[0] - top)


def compensated(p, q):
    total = p[0] + q[0]
    part = total - p[0]
    return total, p[1] + q[1] + (p[0] - (total - part)) + (q[0] - part)


def square_root_sum(p, q):
    return jnp.linalg.qr(jnp.concatenate([p, q], -2), mode="r")


@pytest.mark.parametrize(
    ("fn", "elems", "condition"),
    [
        *(
            (c.fn, c.data(np.random.default_rng(0), (9,)), None)
            for c in CASES.values()
            if c.fn != kalman
        ),
        (online_softmax, (spec(),) * 2, None),
        (compensated, (spec(),) * 2, None),
        (jnp.hypot, spec(), None),
        (jnp.logaddexp2, spec(), None),
        (lambda p, q: jnp.where(q != 0, q, p), spec(), None),
        (lambda p, q: (p + q) % 6.25, spec(), None),
        (square_root_sum, spec(2, 2), None),
        (kalman, kalman_elements(np.random.default_rng(0), (9,)), "leaves 2 and 4 are symmetric"),
        (float_flags, (spec(),) * 2, "leaf 0 is 0 or 1"),
        (lambda p, q: jnp.minimum(p + q, 9), spec(dtype=np.int32), "is from 0 to 9"),
        (lambda p, q: p * q % 1009, spec(dtype=np.int32), "is from 0 to 1009"),
        (lambda p, q: (q[0], jnp.exp(-abs(q[0] - p[0])) * p[1] + q[1]), (spec(),) * 2, "ascending"),
    ],
)
def test_an_associative_combine_keeps_its_kernel(fn, elems, condition):
    plan = grout.scan_plan(fn, elems).platforms["cuda"]
    assert plan.path == "kernel", plan.reason
    assert condition in plan.reason if condition else "unless" not in plan.reason


@pytest.mark.parametrize("path", ["cpu", "symbolic", pytest.param("jit", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("flags", [[0, 0, 0, 1], [0, 0.1, 0.3]], ids=["inside", "outside"])
def test_data_outside_the_domain_takes_jaxs_tree(flags, path):
    rng = np.random.default_rng(0)
    elems = rng.choice(np.float32(flags), (2, 21)), rng.random((2, 21), np.float32)

    def program(scan, flags, x):
        value = lambda x: jax.vmap(lambda *elems: scan(float_flags, elems)[1])(flags, x)
        return value(x), jax.vjp(value, x)[1](x)

    want = jax.jit(functools.partial(program, jax.lax.associative_scan))(*elems)
    assert_close(run_on(path, program, *elems), want)


@pytest.mark.parametrize("reverse", [False, True])
def test_on_a_cpu_the_tree_for_such_data_does_not_grow_with_the_length(reverse):
    program = lambda scan, *elems: jax.vmap(lambda *x: scan(float_flags, x, reverse))(*elems)
    ours, rng = (
        jax.jit(functools.partial(program, grout.associative_scan)),
        np.random.default_rng(0),
    )
    short, long = (rng.random((2, 3, length), np.float32) for length in (13, 1500))
    lines = lambda elems: ours.lower(*elems).as_text().count("\n")
    if jax.default_backend() == "cpu":
        assert lines(short) == lines(long)
        [row] = grout.report(functools.partial(program, jax.lax.associative_scan), *long).rows
        assert {run.path for run in row.forward} == {"tree", "cpu"}
    want = jax.jit(functools.partial(program, jax.lax.associative_scan))(*short)
    assert_close(ours(*short), want)


def test_the_plan_says_when_a_combine_is_refuted():
    plan = grout.scan_plan(NOT_ASSOCIATIVE["smoothing"], spec())
    assert {platform.path for platform in plan.platforms.values()} == {"tree"}
    assert "not associative" in plan.reason


@pytest.mark.parametrize("path", ["jit", "symbolic", "shard_map"])
@pytest.mark.parametrize("width", [2, 96], ids=["fused", "on arrays"])
def test_a_pair_out_of_order_reaches_no_gradient(width, path):
    """Going back in time, the decay overflows."""
    rng, mesh = np.random.default_rng(0), jax.sharding.Mesh(jax.devices("cpu")[:4], "t")
    times = np.cumsum(rng.uniform(50, 99, (12, 1)), 0).astype(np.float32)
    x, mix = rng.random((12, width), np.float32), np.eye(width, dtype=np.float32)

    def loss(scan, times, x, rate):
        fn = lambda p, q: (q[0], jnp.exp(rate * (p[0] - q[0])) * p[1] @ mix + q[1])
        return (scan(fn, (times, x))[1] ** 2).sum()

    def split(scan, times, x, rate):
        along = functools.partial(scan, axis_name="t")
        total = lambda *args: jax.lax.psum(loss(along, *args), "t")
        specs = (jax.P("t"), jax.P("t"), jax.P())
        return jax.shard_map(total, mesh=mesh, in_specs=specs, out_specs=jax.P())(times, x, rate)

    gradient = lambda f: lambda scan, *args: jax.grad(f, (2, 3))(scan, *args, jnp.float32(2))
    program = gradient(split if path == "shard_map" else loss)
    want = jax.jit(functools.partial(gradient(loss), jax.lax.associative_scan))(times, x)
    if path == "symbolic":
        spec = lambda x: jax.ShapeDtypeStruct((length, x.shape[1]), x.dtype)
        (length,), ours = (
            jax.export.symbolic_shape("n"),
            functools.partial(program, grout.associative_scan),
        )
        got = jax.export.export(jax.jit(ours))(spec(times), spec(x)).call(times, x)
    else:
        got = run_on(path, program, times, x)
    assert_close(got, want)


@pytest.mark.parametrize("size", [2, 8, 9])
def test_one_stray_entry_spoils_the_symmetry(size):
    (symmetric,) = (x for x in domains.candidates([]) if x.description == "symmetric")
    x = symmetric.project(np.random.default_rng(0).random((5, size, size), np.float32))
    assert symmetric.holds(jnp.asarray(x)).all()
    for stray in (0.1, np.nan):
        assert not symmetric.holds(jnp.asarray(x).at[3, -1, -2].add(stray)).all()
