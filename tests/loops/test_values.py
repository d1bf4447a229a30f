"""Loops under `grout.fast`, against stock JAX: in the simulator, and on a GPU."""

import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from support.loops import (
    DIFFERENTIABLE,
    OTHERS,
    PATHS,
    assert_fuses,
    gradient_of,
    run_fast,
    uniform,
)

pytestmark = pytest.mark.usefixtures("stock")
PROGRAMS = DIFFERENTIABLE | OTHERS


@pytest.mark.parametrize("path", PATHS)
@pytest.mark.parametrize("name", PROGRAMS)
def test_values(name, path):
    assert_fuses(path, *PROGRAMS[name])


@pytest.mark.parametrize("path", PATHS)
@pytest.mark.parametrize("name", DIFFERENTIABLE)
def test_gradients(name, path):
    program, *args = DIFFERENTIABLE[name]
    assert_fuses(path, gradient_of(program), *args, tolerance=1e-4)


@pytest.mark.parametrize("path", PATHS)
@pytest.mark.parametrize("dtype", ["float8_e4m3fn", "float8_e5m2", "float8_e4m3fnuz"])
def test_a_float8_carry_rounds_as_in_xla(dtype, path):
    step = lambda h, x: ((h.astype("float32") * 0.75 + x.astype("float32")).astype(dtype),) * 2
    program = lambda x: lax.scan(step, x[0], x)[1].astype("float32")
    assert_fuses(path, program, uniform(20, 6).astype(jnp.dtype(dtype)), tolerance=0)


@pytest.mark.parametrize("path", PATHS)
def test_softplus_is_within_four_units_in_the_last_place(path):
    x = np.float32([0, np.inf, -np.inf, np.nan, *(-(2.0 ** np.linspace(-20, 6, 1020)))])
    got, _ = run_fast(path, lambda x: lax.map(lambda x: jnp.logaddexp(x, 0), x), x.reshape(8, -1))
    with np.errstate(invalid="ignore"):
        np.testing.assert_allclose(np.ravel(got), np.logaddexp(np.float64(x), 0), 4 * 2.0**-23)
