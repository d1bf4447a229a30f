"""Times unmodified loops under `grout.fast` against stock JAX, `unroll=8`, CUDA and the floor.

    python benchmarks/loops.py [WORKLOAD ...] [--processes N]

The CUDA kernels need CuPy. Every job is timed with nothing else running, and so is its compile.
"""

import functools
import importlib.util
import time

import jax
import jax.numpy as jnp
import measuring
import numpy as np
from loop_workloads import WORKLOADS

import grout

jax.config.update("jax_default_matmul_precision", "highest")
# Under this, launching a job takes longer than running it. Over that, one call is enough.
SHORT_SECONDS, LONG_SECONDS = 1e-4, 0.1


def plain_cuda(workload, inputs, like):
    """Returns a call of the workload's CUDA kernel, and the array that it writes."""
    import cupy

    arrays = "".join(f"const float* __restrict__ {name}, " for name in "xyz")
    source = f"""extern "C" __global__ void loop({arrays} float* __restrict__ o) {{
      const long T = {workload.shape[0]}, B = {workload.shape[1]};
      int j = blockIdx.x * blockDim.x + threadIdx.x;
      if (j >= B * {workload.threads}) return;
      {workload.cuda} }}"""
    kernel, out = cupy.RawKernel(source, "loop"), cupy.empty(like.shape, like.dtype)
    args = *([cupy.asarray(x) for x in inputs] * 3)[:3], out
    block = max(32, workload.threads)
    launch = lambda: kernel((-(-workload.shape[1] * workload.threads // block),), (block,), args)
    return lambda: (launch(), cupy.cuda.Device().synchronize)[1], out


def once(call):
    start = time.perf_counter()
    result = jax.block_until_ready(call())
    return time.perf_counter() - start, result


def measure(name):
    workload = WORKLOADS[name]
    unrolled = lambda by: functools.partial(
        workload.program, functools.partial(jax.lax.scan, unroll=by)
    )
    host = [
        np.random.default_rng(k).random(workload.shape, np.float32) for k in range(workload.inputs)
    ]
    with measuring.turn(alone=False):
        programs = {
            k: measuring.compiled(unrolled(by), *host) for k, by in [("stock", 1), ("unroll", 8)]
        }
        copy, args, peers = measuring.Copy(), list(map(jnp.asarray, host)), {}
        measuring.compiled(
            grout.fast(lambda x: jax.lax.map(jnp.sin, x)), jnp.ones(9)
        )  # It imports.
        if workload.cuda and importlib.util.find_spec("cupy"):
            peers["CUDA"], out = plain_cuda(workload, host, programs["stock"].run.out_info)
            peers["CUDA"]()()
    with measuring.turn(alone=True):
        programs["grout"] = ours = measuring.compiled(grout.fast(unrolled(1)), *host)
        calls = {k: functools.partial(p.run, *args) for k, p in programs.items()}
        first = {k: once(call) for k, call in calls.items()}
        seconds = {k: t for k, (t, _) in first.items() if t > 5 * LONG_SECONDS}
        seconds |= {
            k: once(calls[k])[0]
            for k, (t, _) in first.items()
            if t > LONG_SECONDS and k not in seconds
        }
        seconds |= measuring.seconds_per_call(
            {k: f for k, f in (calls | peers).items() if k not in seconds}
        )
        if is_short := seconds["grout"] < 1.5 * SHORT_SECONDS:
            seconds["grout"] = measuring.seconds_on_device(ours.run, *args)
        want = first["stock"][1]
        seconds["floor"] = measuring.bytes_of((args, want)) / copy.rate()
    difference = lambda x: float(np.abs(np.asarray(x) - want).max() / np.abs(want).max())
    assert not peers or difference(out.get()) < 1e-2, "the CUDA kernel computes something else"
    return (
        f"`{name}`" + " †" * is_short,
        seconds,
        ours.compile_seconds,
        difference(first["grout"][1]),
    )


def main():
    args = measuring.parser(__doc__, WORKLOADS).parse_args()
    names = args.names or list(WORKLOADS)
    rows = dict(zip(names, measuring.in_processes(measure, names, args.processes), strict=True))
    times = {
        "grout, ms": ".3f",
        "Stock JAX, ms": ".1f",
        "`unroll=8`, ms": ".1f",
        "Floor, ms": ".3f",
    }
    others = {"Speed-up": ",.0f", "Compile, s": ".1f", "Largest difference": ".0e"}
    table = measuring.table(
        "loops", "loops.py", {"Workload": "", "Steps, sequences": ""} | times | others
    )
    for name, (label, seconds, *rest) in rows.items():
        length, count = WORKLOADS[name].shape[:2]
        ms = [seconds[k] * 1e3 for k in ("grout", "stock", "unroll", "floor")]
        table.add(
            label, f"{WORKLOADS[name].steps or length:,} x {count:,}", *ms, ms[1] / ms[0], *rest
        )
    columns = {"Workload": "", "grout, ms": ".3f", "CUDA, ms": ".3f", "Speed-up": ".2f"}
    table = measuring.table("loops-cuda", "loops.py", columns)
    for label, seconds, *_ in rows.values():
        if "CUDA" in seconds:
            ours, cuda = seconds["grout"], seconds["CUDA"]
            table.add(label, ours * 1e3, cuda * 1e3, cuda / ours)


if __name__ == "__main__":
    main()
