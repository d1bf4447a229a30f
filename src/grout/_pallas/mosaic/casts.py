"""Casts in Mosaic GPU kernels, under both semantics."""

import functools
from collections.abc import Iterator
from typing import Any

import numpy as np
from jax.experimental.mosaic import gpu as mgpu

from grout._codegen import elementwise
from grout._ir.node import Node
from grout._jax import mosaic, pallas_mosaic
from grout._pallas.casts.legalize import legalize_dtypes
from grout._pallas.casts.primitive import cast_p
from grout._pallas.kernel import Kernel
from grout._pallas.mosaic import fragments, pipeline
from grout._pallas.mosaic.memory import unions
from grout._patching import Options, Patch

_EMITTER = elementwise.Emitter()


def patches(options: Options) -> Iterator[Patch]:
    yield from (pipeline.hook(), pipeline.PASSES.enable(legalize_dtypes, exact=options.exact_casts))
    yield pallas_mosaic.around_body(functools.partial(_lower_body, options))
    yield from pallas_mosaic.add_rules(cast_p, _lower_cast)
    yield from unions.naming_the_spaces()


def _lower_body(
    options: Options, stock: Any, ctx: Any, launch_ctx: Any, jaxpr: Any, *args: Any, **kw: Any
) -> Any:
    """Rules trace jaxprs of their own while the kernel is lowered, and those may cast too."""
    kernel = Kernel(jaxpr, fragments.target_for(ctx.lowering_semantics, mosaic.capability()))
    jaxpr = legalize_dtypes(kernel, exact=options.exact_casts)
    return stock(ctx, launch_ctx, jaxpr, *args, **kw)


def _lower_cast(ctx: Any, x: Any, *, plan: Node | None, dtype: np.dtype) -> Any:
    if not isinstance(x, mgpu.FragmentedArray):
        src = ctx.avals_in[0].dtype
        x = _EMITTER.operand(x, src)
        if pallas_mosaic.infers_layouts(ctx):
            return _EMITTER.cast(plan, x, dtype)
        x = mgpu.FragmentedArray.splat(x, (), is_signed=mgpu.utils.is_signed(src))
    return fragments.run_plan(plan, x, dtype)
