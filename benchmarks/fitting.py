"""Times unmodified programs with wide states under grout's `fast` flag, and on stock JAX.

    pip install dynamax
    python benchmarks/fitting.py [SUITE | WORKLOAD ...] [--processes N]

Each contender has a process of its own, and so has the reference, which is stock JAX in float64.
The compile times are printed, and are not recorded, since other processes may be compiling too.
"""

import functools
import itertools
from typing import NamedTuple

import jax
import measuring
import numpy as np
from fitting_workloads import SUITES, WORKLOADS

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
    compile_seconds: float = 0
    seconds: float = 0
    floor: float = 0


def sample(results):
    every = lambda x: x.ravel()[:: x.size // SAMPLES | 1]
    return np.concatenate([np.asarray(every(x), float) for x in jax.tree.leaves(results)])


def measure(job):
    name, contender = job
    workload = WORKLOADS[name]
    jax.config.update("jax_default_matmul_precision", workload.precision)
    with measuring.turn(alone=False):
        if name in SUITES["dynamax"]:
            __import__("dynamax.hidden_markov_model")  # It must not be imported while JAX traces.
            __import__("dynamax.linear_gaussian_ssm")
        args, copy = jax.device_put(workload.data()), measuring.Copy()
        if contender == "float64":
            jax.config.update("jax_enable_x64", True)
            exact = jax.jit(workload.program, compiler_options=REFERENCE_OPTIONS)
            return Run(sample(exact(*jax.tree.map(np.float64, args))))
        if contender == "grout":
            grout.install(fast=True)
        measuring.compiled(lambda x: jax.lax.map(jax.lax.sin, x), np.ones(9, "f"))  # It imports.
        program = measuring.compiled(workload.program, *args)
        found = sample(program.run(*args))
    with measuring.turn(alone=True):
        floor = measuring.bytes_of((args, program.run.out_info)) / copy.rate()
        if name in SUITES["scans"] and floor < SHORT_SECONDS:
            seconds = measuring.seconds_on_device(program.run, *args)
        else:
            call = functools.partial(program.run, *args)
            seconds = measuring.seconds_per_call({name: call})[name]
    return Run(found, program.compile_seconds, seconds, floor)


def main():
    args = measuring.parser(__doc__, [*SUITES, *WORKLOADS]).parse_args()
    names = [k for name in args.names or SUITES for k in SUITES.get(name, [name])]
    runs = measuring.in_processes(measure, itertools.product(names, CONTENDERS), args.processes)
    columns = {"Workload": "", "Size": "", "ms": ".3f", "Speed-up": ".1f", "x floor": ".1f"}
    columns["Error"] = ".1e"
    table_of = functools.cache(lambda x: measuring.table(f"wide-{x}", f"fitting.py {x}", columns))
    for name, ours, stock, exact in zip(names, runs, runs, runs, strict=True):
        suite, pair = next(x for x in SUITES if name in SUITES[x]), (ours, stock)
        norm = np.linalg.norm
        errors = [norm(x.sample - exact.sample) / norm(exact.sample) for x in pair]
        times = [x.seconds * 1e3 for x in pair], stock.seconds / ours.seconds
        label = f"`{name}`" + " †" * (suite == "scans" and ours.floor < SHORT_SECONDS)
        table_of(suite).add(label, WORKLOADS[name].label, *times, ours.seconds / ours.floor, errors)
        print(f"{name} compiles in {ours.compile_seconds:.1f} / {stock.compile_seconds:.1f} s")


if __name__ == "__main__":
    main()
