"""Unrolls small dense factorizations and solves, with LAPACK's conventions."""

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from grout._ir.declined import Declined
from grout._ir.node import BOOL, Node, apply, constant, convert, is_complex, where
from grout._ir.program import Op
from grout._ir.unrolling.rules import DimLabels, Site, each, tabulate, unrolls


def _matrix_labels(op: Op) -> DimLabels:
    batch = op.inputs[0].ndim - (1 if op.name == "lu_pivots_to_permutation" else 2)
    return DimLabels([[d if d < batch else None for d in range(v.ndim)] for v in op.values])


def _for_each_matrix(site: Site, function: Callable[..., Iterable[Any]]) -> list[np.ndarray]:
    """`function` gets its own copy of one matrix of each argument."""
    batch = [d for d in _matrix_labels(site.op).rows[0] if d is not None]
    results = [np.empty(site.shape_of(value), object) for value in site.op.outputs]
    for index in np.ndindex(*site.args[0].shape[: len(batch)]):
        pieces = function(*(np.array(a[index]) for a in site.args))
        for result, piece in zip(results, pieces, strict=True):
            result[index] = piece
    return results


def _conjugate(x: Node) -> Node:
    return apply("conj", x) if is_complex(x.dtype) else x


def _reciprocal(x: Node) -> Node:
    return x.like(1) / x


def _less_products(start: Node, left: Iterable[Node], right: Iterable[Node]) -> Node:
    for a, b in zip(left, right, strict=True):
        start -= a * b
    return start


def swap_into_place(rows: np.ndarray, k: int, pivot: Node) -> None:
    """Exchanges row k with row `pivot`, which is k or a later one."""
    old = np.array(rows[k, ...])
    for i in range(k + 1, len(rows)):
        chosen = np.array(pivot.equals(i))
        rows[k] = each(where, chosen, rows[i, ...], rows[k, ...])[()]
        rows[i] = each(where, chosen, old, rows[i, ...])[()]


def permutation(pivots: Iterable[Node], size: int) -> np.ndarray:
    order = tabulate((size,), lambda i: constant(i[0], np.int32))
    for k, pivot in enumerate(pivots):
        swap_into_place(order, k, pivot)
    return order


def _magnitude(x: Node) -> Node:
    if is_complex(x.dtype):
        return apply("abs", apply("real", x)) + apply("abs", apply("imag", x))
    return apply("abs", x)


def pivot_of(column: np.ndarray, k: int) -> Node:
    """Returns the row, from k on, whose entry is the largest."""
    largest, pivot = _magnitude(column[k]), constant(k, np.int32)
    for i in range(k + 1, len(column)):
        larger = _magnitude(column[i]) > largest
        largest = where(larger, _magnitude(column[i]), largest)
        pivot = where(larger, pivot.like(i), pivot)
    return pivot


@unrolls("lu", labels=_matrix_labels)
def _lu(site: Site) -> list[np.ndarray]:
    def factor(a: np.ndarray) -> list[Any]:
        pivots = []
        for k in range(min(a.shape)):
            pivots.append(pivot := pivot_of(a[:, k], k))
            swap_into_place(a, k, pivot)
            scale = where(a[k, k].equals(0), a[k, k].like(1), _reciprocal(a[k, k]))
            for i in range(k + 1, len(a)):
                a[i, k] *= scale
                a[i, k + 1 :] -= a[k, k + 1 :] * np.array(a[i, k])
        return [a, pivots, permutation(pivots, len(a))]

    return _for_each_matrix(site, factor)


@unrolls("lu_pivots_to_permutation", labels=_matrix_labels)
def _pivots_to_permutation(site: Site) -> list[np.ndarray]:
    return _for_each_matrix(site, lambda pivots: [permutation(pivots, site["permutation_size"])])


def _solve_labels(op: Op) -> DimLabels:
    """Each right-hand side is solved alone."""
    matrix, *sides = (list(row) for row in _matrix_labels(op).rows)
    for side in sides:
        side[-1 if op.params["left_side"] else -2] = "side"
    return DimLabels([matrix, *sides])


@unrolls("triangular_solve", labels=_solve_labels)
def _triangular_solve(site: Site) -> list[np.ndarray]:
    # x a = b is solved as a' x' = b'.
    transposed = site["transpose_a"] == site["left_side"]
    lower = site["lower"] != transposed

    def solve(a: np.ndarray, b: np.ndarray) -> list[np.ndarray]:
        a = each(_conjugate, a) if site["conjugate_a"] else a
        a, x = a.T if transposed else a, b if site["left_side"] else b.T
        order = list(range(len(a)))[:: 1 if lower else -1]
        for step, i in enumerate(order):
            known = order[:step]
            for j in range(x.shape[1]):
                x[i, j] = _less_products(x[i, j], a[i, known], x[known, j])
                if not site["unit_diagonal"]:
                    x[i, j] *= _reciprocal(a[i, i])
        return [b]

    return _for_each_matrix(site, solve)


@unrolls("cholesky", labels=_matrix_labels)
def _cholesky(site: Site) -> list[np.ndarray]:
    def factor(a: np.ndarray) -> list[np.ndarray]:
        definite = constant(True, BOOL)
        for j in range(len(a)):
            row = [_conjugate(x) for x in a[j, :j]]
            square = _less_products(a[j, j], a[j, :j], row)
            square = apply("real", square) if is_complex(square.dtype) else square
            definite &= square > 0
            a[j, j] = convert(apply("sqrt", square), site.op.dtype)
            for i in range(j + 1, len(a)):
                a[i, j] = _less_products(a[i, j], a[i, :j], row) * _reciprocal(a[j, j])
                a[j, i] = a[j, j].like(0)
        return [each(lambda x: where(definite, x, x.like(np.nan)), a)]

    return _for_each_matrix(site, factor)


def _reflect(columns: np.ndarray, vector: np.ndarray, scale: Node) -> None:
    for column in columns.T:
        column -= vector * np.array((vector * column).sum() * scale)


@unrolls("qr", labels=_matrix_labels)
def _qr(site: Site) -> list[np.ndarray]:
    if site["pivoting"] or is_complex(site.op.dtype):
        raise Declined("the function has a pivoted or complex QR factorization")
    zero, one = constant(0, site.op.dtype), constant(1, site.op.dtype)
    rows, kept = site.shape[-2:]

    def factor(a: np.ndarray) -> list[np.ndarray]:
        reflections = []
        for k in range(min(rows - 1, a.shape[1])):
            head, tail = a[k, k], a[k + 1 :, k]
            below = (tail * tail).sum()
            norm, is_done = apply("sqrt", head * head + below), below.equals(0)
            diagonal = where(is_done, head, where(head < 0, norm, -norm))
            scale = where(is_done, zero, (diagonal - head) / diagonal)
            shrink = np.array(where(is_done, zero, _reciprocal(head - diagonal)))
            vector = np.array([one, *(tail * shrink)], object)
            _reflect(a[k:, k + 1 :], vector, scale)
            a[k, k], a[k + 1 :, k] = diagonal, zero
            reflections.append((k, vector, scale))
        q = tabulate((rows, kept), lambda i: one if i[0] == i[1] else zero)
        for k, vector, scale in reversed(reflections):
            _reflect(q[k:, k:], vector, scale)
        return [q, a[:kept]]

    return _for_each_matrix(site, factor)
