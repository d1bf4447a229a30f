"""Times tracing, lowering and compiling a program, under grout's `fast` flag and on stock JAX.

    python benchmarks/compile_time.py [WORKLOAD ...] [--processes N]

Each compile has a fresh process, since XLA remembers how it tuned a matrix product. They take
turns, so that none is under load.
"""

import functools
import gc
import itertools

import fitting_workloads as fitting
import jax
import jax.numpy as jnp
import measuring
from scan_workloads import WIDE, WORKLOADS

import grout

NARROW = ("small", "sum_1d", "gated_grad", "mat4", "kalman4")
LOOPS = ("kalman4_grad", "kalman8_grad", "hmm16_grad", "hmm64_grad", "rnn64", "rnn64_grad")


def seconds(job):
    name, is_grouts = job
    with measuring.turn(alone=False):
        if is_grouts:
            grout.install(fast=True)
        # The first compile of a process also starts XLA.
        measuring.compiled(lambda x: jax.lax.associative_scan(jnp.maximum, x), jnp.zeros(2))
        workload = fitting.prepared(name) if name in fitting.WORKLOADS else fitting.scan(name)
        specs = jax.eval_shape(workload.data)
        gc.collect()  # The imports have made a full collection due, which is no part of a compile.
    with measuring.turn(alone=True):
        return measuring.compiled(workload.program, *specs).compile_seconds


@functools.cache
def table_of(is_wide):
    columns = {"Workload": "", "grout, s": ".1f", "Stock JAX, s": ".1f"}
    return measuring.table("wide-" * is_wide + "compile-time", "compile_time.py", columns)


if __name__ == "__main__":
    args = measuring.parser(__doc__, WORKLOADS | fitting.WORKLOADS).parse_args()
    names = args.names or [*NARROW, *WIDE, *LOOPS]
    found = measuring.in_processes(seconds, itertools.product(names, (True, False)), args.processes)
    for name, ours, stock in zip(names, found, found, strict=True):
        table_of(name in fitting.WORKLOADS).add(f"`{name}`", ours, stock)
