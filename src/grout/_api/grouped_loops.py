"""Runs a `scan` with a group of threads for each sequence."""

import dataclasses
import functools
import math
from typing import TYPE_CHECKING, Any

import jax

from grout._backends.gpu import card
from grout._ir.declined import Declined
from grout._jax.lowering import Replacement, Target
from grout._loops.array_steps import ArraySteps, array_steps
from grout._loops.control_flow import Step, all_results, read_step
from grout._report import record

if TYPE_CHECKING:
    from grout._backends.gpu.groups.plan import GroupPlan

# A product whose three sizes are all above this is left to XLA.
_LARGE_PRODUCT = 128


@dataclasses.dataclass(frozen=True)
class GroupedLoop:
    eqn: Any
    step: Step
    steps: ArraySteps
    plan: "GroupPlan"

    def replacement(self, target: Target) -> Replacement:
        loop = self.steps.loop
        frames, fused = [(loop.steps, loop.sequences)], (op.name for op in loop.program.ops)
        record.loop_compiled("kernel", frames, fused, self.step.beforehand, str(self.plan))
        return Replacement(functools.partial(self.run, target), self.step.beforehand)

    def run(self, target: Target, *args: jax.Array) -> list[jax.Array]:
        from grout._backends.gpu.groups import launch, long_product  # They import Mosaic.

        with jax.enable_x64(True):
            operands = self.steps.operands(args)
            arrays = launch.run(self.plan, operands, [()], is_for_export=target.is_for_export)
            multiply = functools.partial(long_product.multiply, is_for_export=target.is_for_export)
            found = self.steps.results(args, arrays, multiply)
            return all_results(self.eqn, self.step, args, found)


def for_groups(eqn: Any) -> GroupedLoop | str:
    """Returns how the equation runs in groups, or the reason that it does not."""
    from grout._backends.gpu.groups.plan import Demand, plan_groups  # It imports Mosaic.

    gpu = card.current()
    try:
        step = read_step(eqn, _LARGE_PRODUCT)
        steps = array_steps(step, eqn.params["length"], eqn.params["reverse"])
        rows = (*step.sequences, *step.stacked.values(), *(x.old for x in step.carried * 2))
        moved = sum(math.prod(x.shape) * x.dtype.itemsize for x in rows)
        limit = 2 * card.xla_step_operations(step.program) + card.nanoseconds_to_move(moved, gpu)
        plan = plan_groups(steps.loop, Demand(limit=limit), gpu)
    except Declined as declined:
        return str(declined)
    return GroupedLoop(eqn, step, steps, plan)
