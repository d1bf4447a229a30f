"""Decides whether a `scan` or a `while_loop` runs as a kernel, and runs it."""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax

from grout._api.grouped_loops import GroupedLoop, for_groups
from grout._api.lowering import request_for
from grout._backends.choice import is_for_cpu, run_serial_loop, why_no_kernel
from grout._backends.gpu import card
from grout._backends.gpu.legal_form import legal_loop
from grout._ir import subloops
from grout._ir.declined import Declined
from grout._jax import jaxprs
from grout._jax.lowering import Replacement, Target, as_candidate
from grout._jax.marked_call import MarkedCall
from grout._loops.control_flow import Step, all_results, read_step
from grout._loops.from_control_flow import serial_loops
from grout._loops.loop import kept
from grout._loops.residuals import with_rows_recomputed
from grout._loops.serial_loop import SerialLoop
from grout._loops.task import is_static
from grout._report import record
from grout._rewrite.programs import map_equations

# XLA's own loop is as fast when it has very few steps, or has few and is unrolled.
_MIN_LENGTH, _MAX_UNROLLED_LENGTH = 5, 32
# A card moves about this many bytes in the time that XLA takes to launch a kernel.
_BYTES_PER_LAUNCH = 2**24
_MAX_OPERATIONS = 24_000
# A product whose three sizes are all above this is left to XLA.
_LARGE_PRODUCT = 16
# A group is tried in place of a thread whose step is this slow, if each multiprocessor has few.
_SLOW_STEP_NANOSECONDS, _FEW_SEQUENCES = 800, 128
# A loop that carries this many scalars may be one sequence with a wide state.
_WIDE_STATE = range(33, 2**12)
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
            return all_results(self.eqn, self.step, args, found)


Decision = CompiledLoop | GroupedLoop | str


def decide(eqn: Any, target: Target) -> Decision:
    """Returns how the equation runs as kernels, or the reason that it stays XLA's."""
    return why_no_kernel(request_for(target)) or read(eqn, target)


def read(eqn: Any, target: Target) -> Decision:
    """Returns what `decide` does for a target that can run a kernel."""
    if reason := _why_not_worth_reading(eqn):
        return reason
    if is_for_cpu(request_for(target)) or target.devices > 1 or eqn.primitive.name != "scan":
        return _for_threads(eqn, target)
    in_groups = functools.cache(functools.partial(for_groups, eqn))
    # Reading a wide step for one thread takes long, so it is spared where that would surely lose.
    if _carried_scalars(eqn) in _WIDE_STATE and _is_surely_faster(in_groups()):
        return in_groups()
    alone = _for_threads(eqn, target)
    if isinstance(alone, str):
        if not isinstance(grouped := in_groups(), str):
            return grouped
        # A reason that is not about groups only repeats the thread's.
        return f"{alone}, and {grouped}" if grouped.startswith("a group") else alone
    nanoseconds = sum(map(_nanoseconds_alone, alone.loops))
    grouped = in_groups() if nanoseconds else ""
    is_faster = not isinstance(grouped, str) and grouped.plan.nanoseconds < nanoseconds
    return grouped if is_faster else alone


def _carried_scalars(eqn: Any) -> int:
    count = sum(x.aval.size for x in eqn.outvars[: jaxprs.loop_operand_counts(eqn)[1]])
    return count if is_static(count) else 0


def _is_surely_faster(grouped: GroupedLoop | str) -> bool:
    """Whether groups beat one thread even if that does nothing but products and moves."""
    from grout._backends.gpu.serial.launch import MAX_AFFINE_CARRY  # It imports Mosaic.

    if isinstance(grouped, str):
        return False
    loop = grouped.steps.loop
    scalars = lambda values: sum(math.prod(loop.batch.element(x)) for x in values)
    if loop.sequences > 1 or scalars(x.old for x in loop.carries) <= MAX_AFFINE_CARRY:
        return False  # Threads may divide it otherwise, or run its chunks in parallel.
    rows = *loop.streams, *(x for x, _ in loop.writes)
    nanoseconds: float = scalars(rows) * _NANOSECONDS_PER_SCALAR_MOVED
    for op in (op for op in loop.program.ops if op.name == "dot_general"):
        terms = (loop.batch.element(op.inputs[0])[d] for d in op.params["dimension_numbers"][0][0])
        nanoseconds += scalars(op.outputs) * math.prod(terms) * _NANOSECONDS_PER_OPERATION
    return nanoseconds > max(grouped.plan.nanoseconds, _SLOW_STEP_NANOSECONDS)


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
    if operations > min(card.xla_step_operations(step.program), _MAX_OPERATIONS):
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
