"""Combines, their data, a float64 loop to compare with, and a way to run each path."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import grout
from grout._api import route
from grout._backends import gpu
from grout._ir.declined import Declined


def affine(p, q):
    return p[0] * q[0], q[0] * p[1] + q[1]


def log_affine(p, q):
    return p[0] + q[0], jnp.logaddexp(q[0] + p[1], q[1])


def segmented(p, q):
    return p[0] | q[0], jnp.where(q[0], q[1], p[1] + q[1])


def running_argmax(p, q):
    return jnp.maximum(p[0], q[0]), jnp.where(q[0] > p[0], q[1], p[1])


def log_matmul(a, b):
    return jax.nn.logsumexp(a[..., :, :, None] + b[..., None, :, :], axis=-2)


def compose(f, g):
    return jnp.take_along_axis(g, f, axis=-1)


def kalman(i, j):
    (a1, b1, c1, e1, j1), (a2, b2, c2, e2, j2) = i, j
    mix, times = jnp.eye(a1.shape[-1], dtype=a1.dtype) + c1 @ j2, jnp.matvec
    right, left = jnp.linalg.solve(mix.mT, a2.mT).mT, jnp.linalg.solve(mix, a1).mT
    return (
        right @ a1,
        times(right, b1 + times(c1, e2)) + b2,
        right @ c1 @ a2.mT + c2,
        times(left, e2 - times(j2, b1)) + e1,
        left @ j2 @ a1 + j1,
    )


def uniform(rng, shape, low=-1.0, high=1.0, dtype=np.float32):
    return rng.uniform(low, high, shape).astype(dtype)


def gates(rng, shape, dtype=np.float32):
    return uniform(rng, shape, 0.6, 1.0, dtype), uniform(rng, shape, dtype=dtype)


def rotations(rng, shape):
    a = rng.uniform(0.8, 1, shape) * np.exp(1j * rng.uniform(0, 6, shape))
    return a.astype(np.complex64), (uniform(rng, shape) + 1j * uniform(rng, shape)).astype(
        np.complex64
    )


def stochastic(rng, shape, k):
    return rng.dirichlet(np.full(k, 0.3), (*shape, k)).astype(np.float32)


def kalman_elements(rng, shape, k=2):
    square, vector = (lambda: uniform(rng, (*shape, k, k))), (lambda: uniform(rng, (*shape, k)))
    definite = lambda m: m @ m.mT / k
    return square() / k, vector(), definite(square()), vector(), definite(square())


@dataclasses.dataclass(frozen=True)
class Case:
    fn: Callable
    data: Callable
    """From a generator and a shape, to elements whose leaves start with that shape."""
    tolerance: float = 2e-5


CASES = {
    "affine": Case(affine, gates),
    "bf16": Case(affine, lambda r, s: gates(r, s, jnp.bfloat16), 2e-2),
    "complex": Case(affine, rotations),
    "log": Case(log_affine, lambda r, s: (uniform(r, s, -1, 0), uniform(r, s))),
    "segmented": Case(segmented, lambda r, s: (r.random(s) < 0.05, uniform(r, s))),
    "argmax": Case(
        running_argmax, lambda r, s: (uniform(r, s), r.integers(0, 2**16, s, np.uint16))
    ),
    "int8": Case(
        affine, lambda r, s: (r.integers(-99, 99, s, np.int8) | 1, r.integers(-99, 99, s, np.int8))
    ),
    "shared_decay": Case(affine, lambda r, s: (uniform(r, (*s, 1), 0.6), uniform(r, (*s, 3)))),
    "matmul": Case(jnp.matmul, lambda r, s: stochastic(r, s, 2), 1e-4),
    "hmm": Case(log_matmul, lambda r, s: np.log(stochastic(r, s, 3) + 1e-6), 1e-4),
    "machine": Case(compose, lambda r, s: np.argsort(r.random((*s, 3))).astype(np.int32)),
    "kalman": Case(kalman, kalman_elements, 1e-4),
}


def widened(x):
    x = np.asarray(x)
    if not jnp.issubdtype(x.dtype, jnp.inexact):
        return x
    return x.astype(np.complex128 if x.dtype.kind == "c" else np.float64)


def loop_scan(fn, elems, reverse=False, axis=0):
    """A fold, one position after another."""
    rows = jax.tree.map(lambda x: jnp.moveaxis(jnp.expand_dims(x, axis + 1), axis, 0), elems)
    direction = -1 if reverse else 1
    first, rest = (
        jax.tree.map(lambda x, k=k: x[::direction][k], rows) for k in (0, slice(1, None))
    )
    later = jax.lax.scan(lambda carry, row: (fn(carry, row),) * 2, first, rest)[1]
    join = lambda a, b: jnp.moveaxis(jnp.concatenate([a[None], b])[::direction], 0, axis)
    return jax.tree.map(lambda a, b: join(a, b).squeeze(axis + 1), first, later)


def reference(fn, elems, reverse=False, axis=0):
    """The fold in float64, on the CPU."""
    with jax.enable_x64(True), jax.default_device(jax.devices("cpu")[0]):
        scan = jax.jit(lambda elems: loop_scan(fn, elems, reverse, axis))
        return jax.tree.map(np.asarray, scan(jax.tree.map(widened, elems)))


def assert_close(got, want, tolerance=2e-5):
    for ours, theirs in zip(*(map(widened, jax.tree.leaves(x)) for x in (got, want)), strict=True):
        assert ours.shape == theirs.shape
        if ours.dtype.kind in "biu":
            np.testing.assert_array_equal(ours, theirs)
        else:
            scale = np.abs(theirs[np.isfinite(theirs)]).max(initial=1)
            np.testing.assert_allclose(ours, theirs, rtol=0, atol=tolerance * scale)


@contextlib.contextmanager
def simulated_gpu():
    """While it lasts, what is lowered with method="kernel" runs the kernel in the simulator."""
    from grout._backends.gpu import kernel, module
    from grout._backends.gpu.serial import launch, plan
    from support.scan_simulator import simulate

    def call(code, operands, results, aliases):
        # A callback would narrow 64-bit arrays, so they pass as pairs of words.
        as_words = lambda x: x.ravel().view(np.uint32) if x.dtype.itemsize >= 8 else x
        words = jax.eval_shape(lambda xs: [as_words(x) for x in xs], results)
        run = lambda *arrays: simulate(*code, arrays, words, aliases)
        found = jax.pure_callback(run, words, *map(as_words, operands))
        return [x.view(y.dtype).reshape(y.shape) for x, y in zip(found, results, strict=True)]

    with (
        mock.patch.object(gpu, "why_unavailable", lambda request: None),
        mock.patch.object(kernel, "build_module", lambda *code: code[:2]),
        mock.patch.object(kernel.mosaic_module, "call_kernel", call),
        mock.patch.object(module, "_blocks_in_turns", lambda *_: 3),
        mock.patch.object(launch, "_blocks_in_turns", lambda _: 2),
        # A block takes as long to simulate whatever its size.
        mock.patch.object(plan, "_MIN_THREADS", plan.THREADS),
    ):
        yield


def decline(*_):
    raise Declined("the test asks for it")


PATHS = [
    "cpu",
    "portable",
    "unfused",
    "symbolic",
    "simulated",
    pytest.param("kernel", marks=pytest.mark.gpu),
]


def run_on(path, program, *args):
    """Runs `program(scan, *args)` under jit, where `scan` is grout's on the given path."""
    method = {"portable": "portable", "simulated": "kernel", "kernel": "kernel"}.get(path, "auto")
    jitted = jax.jit(
        functools.partial(program, functools.partial(grout.associative_scan, method=method))
    )
    with contextlib.ExitStack() as stack:
        if path in ("cpu", "simulated"):
            stack.enter_context(jax.default_device(jax.devices("cpu")[0]))
        if path == "simulated":
            stack.enter_context(simulated_gpu())
        if path == "unfused":
            stack.enter_context(mock.patch.object(route, "read_combine", decline))
        if path == "symbolic":
            jitted = export_symbolically(jitted, args).call
        return jax.block_until_ready(jitted(*args))


def export_symbolically(jitted, args):
    """Each size of the first leaf becomes a symbol, but for those of an element."""
    first, scope = jax.tree.leaves(args)[0], jax.export.SymbolicScope()
    rank = min(x.ndim for x in jax.tree.leaves(args))
    sizes = [n for n in first.shape[:rank] if n > 4]
    names = {n: jax.export.symbolic_shape(f"d{n}", scope=scope)[0] for n in sizes}
    spec = lambda x: jax.ShapeDtypeStruct([names.get(n, n) for n in x.shape], x.dtype)
    return jax.export.export(jitted)(*jax.tree.map(spec, args))
