"""Decides whether a `scan` or a `while_loop` runs as a kernel, and runs it."""

import dataclasses
import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp

from grout._api.lowering import request_for
from grout._backends.choice import is_for_cpu, run_serial_loop, why_no_kernel
from grout._backends.gpu import card
from grout._backends.gpu.legal_form import legal_loop
from grout._ir import keys, subloops
from grout._ir.declined import Declined
from grout._jax import jaxprs
from grout._jax.lowering import Replacement, Target, as_candidate
from grout._jax.marked_call import MarkedCall
from grout._loops.array_steps import ArraySteps, array_steps
from grout._loops.control_flow import Step, read_step
from grout._loops.from_control_flow import serial_loops
from grout._loops.loop import kept
from grout._loops.residuals import with_rows_recomputed
from grout._loops.serial_loop import SerialLoop
from grout._loops.task import is_static
from grout._report import record
from grout._rewrite.programs import map_equations

if TYPE_CHECKING:
    from grout._backends.gpu.groups.plan import GroupPlan

# XLA's own loop is as fast when it has very few steps, or has few and is unrolled.
_MIN_LENGTH, _MAX_UNROLLED_LENGTH = 5, 32
# A thread does about this many operations in the time that XLA takes to launch a kernel.
_OPERATIONS_PER_LAUNCH = 1000
# A card moves about this many bytes in that time.
_BYTES_PER_LAUNCH = 2**24
_MAX_OPERATIONS = 24_000
# A product whose three sizes are all above these is left to XLA.
_LARGE_PRODUCT, _LARGE_PRODUCT_FOR_GROUPS = 16, 128
# A group is tried in place of a thread whose step is this slow, if each multiprocessor has few.
_SLOW_STEP_NANOSECONDS, _FEW_SEQUENCES = 800, 128
# A thread with wide rows has no registers to load them ahead, so it waits for memory.
_NANOSECONDS_PER_OPERATION, _NANOSECONDS_PER_SCALAR_MOVED = 0.8, 8


@dataclasses.dataclass(frozen=True)
class CompiledLoop:
    eqn: Any
    step: Step
    loops: Sequence[SerialLoop]

    def replacement(self, target: Target) -> Replacement:
        fused = (op.name for op in self.step.program.ops)
        is_cpu, frames = is_for_cpu(request_for(target)), (x.frame for x in self.loops)
        path, place = ("cpu", "a lane of a vector") if is_cpu else ("kernel", "a thread")
        record.loop_compiled(path, frames, fused, self.step.beforehand, place)
        return Replacement(functools.partial(self._run, target), self.step.beforehand)

    def _run(self, target: Target, *args: jax.Array) -> list[jax.Array]:
        found: dict[int, jax.Array] = {}
        with jax.enable_x64(True):  # Keys, positions and sums may need 64 bits.
            for serial in self.loops:
                operands = serial.operands(args)
                arrays = run_serial_loop(request_for(target), serial.loop, operands, serial.frame)
                found |= serial.results(arrays)
            return _all_results(self.eqn, self.step, args, found)


@dataclasses.dataclass(frozen=True)
class GroupedLoop:
    """A loop that has a group of threads for each sequence."""

    eqn: Any
    step: Step
    steps: ArraySteps
    plan: "GroupPlan"

    def replacement(self, target: Target) -> Replacement:
        loop = self.steps.loop
        frames, fused = [(loop.steps, loop.sequences)], (op.name for op in loop.program.ops)
        record.loop_compiled("kernel", frames, fused, self.step.beforehand, str(self.plan))
        return Replacement(functools.partial(self._run, target), self.step.beforehand)

    def _run(self, target: Target, *args: jax.Array) -> list[jax.Array]:
        from grout._backends.gpu.groups import launch  # It imports Mosaic, which takes a while.

        with jax.enable_x64(True):
            operands = self.steps.operands(args)
            arrays = launch.run(self.plan, operands, [()], is_for_export=target.is_for_export)
            return _all_results(self.eqn, self.step, args, self.steps.results(args, arrays))


def _all_results(
    eqn: Any, step: Step, args: Sequence[jax.Array], computed: Mapping[int, jax.Array]
) -> list[jax.Array]:
    def result(k: int, aval: Any) -> jax.Array:
        if k in step.unchanged:
            return args[step.unchanged[k]]
        is_empty = k not in computed
        return (
            jnp.zeros(aval.shape, aval.dtype)
            if is_empty
            else keys.unpacked(computed[k], aval.dtype)
        )

    return [result(k, var.aval) for k, var in enumerate(eqn.outvars)]


Decision = CompiledLoop | GroupedLoop | str


def decide(eqn: Any, target: Target) -> Decision:
    """Returns how the equation runs as kernels, or the reason that it stays XLA's."""
    return why_no_kernel(request_for(target)) or read(eqn, target)


def read(eqn: Any, target: Target) -> Decision:
    """Returns what `decide` does for a target that can run a kernel."""
    if reason := _why_not_worth_reading(eqn):
        return reason
    alone = _for_threads(eqn, target)
    if is_for_cpu(request_for(target)) or target.devices > 1 or eqn.primitive.name != "scan":
        return alone
    if isinstance(alone, str):
        grouped = _for_groups(eqn)
        if not isinstance(grouped, str):
            return grouped
        # A reason that is not about groups only repeats the thread's.
        return f"{alone}, and {grouped}" if grouped.startswith("a group") else alone
    nanoseconds = sum(map(_nanoseconds_alone, alone.loops))
    grouped = _for_groups(eqn) if nanoseconds else ""
    is_faster = not isinstance(grouped, str) and grouped.plan.nanoseconds < nanoseconds
    return grouped if is_faster else alone


def _nanoseconds_alone(serial: SerialLoop) -> float:
    """Returns the time of a step, or 0 if the card is busy with sequences or with chunks."""
    from grout._backends.gpu.serial.launch import chunking  # It imports Mosaic.

    gpu, sequences = card.current(), math.prod(serial.frame[1:])
    if not is_static(sequences) or sequences >= _FEW_SEQUENCES * gpu.multiprocessors:
        return 0
    step, moves = serial.loop.step, [placement.placed[0] != 1 for _, placement in serial.inputs]
    rows = [x.scalars for x in kept(serial.loop.operands, moves) if not x.is_table]
    rows += kept(step.results, [not x.is_final for x in serial.loop.results])
    nanoseconds = card.lone_operations(step.nodes, gpu) * _NANOSECONDS_PER_OPERATION
    nanoseconds += sum(map(len, rows)) * _NANOSECONDS_PER_SCALAR_MOVED
    is_slow = nanoseconds > _SLOW_STEP_NANOSECONDS
    return nanoseconds if is_slow and not chunking(serial.loop, moves, serial.frame) else 0


def _for_groups(eqn: Any) -> GroupedLoop | str:
    from grout._backends.gpu.groups.plan import Demand, plan_groups  # It imports Mosaic.

    gpu = card.current()
    try:
        step = read_step(eqn, _LARGE_PRODUCT_FOR_GROUPS)
        steps = array_steps(step, eqn.params["length"], eqn.params["reverse"])
        rows = (*step.sequences, *step.stacked.values(), *(x.old for x in step.carried * 2))
        moved = sum(math.prod(x.shape) * x.dtype.itemsize for x in rows)
        limit = _launches(step) * _OPERATIONS_PER_LAUNCH * 2 + card.nanoseconds_to_move(moved, gpu)
        plan = plan_groups(steps.loop, Demand(limit=limit), gpu)
    except Declined as declined:
        return str(declined)
    return GroupedLoop(eqn, step, steps, plan)


def _launches(step: Step) -> int:
    """Returns about how many kernels XLA launches for a step."""
    return 3 + card.xla_launches(step.program)


def _for_threads(eqn: Any, target: Target) -> CompiledLoop | str:
    try:
        step = read_step(eqn, _LARGE_PRODUCT)
        loops = serial_loops(step, eqn.params.get("length", 1), eqn.params.get("reverse", False))
        loops = [dataclasses.replace(x, loop=legal_loop(x.loop)) for x in loops]
    except Declined as declined:
        return str(declined)
    if is_for_cpu(request_for(target)):
        from grout._backends.cpu.loops import why_not  # It loads LLVM, which takes a while.

        names = [op.name for op in step.program.ops]
        if reason := next(filter(None, (why_not(x, names) for x in loops)), None):
            return reason
        operations = sum(subloops.size(x.loop.step.nodes) for x in loops)
    else:
        operations = sum(card.lone_operations(x.loop.step.nodes, card.current()) for x in loops)
    if operations > min(_launches(step) * _OPERATIONS_PER_LAUNCH, _MAX_OPERATIONS):
        return f"a step has {operations} operations, which XLA spreads over more threads"
    return next(filter(None, map(_why_copies_cost_more, loops)), CompiledLoop(eqn, step, loops))


def _why_copies_cost_more(serial: SerialLoop) -> str | None:
    for operand, (_, placement) in zip(serial.loop.operands, serial.inputs, strict=True):
        if operand.is_table and placement.needs_copy and all(map(is_static, placement.shape)):
            size = math.prod(placement.shape) * operand.dtype.itemsize
            steps = operand.element[0] if serial.loop.condition else serial.frame[0]
            if is_static(steps) and 4 * size > steps * _BYTES_PER_LAUNCH:
                return (
                    f"transposing an array of shape {placement.shape} would cost more than it saves"
                )
    return None


def _why_not_worth_reading(eqn: Any) -> str | None:
    if jaxprs.has_effects(eqn):
        return "the body has side effects"
    avals = [atom.aval for atom in (*eqn.invars, *eqn.outvars)]
    if not all(
        isinstance(x, jax.core.ShapedArray) and x.memory_space.name == "Device" for x in avals
    ):
        return "it handles values that are not arrays in the device's memory"
    length, unroll = eqn.params.get("length"), eqn.params.get("unroll", 1)
    if length is None or not is_static(length):
        return None
    is_unrolled = unroll == 0 or unroll >= length
    if length < _MIN_LENGTH or (is_unrolled and length <= _MAX_UNROLLED_LENGTH):
        return f"it has only {length} steps"
    return None


def _choose_loop(eqn: Any, target: Target) -> Replacement | None:
    decision = decide(eqn, target)
    if isinstance(decision, str):
        record.left_to_xla(decision)
        return None
    return decision.replacement(target)


def mark_loops(
    jaxpr: Any, targets: Sequence[Target], choose: Callable[..., Any] = _choose_loop
) -> Any:
    """Returns the jaxpr with its loops as candidates, each to be decided when it is lowered."""

    def mark(original: Any, inside: Any) -> Any:
        if original.primitive.name not in ("scan", "while"):
            return inside
        if jaxprs.has_effects(original):
            record.left_to_xla("the body has side effects", of=original)
            return inside
        return as_candidate(inside, functools.partial(choose, original))

    # An export for a CPU never holds a kernel, and one for a GPU says for itself why it does not.
    alone = [Target(x.platform, x.is_for_export and x.platform == "cpu") for x in targets]
    reasons = [why_no_kernel(request_for(x)) for x in alone]
    if all(reasons):
        record.all_left_to_xla(jaxpr, str(reasons[0]), ("scan", "while"))
        return jaxpr
    target = alone[reasons.index(None)]
    becomes_kernel = lambda eqn: not eqn.effects and not isinstance(read(eqn, target), str)
    return map_equations(jaxpr, mark, lambda x: with_rows_recomputed(x, becomes_kernel))


def _choose_unreported(eqn: Any, target: Target) -> Replacement | None:
    with record.deciding():
        return _choose_loop(eqn, target)


call_with_own_loops = MarkedCall(
    functools.partial(mark_loops, choose=_choose_unreported), lambda jaxpr: jaxpr
)
"""Calls a function of grout's, and compiles its loops. A report shows only the user's."""
