"""Unrolls reductions, products, cumulative operations and sorts."""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from grout._ir.declined import Declined, TooWide
from grout._ir.node import BOOL, Node, apply, constant, convert, is_complex, is_float, where
from grout._ir.program import Op
from grout._ir.unrolling.rules import DimLabels, Site, aligned, each, mixing, tabulate, unrolls

_REDUCERS = {
    **{"reduce_sum": "add", "reduce_prod": "mul", "reduce_max": "max", "reduce_min": "min"},
    **{"reduce_and": "bitwise_and", "reduce_or": "bitwise_or", "reduce_xor": "bitwise_xor"},
}
_MAX_TERMS = 20_000
# A longer sort would take seconds to unroll, only to be too slow for a thread.
_MAX_SORTED = 100
_CUMULATIVE = {"cumsum": "add", "cumprod": "mul", "cummax": "max", "cummin": "min"}


def _reduction_labels(op: Op) -> DimLabels:
    labels = mixing(op, op.params["axes"]).rows[0]
    kept = [d for d in labels if d is not None]
    return DimLabels([range(len(labels)) if op.is_deferred else labels, kept])


def _reduce_each(site: Site, reduce: Callable[[list[Node]], Node]) -> np.ndarray:
    axes = site["axes"]
    moved: Any = np.moveaxis(site.args[0], axes, range(-len(axes), 0))
    if not moved.size and site.op.name == "reduce_sum":
        return np.full(site.shape, constant(0, site.op.dtype))
    if not moved.size:
        raise Declined(f"the function has a `{site.op.name}` of nothing")
    return tabulate(site.shape, lambda index: reduce(list(moved[(*index, ...)].flat)))


@unrolls(*_REDUCERS, labels=_reduction_labels)
def _reduce(site: Site) -> np.ndarray:
    join = functools.partial(apply, _REDUCERS[site.op.name])
    return _reduce_each(site, lambda terms: functools.reduce(join, terms))


def _is_nan(x: Node) -> Node:
    return apply("ne", x, x) if x.dtype.kind not in "biu" else constant(False, BOOL)


def _sorts_before(a: Node, b: Node) -> Node:
    """JAX's order, in which NaN is last."""
    if is_complex(a.dtype):
        raise Declined("the function orders complex numbers")
    return (a < b) | (_is_nan(b) & ~_is_nan(a))


@unrolls("lt_to", labels=aligned)
def _less_in_total_order(site: Site) -> np.ndarray:
    return each(_sorts_before, *site.args)


@unrolls("le_to", labels=aligned)
def _at_most_in_total_order(site: Site) -> np.ndarray:
    return each(lambda a, b: ~_sorts_before(b, a), *site.args)


@unrolls("argmax", "argmin", labels=_reduction_labels)
def _arg_extreme(site: Site) -> np.ndarray:
    def first_extreme(terms: list[Node]) -> Node:
        best, index = terms[0], constant(0, site.op.dtype)
        for i, term in enumerate(terms[1:], 1):
            better = term > best if site.op.name == "argmax" else term < best
            better |= _is_nan(term) & ~_is_nan(best)
            best, index = where(better, term, best), where(better, index.like(i), index)
        return index

    return _reduce_each(site, first_extreme)


def _dot_labels(op: Op) -> DimLabels:
    contracted, batch = op.params["dimension_numbers"]
    rows: list[list[Any]] = []
    for side, value in enumerate(op.inputs):
        shared = {d: ("batch", i) for i, d in enumerate(batch[side])}
        summed = {d: ("sum", i) if op.is_deferred else None for i, d in enumerate(contracted[side])}
        rows.append([(shared | summed).get(d, (side, d)) for d in range(value.ndim)])
    kept = [label for row in rows for label in row if label and label[0] in (0, 1)]
    return DimLabels([*rows, [*(("batch", i) for i in range(len(batch[0]))), *kept]])


@unrolls("dot_general", labels=_dot_labels)
def _dot(site: Site) -> np.ndarray:
    contracted, dtype = site["dimension_numbers"][0], site.op.dtype
    *operand_labels, output_labels = _dot_labels(site.op).rows
    multiply, add = ("bitwise_and", "bitwise_or") if dtype == BOOL else ("mul", "add")
    terms = math.prod(site.shape) * math.prod(site.args[0].shape[d] for d in contracted[0])
    if terms > _MAX_TERMS:
        raise TooWide(f"the function has a product of {terms} terms")
    # XLA accumulates a product of narrow floats in float32.
    total = np.dtype(np.float32) if is_float(dtype) and dtype.itemsize < 4 else dtype
    operands = [each(lambda x: convert(x, total), a) for a in site.args]

    def factor(side: int, index: tuple[int, ...], inner: tuple[int, ...]) -> Node:
        summed = dict(zip(contracted[side], inner, strict=True))
        labels = enumerate(operand_labels[side])
        at = [summed[d] if d in summed else index[output_labels.index(x)] for d, x in labels]
        return operands[side][tuple(at)]

    def element(index: tuple[int, ...]) -> Node:
        inners = np.ndindex(*(operands[0].shape[d] for d in contracted[0]))
        terms = [apply(multiply, factor(0, index, k), factor(1, index, k)) for k in inners]
        join = functools.partial(apply, add)
        return convert(functools.reduce(join, terms or [constant(0, total)]), dtype)

    return tabulate(site.shape, element)


def _along(axis: int, arrays: Sequence[np.ndarray], change: Callable[..., Any]) -> list[np.ndarray]:
    """Applies `change`, from some lines of nodes to as many lines, to each line along `axis`."""
    results = [np.array(a) for a in arrays]
    views = [np.moveaxis(result, axis, -1) for result in results]
    for index in np.ndindex(*views[0].shape[:-1]):
        for view, line in zip(views, change(*(list(v[index]) for v in views)), strict=True):
            view[index] = list(line)
    return results


@unrolls(*_CUMULATIVE, labels=lambda op: mixing(op, [op.params["axis"]]))
def _cumulative(site: Site) -> list[np.ndarray]:
    join, step = functools.partial(apply, _CUMULATIVE[site.op.name]), -1 if site["reverse"] else 1
    running = lambda line: [list(itertools.accumulate(line[::step], join))[::step]]
    return _along(site["axis"], site.args, running)


def _stably_sorted(
    lines: Sequence[list[Node]], key_count: int, before: Callable[[Node, Node], Node]
) -> list[tuple[Node, ...]]:
    """An insertion sort of compare-and-swaps."""
    items = list(zip(*lines, strict=True))
    if len(items) > _MAX_SORTED:
        raise Declined(f"the function sorts {len(items)} scalars, and {_MAX_SORTED} fit a thread")
    for end in range(1, len(items)):
        for i in range(end, 0, -1):
            earlier, later, swap = items[i - 1], items[i], constant(False, BOOL)
            for a, b in reversed(list(zip(earlier, later, strict=True))[:key_count]):
                swap = before(b, a) | (~before(a, b) & swap)
            items[i - 1] = tuple(map(functools.partial(where, swap), later, earlier))
            items[i] = tuple(map(functools.partial(where, swap), earlier, later))
    return list(zip(*items, strict=True))


@unrolls("sort", labels=lambda op: mixing(op, [op.params["dimension"]]))
def _sort(site: Site) -> list[np.ndarray]:
    ascending = lambda *lines: _stably_sorted(lines, site["num_keys"], _sorts_before)
    return _along(site["dimension"], site.args, ascending)


@unrolls("top_k", labels=lambda op: mixing(op, [op.params["axis"]]))
def _top_k(site: Site) -> list[np.ndarray]:
    axis, values = site["axis"], site.args[0]
    places = tabulate(values.shape, lambda i: constant(i[axis], site.op.outputs[1].dtype))
    descending = lambda *lines: _stably_sorted(lines, 1, lambda a, b: _sorts_before(b, a))
    return [a.take(range(site["k"]), axis) for a in _along(axis, [values, places], descending)]
