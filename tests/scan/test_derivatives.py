"""Derivatives of the scan, against stock JAX's, a float64 loop's and finite differences."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import jet
from jax.test_util import check_grads

import grout
from grout._jax import absent_gpu
from support.scan import CASES, affine, assert_close, gates, log_matmul, loop_scan, run_on, widened

pytestmark = [pytest.mark.usefixtures("stock"), pytest.mark.filterwarnings("error:Casting")]
ON_GPU = pytest.param("kernel", marks=pytest.mark.gpu)
SMOOTH = ["affine", "complex", "log", "segmented", "argmax", "shared_decay", "matmul", "hmm"]


def loss_of(scan, fn, reverse=False):
    floats = lambda tree: [x for x in jax.tree.leaves(tree) if jnp.issubdtype(x.dtype, jnp.inexact)]
    return lambda elems: sum(jnp.sin(x).real.sum() for x in floats(scan(fn, elems, reverse)))


def gradient(scan, fn, elems, reverse=False):
    found = jax.grad(loss_of(scan, fn, reverse), allow_int=True)(elems)
    return [x for x in jax.tree.leaves(found) if x.dtype != jax.dtypes.float0]


def in_float64(program, *args):
    with jax.enable_x64(True), jax.default_device(jax.devices("cpu")[0]):
        return jax.jit(lambda *args: program(loop_scan, *args))(*jax.tree.map(widened, args))


@pytest.mark.parametrize(
    ("name", "path"),
    [
        *((name, "cpu") for name in [*SMOOTH, "kalman"]),
        *(pytest.param(name, "kernel", marks=pytest.mark.gpu) for name in SMOOTH),
        *[("log", "portable"), ("segmented", "symbolic"), ("affine", "unfused")],
        *[("segmented", "simulated"), ("hmm", "simulated")],
    ],
)
def test_gradient_matches_a_float64_loop(name, path):
    case, reverse = CASES[name], len(name) % 2 == 0
    elems = case.data(np.random.default_rng(0), (3 if name == "kalman" else 37, 5))
    program = lambda scan, elems: gradient(scan, case.fn, elems, reverse)
    assert_close(run_on(path, program, elems), in_float64(program, elems), 5 * case.tolerance)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["complex", "log", "matmul"])
def test_second_order_against_finite_differences(name):
    case = CASES[name]
    with jax.enable_x64(True):
        elems = jax.tree.map(widened, case.data(np.random.default_rng(1), (6, 2)))
        check_grads(jax.jit(lambda x: grout.associative_scan(case.fn, x)), (elems,), order=2)


def with_rate(scan, x, rate):
    fn = lambda p, q: (p[0] + q[0], p[1] * jnp.exp(-rate * q[0]) + q[1])
    return jnp.sin(scan(fn, (jnp.abs(x), x))[1]).sum()


def squares(scan, a, x):
    return (scan(affine, (a, x))[1] ** 2).sum()


PROGRAMS = {
    "closed_over": lambda scan, a, x: jax.grad(with_rate, (1, 2))(scan, x, a[0]),
    "broadcast": lambda scan, a, x: jax.grad(
        lambda a: squares(scan, jnp.broadcast_to(a, x.shape), x)
    )(a[0]),
    "shared_second_order": lambda scan, a, x: jax.hessian(
        lambda a: squares(scan, a, x) + jax.grad(squares, (1, 2))(scan, a, x)[1].var()
    )(a[:, :1]),
    "real_into_complex": lambda scan, a, x: jax.grad(
        lambda a: jnp.abs(scan(affine, (a, x * (1 + 1j)))[1]).sum()
    )(a),
    "forward": lambda scan, a, x: jax.jvp(lambda a: scan(affine, (a, x)), (a,), (x,))[1],
    "jacobian": lambda scan, a, x: jax.jacrev(lambda a: scan(affine, (a, x[:, 0]))[1])(a[:, 0]),
    "hessian": lambda scan, a, x: jax.hessian(squares, 1)(scan, a[:, 0], x[:, 0]),
    "grad_of_grad": lambda scan, a, x: jax.grad(lambda x: jax.grad(squares, 1)(scan, a, x).var())(
        x
    ),
    "vmap": lambda scan, a, x: jax.vmap(jax.grad(lambda x: squares(scan, a[:, 0], x)), 1)(x),
    "remat": lambda scan, a, x: jax.grad(jax.remat(lambda a: squares(scan, a, x)))(a),
    "in_a_loop": lambda scan, a, x: jax.grad(
        lambda a: jax.lax.fori_loop(0, 2, lambda _, x: scan(affine, (a, x))[1], x).sum()
    )(a),
}


@pytest.mark.parametrize("path", ["cpu", ON_GPU])
@pytest.mark.parametrize("name", PROGRAMS)
def test_transformations(name, path):
    elems = gates(np.random.default_rng(2), (11, 3))
    assert_close(run_on(path, PROGRAMS[name], *elems), in_float64(PROGRAMS[name], *elems))


@pytest.mark.parametrize("path", ["cpu", ON_GPU])
def test_linear_transpose(path):
    a, x = gates(np.random.default_rng(3), (11, 3))
    of_sum = lambda scan, x: jax.linear_transpose(lambda x: scan(jnp.add, x), x)(x)
    assert_close(run_on(path, of_sum, x), x[::-1].cumsum(0)[::-1])
    of_gated = lambda scan, x: jax.linear_transpose(lambda x: scan(affine, (a, x))[1], x)(x)
    want = jax.vjp(lambda x: loop_scan(affine, (a, x))[1], x)[1](x)
    assert_close(run_on(path, of_gated, x), want)


def test_jet():
    a, x = gates(np.random.default_rng(4), (5,))
    function = lambda scan: lambda a: scan(affine, (a, a * x))[1]
    series = jax.jit(lambda a: jet.jet(function(grout.associative_scan), (a,), ([x, 0 * x],)))(a)
    along = lambda t: function(loop_scan)(a + t * x)
    derivatives = lambda t: [along(t), jax.jacfwd(along)(t), jax.jacfwd(jax.jacfwd(along))(t)]
    assert_close(series, jax.jit(derivatives)(0.0))


@pytest.mark.parametrize("path", ["cpu", "simulated", ON_GPU])
def test_ties_in_max_share_the_gradient_as_a_loop_does(path):
    x = np.array([1, 3, 3, 2, 3, 5, 5, 0], np.float32)
    program = lambda scan, x: jax.jacrev(lambda x: scan(jnp.maximum, x))(x)
    assert_close(run_on(path, program, x), in_float64(program, x))


def max_plus(a, b):
    return (a[..., :, :, None] + b[..., None, :, :]).max(-2)


def log_matmul_of_leaves(p, q):
    entry = lambda i, k: jnp.logaddexp(p[2 * i] + q[k], p[2 * i + 1] + q[2 + k])
    return tuple(entry(i, k) for i in range(2) for k in range(2))


@pytest.mark.parametrize(
    ("fn", "states", "path"),
    [(log_matmul, 2, "jit"), (log_matmul, 3, "symbolic"), (max_plus, 3, "jit")],
)
def test_the_gradient_of_a_long_log_likelihood_keeps_its_digits(fn, states, path):
    """A loop in float32 is off by 3e-4 here, and picks other paths in max-plus."""
    x = np.random.default_rng(6).uniform(-4, -1, (2**14, states, states)).astype(np.float32)
    program = lambda scan, x: jax.grad(lambda x: scan(fn, x)[-1].sum())(x)
    got, want = run_on(path, program, x), in_float64(program, x)
    assert np.linalg.norm(got - np.asarray(want)) < 2e-5 * np.linalg.norm(want)


def best_subarray(p, q):
    """Its sum, and its best prefix, suffix and part."""
    prefix, suffix = jnp.maximum(p[1], p[0] + q[1]), jnp.maximum(q[2], p[2] + q[0])
    return p[0] + q[0], prefix, suffix, jnp.maximum(jnp.maximum(p[3], q[3]), p[2] + q[1])


def rescaled_matmul(a, b):
    return a @ b / (a @ b).max((-2, -1), keepdims=True)


SCALARS, MATRICES = jax.ShapeDtypeStruct((99,), "f4"), jax.ShapeDtypeStruct((99, 3, 3), "f4")


@pytest.mark.parametrize(
    ("fn", "elems", "is_tree"),
    [
        (log_matmul_of_leaves, (SCALARS,) * 4, True),
        (lambda a, b: log_matmul(a / 0.3, b / 0.3) * 0.3, MATRICES, True),
        (lambda a, b: -max_plus(-a, -b), MATRICES, True),
        (lambda a, b: jnp.minimum(a[..., None], b[..., None, :, :]).max(-2), MATRICES, False),
        (rescaled_matmul, jax.ShapeDtypeStruct((99, 2, 2), "f4"), False),
        (CASES["log"].fn, (SCALARS,) * 2, False),
        (best_subarray, (SCALARS,) * 4, False),
    ],
)
def test_only_totals_that_feed_one_another_leave_their_derivative_to_the_tree(fn, elems, is_tree):
    plan = grout.scan_plan(fn, elems).platforms["cuda"]
    assert plan.path == "kernel"
    assert ("compares running totals" in plan.reason) == is_tree


@pytest.mark.parametrize("size", [1, 9], ids=["fused", "on arrays"])
def test_an_export_saved_with_its_derivatives(size):
    loss = lambda scan, x: jnp.sin(scan(jnp.matmul, x)).sum()
    spec = jax.ShapeDtypeStruct(jax.export.symbolic_shape(f"n, {size}, {size}"), np.float32)
    exported = jax.export.export(jax.jit(lambda x: loss(grout.associative_scan, x)))(spec)
    order = 2 if size == 1 else 1
    loaded = jax.export.deserialize(exported.serialize(vjp_order=order))
    derivative = lambda f: jax.grad(f if order == 1 else lambda x: jax.grad(f)(x).var())
    x = np.random.default_rng(5).uniform(0.8, 1.2, (19, size, size)).astype(np.float32) / size
    want = in_float64(lambda scan, x: derivative(lambda x: loss(scan, x))(x), x)
    assert_close(jax.jit(derivative(loaded.call))(x), want, 1e-4)


def compiled_for_h100(function, *shapes):
    return absent_gpu.compile_for_h100(function, *(jax.ShapeDtypeStruct(s, "f4") for s in shapes))


@pytest.mark.compiles
def test_the_backward_pass_is_one_kernel_and_copies_nothing():
    shape = (4, 512, 1024)
    value = lambda a, x: grout.associative_scan(affine, (a, x), axis=1)[1]
    compiled = compiled_for_h100(lambda a, x: jax.vjp(value, a, x)[1](x), shape, shape)
    assert compiled.as_text().count('custom_call_target="mosaic_gpu_v2"') == 2
    assert compiled.memory_analysis().temp_size_in_bytes < 1.1 * 4 * np.prod(shape)


@pytest.mark.compiles
def test_a_broadcast_decay_is_not_materialised_nor_is_its_cotangent():
    shape = (16, 8192, 512)

    def layer(rate, x):
        decay = jnp.exp(-jnp.broadcast_to(rate, x.shape[1:]))
        return jax.vmap(lambda x: grout.associative_scan(affine, (decay, x))[1])(x)

    compiled = compiled_for_h100(layer, shape[2:], shape)
    assert compiled.memory_analysis().temp_size_in_bytes < 4 * np.prod(shape[1:]) / 4
    compiled = compiled_for_h100(lambda r, x: jax.vjp(layer, r, x)[1](x), shape[2:], shape)
    assert compiled.memory_analysis().temp_size_in_bytes < 1.1 * 4 * np.prod(shape)
