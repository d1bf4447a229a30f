"""`grout.fast` and `install(fast=True)`: what they reach, what they leave, and under what."""

import threading

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental import checkify
from jax.sharding import AxisType, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import grout
from grout._jax import absent_gpu
from support.loops import (
    DIFFERENTIABLE,
    OTHERS,
    PATHS,
    always_in_chunks,
    assert_fuses,
    dense_cell,
    gated,
    gradient_of,
    on_stock,
    reasons,
    spiking,
    uniform,
    watching,
)
from support.scan import affine, assert_close, simulated_gpu

pytestmark = pytest.mark.usefixtures("stock")
X = uniform(20, 16)


def for_cuda(function, *args):
    return jax.jit(function).trace(*args).lower(lowering_platforms=("cuda",)).as_text()


def kernels_and_loops(function, *args):
    text = for_cuda(function, *args)
    return text.count("@mosaic_gpu_v2"), text.count("stablehlo.while")


def neuron(x):
    return spiking(0.9, x)[1]


def total(f):
    return lambda x: jnp.sin(f(x)).sum()


TRANSFORMS = {
    "jit": lambda f: f,
    "vmap": lambda f: lambda x: jax.vmap(f)(jnp.stack([x, 2 * x])),
    "grad": lambda f: jax.grad(total(f)),
    "jvp": lambda f: lambda x: jax.jvp(f, (x,), (x,)),
    "remat": lambda f: jax.grad(total(jax.checkpoint(f))),
    "second order": lambda f: jax.grad(total(jax.grad(total(f)))),
    "forward over reverse": lambda f: lambda x: jax.jvp(jax.grad(total(f)), (x,), (x,))[1],
    "cond": lambda f: lambda x: lax.cond(x[0, 0] > 0, f, jnp.sin, x),
}


@pytest.mark.parametrize("name", TRANSFORMS)
def test_transformations_from_outside_keep_the_kernel(name):
    ours = TRANSFORMS[name](grout.fast(neuron))
    kernels, loops = kernels_and_loops(ours, X)
    assert kernels and not loops
    with jax.default_device(jax.devices("cpu")[0]), simulated_gpu():
        got = jax.jit(lambda x: TRANSFORMS[name](grout.fast(neuron))(x))(X)
    assert_close(got, on_stock(TRANSFORMS[name](neuron), X), 1e-4)


@pytest.mark.parametrize("name", ["jit", "vmap", "grad", "remat"])
def test_outside_jit(name):
    assert_close(TRANSFORMS[name](grout.fast(neuron))(X), on_stock(TRANSFORMS[name](neuron), X))


def test_checkify_and_refs_pass_through():
    checked = grout.fast(lambda x: (checkify.check(x.sum() < 0, "too large"), neuron(x))[1])
    assert "too large" in checkify.checkify(checked)(X)[0].get()
    ref = jax.new_ref(jnp.zeros_like(X))
    grout.fast(lambda ref, x: ref.__setitem__(..., neuron(x)))(ref, X)
    assert_close(ref[...], on_stock(neuron, X))


def test_other_arguments_stay_python_values_and_compile_once():
    traces = []

    @grout.fast
    def scaled(x, steps, *, mode):
        """Its docstring."""
        traces.append(mode)
        return {"sum": jnp.sum, "max": jnp.max}[mode](x[:steps])

    results = [scaled(X, 3, mode=mode) for mode in ("sum", "max", "sum")]
    assert_close(results, [X[:3].sum(), X[:3].max(), X[:3].sum()])
    assert (traces, scaled.__doc__) == (["sum", "max"], "Its docstring.")
    with pytest.raises(TypeError, match="takes a function"):
        grout.fast(3)


def test_it_reaches_scans_and_cumsum_and_leaves_jax_as_it_was():
    inner = jax.jit(lambda x: lax.associative_scan(affine, (x, x))[1])
    x, seen = jax.ShapeDtypeStruct((512, 256), np.float32), []
    whole = lambda x: neuron(inner(x).cumsum(0))

    def with_another_thread(x):
        other = threading.Thread(target=lambda: seen.append(kernels_and_loops(inner, X)))
        other.start(), other.join()
        return whole(x)

    before = for_cuda(whole, x)
    assert kernels_and_loops(grout.fast(with_another_thread), x) == (2, 0)  # The first two fuse.
    assert seen == [(0, 0)]
    jax.clear_caches()
    assert for_cuda(whole, x) == before
    assert not grout.status().installed


def test_install_reaches_every_program_but_only_with_the_flag():
    program = jax.grad(total(neuron))
    grout.install(fast=True)
    assert kernels_and_loops(program, X) == (2, 0)
    grout.install()
    assert kernels_and_loops(program, X) == (0, 2)


def test_a_gradient_stores_one_row_for_each_step_where_jax_stores_three():
    kernels = [
        x
        for x in for_cuda(grout.fast(lambda x: jax.vjp(neuron, x)[1](x)), X).splitlines()
        if "@mosaic" in x
    ]
    assert [x.rpartition(" -> ")[2].count("20x16") for x in kernels] == [1, 1]


def stencil(x):
    return lax.scan(lambda u, _: (jnp.roll(u, 1) - u, None), x.repeat(999), length=9)[0]


def centred(x):
    return lax.scan(lambda h, x: (h - h.max() + x, None), x.repeat(999), x[:, 0])[0]


LEFT_ALONE = {
    "interact": centred,
    "works across": stencil,
    "`dot_general` works across": lambda x: dense_cell(jnp.eye(1600), x.repeat(45).reshape(9, -1)),
    "multiplies matrices": lambda x: dense_cell(jnp.eye(160), x.repeat(400).reshape(5, 160, 160)),
    "sorts 160": lambda x: lax.scan(lambda h, x: (jnp.sort(h + x), h), x.ravel()[:160], x[0])[0],
    "only 3 steps": lambda x: neuron(x[:3]),
    "`fft`": lambda x: lax.scan(lambda h, x: (jnp.fft.fft(h + x).real, h), x[0], x)[1],
    "`pure_callback`": lambda x: lax.map(lambda x: jax.pure_callback(np.sin, x, x), x),
    "threefry": lambda x: lax.map(
        jax.random.normal, jax.random.split(jax.random.key(0, impl="rbg"), 9)
    ),
}


@pytest.mark.parametrize("words", LEFT_ALONE)
def test_a_loop_that_does_not_suit_stays_xlas_with_a_reason(words):
    program = LEFT_ALONE[words]
    with jax.default_device(jax.devices("cpu")[0]), simulated_gpu(), watching() as decisions:
        got = grout.fast(program)(X)
    assert len(reasons(decisions)) == len(decisions) == 1
    assert words in decisions[0] or words == "interact"
    np.testing.assert_array_equal(got, on_stock(program, X))


def test_a_loop_inside_one_that_is_left_alone_is_a_kernel():
    train = lambda x: lax.fori_loop(0, 99, lambda _, x: x - neuron(x.cumsum(0)) @ x.T @ x, x)
    assert kernels_and_loops(grout.fast(train), uniform(400, 300)) == (2, 1)


def test_an_optimizer_leaves_long_loops_their_own_kernels():
    descend = lambda x: lax.fori_loop(
        0, 99, lambda _, p: p - jax.grad(lambda p: spiking(p, x)[1].sum())(p), x[0]
    )
    assert kernels_and_loops(grout.fast(descend), uniform(200, 20)) == (2, 1)


def test_a_loop_with_side_effects_is_left_alone():
    noisy = lambda x: lax.scan(lambda h, x: (jax.debug.print("{}", h), h + x)[::-1], x[0], x)[0]
    with jax.default_device(jax.devices("cpu")[0]), simulated_gpu(), watching() as decisions:
        assert "callback" in jax.jit(grout.fast(noisy)).lower(X).as_text()
    assert not decisions


def symbolic(shape, scope=None):
    return jax.ShapeDtypeStruct(jax.export.symbolic_shape(shape, scope=scope), np.float32)


def test_an_export_holds_the_kernel_only_under_export_kernels():
    export = lambda: jax.export.export(jax.jit(grout.fast(neuron)), platforms=["cpu", "cuda"])
    assert "mosaic" not in export()(symbolic("n, b")).mlir_module()
    grout.install(export_kernels=True)
    exported = export()(symbolic("n, b"))
    assert "mosaic" in exported.mlir_module()
    with jax.default_device(jax.devices("cpu")[0]):
        assert_close(exported.call(X), on_stock(neuron, X))


def counted(x):
    return lax.fori_loop(1, x.shape[0], lambda i, h: h.at[i].add(jnp.sin(h[i - 1])), x)


@pytest.mark.parametrize(
    "mode", [pytest.param(0, marks=pytest.mark.compiles), pytest.param(1, marks=pytest.mark.gpu)]
)
@pytest.mark.parametrize(
    ("program", "shape"),
    [(neuron, "n, b"), (lambda x: gated(x, x), "n, 3"), (counted, "n, b")],
    ids=["serial", "chunks", "table"],
)
def test_an_export_at_any_length(program, shape, mode):
    grout.install(export_kernels=True)
    call = jax.export.export(jax.jit(grout.fast(program)), platforms=["cuda"])(symbolic(shape)).call
    if not mode:
        text = absent_gpu.compile_for_h100(call, uniform(999, 3)).as_text()
        assert "mosaic_gpu_v2" in text and " while(" not in text
    for length in (1, 2, 33, 5000) * mode:
        assert_close(call(uniform(length, 3)), on_stock(program, uniform(length, 3)), 1e-4)


@pytest.mark.compiles
@pytest.mark.parametrize(
    "name", ["kalman", "complex", "rows under vmap", "random paths", "while in scan"]
)
def test_compiles_for_an_h100(name):
    program, *args = (DIFFERENTIABLE | OTHERS)[name]
    program = gradient_of(program) if name == "rows under vmap" else program
    with always_in_chunks():
        text = absent_gpu.compile_for_h100(grout.fast(program), *map(np.asarray, args)).as_text()
    assert "mosaic_gpu_v2" in text and " while(" not in text


def mesh_of(kind, devices):
    return Mesh(np.array(devices), ("b",), axis_types=(kind,))


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit, "shard_map"])
def test_a_sharded_batch(kind):
    program = jax.grad(lambda leak, x: jnp.sin(spiking(leak, x)[1]).sum(), (0, 1))
    ours = plain = grout.fast(program)
    split = P(None, "b")
    if kind == "shard_map":
        kind, ours = (
            AxisType.Auto,
            jax.shard_map(ours, in_specs=(P(), split), out_specs=(P(), split)),
        )
    mesh = mesh_of(kind, jax.devices("cpu")[:2])
    with jax.set_mesh(mesh), simulated_gpu(), watching() as decisions:
        args = np.float32(0.9), jax.device_put(X, split)
        lowered = jax.jit(ours).lower(*args)
    assert len(decisions) == 2
    assert not reasons(decisions)
    if kind == AxisType.Auto and ours is not plain:  # The simulator cannot be partitioned by XLA.
        assert_close(lowered.compile()(*args), on_stock(program, np.float32(0.9), X), 1e-4)


@pytest.mark.compiles
def test_a_sharded_batch_exchanges_nothing():
    sharding = NamedSharding(mesh_of(AxisType.Auto, absent_gpu.h100_devices(4)), P(None, "b"))
    x = jax.ShapeDtypeStruct((99, 1024), np.float32, sharding=sharding)
    program = grout.fast(lambda x: jax.vjp(neuron, x)[1](x))
    text = jax.jit(program).trace(x).lower(lowering_platforms=("cuda",)).compile().as_text()
    assert text.count('custom_call_target="mosaic_gpu_v2"') == 2
    assert "f32[99,256]" in text
    assert not [
        word for word in ("all-gather", "all-reduce", "all-to-all", "permute") if word in text
    ]


@pytest.mark.parametrize("path", PATHS)
@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float64", "int8", "bool"])
def test_other_types(dtype, path):
    step = lambda h, x: (jnp.where(x > h, x, h * x), h)
    with jax.enable_x64(dtype == "float64"):
        x = (uniform(37, 5) * 4).astype(int).astype(jnp.dtype(dtype))
        assert_fuses(path, lambda x: lax.scan(step, x[0], x), x, tolerance=1e-2)
