"""Everyday calls give the same values inside a kernel as XLA gives outside one."""

import itertools
import pathlib
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.special
from jax import lax, nn
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

import grout
from grout._ir.formulas import FORMULAS
from grout._jax import absent_gpu, pallas_mosaic
from grout._pallas.expand import listing
from grout._pallas.expand.expander import SHARED
from support import everyday
from support.everyday import CALLS, assert_same
from support.kernel_ops import BACKENDS, SEMANTICS, in_kernel, simulate
from support.kernel_ops_programs import L
from support.loops import assert_fuses, uniform
from support.mosaic_simulator import finished_module, run_on
from support.ptx import ptx_of

pytestmark = pytest.mark.usefixtures("installed")

X = everyday.array("x", (64, 64), "float32")
# One call for each decomposition, with the back ends, shapes and dtypes in turn.
SAMPLE = [
    ("round", "warpgroup", (2, 64), "bfloat16"),
    ("erf", "triton", (2, 64), "float32"),
    ("pow", "lane", (3, 7), "float32"),
    ("sign", "warpgroup", (128,), "float32"),
    ("other sign", "lane", (128,), "int32"),
    ("divisions", "warpgroup", (128,), "uint64"),
    ("population_count", "lane", (128,), "int8"),
    ("softmax", "warpgroup", (4, 256), "float32"),
    ("layer norm", "lane", (3, 5, 7), "float32"),
    ("any, all", "lane", (64, 8), "float32"),
    ("bitwise", "triton", (5, 8), "int32"),
    ("argmax", "warpgroup", (2, 192), "float64"),
    ("sort", "lane", (4, 96), "float32"),
    ("two keys", "triton", (2, 6), "float32"),
    ("top_k", "warpgroup", (4, 128), "int32"),
    ("top_k", "triton", (2, 16), "float16"),
    ("pool", "lane", (2, 64), "float32"),
    ("convolve", "warpgroup", (128,), "float32"),
    ("custom_vjp", "lane", (128,), "float32"),
    ("online softmax", "warpgroup", (8, 32), "float32"),
    ("uniform", "warpgroup", (2, 64), "float32"),
]
# (rows, terms, columns, dtype, precision, what PTX's `mma` takes)
PRODUCTS = [
    (64, 32, 16, "bfloat16", None, "bf16"),
    (20, 24, 17, "float32", "default", "tf32"),
    (16, 32, 16, "int8", None, "s8"),
    (16, 24, 16, "float32", "highest", None),
]


def check(device, backend, program):
    kernel = in_kernel(backend, program.function, program.layout)
    if backend == "triton" and device == "simulated":
        absent_gpu.lower_for("cuda", kernel, *program.args)
        assert_same(simulate(backend, program.function, *program.args), program)
    else:
        assert_same(run_on(device, kernel, *program.args), program)


@pytest.mark.parametrize("name, backend, shape, dtype", SAMPLE)
def test_calls_agree_with_xla(name, backend, shape, dtype):
    with jax.enable_x64("64" in dtype):
        layout = L.WGMMA if shape[0] == 64 else None
        check("simulated", backend, everyday.call(name, shape, dtype, layout))


@pytest.mark.parametrize("backend", BACKENDS)
def test_operations_on_literals(backend):
    half, three = np.float32(0.5), np.int32(3)
    terms = lambda: lax.neg(half) + lax.square(half) + lax.logistic(half) + lax.bitwise_not(three)
    program = everyday.program_of(lambda x: jnp.sinc(x) + terms(), (uniform(2, 64),), 1e-5)
    check("simulated", backend, program)


@pytest.mark.parametrize("seed, backend", list(zip(range(6), itertools.cycle(BACKENDS))))
def test_random_chains_agree_with_xla(seed, backend):
    check("simulated", backend, everyday.random_chain(seed))


@pytest.mark.gpu
@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("name", CALLS)
def test_every_call_on_the_gpu(name, backend):
    if (name, backend) in everyday.AS_ON_STOCK_JAX:
        pytest.skip("grout leaves this call to JAX")
    check("gpu", backend, everyday.call(name))


@pytest.mark.gpu
@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("seed", range(16))
def test_random_chains_on_the_gpu(seed, backend):
    check("gpu", backend, everyday.random_chain(seed))


def product(rows, terms, columns, dtype, precision):
    """The operands are small integers, so the product is exact in TF32 too."""
    rng, result = np.random.default_rng(0), "int32" if dtype == "int8" else "float32"
    x, y = (rng.integers(-7, 8, (n, terms)).astype(jnp.dtype(dtype)) for n in (rows, columns))
    function = lambda x, y: jnp.dot(x, y.T, precision=precision, preferred_element_type=result)
    return everyday.program_of(function, (x, y), 1e-30)


@pytest.mark.parametrize("device", ["simulated", pytest.param("gpu", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("form, backend", list(zip(PRODUCTS, itertools.cycle(SEMANTICS))))
def test_products_are_right_and_use_tensor_cores_where_they_may(form, backend, device):
    program = product(*form[:-1])
    check(device, backend, program)
    text = str(finished_module(in_kernel(backend, program.function), *program.args)[0])
    assert set(re.findall(r"mma\.sync[\w.]*\.(\w+)\.\w+ ", text)) == {form[-1]} - {None}


def test_a_batch_of_large_matrices_is_multiplied_one_by_one():
    x = np.random.default_rng(0).integers(-3, 4, (2, 16, 24)).astype(np.float32)
    check("simulated", "lane", everyday.program_of(lambda x: x @ x.mT, (x,), 1e-30))


@pytest.mark.compiles
def test_softmax_crosses_warps_once_for_each_reduction():
    ptx = ptx_of(
        in_kernel("warpgroup", lambda x: nn.softmax(jnp.tan(x))), X.reshape(1, -1)[:, :512]
    )
    assert (ptx.count("st.shared"), ptx.count("shfl.sync.bfly")) == (2, 10)


@pytest.mark.parametrize("backend", SEMANTICS)
def test_a_kernel_that_jax_lowers_keeps_its_code(backend):
    def code():
        centred = lambda x: x - lax.broadcast_in_dim(x.sum(1), x.shape, [0])
        kernel = in_kernel(backend, lambda x: centred(x[:, 8:] * 2), L.WGMMA)
        return re.sub(r"body_\d+", "", str(finished_module(kernel, X)[0]))

    ours = code()
    grout.uninstall()
    assert ours == code()


@pytest.mark.parametrize("backend", SEMANTICS)
def test_grout_finds_layouts_where_jax_does_not(backend, caplog):
    def function(x):
        for _ in range(3):
            x = jnp.where(x > 0, x, 1.0) - x.max(1, keepdims=True) * x.min(0)
        return x

    with caplog.at_level("DEBUG", "grout.passes"):
        check("simulated", backend, everyday.program_of(function, (X[:8, :16],), 1e-5))
    assert "JAX refuses the kernel" in caplog.text


# JAX refuses each of these with an ordinary exception, from another of its functions.
REFUSED = {
    "cond": lambda x: lax.cond(x.sum() > 0, lambda: x, lambda: jnp.ones_like(x)),
    "empty slice": lambda x: jnp.concatenate([x[2:], x]),
    "fori_loop": lambda x: lax.fori_loop(0, 2, lambda _, total: total + x, jnp.zeros_like(x)),
    "iota": lambda x: x + lax.broadcasted_iota(x.dtype, x.shape, 1),
    "rem": lambda x: lax.rem(x, x + 9),
    "sum of a scalar": lambda x: x + lax.reduce_sum(x.max(), ()),
}


@pytest.mark.parametrize("backend", SEMANTICS)
@pytest.mark.parametrize("name", REFUSED)
def test_each_kind_of_refusal_is_known(name, backend):
    check("simulated", backend, everyday.program_of(REFUSED[name], (X[:2],), 1e-5))


def test_a_refusal_that_points_at_the_users_line_is_known():
    program = everyday.program_of(lambda x: x.ravel()[3], (abs(X).astype(np.uint8),), 0, L.WGMMA)
    check("simulated", "warpgroup", program)


def test_a_fault_is_not_taken_for_a_refusal(monkeypatch):
    calls = []

    def faulty(*args):
        calls.append(args)
        raise ValueError("a typo")

    monkeypatch.setattr(pallas_mosaic.KernelCall, "lower", faulty)
    with pytest.raises(ValueError, match="a typo"):
        absent_gpu.lower_for("cuda", in_kernel("lane", lambda x: x + 3), X)
    assert len(calls) == 1


@pytest.mark.parametrize("function", [jnp.argmin, jnp.min])
def test_the_least_uint64_of_an_odd_row(function):
    x = np.array([[2**64 - 1] * 3, [2**63 + 1, 2**63, 2**64 - 2]], np.uint64)
    with jax.enable_x64(True):
        check("simulated", "triton", everyday.program_of(lambda x: function(x, 1), (x,), 0))


def test_an_empty_slice_is_no_obstacle():
    function = lambda x: jnp.concatenate([x[:0] * 2, x])
    check("simulated", "warpgroup", everyday.program_of(function, (X[:2],), 0))


@pytest.mark.parametrize("backend", SEMANTICS)
def test_a_bitcast_changes_the_sign_in_a_kernel_that_jax_lowers(backend):
    x = everyday.array("e", (128,), "int32")
    function = lambda x: x.view(np.uint32).astype(np.float32)
    check("simulated", backend, everyday.program_of(function, (x,), 0))


@pytest.mark.parametrize("dtype, tolerance", [("float32", 2e-6), ("float64", 1e-14)])
def test_digamma_agrees_with_scipy(dtype, tolerance):
    x = np.concatenate([np.geomspace(1e-6, 1e9, 200), np.linspace(-20.25, -0.25, 41)]).astype(dtype)
    with jax.enable_x64(True):
        got = jax.jit(FORMULAS["digamma"])(x)
    np.testing.assert_allclose(got, scipy.special.digamma(x.astype(float)), tolerance, tolerance)


@pytest.mark.parametrize(
    "name, dtype, params",
    [
        ("nextafter", "float16", {}),
        ("mulhi", "int16", {}),
        ("mulhi", "uint16", {}),
        ("reduce_precision", "float16", {"exponent_bits": 3, "mantissa_bits": 2}),
    ],
)
def test_formulas_agree_with_xla_on_every_16_bit_number(name, dtype, params):
    x = np.arange(2**16, dtype=np.uint16).view(dtype)
    args = (x,) if params else (x, np.random.default_rng(0).permutation(x))
    got = jax.jit(lambda *xs: FORMULAS[name](*xs, **params))(*args)
    np.testing.assert_array_equal(got, getattr(lax, name)(*args, **params))


@pytest.mark.parametrize("path", ["simulated", "cpu"])
def test_the_bodies_of_loops_share_the_formulas(path):
    def step(h, x):
        h = lax.bessel_i0e(h) + lax.digamma(lax.reduce_precision(x, 5, 4) + 1)
        return h, h

    assert_fuses(path, lambda x: lax.scan(step, x[0], x)[1], uniform(8, 32))


@pytest.mark.parametrize(
    "function, message",
    [
        (lambda x: x + jax.random.uniform(jax.random.key(0, impl="rbg"), x.shape), "key<rbg>"),
        (lambda x: jnp.convolve(x.ravel(), x.ravel()[:65], "same"), "64 places at most"),
    ],
)
def test_limits_are_named(function, message):
    with pytest.raises(NotImplementedError, match=message):
        absent_gpu.lower_for("cuda", in_kernel("lane", function), X)


@pytest.mark.parametrize("backend", SEMANTICS)
def test_plain_calls_go_between_matrix_products(backend):
    def body(x_ref, out_ref, first, tile, barrier):
        for ref in (first, tile):
            plgpu.copy_gmem_to_smem(x_ref, ref, barrier)
        plgpu.barrier_wait(barrier)

        def times_tile(left):
            def step(total):
                plgpu.wgmma(total, left, tile)
                total[...] *= 2

            zeros = plgpu.layout_cast(jnp.zeros(X.shape), L.WGMMA)
            return pl.run_state(step)(plgpu.ACC.init(zeros))

        def attend(total):  # JAX traces this again, to turn the accumulator into a value.
            weights = nn.softmax(jnp.tril(times_tile(first)) * x_ref[0, 0])
            plgpu.wgmma(total, weights.astype(tile.dtype), tile)
            out_ref[...] = nn.relu(total[...])

        pl.run_scoped(attend, plgpu.ACC(X.shape))

    swizzled = (plgpu.TilingTransform((8, 64)), plgpu.SwizzleTransform(128))
    tile = plgpu.SMEM(X.shape, jnp.float16, transforms=swizzled if backend == "lane" else ())
    params = plgpu.CompilerParams(lowering_semantics=SEMANTICS[backend])
    options = {
        "scratch_types": [tile, tile, plgpu.Barrier(num_arrivals=2)],
        "compiler_params": params,
    }
    module, _ = finished_module(plgpu.kernel(body, out_type=X, **options), X.astype(np.float16))
    assert "wgmma.mma_async" in str(module)
    assert "st.shared" not in str(module)  # Every value stays in the accumulator's layout.


@pytest.mark.once
def test_the_docs_list_every_primitive():
    page = (pathlib.Path(__file__).parents[2] / "docs" / "kernel_ops.md").read_text("utf-8")
    assert listing.with_table(page) == page
    assert not [name for name in SHARED if f"`{name}`" not in page]
