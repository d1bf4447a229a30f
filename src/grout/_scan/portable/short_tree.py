"""Scans whole elements at a constant length, with fewer shapes for XLA to compile than JAX's tree.

The long levels are that tree. Its many short levels, which hold little of the work, give way to
steps of one shape that each double every position's reach.
"""

import jax
import jax.numpy as jnp
from jax import lax

from grout._scan.portable.any_length import pick
from grout._scan.portable.tree import Combine, Leaves, tree_scan

# Doubling may do this many combines for each position of the whole sequence. The tree does 2.
DOUBLING_SHARE = 1 / 16


def short_tree_scan(combine: Combine, leaves: Leaves, axis: int, reverse: bool) -> Leaves:
    budget = DOUBLING_SHARE * leaves[0].shape[axis]

    def by_doubling(totals: Leaves) -> Leaves | None:
        length = totals[0].shape[axis]
        steps = (length - 1).bit_length()
        if steps < 2 or length * steps > max(budget, 24):
            return None

        def step(own: Leaves, distance: jax.Array) -> tuple[Leaves, None]:
            # The first positions wrap round: made-up partners could put NaN in a gradient.
            joined = combine([jnp.roll(x, distance, axis) for x in own], own)
            has_partner = lax.iota(jnp.int32, length) >= distance
            return pick(lax.expand_dims(has_partner, range(axis)), joined, own), None

        # Rolled, its derivative launches more kernels than the tree's, and is slower.
        return lax.scan(step, list(totals), 1 << lax.iota(jnp.int32, steps), unroll=True)[0]

    return tree_scan(combine, leaves, axis, reverse, by_doubling)
