"""Loops as people write them, and for some the plain CUDA kernel: a thread for each sequence."""

import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp


def gae(scan, reward, value, done):
    def step(carry, x):
        (advantage, ahead), (reward, value, done) = carry, x
        advantage = reward + 0.99 * ahead * (1 - done) - value + 0.94 * (1 - done) * advantage
        return (advantage, value), advantage

    return scan(step, (jnp.zeros_like(reward[0]),) * 2, (reward, value, done), reverse=True)[1]


def ema(scan, x):
    return scan(lambda h, x: (0.99 * h + 0.01 * x,) * 2, jnp.zeros_like(x[0]), x)[1]


def biquad(scan, x):
    def step(s, x):
        y = 0.2 * x + s[0]
        return jnp.stack([0.4 * x + 0.37 * y + s[1], 0.2 * x - 0.2 * y]), y

    return jax.vmap(lambda x: scan(step, jnp.zeros(2), x)[1], 1, 1)(x)


def forced_map(scan, x):
    return scan(lambda h, x: ((2.5 + 0.4 * x) * h * (1 - h),) * 2, jnp.full_like(x[0], 0.3), x)[1]


def spiking(scan, x):
    def step(v, x):
        v = 0.9 * v + x
        spike = jax.nn.sigmoid(4 * (v - 1))
        return v * (1 - spike), spike

    return scan(step, jnp.zeros_like(x[0]), x)[1]


def spiking_grad(scan, x):
    return jax.vjp(lambda x: spiking(scan, x), x)[1](x)[0]


def garch_grad(scan, x):
    def loss(p, x):
        def step(variance, x):
            variance = p[0] + p[1] * x * x + p[2] * variance
            return variance, jnp.log(variance) + x * x / variance

        return scan(step, 1.0, x)[1].mean()

    return jax.vmap(jax.grad(loss), (None, 1))(jnp.array([0.1, 0.1, 0.8]), x)


def rk4(scan, u):
    def lorenz(u):
        return jnp.stack([10 * (u[1] - u[0]), u[0] * (14 - u[2]) - u[1], u[0] * u[1] - 2.5 * u[2]])

    def step(u, _, h=0.002):
        a = lorenz(u)
        b = lorenz(u + h / 2 * a)
        c = lorenz(u + h / 2 * b)
        return u + h / 6 * (a + 2 * b + 2 * c + lorenz(u + h * c)), None

    return jax.vmap(lambda u: scan(step, u, None, length=10_000)[0], 1, 1)(u)


def monte_carlo(scan, prices):
    def step(carry, _):
        key, part = jax.random.split(carry[0])
        return (key, carry[1] * jnp.exp(0.0002 + 0.01 * jax.random.normal(part))), None

    path = lambda key, price: scan(step, (key, price), None, length=252)[0][1]
    return jax.vmap(path)(jax.random.split(jax.random.key(0), prices.shape[1]), prices[0])


def kalman(scan, y):
    moves, sees = jnp.eye(4) + 0.1 * jnp.eye(4, k=2), jnp.eye(2, 4)

    def step(carry, y):
        mean, cov = moves @ carry[0], moves @ carry[1] @ moves.T + 0.01 * jnp.eye(4)
        spread = sees @ cov @ sees.T + jnp.eye(2)
        gain = jnp.linalg.solve(spread, sees @ cov).T
        mean = mean + gain @ (y - sees @ mean)
        return (mean, cov - gain @ spread @ gain.T), mean

    return jax.vmap(lambda y: scan(step, (jnp.zeros(4), jnp.eye(4)), y)[1], 1, 1)(y)


def rnn64(scan, x):
    weights = (x[0, :64] - 0.5) / 3
    return scan(lambda h, x: (jnp.tanh(h @ weights + x),) * 2, jnp.zeros_like(x[0]), x)[1]


@dataclasses.dataclass(frozen=True)
class Workload:
    program: Callable
    shape: tuple[int, ...]
    """Of each input. Most are steps by sequences."""
    cuda: str = ""
    """The work of thread j, which reads x, y and z and writes o. The shape is T by B."""
    inputs: int = 1
    steps: int | None = None
    threads: int = 1
    """For each sequence. If there are several, they are a block."""


_EACH = '_Pragma("unroll 16") for (long t = 0; t < T; t++) { long i = t * B + j; '
_GAE = """float g = 0, n = 0;
_Pragma("unroll 16") for (long t = T - 1; t >= 0; t--) {
  long i = t * B + j; float k = 1 - z[i];
  g = x[i] + .99f * n * k - y[i] + .94f * k * g; n = y[i]; o[i] = g;
}"""
_BIQUAD = """float u = x[i], w = .2f * u + a;
a = .4f * u + .37f * w + b; b = .2f * u - .2f * w; o[i] = w; }"""
_SPIKING = """v = .9f * v + x[i];
float s = 1 / (1 + expf(-4 * (v - 1))); v *= 1 - s; o[i] = s; }"""
_RK4 = """float3 u = make_float3(x[j], x[B + j], x[2 * B + j]);
auto f = [](float3 u) {
  return make_float3(10 * (u.y - u.x), u.x * (14 - u.z) - u.y, u.x * u.y - 2.5f * u.z); };
auto m = [](float3 u, float h, float3 a) {
  return make_float3(u.x + h * a.x, u.y + h * a.y, u.z + h * a.z); };
for (int t = 0; t < 10000; t++) {
  float3 a = f(u), b = f(m(u, .001f, a)), c = f(m(u, .001f, b)), d = f(m(u, .002f, c));
  u = m(u, .002f / 6, m(m(m(a, 2, b), 2, c), 1, d));
}
o[j] = u.x; o[B + j] = u.y; o[2 * B + j] = u.z;"""
_RNN = """__shared__ float h[2][64];
float w[64], next = x[j];
_Pragma("unroll") for (int k = 0; k < 64; k++) w[k] = (x[k * 64 + threadIdx.x] - .5f) / 3;
h[0][threadIdx.x] = 0; __syncthreads();
for (long t = 0; t < T; t++) {
  long i = t * B * 64 + j; float s[4] = {next, 0, 0, 0};
  if (t + 1 < T) next = x[i + B * 64];
  _Pragma("unroll") for (int k = 0; k < 64; k++) s[k % 4] += h[t & 1][k] * w[k];
  o[i] = h[~t & 1][threadIdx.x] = tanhf(s[0] + s[1] + s[2] + s[3]); __syncthreads();
}"""

WORKLOADS = {
    "gae": Workload(gae, (2048, 4096), _GAE, inputs=3),
    "biquad": Workload(biquad, (48_000, 256), "float a = 0, b = 0; " + _EACH + _BIQUAD),
    "ema_1d": Workload(
        ema, (2**18, 1), "float h = 0; " + _EACH + "o[i] = h = .99f * h + .01f * x[i]; }"
    ),
    "forced_map": Workload(
        forced_map,
        (2**18, 1),
        "float h = .3f; " + _EACH + "o[i] = h = (2.5f + .4f * x[i]) * h * (1 - h); }",
    ),
    "spiking": Workload(spiking, (1000, 2**17), "float v = 0; " + _EACH + _SPIKING),
    "rk4": Workload(rk4, (3, 2**16), _RK4, steps=10_000),
    "spiking_grad": Workload(spiking_grad, (1000, 2**17)),
    "garch_grad": Workload(garch_grad, (5000, 1024)),
    "monte_carlo": Workload(monte_carlo, (1, 2**18), steps=252),
    "kalman": Workload(kalman, (2000, 1024, 2)),
    "rnn64": Workload(rnn64, (4096, 128, 64), _RNN, threads=64),
}
