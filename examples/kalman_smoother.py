"""Fits and smooths a real series with a parallel Kalman filter, and compares with statsmodels.

    grout run --fast examples/kalman_smoother.py

The model of weekly CO2 at Mauna Loa (Keeling and Whorf, Scripps) has four states: a level, its
slope, and a yearly cycle. Three variances are fitted by maximum likelihood: those of the
measurement, and of the weekly changes in the slope and the cycle. The two scans are those of Särkkä
and García-Fernández, "Temporal Parallelization of Bayesian Smoothers" (2021).
"""

import jax
import jax.numpy as jnp
import numpy as np
import scipy.linalg
import scipy.optimize
from statsmodels.datasets import co2
from statsmodels.tsa.statespace.mlemodel import MLEModel

jax.config.update("jax_enable_x64", True)

COS, SIN = np.cos(2 * np.pi / 52.18), np.sin(2 * np.pi / 52.18)
TRANSITION = scipy.linalg.block_diag([[1, 1], [0, 1]], [[COS, SIN], [-SIN, COS]])
DESIGN = np.array([1.0, 0, 1, 0])
PRIOR_MEAN, PRIOR_COVARIANCE = np.array([315.0, 0, 0, 0]), np.diag([10, 0.01, 10, 10])
START = np.log([0.1, 1e-6, 0.01])


def variances(logs, xp=jnp):
    """The measurement's variance, and the covariance of a week's change in the state."""
    noise, slope, cycle = xp.exp(logs)
    return noise, xp.diag(xp.array([0, slope, cycle, cycle]))


def filter_element(noise, drift, is_first, y):
    """What one week says of its state given the last, and of the last."""
    transition = jnp.where(is_first, 0, TRANSITION)
    mean = jnp.where(is_first, PRIOR_MEAN, 0)
    covariance = jnp.where(is_first, PRIOR_COVARIANCE, drift)
    precision = jnp.where(jnp.isnan(y), 0, 1 / (DESIGN @ covariance @ DESIGN + noise))
    surprise, seen = jnp.nan_to_num(y) - DESIGN @ mean, DESIGN @ transition
    gain = covariance @ DESIGN * precision
    kept = jnp.eye(4) - jnp.outer(gain, DESIGN)
    information = seen * precision * surprise, jnp.outer(seen, seen) * precision
    return kept @ transition, mean + gain * surprise, kept @ covariance, *information


@jax.vmap
def filter_combine(early, late):
    (a1, b1, c1, e1, j1), (a2, b2, c2, e2, j2) = early, late
    mixed = jnp.linalg.inv(jnp.eye(4) + c1 @ j2)
    forward, backward = a2 @ mixed, (mixed @ a1).T
    return (
        forward @ a1,
        forward @ (b1 + c1 @ e2) + b2,
        forward @ c1 @ a2.T + c2,
        backward @ (e2 - j2 @ b1) + e1,
        backward @ j2 @ a1 + j1,
    )


def filtered(noise, drift, series):
    is_first = jnp.arange(len(series)) == 0
    elements = jax.vmap(filter_element, (None, None, 0, 0))(noise, drift, is_first, series)
    return jax.lax.associative_scan(filter_combine, elements)[1:3]


@jax.jit
@jax.value_and_grad
def loss(logs, series):
    """The negative log-likelihood of each week given those before it, summed."""
    noise, drift = variances(logs)
    means, covariances = filtered(noise, drift, series)
    means = jnp.vstack([PRIOR_MEAN, means[:-1] @ TRANSITION.T])
    covariances = TRANSITION @ covariances[:-1] @ TRANSITION.T + drift
    spread = jnp.vstack([PRIOR_COVARIANCE[None], covariances]) @ DESIGN @ DESIGN + noise
    surprise = jnp.nan_to_num(series) - means @ DESIGN
    return jnp.sum(jnp.log(2 * np.pi * spread) + surprise**2 / spread, where=~jnp.isnan(series)) / 2


def smoother_element(drift, is_last, mean, covariance):
    """A week's smoothed mean, as an affine function of the next week's."""
    predicted = TRANSITION @ covariance @ TRANSITION.T + drift
    gain = jnp.where(is_last, 0, jnp.linalg.solve(predicted, TRANSITION @ covariance).T)
    return gain, mean - gain @ TRANSITION @ mean


@jax.vmap
def smoother_combine(late, early):
    return early[0] @ late[0], early[0] @ late[1] + early[1]


@jax.jit
def smooth(logs, series):
    noise, drift = variances(logs)
    is_last = jnp.arange(len(series)) == len(series) - 1
    states = filtered(noise, drift, series)
    elements = jax.vmap(smoother_element, (None, 0, 0, 0))(drift, is_last, *states)
    return jax.lax.associative_scan(smoother_combine, elements, reverse=True)[1]


class InStatsmodels(MLEModel):
    def __init__(self, series):
        super().__init__(series, k_states=4, tolerance=0)
        self["design"], self["transition"], self["selection"] = DESIGN, TRANSITION, np.eye(4)
        self.initialize_known(PRIOR_MEAN, PRIOR_COVARIANCE)

    def update(self, logs, **_):
        self["obs_cov", 0, 0], self["state_cov"] = variances(logs, np)


if __name__ == "__main__":
    weekly = co2.load_pandas().data["co2"].to_numpy()
    print(f"{len(weekly)} weeks, {np.isnan(weekly).sum()} missing")
    model = InStatsmodels(weekly)

    fit = scipy.optimize.minimize(loss, START, (weekly,), "L-BFGS-B", jac=True, tol=1e-12)
    expected = model.fit(START, disp=False, pgtol=1e-8, factr=1e3)
    np.testing.assert_allclose(np.exp(fit.x), np.exp(expected.params), rtol=1e-3)
    np.testing.assert_allclose(-fit.fun, expected.llf, rtol=0, atol=1e-5)
    for name, ours, theirs in zip(("noise", "slope", "cycle"), fit.x, expected.params, strict=True):
        print(
            f"The variance of the {name} is {np.exp(ours):.4g}; statsmodels: {np.exp(theirs):.4g}"
        )

    states, expected = np.asarray(smooth(fit.x, weekly)), model.smooth(fit.x).smoothed_state.T
    np.testing.assert_allclose(states, expected, rtol=0, atol=1e-7)
    print(f"The trend rises from {states[0, 0]:.1f} to {states[-1, 0]:.1f} ppm")
    print(f"Every state is within {np.abs(states - expected).max():.0e} of statsmodels'")
