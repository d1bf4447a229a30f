"""Unrolls the operations that move elements to places known in advance."""

import itertools
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np

from grout._ir.node import constant
from grout._ir.program import Op
from grout._ir.unrolling.rules import DimLabels, Site, aligned, mixing, shrunk, tabulate, unrolls


def _broadcast_labels(op: Op) -> DimLabels:
    return DimLabels([op.params["broadcast_dimensions"], range(op.outputs[0].ndim)])


@unrolls("broadcast_in_dim", labels=_broadcast_labels)
def _broadcast(site: Site) -> np.ndarray:
    sizes = dict(zip(site["broadcast_dimensions"], site.args[0].shape, strict=True))
    padded = site.args[0].reshape([sizes.get(d, 1) for d in range(len(site.shape))])
    return np.broadcast_to(padded, site.shape)


def _reshape_labels(op: Op) -> DimLabels:
    """A dimension survives if it keeps its size, and so does all that comes before it."""

    def labels(shape: Sequence[Any]) -> list[Hashable]:
        before = itertools.accumulate(shape, lambda a, b: a * b, initial=1)
        return list(zip(before, shape, strict=False))

    order = op.params.get("dimensions") or range(op.inputs[0].ndim)
    permuted = dict(zip(order, labels([op.inputs[0].shape[d] for d in order]), strict=True))
    old, new = [permuted[d] for d in sorted(permuted)], labels(op.outputs[0].shape)
    return DimLabels([[x if x in old and x in new else None for x in row] for row in (old, new)])


@unrolls("reshape", labels=_reshape_labels)
def _reshape(site: Site) -> np.ndarray:
    order = site["dimensions"]
    return (site.args[0].transpose(order) if order else site.args[0]).reshape(site.shape)


@unrolls("squeeze", labels=lambda op: _reshape_labels(Op(op.name, op.inputs, op.outputs)))
def _squeeze(site: Site) -> np.ndarray:
    return site.args[0].reshape(site.shape)


@unrolls(
    "transpose", labels=lambda op: DimLabels([range(op.inputs[0].ndim), op.params["permutation"]])
)
def _transpose(site: Site) -> np.ndarray:
    return site.args[0].transpose(site["permutation"])


@unrolls("rev", labels=lambda op: mixing(op, op.params["dimensions"]))
def _reverse(site: Site) -> np.ndarray:
    return np.flip(site.args[0], site["dimensions"])


@unrolls("iota", labels=lambda op: mixing(op, [op.params["dimension"]]))
def _iota(site: Site) -> np.ndarray:
    return tabulate(site.shape, lambda index: constant(index[site["dimension"]], site.op.dtype))


def _slice_labels(op: Op) -> DimLabels:
    strided = [d for d, stride in enumerate(op.params["strides"] or ()) if stride != 1]
    bounds = zip(op.params["start_indices"], op.params["limit_indices"], strict=True)
    return DimLabels(mixing(op, strided).rows, dict(enumerate(bounds)))


@unrolls("slice", labels=_slice_labels)
def _slice(site: Site) -> np.ndarray:
    batch_sizes = site.batch_sizes[site.op.inputs[0]]
    starts, limits = (shrunk(site[key], batch_sizes) for key in ("start_indices", "limit_indices"))
    strides = site["strides"] or [1] * len(starts)
    return np.asarray(site.args[0][tuple(map(slice, starts, limits, strides))], object)


def _pieces_labels(op: Op, axis: int) -> DimLabels:
    return DimLabels(aligned(op).rows, {axis: [value.shape[axis] for value in op.values]})


@unrolls("concatenate", labels=lambda op: _pieces_labels(op, op.params["dimension"]))
def _concatenate(site: Site) -> np.ndarray:
    return np.concatenate(site.args, site["dimension"])


@unrolls("split", labels=lambda op: _pieces_labels(op, op.params["axis"]))
def _split(site: Site) -> list[np.ndarray]:
    sizes = [site.shape_of(value)[site["axis"]] for value in site.op.outputs]
    return np.split(site.args[0], np.cumsum(sizes)[:-1], site["axis"])


def _stacking_labels(op: Op) -> DimLabels:
    axis, rank = op.params["axis"], max(value.ndim for value in op.values)
    whole = [None if d == axis else d for d in range(rank)]
    piece = [d for d in whole if d is not None]
    return DimLabels([whole if value.ndim == rank else piece for value in op.values])


@unrolls("stack", labels=_stacking_labels)
def _stack(site: Site) -> np.ndarray:
    return np.stack(site.args, site["axis"])


@unrolls("unstack", labels=_stacking_labels)
def _unstack(site: Site) -> list[np.ndarray]:
    whole = np.moveaxis(site.args[0], site["axis"], 0)
    return [whole[i, ...] for i in range(len(whole))]


def _tile_labels(op: Op) -> DimLabels:
    repeated = {d: [op.inputs[0].shape[d]] for d, n in enumerate(op.params["reps"]) if n != 1}
    return DimLabels(aligned(op).rows, repeated)


@unrolls("tile", labels=_tile_labels)
def _tile(site: Site) -> np.ndarray:
    return np.tile(site.args[0], site["reps"])


def _pad_labels(op: Op) -> DimLabels:
    config, shape = op.params["padding_config"], op.inputs[0].shape
    is_plain = lambda low, high, interior: (
        not interior and all(hasattr(n, "__index__") and n >= 0 for n in (low, high))
    )
    mixed = [d for d, widths in enumerate(config) if not is_plain(*widths)]
    cuts = {d: [*widths[:2], shape[d]] for d, widths in enumerate(config) if widths != (0, 0, 0)}
    return DimLabels(mixing(op, mixed).rows, cuts)


@unrolls("pad", labels=_pad_labels)
def _pad(site: Site) -> np.ndarray:
    operand, fill = site.args
    result = np.full(site.shape, fill[()], object)
    lows, _, gaps = zip(*site["padding_config"], strict=True) if operand.ndim else ((),) * 3
    lows = shrunk(lows, site.batch_sizes[site.op.outputs[0]])
    for index in np.ndindex(*operand.shape):
        target = tuple(low + i * (gap + 1) for i, low, gap in zip(index, lows, gaps, strict=True))
        if all(0 <= i < n for i, n in zip(target, site.shape, strict=True)):
            result[target] = operand[index]
    return result
