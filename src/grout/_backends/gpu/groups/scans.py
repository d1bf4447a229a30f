"""Runs a scan of wide elements, and its transposed derivative, with a kernel for each."""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any

import jax

from grout._backends.gpu import card
from grout._backends.gpu.groups import launch
from grout._backends.gpu.groups.plan import Demand, GroupPlan, plan_groups
from grout._ir.combine import TracedCombine, read_combine
from grout._ir.declined import Declined
from grout._ir.flatten import flatten
from grout._loops.array_loop import ArrayLoop
from grout._loops.associativity import restriction_of
from grout._loops.sweeps import Sweep, Tree
from grout._loops.tree import Leaves
from grout._loops.wide_scan import Indices, Scan

# With longer chunks, the rounding errors would outgrow those of JAX's tree.
RADIX = 8
# A larger combine is limited by arithmetic and not by memory, so a radix of 2 serves it as well.
_MAX_TRIED_SCALARS, _MAX_TRIED_OPERATIONS = 300, 10_000
# JAX's tree moves its elements this many times, and thrice more for each kernel of its combine.
_TREE_PASSES, _LAUNCH_NANOSECONDS = 8, 3000
_COSTLY = {"lu", "cholesky", "qr", "triangular_solve"}


@dataclasses.dataclass(frozen=True)
class SweepKernel:
    plan: GroupPlan
    captured: Sequence[Any]

    @staticmethod
    def of(tree: Tree, loop: ArrayLoop, captured: Sequence[Any]) -> "SweepKernel":
        sweeps = tree.up() + tree.down()
        gpu, launches = card.current(), card.xla_launches(loop.program)
        size = sum(math.prod(x.shape) * x.dtype.itemsize for x in tree.scan.leaves)
        in_xla = card.nanoseconds_to_move(size * (_TREE_PASSES + 3 * launches), gpu)
        in_xla += 2 * tree.scan.length.bit_length() * (1 + launches) * _LAUNCH_NANOSECONDS
        demand = Demand(len(sweeps), sum(x.chunks for x in sweeps), in_xla / loop.steps)
        return SweepKernel(plan_groups(loop, demand, gpu), captured)

    def run(
        self, consts: Leaves, arrays: Leaves, sweeps: Sequence[Sweep], is_for_export: bool
    ) -> list[jax.Array]:
        operands = [*consts, *self.captured, *arrays]
        return launch.run(self.plan, operands, sweeps, is_for_export=is_for_export)


@dataclasses.dataclass(frozen=True)
class WideScan:
    tree: Tree
    kernels: Sequence[SweepKernel]
    """The scan's, and its transpose's if there is one."""

    @staticmethod
    def of(scan: Scan, active: Indices) -> "WideScan":
        """The `active` leaves have cotangents. Raises `Declined`."""
        tree = Tree(scan, RADIX if _may_rebracket(scan) else 2)
        kernels = [SweepKernel.of(tree, *tree.forward())]
        if active:
            kernels.append(SweepKernel.of(tree, *tree.backward(active)))
        return WideScan(tree, kernels)

    def describe(self, is_backward: bool = False) -> str:
        tree = "JAX's tree" if self.tree.radix == 2 else f"a tree of {self.tree.radix} branches"
        return f"each element fits {self.kernels[is_backward].plan}, in {tree}"

    def operations(self, is_backward: bool) -> list[str]:
        return [op.name for op in self.kernels[is_backward].plan.loop.program.ops]

    def prefixes(self, consts: Leaves, leaves: Leaves, is_for_export: bool) -> list[jax.Array]:
        return self.kernels[0].run(consts, leaves, self.tree.up() + self.tree.down(), is_for_export)

    def pulled_back(
        self, consts: Leaves, leaves: Leaves, prefixes: Leaves, given: Leaves, is_for_export: bool
    ) -> list[jax.Array]:
        """The running totals are computed again, since keeping them would double the memory."""
        tree, (forward, backward) = self.tree, self.kernels
        totals = forward.run(consts, leaves, tree.up(keeps_totals=True), is_for_export)
        arrays, sweeps = [*leaves, *prefixes, *totals, *given], tree.up() + tree.down()
        return backward.run(consts, arrays, sweeps[::-1], is_for_export)


def _may_rebracket(scan: Scan) -> bool:
    traced = []

    def trace(consts: Leaves) -> None:  # What it closes over may have any value.
        combine = functools.partial(scan.combine, consts)
        traced.append(jax.make_jaxpr(combine)(scan.slices, scan.slices))

    jax.eval_shape(trace, list(scan.consts))
    try:
        if not _COSTLY.isdisjoint(op.name for op in flatten(traced[0]).ops):
            return False
        limits = _MAX_TRIED_SCALARS, _MAX_TRIED_OPERATIONS
        return not restriction_of(read_combine(TracedCombine(traced[0], scan.axis), limits=limits))
    except Declined:
        return False
