"""Mosaic GPU itself: the GPU that it builds for, and its `FragmentedArray`."""

import pathlib
import traceback
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.mosaic.gpu import constraints, core, fragmented_array, launch_context, utils

from grout._jax.version import VERSION
from grout._patching import Patch, Replacement, wrapping

CONCATENATES = VERSION >= (0, 11)
MOVES_MATRICES = VERSION >= (0, 11)
"""Whether narrow registers may use `ldmatrix` and `stmatrix`, whose rows start on 16 bytes."""
OPTIMIZES_TILED_GLOBAL_LOADS = VERSION >= (0, 12)
PACKED_INT8_METHODS = (
    ("__neg__", "__add__", "__sub__", "__rsub__", "max", "min") if VERSION >= (0, 12, 1) else ()
)
"""These methods of `FragmentedArray` refuse 8-bit integers unless `has_packed_int8()`."""
PACKED_FLOAT8_METHODS = (
    ("__add__", "__sub__", "__rsub__", "__mul__") if VERSION >= (0, 12, 2) else ()
)
"""These refuse float8_e4m3fn and float8_e5m2 unless `has_packed_float8()`."""

_Array, _Strided = mgpu.FragmentedArray, mgpu.WGStridedFragLayout
_TILED_STORE = ("ref", "swizzle", "optimized", "tiling_rank", "atomic")
around_astype = wrapping(_Array, "astype", "new_dtype", "is_signed", "rounding")
around_bitcast = wrapping(_Array, "bitcast", "elt", "output_is_signed")
around_pointwise = wrapping(_Array, "_pointwise", "op", "output_is_signed", "restrict_bitwidth")
around_compare = wrapping(_Array, "_compare", "restrict_bitwidth")
around_select = wrapping(_Array, "select", "on_true", "on_false")
around_to_layout = wrapping(_Array, "to_layout", "new_layout")
around_load_strided = wrapping(_Array, "load_strided", "ref", "is_signed", "vec_size")
around_load_untiled = wrapping(_Array, "load_untiled", "ref", "layout", "swizzle", "is_signed")
around_load_tiled = wrapping(_Array, "load_tiled", "ref", "swizzle", "layout", "tiling_rank")
around_store_splat = wrapping(_Array, "_store_untiled_splat", "ref")
around_store_untiled = wrapping(_Array, "store_untiled", "ref", "swizzle", "atomic")
around_store_tiled = wrapping(_Array, "store_tiled", *_TILED_STORE)
around_store_async = wrapping(
    _Array, "store_tiled_async", "barrier", "cluster_dim", "cluster_idx", *_TILED_STORE
)
around_register_atomic = wrapping(
    _Array,
    "_store_register_atomic",
    *("base_ptr", "vreg", "atomic", "is_smem", "multimem", "cluster_barrier_ptr"),
)
around_default_layout = wrapping(_Strided, "from_shaped_type", "shaped_ty")
around_strided_check = wrapping(_Strided, "__post_init__")
around_tma_type = wrapping(launch_context, "_tma_dma_type", "element_type", "reduction_op")

REFUSALS = (
    NotImplementedError,
    fragmented_array.TransferPlanDerivationError,
    getattr(fragmented_array, "UnsupportedTransferError", NotImplementedError),  # From JAX 0.11.
)
# These functions have no exception of their own for a layout that they cannot handle.
_REFUSE_BY_VALUE_ERROR = (
    *("FragmentedArray.transfer_tiled", "FragmentedArray.transfer_strided", "_get_lowering_rule"),
    *("FragmentedArray.load_strided", "FragmentedArray.broadcast_in_dim"),
    *("Tiling.tile_nested_shape_strides", "tile_strides", "tile_shape"),
)


def raised_in(error: BaseException) -> tuple[str, str]:
    """Returns the names of the module and of the outermost function that raised the error."""
    frames = (frame for frame, _ in traceback.walk_tb(error.__traceback__))
    # JAX appends the user's lines to some errors, as made-up frames that belong to no module.
    code = [frame for frame in frames if "__name__" in frame.f_globals][-1].f_code
    return pathlib.Path(code.co_filename).stem, code.co_qualname.partition(".<locals>")[0]


def is_refusal(error: BaseException) -> bool:
    """Whether this is how Mosaic says that it has no code for a layout. Other errors are faults."""
    return isinstance(error, REFUSALS) or (
        isinstance(error, ValueError) and raised_in(error)[1] in _REFUSE_BY_VALUE_ERROR
    )


def around_concatenate(replacement: Replacement) -> list[Patch]:
    modules = (mgpu, fragmented_array)
    return [wrapping(module, "concatenate", "arrays", "axis")(replacement) for module in modules]


def make_array(
    registers: Sequence[Any], layout: Any, shape: tuple[int, ...], is_signed: bool | None
) -> Any:
    """Returns a `FragmentedArray`, given its registers in the order of `registers.flat`."""
    array = np.fromiter(registers, object).reshape(layout.registers_shape(shape))
    return _Array(_registers=array, _layout=layout, _is_signed=is_signed)


def map_registers(function: Callable[[Any], Any], array: Any, is_signed: bool | None) -> Any:
    return array._pointwise(function, output_is_signed=is_signed, restrict_bitwidth=False)


def make_tiled_layout(tiles: Any, warp_dims: Any, lane_dims: Any) -> Any:
    """Returns the canonical form of a layout whose last dimension is its vector."""
    tiling = fragmented_array.Tiling(tiles)
    return mgpu.TiledLayout(tiling, warp_dims, lane_dims, -1, _check_canonical=False).canonicalize()


def is_unreduced(layout: Any) -> bool:
    """Whether the registers hold partial sums, as they can from JAX 0.12."""
    return getattr(layout, "has_unreduced_dims", False)


def infer_arch() -> tuple[int, int]:
    """Returns the major and minor compute capability of the next module that Mosaic builds."""
    return (core if VERSION < (0, 11, 2) else utils)._infer_arch()


def capability() -> int:
    """Returns the compute capability of the module that is being built: 90 for sm_90."""
    arch = utils.get_arch()
    return 10 * arch.major + arch.minor


def has_packed_int8(capability: int) -> bool:
    return capability == 107 if VERSION < (0, 12, 2) else 107 <= capability < 110


def has_packed_float8(capability: int | None) -> bool:
    return bool(PACKED_FLOAT8_METHODS) and capability in (100, 103)


def ptx_version() -> int:
    """Returns the newest PTX that ptxas takes, or 0 without the CUDA plugin."""
    try:
        from jax._src.lib import mosaic_gpu
    except ImportError:
        return 0
    return mosaic_gpu._mosaic_gpu_ext._get_ptxas_isa_version()


def shared_memory_limit() -> int:
    """Returns the bound that Mosaic checks a block's shared memory against."""
    limit = getattr(jax.local_devices()[0], "shared_memory_per_block_optin", 227 * 1024)
    return limit if core._SMEM_SIZE_BOUND is None else min(limit, core._SMEM_SIZE_BOUND)


def jax_converts(source: Any, target: Any, shape: Sequence[int], bits: int) -> bool:
    """Whether JAX's own `to_layout` handles this. Its inference is more hopeful than its code."""
    pair = {source, target}
    if pair == {mgpu.WGMMA_LAYOUT, fragmented_array.WGMMA_LAYOUT_ACC_32BIT}:
        return True
    if not all(isinstance(layout, mgpu.TiledLayout) for layout in pair):
        return False
    if not constraints._is_supported_tiled_relayout(source, target, bits):
        return False
    if pair & {mgpu.WGMMA_TRANSPOSED_LAYOUT, mgpu.TCGEN05_TRANSPOSED_LAYOUT}:
        return bits in (16, 32)
    if mgpu.WGMMA_LAYOUT_UPCAST_4X in pair:
        return len(shape) == 2
    if mgpu.WGMMA_LAYOUT_UPCAST_2X in pair:
        fills_words = bits in (8, 16) or (bits == 4 and shape[-1] % 32 == 0)
        return fills_words and (len(shape) == 2 or VERSION >= (0, 12))
    shorter, longer = sorted((source.vector_length, target.vector_length))  # Both TMEM-native.
    return len(shape) == 2 and longer % shorter == 0
