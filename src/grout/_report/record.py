"""What the compiler calls as it decides. Unless a report is being made, these do nothing.

A decision made while a program is lowered is filed under the equation being lowered. One made while
a scan is traced travels with that scan's equations, as a named scope. `sites` joins both to the
program, so code that is traced but never compiled gets no row.
"""

import contextlib
import contextvars
import dataclasses
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import jax

from grout._jax import jaxprs, sources
from grout._jax.lowering import default_platform
from grout._patching import usage
from grout._report.decisions import HOISTED, Decision, Decisions, Traced
from grout._report.rows import Report

NOT_FAST = "fast is off"


@dataclasses.dataclass
class Recorder:
    write: Callable[[Report], None]
    why_not_fast: Callable[[], str | None] = lambda: None
    """Why the loops outside `grout.fast` are not offered to grout, if they are not."""
    platform: str | None = None
    """If there is one, each program is lowered for it too, and that is what is reported."""
    is_dry: bool = False
    """Whether programs are lowered only for the report. The line that asks is no part of them."""
    scopes: dict[str, Traced] = dataclasses.field(default_factory=dict)

    def write_unstaged(self, scan: Traced, is_backward: bool) -> None:
        """Is for a scan outside `jit`, which is part of no program."""
        platform = self.platform or default_platform()
        self.write(Report((scan.decision.row("", [scan.source], platform, is_backward),)))


of_process: Recorder | None = None
of_thread = contextvars.ContextVar[Recorder | None]("recorder", default=None)
_decisions = contextvars.ContextVar[Decisions | None]("decisions", default=None)


def recorder() -> Recorder | None:
    return of_thread.get() or of_process


@contextlib.contextmanager
def deciding() -> Iterator[Decisions]:
    token = _decisions.set(decisions := Decisions())
    try:
        yield decisions
    finally:
        _decisions.reset(token)


def is_on() -> bool:
    """Whether a program is being lowered for a report."""
    return _decisions.get() is not None


def left_to_xla(reason: str, of: Any = None) -> None:
    """Is about the equation `of`, or else the one being lowered."""
    _file(Decision("xla", reason), of)


def all_left_to_xla(jaxpr: Any, reason: str, names: Sequence[str] | None = None) -> None:
    """Is about the equations of these primitives, or of all, at any depth."""
    for eqn in jaxprs.open_jaxpr(jaxpr)[0].eqns if is_on() else ():
        if names is None or eqn.primitive.name in names:
            left_to_xla(reason, of=eqn)
        for body in sources.lowered_bodies(eqn):
            all_left_to_xla(body, reason, names)


def loop_compiled(
    path: str, frames: Iterable[Sequence[Any]], fused: Iterable[str], beforehand: Any, place: str
) -> None:
    """`fused` names the primitives in the kernel, and `place` what holds a sequence.

    XLA runs the jaxpr `beforehand`.
    """
    if is_on():
        usage.note("loops")
        count = sum(math.prod(frame[1:]) for frame in frames)
        sequences = "its one sequence" if count == 1 else f"each of its {count} sequences"
        _file(Decision(path, f"{sequences} fits {place}", tuple(fused)))
        if beforehand.outvars:
            all_left_to_xla(beforehand, HOISTED)


def layer_compiled(
    path: str, scan: Any, results: Sequence[Any], axis: int, fused: Iterable[str]
) -> None:
    """Is about the equation `scan`, whose kernel also holds the `fused` primitives around it."""
    usage.note("layers")
    reason = "running the operations around it there saves passes over memory"
    _file(Decision(path, reason, tuple(fused)).along(axis, results), of=scan)


def restate(reason: str) -> None:
    """Replaces the reason of the latest decision about the equation being lowered."""
    if (decisions := _decisions.get()) and (made := decisions.at(sources.here())):
        made[-1] = made[-1]._replace(reason=reason)


def scan_compiled(
    path: str, reason: str, results: Sequence[Any], axis: int, fused: Iterable[str]
) -> None:
    _file(
        Decision(path, reason, tuple(fused) if path in ("kernel", "cpu") else ()).along(
            axis, results
        )
    )


def scan_on_arrays(
    path: str, reason: str, leaves: Sequence[Any], axis: int
) -> contextlib.AbstractContextManager[Any]:
    """Is about the operations that are traced within this context."""
    if (current := recorder()) is None:
        return contextlib.nullcontext()
    decision = Decision(path, reason).along(axis, leaves)
    if is_on():
        if reason != NOT_FAST:  # That would be a lowering rule of JAX's that uses JAX's scan.
            _file(decision)
        return contextlib.nullcontext()
    traced = Traced(decision, sources.here())
    # Outside `jit` a training loop gets here at every step, which must not make a new name.
    name = f"grout_scan_{abs(hash((str(decision), traced.source.traceback))):x}"
    current.scopes[name] = traced
    if not sources.is_staging():
        current.write_unstaged(traced, is_backward=False)
    return jax.named_scope(name)


def _file(decision: Decision, of: Any = None) -> None:
    if decisions := _decisions.get():
        decisions.at(sources.here() if of is None else of.source_info).append(decision)


def _fix_listener() -> usage.Listener | None:
    current = recorder()
    return None if current is None else lambda name: current.write(Report(fixes=(name,)))


usage.listener = _fix_listener
