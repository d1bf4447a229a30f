"""The kernel on ragged shapes and every kind of tiling: simulated, compiled, and on a GPU."""

import contextlib
import functools
import importlib.util
import os
import random
import re
import shutil
import subprocess
import sys
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import grout
from grout._backends.gpu import alignment, launch, tiling, variants
from grout._backends.xla import serial
from grout._jax import absent_gpu
from grout._loops import blocks
from support.cards import having
from support.scan import (
    CASES,
    affine,
    assert_close,
    gates,
    loop_scan,
    reference,
    run_on,
    stochastic,
    widened,
)

ON_KERNEL = ["simulated", pytest.param("kernel", marks=pytest.mark.gpu)]
SEEDS = range(int(os.environ.get("GROUT_TEST_SEEDS", 16)))


def random_tiling(rng, is_serial):
    groups, unroll = 1 if is_serial else rng.choice([1, 2, 3, 4, 8]), rng.choice([1, 2, 4])
    return tiling.Tiling(
        rows=rng.choice([1, 1, 2, 3]),
        groups=groups,
        width=rng.choice([1, 2, 3, 4, 8]),
        run=unroll * rng.choice([1, 2, 3]),
        unroll=unroll,
        stages=rng.choice([1, 2, 3]),
        radix=rng.choice([0, 0, 2, groups]) if groups > 1 else 0,
        prefetch_tiles=rng.choice([0, 2]),
    )


def with_run_time_sizes(frame, axis, widest, shares_code):
    factors = {d: 4 for d, n in enumerate(frame) if n % 4 == 0}
    return [variants._variant(frame, {d: n for d, n in enumerate(frame) if n > 1}, factors, True)]


@contextlib.contextmanager
def tiled_at_random(rng):
    seed = rng.random()
    choose = lambda *_, serial: random_tiling(random.Random(seed), serial)
    sizes = with_run_time_sizes if rng.random() < 0.4 else variants.variants_for
    with mock.patch.multiple(launch, choose_tiling=choose, variants_for=sizes):
        yield


def random_problem(rng, names):
    outer, inner = (
        [rng.choice([1, 2, 3, 4, 8]) for _ in range(rng.choice([0, 1, 1, 2]))] for _ in range(2)
    )
    shape = (*outer[:1], rng.choice([2, 3, 7, 16, 17, 48, 63, 100]), *inner)
    case = CASES[rng.choice(names)]
    return case, case.data(np.random.default_rng(rng.getrandbits(32)), shape), len(outer[:1])


@pytest.mark.slow
@pytest.mark.parametrize("path", ON_KERNEL)
@pytest.mark.parametrize("seed", SEEDS)
def test_any_tiling_gives_the_values(seed, path):
    rng = random.Random(seed)
    (case, elems, axis), reverse = (
        random_problem(rng, [n for n in CASES if n != "kalman"]),
        seed % 2 == 1,
    )
    with tiled_at_random(rng):
        got = run_on(path, lambda scan, elems: scan(case.fn, elems, reverse, axis), elems)
    assert_close(got, reference(case.fn, elems, reverse, axis), case.tolerance)


@pytest.mark.slow
@pytest.mark.parametrize("path", ON_KERNEL)
@pytest.mark.parametrize("seed", SEEDS[::2])
def test_any_tiling_gives_the_gradient(seed, path):
    rng = random.Random(-seed)
    case, elems, axis = random_problem(rng, ["affine", "complex", "log", "shared_decay", "matmul"])
    pull_back = lambda scan, x: jax.vjp(lambda x: scan(case.fn, x, seed % 4 == 0, axis), x)[1](x)
    with tiled_at_random(rng):
        got = run_on(path, pull_back, elems)
    with jax.enable_x64(True):
        want = jax.jit(lambda x: pull_back(loop_scan, x))(jax.tree.map(widened, elems))
    assert_close(got, want, case.tolerance)


@pytest.mark.parametrize("path", ON_KERNEL)
@pytest.mark.parametrize(
    ("columns", "tiles", "spare"), [(1, 1, -1), (1, 6, 1), (3, 5, 0), (40, 1, 1), (40, 5, -1)]
)
def test_lengths_around_the_tiles_that_it_chooses(columns, tiles, spare, path):
    chosen = []
    choose = lambda *args, **kwargs: (
        chosen.append(tiling.choose_tiling(*args, **kwargs)) or chosen[-1]
    )
    with mock.patch.object(launch, "choose_tiling", choose):
        grout.scan_plan(affine, (jax.ShapeDtypeStruct((2**20, columns), np.float32),) * 2)
    elems = gates(np.random.default_rng(0), (chosen[0].span * tiles + spare, columns))
    assert_close(run_on(path, lambda scan, x: scan(affine, x), elems), reference(affine, elems))


@pytest.mark.parametrize(
    ("path", "dtype", "columns"),
    [
        ("simulated", "float32", 88),
        *(
            pytest.param("kernel", *x, marks=pytest.mark.gpu)
            for x in (("float32", 88), ("bfloat16", 192), ("complex64", 32))
        ),
    ],
)
def test_each_multiprocessor_takes_one_wide_strip(path, dtype, columns):
    elems = [x.astype(dtype) for x in gates(np.random.default_rng(0), (2051, columns))]
    combine = lambda p, q: list(affine(p, q))
    with having(90, 1):
        assert f"x {-(-columns // 32) * 32} (outer" in str(grout.scan_plan(combine, elems))
        got = run_on(path, lambda scan, x: scan(combine, x, True), elems)
    assert_close(got, reference(combine, elems, True), 2e-2 if dtype == "bfloat16" else 1e-5)


@pytest.mark.parametrize("path", ON_KERNEL)
def test_wide_strips_of_unaligned_rows(path):
    elems = gates(np.random.default_rng(0), (2051, 171))
    with having(90, 2):
        assert "x 86 (outer" in str(grout.scan_plan(affine, elems))
        got = run_on(path, lambda scan, x: scan(affine, x), elems)
    assert_close(got, reference(affine, elems), 1e-5)


def test_the_simulator_notices_a_missing_barrier():
    from grout._backends.gpu import exchange

    with (
        mock.patch.object(exchange, "gpu", mock.Mock()),
        pytest.raises(jax.errors.JaxRuntimeError, match="not fenced by a barrier"),
    ):
        run_on("simulated", lambda scan, x: scan(jnp.add, x), np.ones(500, np.float32))


def kernels_in(lowered):
    return lowered.as_text().count("@mosaic_gpu_v2")


@pytest.mark.compiles
@pytest.mark.parametrize(
    ("name", "shape", "axis"),
    [("log", (8, 8192, 1536), 1), ("segmented", (2**31 + 5,), 0), ("complex", (999, 1001), 1)],
)
def test_compiles_for_an_h100(name, shape, axis):
    case = CASES[name]
    spec = lambda x: jax.ShapeDtypeStruct(shape, x.dtype)
    specs = jax.tree.map(spec, case.data(np.random.default_rng(0), (1,)))
    compiled = absent_gpu.compile_for_h100(
        lambda x: grout.associative_scan(case.fn, x, axis=axis)[1], specs
    )
    assert compiled.as_text().count('custom_call_target="mosaic_gpu_v2"') == 1
    memory = compiled.memory_analysis()
    assert memory.temp_size_in_bytes < memory.argument_size_in_bytes / 50


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("shape", "axis"), [((2**24 + 3,), 0), ((2**18, 5), 0), ((3, 2**16, 70), 1)]
)
def test_gives_the_same_bits_on_every_run(shape, axis):
    elems = jax.device_put(gates(np.random.default_rng(0), shape))
    scan = jax.jit(lambda x: grout.associative_scan(affine, x, axis=axis, method="kernel")[1])
    first = scan(elems)
    assert all(bool((scan(elems) == first).all()) for _ in range(20))
    assert_close(first, reference(affine, elems, axis=axis)[1])


HUGE = """
import functools, grout, jax, jax.numpy as jnp
jax.config.update("jax_enable_x64", True)
scan = functools.partial(grout.associative_scan, method="kernel")
starting = lambda a, b, n, t: jnp.pad(jnp.full(1, a, t), (0, n - 1), constant_values=b)

def sums_are_right(shape):
    want = (3 * (jax.lax.broadcasted_iota(jnp.int64, shape, 0) + 1)).astype(jnp.uint8)
    return (scan(jnp.add, jnp.full(shape, 3, jnp.uint8)) == want).all()

def gradient(n=2**31 + 2**20):
    pull_back = jax.vjp(lambda x: scan(jnp.multiply, x), starting(2, 1, n, jnp.bfloat16))[1]
    (whole,) = jax.lax.optimization_barrier(pull_back(starting(1, 0, n, jnp.bfloat16)))
    return jax.lax.slice(whole, (0,), (3,))

for shape in [(2**31 + 77,), (2**20 + 1, 2**11 + 16)]:
    assert jax.jit(sums_are_right, static_argnums=0)(shape)
assert jax.jit(lambda: scan(jnp.maximum, starting(7, 0, 2**32 + 2**20, jnp.uint8)).min())() == 7
assert jax.jit(gradient)().tolist() == [1, 0, 0]
"""


@pytest.mark.gpu
def test_more_positions_than_32_bits_can_count():
    # In a process of its own, and without JAX's pool, it leaves the memory to the other tests.
    environment = os.environ | {"XLA_PYTHON_CLIENT_ALLOCATOR": "platform"}
    assert (
        subprocess.run([sys.executable, "-c", HUGE], env=environment, timeout=120).returncode == 0
    )


@pytest.mark.parametrize("path", ON_KERNEL)
def test_a_kernel_that_has_its_operands_copied(path):
    elems = gates(np.random.default_rng(0), (9001,))
    with mock.patch.object(alignment, "_has_seen_one", True):
        got = run_on(path, lambda scan, x: (scan(affine, x), x), elems)
    assert_close(got, (reference(affine, elems), elems))


UNALIGNED = """
import grout, jax, jax.numpy as jnp, sys, torch
view = torch.ones(2**20 + 4, device="cuda")[4:]
if sys.argv[1] == "before":
    x = jax.dlpack.from_dlpack(view)
grout.install(fast=True)
assert jnp.cumsum(jnp.ones(2**20))[-1] == 2**20
if sys.argv[1] != "before":
    x = jax.dlpack.from_dlpack(view, copy=False) if sys.argv[1] == "after" else jnp.asarray(view)
assert jnp.cumsum(x)[-1] == 2**20
assert "mosaic" in jax.jit(jnp.cumsum).lower(x).as_text()
"""


@pytest.mark.gpu
@pytest.mark.skipif(not importlib.util.find_spec("torch"), reason="needs PyTorch")
@pytest.mark.parametrize("when", ["before", "after", "array interface"])
def test_an_imported_view_at_an_unaligned_address(when):
    assert subprocess.run([sys.executable, "-c", UNALIGNED, when], timeout=120).returncode == 0


@pytest.mark.gpu
def test_the_derivative_of_the_largest_product_that_fuses():
    elems = stochastic(np.random.default_rng(0), (300,), 6)
    pull_back = lambda scan, x: jax.vjp(lambda x: scan(jnp.matmul, x), x)[1](x)
    assert_close(
        run_on("kernel", pull_back, elems), jax.jit(pull_back, static_argnums=0)(loop_scan, elems)
    )


@pytest.mark.parametrize(
    ("path", "shape"),
    [
        ("simulated", (100, 3)),
        *(pytest.param("kernel", s, marks=pytest.mark.gpu) for s in [(99999,), (3001, 70)]),
    ],
)
def test_the_kernels_of_a_sharded_sequence_on_one_device(path, shape):
    def as_three_shards(task, is_for_export):
        run = functools.partial(launch._one_pass, serial=False, is_for_export=False)
        size = tiling.ceil_div(task.length, 3)
        return blocks.in_blocks(task, 3, size, blocks.one_array_per_dtype, run, serial.looped)

    elems = gates(np.random.default_rng(0), shape)
    pull_back = lambda scan, x: jax.vjp(lambda x: scan(affine, x), x)[1](x)
    with mock.patch.object(launch, "through_kernel", as_three_shards):
        got = run_on(path, pull_back, elems)
    assert_close(got, run_on("cpu", pull_back, elems))


@pytest.mark.parametrize(
    ("shape", "dtype"),
    [((8, 8192, 1536), "float32"), ((8, 8192, 3072), "bfloat16"), ((4096, 8192, 1), "float32")],
)
def test_symbolic_shapes_have_the_tiling_that_a_static_one_gets(shape, dtype):
    def tilings(shape):
        chosen = []
        choose = lambda *a, **k: chosen.append(tiling.choose_tiling(*a, **k)) or chosen[-1]
        grout.install(export_kernels=True)
        with mock.patch.object(launch, "choose_tiling", choose):
            grout.scan_plan(affine, (jax.ShapeDtypeStruct(shape, dtype),) * 2, axis=1)
        return set(chosen)

    with mock.patch.object(tiling, "_in_wide_strips", lambda *_: None):  # They need exact sizes.
        (static,) = tilings(shape)
    assert static in tilings(jax.export.symbolic_shape("b, n, d"))


@functools.cache
def exported_sums_of_the_rest():
    sums = jax.jit(lambda x: grout.associative_scan(jnp.add, x[1:], method="kernel"))
    spec = jax.ShapeDtypeStruct(jax.export.symbolic_shape("n"), np.int32)
    return jax.export.export(sums, platforms=["cuda"])(spec).call


@pytest.mark.compiles
def test_an_export_whose_length_turns_out_to_be_zero_compiles():
    compiled = absent_gpu.compile_for_h100(exported_sums_of_the_rest(), np.ones(1, np.int32))
    assert compiled.out_info.shape == (0,)


@pytest.mark.gpu
@pytest.mark.parametrize("length", [0, 1, 99_999, 40_000_001])
def test_an_export_with_fewer_and_more_tiles_than_blocks(length):
    x = np.random.default_rng(0).integers(-9, 9, length + 1, np.int32)
    np.testing.assert_array_equal(exported_sums_of_the_rest()(x), np.cumsum(x[1:]))


def on_a_slice(x):
    """Its rows are 64 bytes, so the slices and the stacked results are not aligned."""
    sums = lambda x: grout.associative_scan(jnp.add, x)
    return sums(x[1:])[:3], jax.lax.map(sums, x.reshape(-1, 3, 16))


@pytest.mark.compiles
def test_xla_does_not_hand_the_kernel_an_offset_into_an_array():
    compiled = absent_gpu.compile_for_h100(on_a_slice, np.ones((30, 16), np.float32))
    callers = [part for part in compiled.as_text().split("\n\n") if "mosaic_gpu_v2" in part]
    assert callers
    assert not [part for part in callers if re.search(r"[ -]slice\(", part)]


@pytest.mark.gpu
def test_slices_that_are_not_aligned():
    x = np.arange(480, dtype=np.float32).reshape(30, 16)
    assert_close(jax.jit(on_a_slice)(x), (x[1:4].cumsum(0), x.reshape(-1, 3, 16).cumsum(1)))


@pytest.mark.parametrize("path", ON_KERNEL)
def test_the_widest_elements_fit_in_shared_memory(path):
    elems = stochastic(np.random.default_rng(0), (40,), 8).astype(np.float64)
    with jax.enable_x64(True):
        got = run_on(path, lambda scan, x: scan(jnp.matmul, x), elems)
    assert_close(got, reference(jnp.matmul, elems), 1e-12)


RAGGED = """
import grout, jax, numpy as np
for shape, axis, dtype in [
    ((70001,), 0, "f4"), ((9001, 3), 0, "f2"), ((3, 1031, 67), 1, "f4"), ((301, 1033), 1, "i1")
]:
    x = np.random.default_rng(0).integers(0, 99, shape).astype(dtype)
    scan = lambda reverse: grout.associative_scan(jax.lax.max, x, reverse, axis, method="kernel")
    forward, backward = np.asarray(scan(False)), np.asarray(scan(True))
    assert (forward == np.maximum.accumulate(x, axis)).all()
    assert (np.flip(backward, axis) == np.maximum.accumulate(np.flip(x, axis), axis)).all()
a = np.ones((3, 333, 5), "f4")
affine = lambda p, q: (p[0] * q[0], q[0] * p[1] + q[1])
value = lambda a: grout.associative_scan(affine, (a, a), axis=1, method="kernel")[1]
assert np.asarray(jax.jit(lambda a: jax.vjp(value, a)[1](a))(a))[0, 0, 0, 0] == 333
"""


@pytest.mark.gpu
@pytest.mark.skipif(not shutil.which("compute-sanitizer"), reason="needs compute-sanitizer")
@pytest.mark.parametrize("tool", ["memcheck", "racecheck"])
def test_compute_sanitizer_finds_nothing_on_ragged_shapes(tool):
    # With its own pool, JAX would hide an access past the end of an array.
    environment = os.environ | {"XLA_PYTHON_CLIENT_ALLOCATOR": "platform"}
    # With XLA's tuning and graphs on, memcheck can hang and racecheck misses races.
    environment["XLA_FLAGS"] = "--xla_gpu_autotune_level=0 --xla_gpu_enable_command_buffer="
    options = ["--tool", tool, "--error-exitcode", "9", "--report-api-errors", "no"]
    options += ["--force-blocking-launches", "--target-processes", "all"]
    options += ["--racecheck-report", "all"] * (tool == "racecheck")
    command = ["compute-sanitizer", *options, sys.executable, "-c", RAGGED]
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=70)
    assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-3000:]
    assert " 0 errors" in done.stdout or "(0 errors" in done.stdout
