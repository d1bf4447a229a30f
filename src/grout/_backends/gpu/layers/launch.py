"""Runs a layer as one kernel."""

import functools
import math

import jax
from jax import lax

from grout._backends.gpu import card
from grout._backends.gpu.kernel import Kernel, call_kernel
from grout._backends.gpu.layers import costs, scans, thread
from grout._backends.gpu.layers.box import KernelPlan
from grout._backends.gpu.layers.outputs import stored_dtype
from grout._backends.gpu.layers.schedule import Schedule
from grout._backends.gpu.layers.search import best_schedule
from grout._fusion.fuse import LayerPlan
from grout._fusion.indices import TIME
from grout._fusion.layer import Layer, Output
from grout._ir.node import is_complex
from grout._ir.widen import DOUBLE
from grout._rewrite.traits import REDUCTIONS

_REDUCERS = {join.__name__: getattr(lax, name) for name, join in REDUCTIONS.items()}


def plan(layer: Layer, *, is_for_export: bool) -> LayerPlan:
    gpu = card.current()
    model, schedule = costs.Model(layer, gpu), best_schedule(layer, gpu)
    run = functools.partial(_run, layer, schedule, is_for_export)
    return LayerPlan(run, schedule.tile, model.seconds(schedule), model.floor)


@jax.enable_x64(True)  # A checkpoint may be in float64.
def _run(
    layer: Layer, schedule: Schedule, is_for_export: bool, *arrays: jax.Array
) -> list[jax.Array]:
    counts = tuple(x.size * (1 + is_complex(x.dtype)) for x in arrays)
    kernel = Kernel(
        "grout_layer",
        thread.emit,
        KernelPlan(layer, schedule, counts),
        blocks=math.prod(schedule.grid(layer.sizes)[1:]),
        threads=schedule.threads,
        shared_bytes=16 + sum(scans.shared_bytes(x, schedule) for x in layer.recurrences),
    )
    types = [
        jax.ShapeDtypeStruct(
            (schedule.parts(x.reduced, layer.sizes), *x.shape),
            stored_dtype(x, schedule, layer.sizes),
        )
        for x in layer.outputs
    ]
    return list(map(_joined, layer.outputs, call_kernel(kernel, [], arrays, types, is_for_export)))


def _joined(output: Output, parts: jax.Array) -> jax.Array:
    if len(parts) == 1:
        return parts[0]
    if output.reduction == "add" and TIME in output.reduced:  # XLA may add them one by one.
        parts = parts.astype(DOUBLE.get(parts.dtype, parts.dtype))
    return _REDUCERS[str(output.reduction)](parts, (0,)).astype(output.dtype)
