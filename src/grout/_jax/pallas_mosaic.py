"""Pallas's lowering for Mosaic GPU, and its kinds of ref."""

import dataclasses
import fnmatch
import inspect
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax._src.pallas import core as pallas_core
from jax._src.pallas import primitives as pallas_primitives
from jax._src.pallas.mosaic.error_handling import MosaicError
from jax._src.pallas.mosaic_gpu import core, lowering, primitives
from jax._src.source_info_util import JaxStackTraceBeforeTransformation
from jax.experimental.mosaic import gpu as mgpu
from jaxlib.mlir import ir

from grout._jax import mosaic, state
from grout._jax.version import VERSION
from grout._patching import Item, Patch, Replacement, expect_parameters, wrapping

UNIONS_TAKE_ANY_DTYPE = VERSION >= (0, 12, 2)
FILES_TRANSFORMS_BY_MEMBER = VERSION >= (0, 12, 1)
"""Whether the lowering keeps a table of the tiling and swizzle of each member of a union."""

_unions = pallas_core if UNIONS_TAKE_ANY_DTYPE else core
AbstractRefUnion, ExtractAliasedRef = _unions.AbstractRefUnion, _unions.ExtractAliasedRef
UnswizzleRef, UntilingTransform = core.UnswizzleRef, core.UntilingTransform
SomeLayout = core.SomeLayout

LANE_RULES = lowering.mosaic_lowering_rules[core.LANExWG_SEMANTICS]
WARPGROUP_RULES = lowering.mosaic_lowering_rules[core.WGxWG_SEMANTICS]

multiple_of_p = pallas_primitives.multiple_of_p
async_store_p, atomic_store_p = primitives.async_store_smem_p, primitives.atomic_store_p
LOADS = (state.get_p, primitives.load_p)
STORES = (state.swap_p, *([primitives.store_p] if VERSION >= (0, 12) else []))
WHOLE_WRITES = (
    *(primitives.copy_gmem_to_smem_p, primitives.copy_smem_to_gmem_p),
    *(async_store_p, primitives.async_store_tmem_p, atomic_store_p),
)
"""These write a whole view, and take no mask."""

# JAX has no exception of its own for most of what grout's layouts avoid, so the place must tell.
_REFUSING: dict[type[BaseException], tuple[str, ...]] = {
    ValueError: (
        *("layout_inference.*", "fragmented_array.*"),
        *("lowering._while_lowering_rule", "utils.fori"),  # A carry changes its layout.
        "dialect_lowering._slice_smem",  # A reduction needs more scratch than JAX has set aside.
        "slots.check_fit",  # grout makes this check in the place of JAX's assertions.
    ),
    RuntimeError: ("lowering._iota_lowering",),
    IndexError: ("utils.parse_indices",),  # An empty slice.
    AssertionError: ("lowering._cond_lowering_rule", "layout_inference.find_assignments_for"),
    TypeError: ("lowering.<lambda>", "dialect_lowering._binary_op_lowering_rule"),  # A float's `%`.
}
_WRAPPERS = lowering.LoweringError, JaxStackTraceBeforeTransformation  # Of verbose errors.

as_array, as_value = lowering._ensure_fa, lowering._ensure_ir_value
is_trivial_index = core.is_trivial_index

around_body = wrapping(lowering, "lower_jaxpr_to_mosaic_gpu", "module_ctx", "launch_ctx", "jaxpr")
around_transforms = wrapping(
    lowering, "_handle_transforms", "ref_aval", "transform_avals", "allow_peer_refs"
)
around_scratch_view = wrapping(lowering.ModuleContext, "scratch_view", "struct", "transforms")
around_scope_resources = wrapping(lowering._resource_estimators, pallas_primitives.run_scoped_p)
around_union_size = wrapping(core, "_ref_group_size", "refs")
around_union_members = wrapping(core, "flatten_ref_union", "ref_union")
around_accumulator_store = wrapping(
    core.WGMMAAbstractAccumulatorRef, "_setitem", "tracer", "idx", "value"
)
around_kernel = wrapping(
    lowering, "lower_jaxpr_to_module", "in_shapes", "out_shapes", "jaxpr", "params"
)


def is_refusal(error: BaseException) -> bool:
    """Whether this is how JAX says that it cannot lower a kernel. Other errors are faults."""
    while isinstance(error, _WRAPPERS) and error.__cause__:
        error = error.__cause__
    if isinstance(error, ir.MLIRError | MosaicError) or mosaic.is_refusal(error):
        return True
    place = ".".join(mosaic.raised_in(error))
    return any(fnmatch.fnmatchcase(place, each) for each in _REFUSING.get(type(error), ()))


class KernelCall:
    """The arguments of the function that `around_kernel` wraps."""

    def __init__(self, lower: Callable[..., Any], *args: Any, **kwargs: Any) -> None:
        self._lower, self._call = lower, inspect.signature(lower).bind(*args, **kwargs)
        self.jaxpr = self._call.arguments["jaxpr"]
        self.semantics = self._call.arguments["params"].lowering_semantics

    def lower(self, jaxpr: Any, storage: Callable[[Any], Any]) -> Any:
        """Lowers `jaxpr` instead. Its operands have their `storage` dtypes, but not for XLA."""
        call = self._call.signature.bind(*self._call.args, **self._call.kwargs)
        given, outputs = call.arguments, call.arguments["out_shapes"]
        retyped = lambda x, dtype: x if dtype == x.dtype else jax.ShapeDtypeStruct(x.shape, dtype)
        given["jaxpr"] = jaxpr
        for name in ("in_shapes", "out_shapes"):
            given[name] = [retyped(x, storage(x.dtype)) for x in given[name]]
        result = self._lower(*call.args, **call.kwargs)
        shapes = list(result.new_out_shapes)  # Scratch may follow the outputs.
        shapes[: len(outputs)] = map(retyped, shapes, (output.dtype for output in outputs))
        return dataclasses.replace(result, new_out_shapes=tuple(shapes))


def add_rules(primitive: Any, rule: Callable[..., Any], *, in_warps: bool = True) -> list[Patch]:
    """Gives a primitive its rule under either semantics, and in the code of single warps."""
    tables = lowering.mosaic_lowering_rules.values() if in_warps else (LANE_RULES, WARPGROUP_RULES)
    return [Item(rules, primitive, lambda _: rule) for rules in tables]


def needs_no_resources(primitive: Any) -> Patch:
    """Tells JAX that the jaxpr inside a primitive allocates no memory and no barriers."""
    return Item(lowering._resource_estimators, primitive, lambda _: _no_resources)


def _no_resources(*_: Any, **__: Any) -> Any:
    return lowering.Resources()


def around_rules(primitive: Any, replacement: Replacement) -> list[Patch]:
    tables = (rules for rules in lowering.mosaic_lowering_rules.values() if primitive in rules)
    return [wrapping(rules, primitive)(replacement) for rules in tables]


def waived_load(get: Any) -> Any:
    """Returns the equation of `ref[...]` as that of `plgpu.load(ref, optimized=False)`."""
    return get.replace(primitive=primitives.load_p, params=get.params | {"optimized": False})


def waived_store(swap: Any) -> Any:
    """Returns the same for an assignment, or None on a JAX where it need not be coalesced."""
    if VERSION < (0, 12):
        return None
    params = swap.params | {"optimized": False}
    return swap.replace(primitive=primitives.store_p, outvars=[], params=params)


def infers_layouts(ctx: Any) -> bool:
    """Whether a rule runs under Warpgroup semantics, where values have no layouts yet."""
    return ctx.module_ctx.lowering_semantics == mgpu.LoweringSemantics.Warpgroup


def lower_by_lane_rules(ctx: Any, jaxpr: Any, arrays: Sequence[Any]) -> list[Any]:
    """Lowers a jaxpr on `FragmentedArray`s, whatever the kernel's semantics."""
    lane = dataclasses.replace(ctx.module_ctx, lowering_semantics=mgpu.LoweringSemantics.Lane)
    results = lowering.lower_jaxpr_to_mosaic_gpu(lane, ctx.launch_ctx, jaxpr, arrays)
    return [as_array(x, var.aval.dtype) for x, var in zip(results, jaxpr.outvars, strict=True)]


def is_one_warp(ctx: Any) -> bool:
    return ctx.module_ctx.primitive_semantics == core.PrimitiveSemantics.Warp


def resolve(
    ctx: Any, aval: Any, ref: Any, avals: Sequence[Any], transforms: Sequence[Any], **options: Any
) -> tuple[Any, tuple[int, ...], int | None]:
    """Applies a view's transforms, and returns its memref, its tile and its swizzle."""
    ref, _, rest = lowering._handle_transforms(ctx, aval, ref, avals, transforms, **options)
    rest = list(rest)
    swizzle = rest.pop(0).swizzle if rest and isinstance(rest[0], UnswizzleRef) else None
    tile = rest.pop(0).tiling if rest and isinstance(rest[0], UntilingTransform) else ()
    if rest:
        raise NotImplementedError(f"Unsupported transforms for this access to a ref: {rest}")
    return ref, tile, swizzle


def written_view(operands: Any, params: dict[str, Any]) -> tuple[Any, Any]:
    """Returns the transforms of the view that one of `WHOLE_WRITES` writes, and any predicate."""
    if "args_tree" in params:
        return params["args_tree"].unflatten(operands)[1], None
    names = ("dst_transforms_treedef", "ref_transforms_treedef", "tree")
    tree = next(params[name] for name in names if name in params)
    leaves = list(operands)
    predicate = leaves.pop() if params.get("has_user_predicate") else None
    end = len(leaves) - getattr(params.get("barrier_transforms_treedef"), "num_leaves", 0)
    return tree.unflatten(leaves[end - tree.num_leaves : end]), predicate


def around_async_store(replacement: Replacement) -> Patch:
    """Wraps the Lane rule. `async_store_operands` reads the operands after its value."""
    trees = ("ref_transforms_treedef", "barrier_transforms_treedef")
    expect_parameters(LANE_RULES[async_store_p], *trees, "cluster_dim", "optimized", "atomic")
    return wrapping(LANE_RULES, async_store_p)(replacement)


def async_store_operands(ctx: Any, operands: Sequence[Any], params: Any) -> tuple[Any, ...]:
    """Returns what `resolve` does for the ref, and then the receiver's barrier, axis and index."""
    ref, barrier, cluster_idx, *leaves = operands
    _, ref_aval, barrier_aval, _, *avals = ctx.avals_in
    tree, barrier_tree = params["ref_transforms_treedef"], params["barrier_transforms_treedef"]
    split = tree.num_leaves
    memory = resolve(
        ctx, ref_aval, ref, tree.unflatten(avals[:split]), tree.unflatten(leaves[:split])
    )
    index = primitives._get_barrier_base_index(barrier_aval, barrier_tree.unflatten(leaves[split:]))
    return (
        *memory,
        barrier if index is None else barrier[index],
        lowering._resolve_cluster_axis(ctx.module_ctx.axis_names, params["cluster_dim"]),
        lowering._as_index(cluster_idx),
    )
