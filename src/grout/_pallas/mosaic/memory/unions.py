"""Bools and complex numbers in a `RefUnion`. A bool takes a byte, as in any other buffer of JAX's.

JAX sizes only integers and floats, so it is shown the integers in which kernels store them.
"""

import dataclasses
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
from jax.experimental.pallas import mosaic_gpu as plgpu

from grout._jax import pallas_mosaic
from grout._jax.state import TransformedRef
from grout._patching import NotNeeded, Options, Patch

_STAND_INS: dict[np.dtype, np.dtype] = {
    np.dtype(bool): np.dtype(np.uint8),
    np.dtype(np.complex64): np.dtype(np.int64),
}


def patches(_: Options) -> Iterator[Patch]:
    if pallas_mosaic.UNIONS_TAKE_ANY_DTYPE:
        raise NotNeeded("this JAX's RefUnion takes any dtype")
    yield pallas_mosaic.around_union_size(_size)
    yield pallas_mosaic.around_union_members(_members)
    if pallas_mosaic.FILES_TRANSFORMS_BY_MEMBER:
        yield pallas_mosaic.around_scratch_view(_scratch_view)


def naming_the_spaces() -> Iterator[Patch]:
    """The newest JAX refuses a union in another memory space, and does not say which it takes."""
    if pallas_mosaic.UNIONS_TAKE_ANY_DTYPE:
        yield pallas_mosaic.around_scope_resources(_resources)


def _resources(stock: Any, *args: Any, **params: Any) -> Any:
    try:
        return stock(*args, **params)
    except NotImplementedError as error:
        unions = (var.aval for var in params["jaxpr"].invars)
        spaces = {x.memory_space for x in unions if isinstance(x, pallas_mosaic.AbstractRefUnion)}
        if spaces - {plgpu.SMEM, plgpu.TMEM}:
            error.args = (f"{error}\nPut the union's members in SMEM or TMEM.",)
        raise


def _size(stock: Any, refs: Any) -> int:
    if not any(ref.dtype in _STAND_INS for ref in jax.tree.leaves(refs)):
        return stock(refs)
    sized = lambda ref: jax.ShapeDtypeStruct(ref.shape, _STAND_INS.get(ref.dtype, ref.dtype))
    return stock(jax.tree.map(sized, refs))


def _members(stock: Any, ref_union: Any) -> tuple[Any, ...]:
    members = tuple(ref_union.refs)
    unsized = [ref for ref in jax.tree.leaves(members) if ref.dtype in _STAND_INS]
    if not unsized or unsized[0].memory_space != plgpu.SMEM:
        return stock(ref_union)
    aval = jax.core.ShapedArray(ref_union.shape, ref_union.dtype)
    stand_in = pallas_mosaic.AbstractRefUnion(aval, jax.tree.map(_stand_in, members), plgpu.SMEM)
    with jax.enable_x64(True):  # Otherwise JAX would halve the stand-in of a complex number.
        views = stock(stand_in)

    def restored(view: Any, member: Any) -> Any:
        extract, *rest = view.transforms  # The first cuts the member out of the union.
        return TransformedRef(ref_union, (dataclasses.replace(extract, dtype=member.dtype), *rest))

    return jax.tree.map(restored, views, members)


def _scratch_view(stock: Any, self: Any, struct: Any, transforms: Any = ()) -> Any:
    """Files the members' tilings under their integer dtypes too, by which JAX looks them up."""
    if isinstance(transforms, dict):
        transforms = transforms | {
            dataclasses.replace(member, dtype=_STAND_INS[member.dtype]): tiling
            for member, tiling in transforms.items()
            if member.dtype in _STAND_INS
        }
    return stock(self, struct, transforms)


def _stand_in(ref: Any) -> Any:
    if ref.dtype not in _STAND_INS:
        return ref
    if isinstance(ref, TransformedRef):
        return TransformedRef(_stand_in(ref.ref), ref.transforms)
    return ref.update(inner_aval=ref.inner_aval.update(dtype=_STAND_INS[ref.dtype]))
