"""Scans of wide elements, and derivatives that one thread cannot hold, give stock JAX's values."""

import functools
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import grout
from grout._jax import absent_gpu
from support import scan as combines
from support.loops import gradient_of, on_stock, run_fast
from support.scan import assert_close, kalman, log_matmul
from support.wide import cases, normal, watching_scans

pytestmark = pytest.mark.usefixtures("stock")


def scanning(combine, **options):
    return lambda elems: lax.associative_scan(combine, elems, **options)


def stochastic(*shape):
    return combines.stochastic(np.random.default_rng(0), shape[:-1], shape[-1])


def kalman_elements(*shape):
    return combines.kalman_elements(np.random.default_rng(0), shape[:-1], shape[-1])


def affine(p, q):
    return q[0] @ p[0], jnp.matvec(q[0], p[1]) + q[1]


def with_counts(p, q):
    return p[0] @ q[0], p[1] + q[1], p[2] ^ q[2]


def through(mix, elems):
    return lax.associative_scan(lambda a, b: a @ mix @ b, elems)


def unused_logarithms(elems):
    """The second leaf's derivative is infinite, and only the first leaf is used."""
    combine = lambda p, q: (p[0] @ q[0], jnp.sqrt(p[1] * q[1] * p[0]))
    return lax.associative_scan(combine, (elems, jnp.zeros_like(elems)))[0]


products = scanning(jnp.matmul)
PROGRAMS = {
    "mat12": (products, stochastic(70, 12)),
    "mat12_long": (products, stochastic(40_001, 12)),
    "mat9_rows": (scanning(jnp.matmul, reverse=True, axis=1), stochastic(5, 513, 9)),
    "mat32_grad": (gradient_of(products), stochastic(100, 32)),
    "mat64": (products, stochastic(300, 64)),
    "mat7_grad": (gradient_of(products), stochastic(17, 7)),
    "mat7_long_grad": (gradient_of(products), stochastic(4096, 7)),
    "hmm4_grad": (gradient_of(scanning(log_matmul, reverse=True, axis=1)), normal(2, 16, 4, 4)),
    "hmm10_grad": (gradient_of(scanning(log_matmul)), normal(77, 10, 10) - 2.3),
    "kalman8": (scanning(kalman), kalman_elements(999, 8)),
    "kalman3_grad": (gradient_of(scanning(kalman)), kalman_elements(19, 3)),
    "kalman8_grad": (gradient_of(scanning(kalman)), kalman_elements(17, 8)),
    "affine_grad": (gradient_of(scanning(affine)), (stochastic(65, 10), normal(65, 10))),
    "shared_matrices": (scanning(affine), (stochastic(65, 1, 10), normal(65, 6, 10))),
    "integers_grad": (
        gradient_of(
            lambda x: scanning(with_counts)((x, (x[:, 0] * 99).astype(int), x[:, 1] > 0.1))
        ),
        stochastic(50, 10),
    ),
    "not_associative": (scanning(lambda a, b: jnp.tanh(a @ b - b.mT)), normal(23, 4, 4)),
    "closed_over": (through, stochastic(10), stochastic(50, 10)),
    "unused_leaf_grad": (gradient_of(unused_logarithms), stochastic(33, 9)),
    "jvp": (lambda x: jax.jvp(products, [x], [x * x]), stochastic(20, 10)),
    "vmap_grad": (jax.vmap(gradient_of(products), 1), stochastic(20, 3, 10)),
    "vmap_closed_over": (jax.vmap(through, (0, None)), stochastic(3, 10), stochastic(20, 10)),
    "jacrev": (jax.jacrev(lambda x: products(x)[-1, 0, :3]), stochastic(20, 10)),
    "checkpoint": (gradient_of(jax.checkpoint(products)), stochastic(20, 10)),
    "bfloat16": (products, stochastic(40, 11).astype(jnp.bfloat16)),
}
SIMULATED = ("mat12", "mat7_grad", "hmm4_grad", "not_associative", "jvp")


def assert_in_groups(path, program, *args, tolerance=1e-4):
    with watching_scans() as plans:
        got, _ = run_fast(path, program, *args)
    assert plans
    assert not [x for x in plans if isinstance(x, str)]
    assert_close(got, on_stock(program, *args), tolerance)
    return plans


@cases(PROGRAMS, SIMULATED)
def test_groups_give_stock_values(path, name):
    assert_in_groups(path, *PROGRAMS[name], tolerance=5e-2 if name == "bfloat16" else 3e-4)


@cases(["mat12", "hmm4_grad", "mat9_rows", "affine_grad", "kalman8_grad"], ["mat12", "hmm4_grad"])
def test_the_lowest_level_may_have_a_kernel_of_its_own(path, name):
    with mock.patch("grout._backends.gpu.groups.scans._LARGE_BYTES", 0):
        plans = assert_in_groups(path, *PROGRAMS[name], tolerance=3e-4)
    assert all(len(plan.kernels[1].parts) == 2 for plan in plans)


@cases([32, 48, 64], [32])
def test_products_take_tensor_cores_only_where_the_precision_allows(path, name):
    elems = stochastic(16, name)
    with jax.default_matmul_precision("default"):
        (plan,) = assert_in_groups(path, products, elems, tolerance=2e-3)
    assert "tensor cores" in plan.describe()
    assert "tensor cores" not in grout.scan_plan(jnp.matmul, elems).platforms["cuda"].reason


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("combine", "elems"),
    [(jnp.matmul, stochastic(2**14, 7)), (log_matmul, normal(2**16, 4, 4) + 3)],
    ids=["products", "log-space"],
)
def test_a_long_gradient_errs_at_most_four_times_as_much_as_stock(combine, elems):
    weights = normal(*elems.shape, seed=1) + 1
    program = lambda x: jax.vjp(scanning(combine), x)[1](weights.astype(x.dtype))[0]
    with jax.enable_x64(True):
        exact = np.asarray(on_stock(program, elems.astype(float)))
    ours, stock = (
        np.linalg.norm(f(elems) - exact) for f in (grout.fast(program), jax.jit(program))
    )
    assert ours < 4 * stock


@pytest.mark.parametrize(
    "program",
    [
        gradient_of(gradient_of(products)),
        gradient_of(lambda x: through(x[0], x)),
        lambda x: jax.linear_transpose(scanning(lambda a, b: a.mT + b), x)(x),
    ],
    ids=["second-order", "closed-over", "transpose"],
)
@pytest.mark.slow
def test_other_derivatives_are_those_of_jaxs_tree(program):
    elems = stochastic(16, 9)
    assert_close(grout.fast(functools.partial(program))(elems), on_stock(program, elems))


def test_the_gradient_of_a_likelihood_has_kernels_both_ways():
    likelihood = lambda x: jax.nn.logsumexp(scanning(log_matmul)(x)[-1, 0])
    spec = jax.ShapeDtypeStruct((4096, 4, 4), "f")
    rows = grout.report(jax.value_and_grad(likelihood), spec, platform="cuda").rows
    assert [run.path for row in rows for run in row.forward + row.backward] == ["kernel", "kernel"]


@pytest.mark.compiles
def test_groups_compile():
    program = grout.fast(gradient_of(products))
    with jax.default_matmul_precision("default"):
        text = absent_gpu.compile_for_h100(program, stochastic(16, 32)).as_text()
    # A tree of 16 has 4 launches up and 5 down. The backward pass takes the forward pass's totals.
    assert text.count('custom_call_target="mosaic_gpu') == 2 * (4 + 5)
    assert " copy(" not in text
