"""Finds a program's loops and scans, and makes a row of each from the decisions about it."""

import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from grout._jax import jaxprs, sources
from grout._report.decisions import CUMULATIVE, HOISTED, LOOPS, Decision, Decisions, Traced
from grout._report.rows import Row

_SCANS = (*jaxprs.SCANS, "grout_deferred")


class Site(NamedTuple):
    """A loop, at one of the places from which the program reaches it."""

    path: tuple[Any, ...]
    """The equations around it, the outermost first, and then its own."""
    scope: str | None = None
    """For a scan that was traced as array operations, its name. Any one of them is its equation."""


def find(jaxpr: Any, scopes: Mapping[str, Traced]) -> list[Site]:
    """Also gives each loop a traceback of its own, under which decisions about it are filed."""
    known: dict[int, list[Site]] = {}

    def within(jaxpr: Any) -> list[Site]:
        if id(jaxpr) not in known:
            sites, seen = [], set()
            for eqn in jaxpr.eqns:
                if scope := scope_of(eqn.source_info, scopes):
                    if (key := (scope, sources.is_transposed(eqn.source_info))) not in seen:
                        seen.add(key)
                        sites.append(Site((eqn,), scope))
                    continue
                if eqn.primitive.name in (*LOOPS, *CUMULATIVE, *_SCANS):
                    sources.give_own_traceback(eqn)
                    sites.append(Site((eqn,)))
                inner = (site for body in sources.lowered_bodies(eqn) for site in within(body))
                sites += [Site((eqn, *site.path), site.scope) for site in inner]
            known[id(jaxpr)] = sites
        return known[id(jaxpr)]

    return within(jaxprs.open_jaxpr(jaxpr)[0])


def scope_of(source: sources.Source, scopes: Mapping[str, Traced]) -> str | None:
    return next((name for name in sources.scopes(source) if name in scopes), None)


@dataclasses.dataclass(frozen=True)
class Program:
    """A program that has been lowered."""

    decisions: Decisions
    scopes: Mapping[str, Traced]
    platform: str
    callers: Sequence[sources.Source]
    """What led to its lowering."""
    why_not_fast: str | None
    """Why its loops were not offered to grout, but for those inside `grout.fast`."""

    def rows(self, site: Site) -> Iterator[Row]:
        *around, eqn = site.path
        outer = [*(x.source_info for x in reversed(around)), *self.callers]
        is_backward = any(map(sources.is_transposed, [eqn.source_info, *outer]))
        name, source = eqn.primitive.name, eqn.source_info
        # One jitted function may be called both inside a kernel and outside it.
        filed = self.decisions.at(source)
        made = [x for x in filed if x.reason != HOISTED]
        is_hoisted = self._has_kernel(around) and len(made) < len(filed)
        is_inner = self._has_kernel(around) and not is_hoisted
        if site.scope:
            name, (decision, source) = "", self.scopes[site.scope]
            made = [_inner(decision) if is_inner else decision]
        elif is_inner:
            made = [_inner(_sized(Decision("", ""), eqn))]
        elif name not in _SCANS:
            if is_hoisted or not made:
                reason = HOISTED if is_hoisted else self._why_unseen(site.path)
                made = [Decision("xla", reason)] if reason else []
            made = [_sized(x, eqn) for x in made]
        for decision in made:
            yield decision.row(name, [source, *outer], self.platform, is_backward)

    def _has_kernel(self, eqns: Sequence[Any]) -> bool:
        return any(
            x.path in ("kernel", "cpu") for eqn in eqns for x in self.decisions.at(eqn.source_info)
        )

    def _why_unseen(self, path: Sequence[Any]) -> str | None:
        """Returns why nothing was decided about a loop, or None if JAX did not lower it."""
        names = [eqn.primitive.name for eqn in path]
        if self.why_not_fast and jaxprs.FAST_CALL not in names:
            return self.why_not_fast
        if any(map(jaxprs.is_offloaded, path)):
            return "it is computed on another device"
        closed = (eqn.primitive.name for eqn in path[:-1] if not jaxprs.has_inline_bodies(eqn))
        return next((f"it is inside `{name}`, which grout does not enter" for name in closed), None)


def _inner(decision: Decision) -> Decision:
    return decision._replace(path="inner", reason="the loop around it is a kernel")


def _sized(decision: Decision, eqn: Any) -> Decision:
    avals = [var.aval for var in eqn.outvars if hasattr(var.aval, "dtype")]
    if "axis" in eqn.params:
        return decision.along(eqn.params["axis"], avals)
    if eqn.primitive.name == "scan":
        avals = avals[: jaxprs.loop_operand_counts(eqn)[1]]
    return decision._replace(
        steps=eqn.params.get("length"), carry=[(x.dtype, x.shape) for x in avals]
    )
