"""Decides, while a scan is traced, how much of its combine grout can use.

JAX names the platform only when it lowers, so nothing here depends on that. The one exception is
the speed of float64, which is taken to be that of this process's GPU.
"""

import dataclasses
import math
from collections.abc import Sequence

from grout._api.lowering import request_for
from grout._api.scan_call import ScanCall
from grout._backends.choice import why_no_kernel
from grout._backends.gpu import card
from grout._backends.plan import kernel_refusal
from grout._ir import graph
from grout._ir.combine import ScalarCombine, TracedCombine, read_combine, trace_combine
from grout._ir.declined import Declined, TooWide
from grout._ir.node import is_inexact
from grout._jax.lowering import Target
from grout._loops import differentiation
from grout._loops.affine_form import affine_form
from grout._loops.associativity import Restriction, restriction_of
from grout._loops.from_combine import PlacedLoop, loops_of
from grout._loops.loop import Loop
from grout._loops.parallel_form import ParallelForm
from grout._loops.precision import form_of, has_rounded_factors
from grout._loops.running_totals import compares_running_totals
from grout._loops.sweeps import MIN_ELEMENT_BYTES
from grout._loops.task import is_static

# XLA takes longer to compile a larger scalar graph than the combine's own array operations.
MAX_PORTABLE_OPERATIONS = 700
# A derivative's summary is a vector and a matrix. A wider one spills, and is slower than the tree.
MAX_DERIVATIVE_SCALARS = 80
# Where float64 is slow, a derivative's may take as long as this many passes over its arrays. JAX's
# tree makes more than that.
MAX_FLOAT64_PASSES = 4
# The derivative of a carry this small always fits.
_ALWAYS_NARROW = 4
# JAX's functions that have a derivative of their own, made of operations that always unroll.
_PLAIN_RULES = ("logaddexp", "_logaddexp", "logaddexp2", "_logaddexp2", "relu", "logit", "xlogy")


@dataclasses.dataclass(frozen=True)
class OnArrays:
    """The combine is called on arrays, as the user wrote it, in JAX's bracketing."""

    reason: str
    traced: TracedCombine | None = None
    """None if the combine must be called on the very slices that JAX's scan would give it."""
    is_refuted: bool = False
    """Whether the combine was found not to be associative."""
    is_wide: bool = False
    """Whether a group of threads may run it."""

    @property
    def path(self) -> str:
        return "tree" if self.is_refuted or self.traced is None else "portable"


@dataclasses.dataclass(frozen=True)
class Fused:
    """The combine is a scalar graph, which runs as these loops."""

    traced: TracedCombine
    combine: ScalarCombine
    loops: Sequence[PlacedLoop]
    method: str
    restriction: Restriction | None
    """If there is one, the program tests its data, and takes JAX's tree where the test fails."""

    @property
    def needs_kernel(self) -> bool:
        return self.combine.operations > MAX_PORTABLE_OPERATIONS and self.method != "kernel"

    @property
    def is_wide(self) -> bool:
        return _is_wide(self.combine)

    def why_not_on(self, target: Target) -> str | None:
        """Returns why the combine stays on arrays on this target, if it does."""
        if self.needs_kernel and (reason := why_no_kernel(request_for(target, self.method))):
            return f"only the kernel fuses {self.combine.operations} operations, and {reason}"
        return None

    @property
    def always_differentiates(self) -> bool:
        """Whether the derivative is sure to fuse.

        The scan then needs no `custom_jvp`, which would hide broadcasts and unused results.
        """
        is_plain = self.restriction is None and not self.needs_kernel
        if not is_plain or not all(_is_simple(placed.loop) for placed in self.loops):
            return False
        return card.current().has_fast_float64 or not self.why_derivative_is_unfused()

    def why_derivative_is_unfused(self) -> str | None:
        if self.needs_kernel:
            return f"the combine has {self.combine.operations} operations"
        reasons = (_why_unfused(placed.loop, self.method) for placed in self.loops)
        return next(filter(None, reasons), None)


def find_route(call: ScanCall) -> OnArrays | Fused:
    traced = None
    try:
        traced = trace_combine(call.combine, call.leaves, call.axis)
        combine = read_combine(traced)
    except Declined as declined:
        if call.method == "kernel":
            raise kernel_refusal(declined) from declined
        if traced is None and not is_static(call.length):
            raise NotImplementedError(
                f"associative_scan cannot run at the symbolic length {call.length}, because "
                f"{declined}. Write the combine so that it treats each position alike, with no "
                "side effects (`jax.vmap` of a function of two elements does), or fix the length."
            ) from declined
        return OnArrays(str(declined), traced, is_wide=isinstance(declined, TooWide))
    # Two elements have one bracketing. A method or an axis name is the user's word for the rest.
    is_trusted = call.length == 2 or call.method != "auto" or call.axis_name is not None
    try:
        restriction = None if is_trusted else restriction_of(combine)
    except Declined as declined:
        return OnArrays(str(declined), traced, is_refuted=True, is_wide=_is_wide(combine))
    loops = loops_of(combine, call.length, call.reverse)
    return Fused(traced, combine, loops, call.method, restriction)


def _is_wide(combine: ScalarCombine) -> bool:
    return sum(x.dtype.itemsize for x in sum(combine.results, ())) >= MIN_ELEMENT_BYTES


def _is_simple(loop: Loop) -> bool:
    if sum(is_inexact(x.dtype) for x in loop.carry) > _ALWAYS_NARROW:
        return False
    rules = (node.detail[0] for node in graph.ordered(loop.step.nodes) if node.op == "custom")
    return not compares_running_totals(loop) and all(rule.name in _PLAIN_RULES for rule in rules)


def _why_unfused(loop: Loop, method: str) -> str | None:
    if method != "kernel" and compares_running_totals(loop):
        return "the combine compares running totals, for which a tree is more accurate"
    try:
        moving = [is_inexact(operand.dtype) for operand in loop.operands]
        tangent = differentiation.linearize(loop, moving).tangent.without_derivatives()
        form = affine_form(tangent, MAX_DERIVATIVE_SCALARS)
    except Declined as declined:
        return str(declined)
    if method == "kernel":
        return None
    if has_rounded_factors(form) and 2 * len(form.lift) > MAX_DERIVATIVE_SCALARS:
        return f"its derivative would carry {len(form.lift)} scalars in float64"
    if not card.current().has_fast_float64 and _waits_for_float64(form_of(tangent)):
        return "its derivative would work in float64, which is slow on this GPU"
    if (size := graph.size(form.nodes) // 3) > MAX_PORTABLE_OPERATIONS:
        return f"its derivative has {size} operations"
    return None


def _waits_for_float64(form: ParallelForm) -> bool:
    size = lambda port: math.prod(port.element) * port.dtype.itemsize
    moved = sum(map(size, (*form.operands, *form.results)))
    # A kernel summarises each position, and then takes the step.
    parts = (*form.lift, *form.merge), form.step.nodes
    return sum(card.float64_in_bytes(x, card.current()) for x in parts) > MAX_FLOAT64_PASSES * moved
