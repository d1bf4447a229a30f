"""LU and Cholesky factorizations, with the matrix divided between the lanes of a group."""

from collections.abc import Callable

import numpy as np

from grout._ir.node import BOOL, Node, apply, constant, where
from grout._ir.unrolling.linalg import permutation, pivot_of, swap_into_place
from grout._ir.unrolling.rules import each

Share = Callable[[np.ndarray], np.ndarray]
"""Given each lane's vector, it returns a matrix with all of them as its rows."""


def lu(a: np.ndarray, lane: Node, share: Share) -> list[np.ndarray]:
    """`a` has the lane's columns. The pivots and the permutation are whole."""
    (size, blocks), pivots = a.shape, []
    for k in range(size):
        block, owner = divmod(k, size // blocks)
        column = np.concatenate([a[:k, block], share(a[k:, block])[owner]])
        pivots.append(pivot_of(column, k))
        swap_into_place(column, k, pivots[-1])
        swap_into_place(a, k, pivots[-1])
        scale = where(column[k].equals(0), column[k].like(1), column[k].like(1) / column[k])
        for i in range(k + 1, size):
            factor, old = column[i] * scale, a[i, block]
            a[i, block:] -= a[k, block:] * np.array(factor)
            a[i, block] = where(lane > owner, a[i, block], where(lane.equals(owner), factor, old))
    return [a, np.array(pivots, object), permutation(pivots, size)]


def cholesky(a: np.ndarray, lane: Node, share: Share) -> list[np.ndarray]:
    """`a` has the lane's rows."""
    (blocks, size), is_definite = a.shape, constant(True, BOOL)
    for j in range(size):
        column = share(a[:, j]).T.reshape(size)
        is_definite &= column[j] > 0
        root = apply("sqrt", column[j])
        inverse = root.like(1) / root
        for block in range(blocks):
            row, own = lane + block * size // blocks, a[block, j] * inverse
            a[block, j + 1 :] -= column[j + 1 :] * np.array(own * inverse)
            a[block, j] = where(row > j, own, where(row.equals(j), root, root.like(0)))
    return [each(lambda x: where(is_definite, x, x.like(np.nan)), a)]
