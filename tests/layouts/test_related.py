"""Strided concatenation, stores to part of an accumulator, and bools in a RefUnion."""

import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

import grout
from grout._jax.mosaic import CONCATENATES
from grout._jax.pallas_mosaic import UNIONS_TAKE_ANY_DTYPE
from support.backends import RefUnion, load, store
from support.layouts import SEMANTICS, L, kernel, lower, ramp

both_semantics = pytest.mark.parametrize("semantics", SEMANTICS)
concatenates = pytest.mark.skipif(not CONCATENATES, reason="JAX cannot concatenate")


def concatenation(semantics, shapes=((64, 8), (64, 8)), axis=1, vec_size=2, dtype=jnp.float32):
    def body(*refs):
        layout = lambda ref: vec_size and L.WG_STRIDED(ref.shape, vec_size=vec_size)
        parts = [load(ref, layout(ref)) for ref in refs[:-1]]
        store(refs[-1], jnp.concatenate(parts, axis))

    arrays = [(ramp(*shape, dtype=int) + 5000 * i).astype(dtype) for i, shape in enumerate(shapes)]
    want = np.concatenate(arrays, axis)
    return kernel(body, want, semantics), arrays, want


def accumulator_store(semantics, index=np.s_[:, :8], value=None, numpy_index=None, shape=None):
    x = ramp(128, 32)
    want = x.copy()
    numpy_index = index if numpy_index is None else numpy_index
    part = -1 - ramp(*(shape or want[numpy_index].shape))
    want[numpy_index] = part if value is None else value

    def body(x_ref, part_ref, o_ref):
        def update(acc):
            acc[index] = load(part_ref, part_layout) if value is None else value

        store(o_ref, pl.run_state(update)(plgpu.ACC.init(load(x_ref, L.WGMMA))))

    part_layout = (
        L.WG_STRIDED(part.shape, vec_size=1) if part.size % 128 == 0 else L.WGMMA.reduce(0)
    )
    return kernel(body, want, semantics), [x, part], want


def union_with_bools(semantics, transforms=()):
    def body(x_ref, o_ref, union):
        (flags, kept), _ = union
        x = load(x_ref, L.WGMMA)
        store(kept, x)
        store(flags, x > 0)
        store(o_ref, jnp.where(load(flags, L.WGMMA), load(kept, L.WGMMA), -x))

    x = np.random.default_rng(0).normal(size=(64, 128)).astype(np.float32)
    flags = plgpu.SMEM(x.shape, bool, transforms=transforms)
    union = RefUnion([flags, plgpu.SMEM(x.shape, x.dtype)], plgpu.SMEM((128,), jnp.int32))
    return kernel(body, x, semantics, scratch_types=[union]), [x], np.abs(x)


@both_semantics
@pytest.mark.parametrize(
    ("program", "message"),
    [
        pytest.param(
            concatenation, "only supported along axis 0|Failed to infer", marks=concatenates
        ),
        (accumulator_store, "Non-trivial indexing"),
        (union_with_bools, "Unsupported dtype: bool|must be a multiple of bytes"),
    ],
)
def test_fails_only_on_stock(check, program, message, semantics):
    def attempt():
        function, args, want = program(semantics)
        check(function, *args, want=want)

    grout.install()
    attempt()
    grout.uninstall()
    with pytest.raises((NotImplementedError, ValueError), match=message):
        attempt()


@concatenates
@both_semantics
@pytest.mark.parametrize(
    ("shapes", "axis", "vec_size", "dtype"),
    [
        ([(8, 32), (16, 32)], 0, 2, jnp.float32),
        ([(32, 8), (32, 24), (32, 8)], -1, 2, jnp.int16),
        ([(2, 4, 64), (2, 12, 64)], 1, 4, jnp.int8),
        ([(16, 8), (16, 64)], 1, None, jnp.float32),  # JAX gives these different vector sizes.
        ([(2, 64), (16, 64)], 0, None, jnp.float32),
    ],
)
def test_concatenates_along_any_axis(check, installed, semantics, shapes, axis, vec_size, dtype):
    function, args, want = concatenation(semantics, shapes, axis, vec_size, dtype)
    check(function, *args, want=want)


@concatenates
@both_semantics
def test_concatenates_constants(check, installed, semantics):
    def body(x_ref, o_ref):
        edge = lambda value: jnp.full((64, 2), value, jnp.int16)
        store(o_ref, jnp.concatenate([edge(-1), load(x_ref, None), edge(-2)], axis=1))

    x = ramp(64, 8, dtype=jnp.int16)
    want = np.pad(x, [(0, 0), (2, 2)], constant_values=(-1, -2))
    check(kernel(body, want, semantics), x, want=want)


@both_semantics
@pytest.mark.parametrize(
    "arguments",
    [
        {"index": np.s_[64:, pl.ds(8, 16)], "numpy_index": np.s_[64:, 8:24]},
        {"index": np.s_[:, 3:7]},
        {"index": np.s_[5]},
        {"index": np.s_[:, 5]},
        {"index": np.s_[:64], "shape": (32,)},
        {"index": np.s_[::2, -3:], "value": 2.5},
    ],
)
def test_stores_to_any_static_part_of_an_accumulator(check, installed, semantics, arguments):
    function, args, want = accumulator_store(semantics, **arguments)
    check(function, *args, want=want)


@pytest.mark.parametrize(
    ("write", "error", "message"),
    [
        (lambda acc, i: acc.__setitem__(pl.ds(i, 8), 0.0), NotImplementedError, "traced index"),
        (lambda acc, i: acc.__setitem__(np.s_[:, pl.ds(i, 8)], 0.0), NotImplementedError, "traced"),
        (lambda acc, i: acc.__setitem__(pl.ds(60, 8), 0.0), IndexError, "out of bounds"),
        (lambda acc, i: acc.__setitem__(np.s_[:8], acc[...]), ValueError, r"shape \(8, 8\)"),
        (lambda acc, i: acc.__setitem__(0, i.astype(jnp.int8)), ValueError, "store int8"),
    ],
)
def test_explains_a_bad_accumulator_store(installed, write, error, message):
    def body(i_ref, o_ref):
        pl.run_scoped(lambda acc: write(acc, i_ref[0]), plgpu.ACC((64, 8), jnp.float32))

    i = np.zeros(128, np.int32)
    with pytest.raises(error, match=message):
        lower(kernel(body, i, SEMANTICS[0]), i)


@both_semantics
def test_swizzled_bools_in_a_union(check, installed, semantics):
    transforms = plgpu.TilingTransform((8, 128)), plgpu.SwizzleTransform(128)
    function, args, want = union_with_bools(semantics, transforms)
    check(function, *args, want=want)


@both_semantics
def test_complex_numbers_in_a_union(check, installed, semantics):
    def body(x_ref, o_ref, union):
        numbers, _ = union
        numbers[...] = x_ref[...]
        o_ref[...] = numbers[...]

    x = (ramp(256) * (1 - 2j)).astype(np.complex64)
    union = RefUnion(plgpu.SMEM(x.shape, x.dtype), plgpu.SMEM((128,), jnp.int32))
    check(kernel(body, x, semantics, scratch_types=[union]), x, want=x)


def test_a_union_in_global_memory_is_told_where_to_go(installed):
    x = ramp(128).astype(np.float32)
    with pytest.raises(NotImplementedError, match="SMEM or TMEM"):
        union = RefUnion(plgpu.GMEM(x.shape, x.dtype))
        lower(kernel(lambda *_: None, x, next(iter(SEMANTICS)), scratch_types=[union]), x)


@pytest.mark.skipif(UNIONS_TAKE_ANY_DTYPE, reason="this JAX sizes a union only when it lowers it")
def test_a_bool_takes_a_byte_of_a_union(installed):
    flags, numbers = plgpu.SMEM((4096,), bool), plgpu.SMEM((256,), jnp.complex64)
    assert RefUnion(flags, numbers).shape == (4096,)
    assert RefUnion([flags, numbers]).shape == (4096 + 256 * 8,)
