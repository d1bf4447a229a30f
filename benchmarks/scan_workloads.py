"""The scans that the benchmarks time. Each is written against any function like JAX's."""

import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax

# A CPU gets a 32nd of the elements.
SHRINK = 1 if jax.default_backend() == "gpu" else 32


def affine(p, q):
    return p[0] * q[0], q[0] * p[1] + q[1]


def log_affine(p, q):
    return p[0] + q[0], jnp.logaddexp(q[0] + p[1], q[1])


def segmented(p, q):
    return p[0] | q[0], jnp.where(q[0], q[1], p[1] + q[1])


def matmul(a, b):
    return jnp.matmul(a, b, precision="highest")


def log_matmul(a, b):
    return jax.nn.logsumexp(a[..., :, :, None] + b[..., None, :, :], axis=-2)


def max_plus(a, b):
    return (a[..., :, :, None] + b[..., None, :, :]).max(-2)


@jax.vmap
@jax.default_matmul_precision("highest")
def kalman(i, j):
    (a1, b1, c1, e1, j1), (a2, b2, c2, e2, j2) = i, j
    mix = jnp.eye(len(b1), dtype=b1.dtype) + c1 @ j2
    right, left = jnp.linalg.solve(mix.T, a2.T).T, jnp.linalg.solve(mix, a1).T
    return (
        right @ a1,
        right @ (b1 + c1 @ e2) + b2,
        right @ c1 @ a2.T + c2,
        left @ (e2 - j2 @ b1) + e1,
        left @ j2 @ a1 + j1,
    )


def uniform(seed, shape, low=0.0, high=1.0, dtype=jnp.float32):
    return jax.random.uniform(jax.random.key(seed), shape, jnp.float32, low, high).astype(dtype)


@dataclasses.dataclass(frozen=True)
class Workload:
    fn: Callable
    data: Callable
    """From a shape to the elements."""
    full_shape: tuple[int, ...]
    axis: int = 0
    reverse: bool = False
    pick: Callable = lambda results: results
    is_gradient: bool = False
    operation: Callable | None = None
    """One of JAX's own to call in place of the scan."""

    @property
    def shape(self):
        """On a CPU the longest axis shrinks, unless the whole is small already."""
        shape, longest = list(self.full_shape), self.full_shape.index(max(self.full_shape))
        shape[longest] //= SHRINK if max(shape) > 1024 else 1
        return tuple(shape)

    @property
    def batch_rank(self):
        """How many axes are not an element's own."""
        return 1 if self.fn in (matmul, log_matmul, max_plus, kalman) else len(self.full_shape)

    def elements(self):
        return self.data(self.shape)

    def program(self, scan):
        def value(elems):
            if self.operation:
                return self.operation(elems, self.axis, self.reverse)
            return self.pick(scan(self.fn, elems, self.reverse, self.axis))

        gradient = lambda elems: jax.vjp(value, elems)[1](self.pick(elems))[0]
        return gradient if self.is_gradient else value


def second(results):
    return results[1]


def gated(shape, axis=0, dtype=jnp.float32, **options):
    data = lambda shape: (uniform(0, shape, 0.5, 1, dtype), uniform(1, shape, -1, 1, dtype))
    return Workload(affine, data, shape, axis, pick=second, **options)


def stochastic(shape):
    weights = uniform(0, shape, 0.1)
    return weights / weights.sum(-1, keepdims=True)


def kalman_elements(shape):
    (n, k), definite = shape, lambda seed: jnp.eye(shape[1]) * uniform(seed, (shape[0], 1, 1))
    return (
        uniform(0, (n, k, k), 0, 1.6 / k),
        uniform(1, shape),
        definite(2),
        uniform(3, shape),
        definite(4),
    )


ELEMENTWISE = {
    "sum_1d": Workload(jnp.add, lambda shape: uniform(0, shape, -1), (2**28,)),
    "gated_bld": gated((8, 8192, 1536), 1),
    "gated_bdl": gated((8, 1536, 8192), 2),
    "gated_bf16": gated((8, 8192, 3072), 1, jnp.bfloat16),
    "s5_c64": gated((16, 16384, 256), 1, jnp.complex64),
    "mingru_log": Workload(
        log_affine, lambda s: (uniform(0, s, -1, 0), uniform(1, s)), (8, 8192, 1536), 1, pick=second
    ),
    "segmented": Workload(
        segmented, lambda s: (uniform(0, s) < 0.01, uniform(1, s)), (2**27,), pick=second
    ),
    "narrow_ld": gated((2**22, 16)),
    "wide_ld": gated((8192, 12288)),
    "returns": gated((2048, 4096), reverse=True),
    "small": gated((1024, 64)),
}
AWKWARD = {
    "odd_bld": gated((7, 8191, 1531), 1),
    "odd_bdl": gated((7, 1531, 8191), 2),
    "short_rows": gated((2**22, 24), 1),
    "short_columns": gated((24, 2**22)),
    "three_channels": gated((2**25, 3)),
    "seven_channels": gated((2**24, 7)),
    "one_batch": gated((1, 65536, 1024), 1),
}
MATRICES = {
    "mat2": Workload(matmul, stochastic, (2**24, 2, 2)),
    "mat4": Workload(matmul, stochastic, (2**22, 4, 4)),
    "max_plus3": Workload(max_plus, lambda s: uniform(0, s, -1), (2**23, 3, 3)),
    "hmm4_log": Workload(log_matmul, lambda s: uniform(0, s, -2, -1), (2**22, 4, 4)),
    "kalman4": Workload(kalman, kalman_elements, (2**20, 4)),
    "mat6": Workload(matmul, stochastic, (2**20, 6, 6)),
    "mat8": Workload(matmul, stochastic, (2**20, 8, 8)),
}
GRADIENTS = {
    "gated_grad": gated((8, 8192, 1536), 1, is_gradient=True),
    "gated_grad_bdl": gated((8, 1536, 8192), 2, is_gradient=True),
    "mat2_grad": Workload(matmul, stochastic, (2**24, 2, 2), is_gradient=True),
    "mat4_grad": Workload(matmul, stochastic, (2**22, 4, 4), is_gradient=True),
    "mat6_grad": Workload(matmul, stochastic, (2**20, 6, 6), is_gradient=True),
}
# These take a group of threads. fitting.py times them too, and has the errors of the gradients.
WIDE = {
    "mat12": Workload(matmul, stochastic, (2**18, 12, 12)),
    "mat64": Workload(matmul, stochastic, (2**13, 64, 64)),
    "kalman8": Workload(kalman, kalman_elements, (2**16, 8)),
    "mat7_grad": Workload(matmul, stochastic, (2**20, 7, 7), is_gradient=True),
    "hmm4_grad": dataclasses.replace(MATRICES["hmm4_log"], is_gradient=True),
}


def cumulative(operation, fn, shape, axis=0, **options):
    data = lambda shape: uniform(0, shape, 1 - 1e-4, 1 + 1e-4)
    return Workload(fn, data, shape, axis, operation=operation, **options)


CUMULATIVE = {
    "cumsum_1d": cumulative(lax.cumsum, jnp.add, (2**28,)),
    "cumsum_rows": cumulative(lax.cumsum, jnp.add, (2**14, 2**13), 1),
    "cumsum_columns": cumulative(lax.cumsum, jnp.add, (2**13, 2**14)),
    "cumsum_32": cumulative(lax.cumsum, jnp.add, (2**22, 32), 1),
    "cumsum_small": cumulative(lax.cumsum, jnp.add, (256, 256), 1),
    "cummax_rows": cumulative(lax.cummax, jnp.maximum, (2**14, 2**13), 1),
    "cumlogsumexp_rows": cumulative(lax.cumlogsumexp, jnp.logaddexp, (2**14, 2**13), 1),
    "cumprod_grad": cumulative(lax.cumprod, jnp.multiply, (2**14, 2**13), 1, is_gradient=True),
}
SUITES = {
    "elementwise": ELEMENTWISE,
    "awkward": AWKWARD,
    "gradients": GRADIENTS,
    "matrices": MATRICES,
    "wide": WIDE,
    "cumulative": CUMULATIVE,
}
WORKLOADS = {name: workload for suite in SUITES.values() for name, workload in suite.items()}
