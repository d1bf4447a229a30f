"""`lhs.T @ rhs` for many rows and few columns, as a loop over blocks of the rows.

XLA would take up to 12 s to tune such a product, which is many times the rest of the compile.
"""

import math
from typing import Any

import jax
import jax.numpy as jnp

from grout._backends.gpu import card
from grout._backends.gpu.groups import launch
from grout._backends.gpu.groups.plan import Demand, plan_groups
from grout._backends.gpu.tiling import ceil_div
from grout._ir.flatten import flatten
from grout._ir.node import variable
from grout._ir.reader import batch_axes_of
from grout._ir.unrolling.rules import DimLabels
from grout._loops.array_loop import CHUNK, ROW, STEP, Access, ArrayLoop, Carry, Layout
from grout._loops.from_control_flow import stacked_array

# A group takes a block of this many rows in a step, and has a tile of the result up to this wide.
_ROWS, _TILE = 32, 64
_GROUPS_PER_MULTIPROCESSOR = 3


def multiply(lhs: jax.Array, rhs: jax.Array, precision: Any, *, is_for_export: bool) -> jax.Array:
    gpu, (left, right) = card.current(), map(_in_blocks, (lhs, rhs))
    groups = _GROUPS_PER_MULTIPROCESSOR * gpu.multiprocessors
    steps = ceil_div(len(left), max(groups // (left.shape[2] * right.shape[2]), 1))
    chunks = ceil_div(len(left), steps)
    plan = plan_groups(_loop(left, right, precision, chunks, steps), Demand(chunks=chunks), gpu)
    (sums,) = launch.run(plan, [left, right], [(chunks,)], is_for_export=is_for_export)
    return sums.sum(0).reshape(math.prod(left.shape[2:]), -1)[: lhs.shape[1], : rhs.shape[1]]


def _in_blocks(x: jax.Array) -> jax.Array:
    """Its axes are the blocks, their rows, the tiles and their columns. Zeros fill them up."""
    rows, columns = x.shape
    tile = _TILE if columns > _TILE // 2 else _TILE // 2
    padded = jnp.pad(x, ((0, -rows % _ROWS), (0, -columns % tile)))
    return padded.reshape(ceil_div(rows, _ROWS), _ROWS, -1, tile)


def _loop(left: jax.Array, right: jax.Array, precision: Any, chunks: int, steps: int) -> ArrayLoop:
    def step(total: jax.Array, is_real: jax.Array, a: jax.Array, b: jax.Array) -> list[jax.Array]:
        product = jnp.tensordot(a, b, axes=(0, 0), precision=precision)
        return [jnp.zeros_like(total), jax.lax.select(is_real, total + product, total)]

    specs = [jax.ShapeDtypeStruct(x.shape[1:], x.dtype) for x in (left, right)]
    total = jax.ShapeDtypeStruct(left.shape[2:] + right.shape[2:], left.dtype)
    program = flatten(jax.make_jaxpr(step)(total, jax.ShapeDtypeStruct((), bool), *specs))
    (old, is_real, *blocks), (start, new) = program.inputs, program.outputs
    batch = batch_axes_of(program, [("", [old, start, new], DimLabels([[0, None, 1, None]] * 3))])
    arrays = [
        *(stacked_array(x, batch, len(left)) for x in blocks),
        stacked_array(old, batch, chunks),
    ]
    block = CHUNK * steps + STEP
    return ArrayLoop(
        program,
        batch,
        [Layout.of(x.shape, x.pieces, left.dtype) for x in arrays],
        carries=[Carry(start, old, new)],
        streams={x: Access((k,), block) for k, x in enumerate(blocks)},
        fixed={},
        scalars={is_real: block < len(left)},
        writes=[],
        last_writes=[(old, Access((2,), CHUNK))],
        steps=steps,
        symbols=(variable("chunks", ROW),),
    )
