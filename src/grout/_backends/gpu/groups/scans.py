"""Runs a scan of wide elements, and its transposed derivative, with a kernel for each sweep."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Sequence

import jax

from grout._backends.gpu import card
from grout._backends.gpu.groups import launch
from grout._backends.gpu.groups.plan import Demand, GroupPlan, plan_groups
from grout._ir.combine import TracedCombine, read_combine
from grout._ir.declined import Declined
from grout._ir.flatten import flatten
from grout._loops.associativity import restriction_of
from grout._loops.sweeps import Level, Sweep, Tree
from grout._loops.tree import Leaves
from grout._loops.wide_scan import Indices, Scan

# With longer chunks, the rounding errors would outgrow those of JAX's tree.
RADIX = 8
# A larger combine is limited by arithmetic and not by memory, so a radix of 2 serves it as well.
_MAX_TRIED_SCALARS, _MAX_TRIED_OPERATIONS = 300, 10_000
# JAX's tree moves its elements this many times, and thrice more for each kernel of its combine.
_TREE_PASSES, _LAUNCH_NANOSECONDS = 8, 3000
# With less, a second kernel for a sweep would not repay its compile.
_LARGE_BYTES = 2**25
_COSTLY = {"lu", "cholesky", "qr", "triangular_solve"}


@dataclasses.dataclass(frozen=True)
class SweepKernel:
    sweep: Sweep
    parts: Sequence[tuple[GroupPlan, Sequence[Level]]]

    @staticmethod
    def of(sweep: Sweep, scan: Scan) -> "SweepKernel":
        loop, gpu, launches = sweep.loop, card.current(), card.xla_launches(sweep.loop.program)
        size = sum(math.prod(x.shape) * x.dtype.itemsize for x in scan.leaves)
        in_xla = card.nanoseconds_to_move(size * (_TREE_PASSES + 3 * launches) / 2, gpu)
        in_xla += scan.length.bit_length() * (1 + launches) * _LAUNCH_NANOSECONDS
        parts = []
        # A large lowest level is bound by throughput and the others by latency, so it is set apart.
        is_apart = lambda level: level.stride == 1 and size >= _LARGE_BYTES
        for _, (*levels,) in itertools.groupby(sweep.levels, is_apart):
            demand = Demand(len(levels), sum(x.chunks for x in levels), in_xla / loop.steps)
            parts.append((plan := plan_groups(loop, demand, gpu), levels))
            in_xla -= plan.nanoseconds * loop.steps
        return SweepKernel(sweep, parts)

    def run(
        self, consts: Leaves, arrays: Leaves, begun: Leaves, is_for_export: bool
    ) -> list[jax.Array]:
        operands = [*consts, *self.sweep.captured, *arrays]
        for plan, levels in self.parts:
            begun = launch.run(plan, operands, levels, begun, is_for_export=is_for_export)
        return list(begun)


@dataclasses.dataclass(frozen=True)
class WideScan:
    tree: Tree
    kernels: Sequence[SweepKernel]
    """Up and down, and then their transposes in reverse, if there is a derivative."""

    @staticmethod
    def of(scan: Scan, active: Indices) -> "WideScan":
        """The `active` leaves have cotangents. Raises `Declined`."""
        tree = Tree(scan, RADIX if _may_rebracket(scan) else 2, keeps_totals=bool(active))
        kernels = [SweepKernel.of(sweep(), scan) for sweep in (tree.up, tree.down)]
        if active:
            transposes = tree.down_transposed, tree.up_transposed
            kernels += [SweepKernel.of(sweep(active), scan) for sweep in transposes]
        return WideScan(tree, kernels)

    def _plan(self, is_backward: bool) -> GroupPlan:
        """Returns that of the lowest level, going down."""
        return self.kernels[2].parts[0][0] if is_backward else self.kernels[1].parts[-1][0]

    def describe(self, is_backward: bool = False) -> str:
        tree = "JAX's tree" if self.tree.radix == 2 else f"a tree of {self.tree.radix} branches"
        return f"each element fits {self._plan(is_backward)}, in {tree}"

    def operations(self, is_backward: bool) -> list[str]:
        return [op.name for op in self._plan(is_backward).loop.program.ops]

    def prefixes(self, consts: Leaves, leaves: Leaves, is_for_export: bool) -> list[jax.Array]:
        up, down = self.kernels[:2]
        totals = up.run(consts, leaves, (), is_for_export)
        if self.tree.keeps_totals:
            return down.run(consts, [*leaves, *totals], (), is_for_export)
        return down.run(consts, leaves, totals, is_for_export)

    def pulled_back(
        self, consts: Leaves, leaves: Leaves, prefixes: Leaves, given: Leaves, is_for_export: bool
    ) -> list[jax.Array]:
        """It goes up as `prefixes` does. Where one program has both, XLA does that only once."""
        up, _, down_transposed, up_transposed = self.kernels
        arrays = [*leaves, *up.run(consts, leaves, (), is_for_export)]
        found = down_transposed.run(consts, [*arrays, *prefixes, *given], (), is_for_export)
        return up_transposed.run(consts, arrays, found, is_for_export)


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
