"""Times scans, loops and layers on the CPU, beside stock JAX, `a + x` and, if it is there, Numba.

Every contender writes to memory that it has just allocated.
"""

import argparse
import concurrent.futures
import functools
import math
import os
import statistics
import time

os.environ["JAX_PLATFORMS"] = "cpu"

import jax
import layer_workloads
import loop_workloads
import measuring
import numpy as np
import results
import scan_workloads

import grout

ROUNDS, SECONDS = 3, 0.25
# Stock JAX takes a fraction of a second over each of these.
LOOP_SHAPES = {
    "gae": (2048, 1024),
    "biquad": (12_000, 256),
    "ema_1d": (2**18, 1),
    "forced_map": (2**18, 1),
    "spiking": (1000, 4096),
    "rk4": (3, 1024),
    "spiking_grad": (1000, 4096),
    "garch_grad": (2500, 1024),
    "monte_carlo": (1, 4096),
    "kalman": (250, 256, 2),
}
# The workloads shrink 32 times on a CPU. All but the last are far larger than its caches.
GATED = {
    "columns": scan_workloads.gated((8, 2**16, 1536), 1),
    "rows": scan_workloads.gated((32 * 12288, 2048), 1),
    "one_sequence": scan_workloads.gated((2**29,)),
    "narrow": scan_workloads.gated((2**25, 16)),
    "cached": scan_workloads.gated((8, 256, 256), 1),
}


def best_seconds(calls):
    """Returns each named call's least time. They take turns, so that drift touches all."""
    best, turns, stop = dict.fromkeys(calls, math.inf), 0, math.inf
    while turns <= ROUNDS or time.perf_counter() < stop:
        for name, call in calls.items():
            start = time.perf_counter()
            jax.block_until_ready(call())
            best[name] = min(best[name], time.perf_counter() - start)
        turns, stop = turns + 1, min(stop, time.perf_counter() + SECONDS)
    return best


def filled(spec, seed):
    values = np.random.default_rng(seed).random(spec.shape, np.float32)
    return jax.device_put(values < 0.01 if spec.dtype == bool else values.astype(spec.dtype))


def measured(programs):
    """Takes grout's program, stock's and their arguments' types for each name.

    Yields the name, grout's compiled program, the arguments, and stock's time.
    """
    ours = {k: measuring.compiled(program, *specs) for k, (program, _, specs) in programs.items()}
    with concurrent.futures.ThreadPoolExecutor(os.cpu_count()) as pool:
        jobs = {k: pool.submit(jax.jit(f).lower(*x).compile) for k, (_, f, x) in programs.items()}
    for name, (_, _, specs) in programs.items():
        leaves, structure = jax.tree.flatten(specs)
        args = structure.unflatten([filled(x, k) for k, x in enumerate(leaves)])
        stock = functools.partial(jobs[name].result(), *args)
        yield name, ours[name], args, best_seconds({"stock": stock})["stock"]


@functools.cache
def numba_scan():
    """Returns the gated recurrence over (rows, length, columns), threaded as one would there."""
    try:
        import numba
    except ImportError:
        return None

    @numba.njit(parallel=True, fastmath={"contract"})
    def scan(a, x, h):
        rows, length, columns = x.shape
        strips = (columns + 511) // 512
        for task in numba.prange(rows * strips):
            row, low = task // strips, task % strips * 512
            if columns == 1:
                h[row, 0, 0] = carry = x[row, 0, 0]
                for t in range(1, length):
                    h[row, t, 0] = carry = a[row, t, 0] * carry + x[row, t, 0]
                continue
            h[row, 0, low : low + 512] = x[row, 0, low : low + 512]
            for t in range(1, length):
                gate, term = a[row, t, low : low + 512], x[row, t, low : low + 512]
                old, new = h[row, t - 1, low : low + 512], h[row, t, low : low + 512]
                for c in range(len(new)):
                    new[c] = gate[c] * old[c] + term[c]
        return h

    return scan


def with_numba(workload, elements):
    is_gated = workload.fn is scan_workloads.affine and not workload.reverse
    if not is_gated or elements[0].dtype != np.float32 or not numba_scan():
        return None
    shape = (math.prod(workload.shape[: workload.axis]), workload.shape[workload.axis], -1)
    a, x = (np.asarray(y).reshape(shape) for y in elements)
    return lambda: numba_scan()(a, x, np.empty_like(x))


@jax.jit
def plain_sum(elements):
    a, *x = jax.tree.leaves(elements)
    return a + (x[0] if x else 1)


def table_of(title, columns):
    """Each number of cores has its own table."""
    name, command = f"cpu-{title}-{os.cpu_count()}", f"python benchmarks/cpu.py {title}"
    return results.Table(name, command, measuring.machine(), columns)


def scans(title, workloads):
    columns = {"Workload": "", "Shape, axis": "", "ms": ".3g", "x `a + x`": ".2f"}
    columns |= {"Numba, x `a + x`": ".2f", "Speed-up": ".1f", "Compile, s": ".2f"}
    table = table_of(title, columns)
    both = (grout.associative_scan, jax.lax.associative_scan)
    programs = {
        k: (*map(x.program, both), [jax.eval_shape(x.elements)]) for k, x in workloads.items()
    }
    for name, ours, args, stock in measured(programs):
        calls = {"grout": ours.run, "floor": plain_sum}
        best = best_seconds({k: functools.partial(f, *args) for k, f in calls.items()})
        peer = with_numba(workload := workloads[name], *args)
        table.add(
            f"`{name}`",
            f"{workload.shape}, {workload.axis}",
            1e3 * best["grout"],
            best["grout"] / best["floor"],
            best_seconds({"numba": peer})["numba"] / best["floor"] if peer else "n/a",
            stock / best["grout"],
            ours.compile_seconds,
        )


def against_stock(title, programs):
    columns = {
        "Workload": "",
        "First input": "",
        "ms, grout / stock": ".3g",
        "Speed-up": ".1f",
        "Compile, s": ".2f",
    }
    table, gains = table_of(title, columns), []
    pairs = {k: (grout.fast(program), program, specs) for k, (program, specs) in programs.items()}
    for name, ours, args, stock in measured(pairs):
        seconds = best_seconds({"grout": functools.partial(ours.run, *args)})["grout"]
        gains.append(stock / seconds)
        times = [1e3 * seconds, 1e3 * stock]
        table.add(f"`{name}`", str(args[0].shape), times, gains[-1], ours.compile_seconds)
    table.add("Geometric mean", "n/a", "n/a", statistics.geometric_mean(gains), "n/a")


def loop_programs():
    spec = lambda name: jax.ShapeDtypeStruct(LOOP_SHAPES[name], np.float32)
    return {
        name: (functools.partial(x.program, jax.lax.scan), [spec(name)] * x.inputs)
        for name, x in loop_workloads.WORKLOADS.items()
        if name in LOOP_SHAPES
    }


def layer_programs():
    return {k: (x.program, x.specs()) for k, x in layer_workloads.workloads(2, 128).items()}


TABLES = {
    "scans": lambda: scans("scans", scan_workloads.ELEMENTWISE),
    "gated": lambda: scans("gated", GATED),
    "loops": lambda: against_stock("loops", loop_programs()),
    "layers": lambda: against_stock("layers", layer_programs()),
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("table", nargs="?", choices=TABLES, help="by default, all of them")
    chosen = parser.parse_args().table
    grout.fast(jax.numpy.cumsum)(np.ones(2**16, np.float32))  # Imports are no part of compiling.
    for name in [chosen] if chosen else TABLES:
        TABLES[name]()
