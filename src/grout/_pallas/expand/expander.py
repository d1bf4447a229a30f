"""The pass that writes what a back end lacks in terms of what it has. Both back ends run it."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Self

import jax
from jax.extend.core import Literal

from grout._ir.formats import working_dtype
from grout._pallas.expand import (
    calls,
    forms,
    loops,
    ordering,
    pointwise,
    products,
    random,
    reductions,
    scatter,
    strided,
    windows,
)
from grout._pallas.expand.parts import by_parts
from grout._pallas.expand.scan_marker import marker_p
from grout._pallas.expand.scans import Scan, ScanFunction, read_scan
from grout._pallas.kernel import Kernel
from grout._pallas.target import KernelTarget
from grout._rewrite.constants import Constants
from grout._rewrite.queries import Atom
from grout._rewrite.rewriter import Rewriter
from grout._rewrite.traits import CUMULATIVE

Expansion = Callable[[Any], Callable[..., Any] | None]
"""Maps an equation to the function of its operands that replaces it, or to None to keep it."""

SHARED: dict[str, Expansion] = {
    **calls.EXPANSIONS,
    **ordering.EXPANSIONS,
    **random.EXPANSIONS,
    **reductions.EXPANSIONS,
    **windows.EXPANSIONS,
}
"""Each applies where the back end has no rule for the primitive, or none for this form of it."""


def expanded(kernel: Kernel, scan: ScanFunction, own: Mapping[str, Expansion]) -> Any:
    """Runs the pass. `own` has a back end's further expansions, by the name of the primitive."""
    return _Expander(kernel.target, scan, own).rewrite(random.without_keys(kernel.jaxpr))


class _Expander(Rewriter):
    def __init__(
        self, target: KernelTarget, scan: ScanFunction, own: Mapping[str, Expansion]
    ) -> None:
        super().__init__()
        self._target, self._scan, self._own = target, scan, own
        self._constants = Constants()

    def nested(self) -> Self:
        return type(self)(self._target, self._scan, self._own)

    def equation(self, eqn: Any, operands: list[Atom]) -> Sequence[Atom] | None:
        operands = [self._from_signed(eqn, x) if forms.is_unwritable(x) else x for x in operands]
        if function := self._replacement(eqn, operands):
            return self.expand(eqn, function, operands)
        results = self.copy(eqn, operands)
        self._constants.note(eqn, operands, results)
        return results

    def _from_signed(self, eqn: Any, x: Literal) -> Atom:
        return self.expand(eqn, lambda: forms.writable(x.val, x.aval.dtype), [])[0]

    def _replacement(self, eqn: Any, operands: list[Atom]) -> Callable[..., Any] | None:
        name, rules = eqn.primitive.name, self._target.rules
        if name == "dot_general" and products.is_batched(eqn) and not products.is_small(eqn):
            return products.one_by_one(eqn)
        if name in self._own:
            return self._own[name](eqn)
        if (name, self._target.backend) in forms.LEFT_TO_JAX:
            return None
        is_lacking = eqn.primitive not in rules or forms.is_refused(eqn, self._target.backend)
        if is_lacking and name in SHARED:
            return SHARED[name](eqn)
        if is_lacking and name in pointwise.NAMES:
            return pointwise.expansion(eqn, rules)
        if eqn.primitive is marker_p:
            return functools.partial(self._run_marked_scan, **eqn.params)
        if name in CUMULATIVE:
            return cumulative(self._scan, eqn)
        if name in scatter.NAMES:
            indices = self._constants.value(operands[1])
            padding = None if indices is None else strided.as_pad(eqn, indices)
            return padding or scatter.as_slices(eqn)
        return loops.as_counted_loop(eqn) if name == "scan" and loops.has_arrays(eqn) else None

    def _run_marked_scan(
        self, *operands: jax.Array, scan: Scan, used: tuple[int, ...]
    ) -> list[jax.Array]:
        results = by_parts(self._scan, scan, operands[len(used) :])
        return [results[leaf] for leaf in used]


def cumulative(run: ScanFunction, eqn: Any) -> Callable[[jax.Array], jax.Array]:
    combine, axis = CUMULATIVE[eqn.primitive.name], eqn.params["axis"]

    def function(x: jax.Array) -> jax.Array:
        if x.shape[axis] < 2:
            return x
        wide = x.astype(working_dtype(x.dtype))  # It is rounded once, at the end.
        scan, _ = read_scan(combine, wide, axis, eqn.params["reverse"], is_trusted=True)
        return run(scan, [wide])[0].astype(x.dtype)

    return function
