"""What the scan accepts and refuses, beside JAX's own; `scan_plan`; `check_associative`."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import checkify

import grout
from support.scan import CASES, affine, assert_close, gates, reference

X = np.arange(1, 13, dtype=np.float32).reshape(4, 3)
pytestmark = pytest.mark.usefixtures("stock")


def doubled_gradient(a, b):
    add = jax.custom_vjp(lambda a, b: a + b)
    add.defvjp(lambda a, b: (a + b, None), lambda _, g: (g, g))
    return add(a, b)


LIKE_STOCK = {
    "dict": lambda scan: scan(lambda p, q: jax.tree.map(jnp.add, p, q), {"a": X, "b": [X[:, 0]]}),
    "other_structure": lambda scan: scan(lambda p, q: [p[0] + q[0]], (X,)),
    "negative_axis": lambda scan: scan(affine, (X[:, :1].T, X.T), axis=-1),
    "positional": lambda scan: scan(jnp.add, X, True, 1),
    "length_0": lambda scan: scan(lambda a, b: 1 / 0, X[:0]),
    "length_1": lambda scan: scan(lambda a, b: 1 / 0, X[:1]),
    "empty_batch": lambda scan: scan(jnp.add, X[:, :0]),
    "numpy": lambda scan: scan(lambda a, b: np.maximum(np.asarray(a), np.asarray(b)), -X),
    "python_if": lambda scan: scan(lambda a, b: a + b if (a > 0).all() else b, X),
    "len": lambda scan: scan(lambda a, b: a.reshape(len(a), 3) + b, X),
    "weak": lambda scan: scan(jnp.add, jnp.broadcast_to(2.0, (5,))),
    "bool": lambda scan: scan(jnp.logical_xor, X % 3 == 0),
    "float8": lambda scan: scan(jnp.maximum, X.astype(jnp.float8_e4m3fn)),
    "int4": lambda scan: scan(jnp.maximum, (X % 5).astype(jnp.int4)),
    "custom_vjp": lambda scan: jax.grad(lambda x: scan(doubled_gradient, x).sum())(X),
    "vmap": lambda scan: jax.vmap(lambda a, x: scan(affine, (a, x)), (None, 1))(X[:, 0], X),
    "in_a_loop": lambda scan: jax.lax.fori_loop(0, 3, lambda _, x: scan(jnp.add, x), X),
    "disable_jit": lambda scan: jax.disable_jit()(scan)(jnp.add, X),
}


@pytest.mark.parametrize("name", LIKE_STOCK)
def test_gives_what_stock_gives(name):
    got, want = (LIKE_STOCK[name](s) for s in (grout.associative_scan, jax.lax.associative_scan))
    types = lambda tree: jax.tree.map(lambda x: jax.typeof(x), tree)
    assert types(got) == types(want)
    jax.tree.map(np.testing.assert_array_equal, got, want)


@pytest.mark.parametrize(
    ("fn", "elems", "axis", "error", "words"),
    [
        (None, X, 0, TypeError, "callable"),
        (affine, (X, X[:2]), 0, ValueError, "one length"),
        (jnp.add, X, 2, ValueError, "out of bounds"),
        (lambda a, b: (a + b).astype(int), X, 0, TypeError, "dtype"),
        (lambda a, b: (a + b)[:, :2], X, 0, TypeError, "shape"),
    ],
)
def test_refuses_what_stock_refuses(fn, elems, axis, error, words):
    with pytest.raises(error, match=words):
        grout.associative_scan(fn, elems, axis=axis)
    with pytest.raises(error):
        jax.lax.associative_scan(fn, elems, axis=axis)


def test_an_unknown_method_is_refused():
    with pytest.raises(ValueError, match="method must be one of"):
        grout.associative_scan(jnp.add, X, method="fastest")


def test_side_effects_happen_as_on_stock():
    def calls_under(scan):
        calls = []
        note = lambda a, b: (jax.debug.callback(lambda a: calls.append(a.tolist()), a), a + b)[1]
        jax.jit(lambda x: scan(note, x))(X[:, 0])
        jax.effects_barrier()
        return sorted(filter(None, calls))

    assert calls_under(grout.associative_scan) == calls_under(jax.lax.associative_scan) != []


def test_checkify_sees_inside_the_combine():
    checked = lambda a, b: (checkify.check((a < 3).all(), "too large"), a + b)[1]
    error, _ = checkify.checkify(lambda x: grout.associative_scan(checked, x))(X)
    assert "too large" in error.get()


def test_checkify_reports_a_nan_that_the_scan_makes():
    scan = checkify.checkify(lambda x: grout.associative_scan(jnp.add, x), checkify.nan_checks)
    assert scan(X)[0].get() is None
    assert "nan" in scan(np.array([np.inf, -np.inf], np.float32))[0].get()


EAGER = {
    "a fresh lambda": lambda scan, k: scan(lambda a, b: jnp.logaddexp(a, b), jnp.asarray(X)),
    "a closed-over float": lambda scan, k: scan(lambda a, b: a + b + a * b / (3 + k), X),
    "a closed-over integer": lambda scan, k: scan(lambda a, b: a * b % (7 + k), X.astype(int) % 7),
    "large elements": lambda scan, k: scan(jnp.matmul, jnp.ones((8, 12, 12)) / (12 + k)),
    "a gradient": lambda scan, k: jax.grad(lambda x: scan(lambda a, b: a * b / (3 + k), x).sum())(
        X
    ),
}


@pytest.mark.parametrize("name", EAGER)
def test_a_call_outside_jit_compiles_only_the_first_time(name):
    want = EAGER[name](jax.lax.associative_scan, 4)
    compiles = []
    listen = lambda event, *_, **__: compiles.append(event) if "backend_compile" in event else None
    EAGER[name](grout.associative_scan, 0)
    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        assert_close(EAGER[name](grout.associative_scan, 4), want)
        assert not compiles
        jax.jit(lambda x: x + 1)(X)
        assert compiles
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)


@pytest.mark.slow
@pytest.mark.parametrize("length", [2, 3, 5, 6, 7, 300, 1025])
def test_elements_too_large_to_fuse(length):
    elems = np.random.default_rng(0).dirichlet(np.full(9, 0.3), (length, 9)).astype(np.float32)
    got = jax.jit(lambda x: grout.associative_scan(jnp.matmul, x, length % 3 == 0))(elems)
    assert_close(got, reference(jnp.matmul, elems, length % 3 == 0), 1e-4)


def nested_loops(p, q):
    repeat = lambda f: lambda c: jax.lax.fori_loop(0, 60, lambda _, c: f(c), c)
    return repeat(repeat(repeat(repeat(lambda c: jnp.maximum(c, q)))))(p)


def spec(*shape):
    return jax.ShapeDtypeStruct(shape, np.float32)


@pytest.mark.parametrize(
    ("fn", "elems", "path", "words"),
    [
        (affine, (spec(999, 64),) * 2, "kernel", "one pass"),
        (CASES["hmm"].fn, spec(999, 4, 4), "kernel", "two passes"),
        (jnp.matmul, spec(999, 64, 64), "kernel", "a group of"),
        (jnp.matmul, spec(999, 256, 256), "portable", "65536 scalars"),
        (lambda a, b: jnp.fft.fft(a).real + b, spec(999, 4), "portable", "`fft`"),
        (lambda a, b: a + b[::-1], spec(999), "tree", "along the scan axis"),
        (nested_loops, spec(999), "portable", "loops unroll into"),
        (jnp.add, spec(1), "none", "nothing to combine"),
        (jnp.add, spec(*jax.export.symbolic_shape("n")), "portable", "export_kernels"),
    ],
)
def test_the_plan_names_the_path_and_the_reason(fn, elems, path, words):
    plan = grout.scan_plan(fn, elems)
    assert plan.platforms["cuda"].path == path
    assert words in plan.platforms["cuda"].reason
    assert f"cuda: {path}, because" in str(plan)
    assert plan.platforms["tpu"].path != "kernel"


@pytest.mark.parametrize("size", [4, 8, 9, 256])
def test_the_plan_agrees_with_the_lowering_and_the_export(size):
    grout.install(export_kernels=True)
    elems = spec(999, size, size)
    plans = grout.scan_plan(jnp.matmul, elems).platforms
    scan = jax.jit(lambda x: grout.associative_scan(jnp.matmul, x))
    assert (plans["cuda"].path == "kernel") == (size < 256)
    for platform in ("cuda", "tpu"):
        lowered = scan.trace(elems).lower(lowering_platforms=(platform,)).as_text()
        exported = jax.export.export(scan, platforms=[platform])(elems).mlir_module()
        assert ("mosaic" in lowered) == ("mosaic" in exported) == (plans[platform].path == "kernel")


def test_a_large_combine_under_vmap():
    elems = np.random.default_rng(0).dirichlet(np.ones(8), (2, 5, 8)).astype(np.float32)
    got = jax.jit(jax.vmap(lambda x: grout.associative_scan(jnp.matmul, x)))(elems)
    assert_close(got, reference(jnp.matmul, elems, axis=1))


@pytest.mark.parametrize(
    ("fn", "elems", "words"),
    [(jnp.add, X, "the platform is cpu"), (jnp.matmul, np.ones((4, 64, 64)), "4096 scalars")],
)
def test_method_kernel_raises_with_the_reason(fn, elems, words):
    with jax.default_device(jax.devices("cpu")[0]), pytest.raises(NotImplementedError, match=words):
        grout.associative_scan(fn, elems, method="kernel")


@pytest.mark.parametrize("name", CASES)
def test_check_associative_passes_real_combines(name):
    case = CASES[name]
    assert grout.check_associative(case.fn, case.data(np.random.default_rng(0), (4,))) is None


@pytest.mark.parametrize(
    "fn", [lambda p, q: (p[0], p[1] - q[1]), lambda p, q: (p[0] * q[0], p[0] * p[1] + q[1])]
)
def test_check_associative_names_the_leaf_that_differs(fn):
    with pytest.raises(AssertionError, match=r"not associative.*elems\[1\]"):
        grout.check_associative(fn, gates(np.random.default_rng(0), (3, 20)), axis=1)


@pytest.mark.parametrize("size", [4, 16])
def test_check_associative_allows_for_cancellation_in_a_product(size):
    elems = np.random.default_rng(size).standard_normal((4096, size, size), np.float32)
    assert grout.check_associative(jnp.matmul, elems) is None


def test_check_associative_needs_three_elements():
    with pytest.raises(ValueError, match="at least 3"):
        grout.check_associative(jnp.add, X[:2])
