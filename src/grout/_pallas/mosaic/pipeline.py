"""The passes that a Mosaic GPU kernel goes through, and the one hook that runs them."""

from typing import Any

from grout._jax import mosaic, pallas_mosaic
from grout._pallas.casts.legalize import legalize_dtypes
from grout._pallas.kernel import Kernel, log, run_passes
from grout._pallas.mosaic import deferred
from grout._pallas.mosaic.fragments import target_for
from grout._pallas.mosaic.inference import dead_ends
from grout._pallas.mosaic.memory.nibbles import pack_scalars
from grout._pallas.mosaic.moves.arranger import arrange
from grout._pallas.mosaic.moves.expansions import expand
from grout._patching import Passes, Patch

# Dtypes come last, since the other passes write casts and arithmetic too.
PASSES = Passes(expand, arrange, legalize_dtypes)
# JAX then lowers the jaxpr, and these edit the finished module in place.
MODULE_PASSES = Passes(pack_scalars)


def hook() -> Patch:
    return pallas_mosaic.around_kernel(_lower_kernel)


def _lower_kernel(stock: Any, *args: Any, **kwargs: Any) -> Any:
    """A kernel that needs no expansion gets JAX's own layouts, and grout's only if that fails."""
    call, (major, minor) = pallas_mosaic.KernelCall(stock, *args, **kwargs), mosaic.infer_arch()
    kernel = Kernel(call.jaxpr, target_for(call.semantics, 10 * major + minor))
    jaxpr = run_passes((step for step in PASSES if step.func is expand), kernel)
    if jaxpr is kernel.jaxpr:
        try:
            return _lowered(call, kernel)
        except Exception as error:
            if arrange not in PASSES or not pallas_mosaic.is_refusal(error):
                raise
            log.debug("JAX refuses the kernel, so grout chooses its layouts: %r", error)
    return _lowered(call, Kernel(jaxpr, kernel.target, is_rewritten=True))


def _lowered(call: pallas_mosaic.KernelCall, kernel: Kernel) -> Any:
    jaxpr = run_passes((step for step in PASSES if step.func is not expand), kernel)
    storage = kernel.target.storage if legalize_dtypes in PASSES else lambda x: x
    with deferred.scope(), dead_ends.scope():
        result = call.lower(jaxpr, storage)
    for step in MODULE_PASSES:
        step(result.module, jaxpr)
    return result
