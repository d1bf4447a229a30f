"""Times unmodified programs with wide states under grout's `fast` flag, and on stock JAX.

    pip install dynamax
    python benchmarks/fitting.py [SUITE | WORKLOAD ...] [--processes N]

Each contender has a process of its own, and so has the reference, which is stock JAX in float64.
compile_time.py takes these workloads too.
"""

import functools
import itertools
from typing import NamedTuple

import jax
import measuring
import numpy as np
from fitting_workloads import SUITES, WORKLOADS, prepared

import grout

CONTENDERS = ("grout", "stock", "float64")
# XLA aborts while it fuses some of these products in float64. The reference needs no speed.
REFERENCE_OPTIONS = {"xla_gpu_enable_triton_gemm": False, "xla_gpu_autotune_level": 0}
# The error is taken over at most this many scalars of each result, spread evenly.
SAMPLES = 2**18
# Under this, launching a scan's kernels takes longer than running them.
SHORT_SECONDS = 1e-4


class Run(NamedTuple):
    sample: np.ndarray
    seconds: float = 0
    floor: float = 0


def sample(results):
    every = lambda x: x.ravel()[:: x.size // SAMPLES | 1]
    return np.concatenate([np.asarray(every(x), float) for x in jax.tree.leaves(results)])


def measure(job):
    name, contender = job
    with measuring.turn(alone=False):
        workload = prepared(name)
        args, copy = jax.device_put(workload.data()), measuring.Copy()
        if contender == "float64":
            jax.config.update("jax_enable_x64", True)
            exact = jax.jit(workload.program, compiler_options=REFERENCE_OPTIONS)
            return Run(sample(exact(*jax.tree.map(np.float64, args))))
        if contender == "grout":
            grout.install(fast=True)
        program = measuring.compiled(workload.program, *args)
        found = sample(program.run(*args))
    with measuring.turn(alone=True):
        floor = measuring.bytes_of((args, program.run.out_info)) / copy.rate()
        if name in SUITES["scans"] and floor < SHORT_SECONDS:
            seconds = measuring.seconds_on_device(program.run, *args)
        else:
            call = functools.partial(program.run, *args)
            seconds = measuring.seconds_per_call({name: call})[name]
    return Run(found, seconds, floor)


@functools.cache
def table_of(suite):
    columns = {"Workload": "", "Size": "", "ms": ".3f", "Speed-up": ".1f"}
    columns |= {"x floor": ".1f"} if suite == "scans" else {}
    return measuring.table(f"wide-{suite}", f"fitting.py {suite}", columns | {"Error": ".1e"})


def main():
    args = measuring.parser(__doc__, [*SUITES, *WORKLOADS]).parse_args()
    names = [k for name in args.names or SUITES for k in SUITES.get(name, [name])]
    runs = measuring.in_processes(measure, itertools.product(names, CONTENDERS), args.processes)
    for name, ours, stock, exact in zip(names, runs, runs, runs, strict=True):
        suite, pair = next(x for x in SUITES if name in SUITES[x]), (ours, stock)
        norm = np.linalg.norm
        errors = [norm(x.sample - exact.sample) / norm(exact.sample) for x in pair]
        times = [[x.seconds * 1e3 for x in pair], stock.seconds / ours.seconds]
        times += [ours.seconds / ours.floor] * (suite == "scans")
        label = f"`{name}`" + " †" * (suite == "scans" and ours.floor < SHORT_SECONDS)
        table_of(suite).add(label, WORKLOADS[name].label, *times, errors)


if __name__ == "__main__":
    main()
