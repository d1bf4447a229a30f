"""`grout.scan_plan`: which path a scan takes, and why."""

import dataclasses
import types
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax

from grout._api import wide
from grout._api.lowering import request_for
from grout._api.route import Fused, OnArrays, find_route
from grout._api.scan import is_trivial
from grout._api.scan_call import ScanCall
from grout._backends.choice import choose
from grout._jax.lowering import Target, default_platform
from grout._loops.precision import form_of
from grout._loops.task import Task, is_static

_PLATFORMS = ("cpu", "cuda", "tpu")


class PlatformPlan(NamedTuple):
    path: str
    """"kernel", "cpu", "portable", "tree", or "none" if there is nothing to combine."""
    reason: str


@dataclasses.dataclass(frozen=True)
class ScanPlan:
    """`path` and `reason` are those of this process's default platform."""

    platform: str
    platforms: Mapping[str, PlatformPlan]

    @property
    def path(self) -> str:
        return self.platforms[self.platform].path

    @property
    def reason(self) -> str:
        return self.platforms[self.platform].reason

    def __str__(self) -> str:
        rows = self.platforms.items()
        return "\n".join(f"{name}: {plan.path}, because {plan.reason}" for name, plan in rows)


def scan_plan(
    fn: Callable[[Any, Any], Any], elems: Any, reverse: bool = False, axis: int = 0
) -> ScanPlan:
    """Says which path `associative_scan` takes on each platform, and why. It runs nothing.

    The leaves of `elems` may be `jax.ShapeDtypeStruct`s. A symbolic shape is planned as an export.
    """
    default, plans = default_platform(), {}

    def plan(call: ScanCall) -> Any:
        is_for_export = not all(is_static(n) for x in call.leaves for n in x.shape)
        route = None if is_trivial(call) else find_route(call)
        for platform in dict.fromkeys((default, *_PLATFORMS)):
            plans[platform] = _plan(call, route, Target(platform, is_for_export))
        return call.leaves

    jax.eval_shape(lambda elems: ScanCall.of(fn, elems, reverse, axis).run(plan), elems)
    return ScanPlan(default, types.MappingProxyType(plans))


def _plan(call: ScanCall, route: OnArrays | Fused | None, target: Target) -> PlatformPlan:
    if route is None:
        return PlatformPlan("none", f"a length of {call.length} has nothing to combine")
    if isinstance(route, OnArrays):
        if route.is_wide and route.traced and wide.suits(call, route.traced):
            return PlatformPlan(*wide.answer(call, route.traced, target, route.reason, route.path))
        return PlatformPlan(route.path, route.reason)
    if reason := route.why_not_on(target):
        return PlatformPlan("portable", reason)
    inputs = [*call.leaves, *route.combine.body.captured.values()]
    tasks = [Task(form_of(x.loop), x.operands(inputs), x.frame, x.axis) for x in route.loops]
    plans = [choose(task, request_for(target)) for task in tasks]
    slowest = max(reversed(plans), key=lambda plan: plan.path != "kernel")
    notes = [slowest.reason]
    if route.restriction:
        leaves = " and ".join(map(str, route.restriction.leaves))
        where = f"leaves {leaves} are" if " " in leaves else f"leaf {leaves} is"
        notes.append(
            f"JAX's tree runs instead unless {where} {route.restriction.domain.description}"
        )
    if unfused := route.why_derivative_is_unfused():
        path, why = "portable", unfused
        if route.is_wide and wide.suits(call, route.traced):
            path, why = wide.answer(call, route.traced, target, unfused, path, is_backward=True)
        notes.append(f"derivatives {'take a' if path == 'kernel' else 'are'} {path}, because {why}")
    return PlatformPlan(slowest.path, "; ".join(notes))
