"""The pass that chooses a kernel's layouts, if JAX cannot lower that kernel.

JAX's rules know only some layouts, and need their operands' to agree. This pass keeps them from
meeting any that they would refuse: operands of arithmetic are brought into one layout, and loops
and branches return the layouts that they must. Where layouts already agree, that costs nothing.
Broadcasts, reshapes, iotas and reductions are grout's own, and work in any layout.
"""

import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np

from grout._machine.tables import NONE, look_up
from grout._pallas.expand import calls
from grout._pallas.kernel import Kernel
from grout._pallas.mosaic.moves import dynamic
from grout._pallas.mosaic.moves.accesses import Accesses
from grout._pallas.mosaic.moves.conformer import Conformer
from grout._pallas.mosaic.moves.layout_classes import ARBITRARY, SPLAT, USERS
from grout._pallas.mosaic.moves.merger import View, moved
from grout._pallas.mosaic.moves.primitives import (
    WorkingShape,
    mma_p,
    move_p,
    numbers_p,
    pick_p,
    totals_p,
)
from grout._pallas.mosaic.moves.reduce import reduce
from grout._pallas.mosaic.moves.regions import in_regions
from grout._pallas.target import Backend
from grout._rewrite.constants import Constants
from grout._rewrite.movements import RESHAPINGS, window, with_window
from grout._rewrite.queries import Atom, can_inline, has_body, is_array, is_elementwise
from grout._rewrite.traits import DYNAMIC, REDUCTIONS

_LOOP_BODIES = {"scan": "jaxpr", "while": "body_jaxpr"}
_AGREEING = ({USERS}, {SPLAT.rank})


def arrange(kernel: Kernel) -> Any:
    """Runs the pass, unless the kernel is still as JAX traced it: JAX tries that one first."""
    if not kernel.is_rewritten:
        return kernel.jaxpr
    infers_layouts = kernel.target.backend is Backend.WARPGROUP
    jaxpr = Arranger().rewrite(Accesses(infers_layouts).rewrite(kernel.jaxpr))
    return in_regions(jaxpr) if infers_layouts else jaxpr


class Arranger(Conformer):
    def __init__(self, owner: Any = None, anchors: Mapping[int, int | None] | None = None) -> None:
        """Makes a pass for a kernel, or for a body of the equation `owner`.

        `anchors` maps the body's results to its arguments, both counted from the end. Each result
        gets its argument's layout, or for None the default one.
        """
        super().__init__()
        self._owner, self._anchors = owner, anchors or {}
        self._constants = Constants()
        self.result_ranks: list[int] = []

    def begin(self, jaxpr: Any, inputs: list[Atom]) -> None:
        self.classes.assign_new(inputs)

    def finish(self, inputs: list[Atom], outputs: list[Atom]) -> list[Atom]:
        self.result_ranks = [self.classes[x].rank for x in outputs]
        for i, anchor in self._anchors.items():
            zeros = functools.partial(jnp.zeros, outputs[i].aval.shape, jnp.int32)
            [like] = self.expand(self._owner, zeros, []) if anchor is None else [inputs[anchor]]
            if outputs[i] is not like:
                outputs[i] = self.conformed(self._owner, outputs[i], like)
        return outputs

    def equation(self, eqn: Any, operands: list[Atom]) -> Sequence[Atom] | None:
        results = self._arranged(eqn, operands)
        if results is None:
            results = super().equation(eqn, operands) or self.copy(eqn, operands)
        if eqn.primitive.name in RESHAPINGS and self.classes[operands[0]] is SPLAT:
            self.classes.assign(results, SPLAT)
        self._constants.note(eqn, operands, results)
        return results

    def _arranged(self, eqn: Any, operands: list[Atom]) -> Sequence[Atom] | None:
        name, params, classes = eqn.primitive.name, eqn.params, self.classes
        if eqn.primitive is move_p:
            return self._step(eqn, operands[: params["count"]], operands[params["count"] :])
        if eqn.primitive in (numbers_p, pick_p, totals_p) and operands:
            [result] = classes.assign_like(self.copy(eqn, operands), operands[-1])
            if eqn.primitive is totals_p:
                rows = params["rows"].index.ravel()
                self.copies[result] = np.where(rows == NONE, np.arange(rows.size), rows)
            return [result]
        if eqn.primitive is numbers_p:
            [result] = classes.assign_new(self.copy(eqn, operands), ARBITRARY)
            self.recipes[result] = eqn, [], None
            return [result]
        if eqn.primitive is mma_p:
            return classes.assign_new(self.copy(eqn, operands))
        if name == "iota":
            working = WorkingShape(params["shape"])
            axis, dtype = params["dimension"], params["dtype"]
            return self.expand(eqn, lambda: working.leave(working.positions(axis, dtype=dtype)), [])
        if name in RESHAPINGS and is_array(operands[0]):
            return self.move(eqn, operands[:1], functools.partial(RESHAPINGS[name], **params))
        if name in DYNAMIC:
            return self._dynamic(eqn, operands)
        if name in REDUCTIONS and not params["axes"]:
            return operands
        if name in REDUCTIONS and is_array(operands[0]):
            return self.expand(eqn, functools.partial(reduce, name, params["axes"]), operands)
        if is_elementwise(eqn):
            return self.mended(eqn, operands) or self.pointwise(eqn, operands)
        if name in calls.CALLS and (body := calls.body_of(eqn)):
            return self.inline(body, operands)
        if can_inline(eqn):
            return self.inline(params["jaxpr"], operands)
        if name in _LOOP_BODIES:
            return classes.assign_new(self._loop(eqn, operands))
        if name == "cond":
            return classes.assign_new(self._branches(eqn, operands))
        return classes.assign_new(self.copy(eqn, operands)) if has_body(eqn) else None

    def _step(self, eqn: Any, sources: list[Atom], like: list[Atom]) -> Sequence[Atom]:
        """Writes a move that an expansion has bound, merged with the moves of its sources."""
        function = functools.partial(look_up, eqn.params["table"].index)
        if layout := eqn.params["table"].layout:
            [view] = moved(list(map(self.view, sources)), function)
            table, count = self.table(view, layout), len(view.sources)
            result = self.emit(eqn, move_p, view.sources, table=table, count=count)
            return self.classes.assign_new([result])
        if not like:
            return self.move(eqn, sources, function)
        if not _among(like, sources):
            like = [self.classes.best(like)]
        views = [View.whole(x) if _among([x], like) else self.view(x) for x in sources]
        return [self.write_like(eqn, moved(views, function)[0], like)]

    def _loop(self, eqn: Any, operands: list[Atom]) -> Sequence[Atom]:
        """Writes a loop in which each carry keeps the layout of its first value."""
        carries = [i for i in range(-len(eqn.outvars), 0) if is_array(operands[i])]
        for i in carries:
            operands[i] = self.conformed(eqn, operands[i], operands[i])
        key = _LOOP_BODIES[eqn.primitive.name]
        body = Arranger(eqn, {i: i for i in carries}).rewrite(eqn.params[key])
        return self.copy(eqn, operands, **{key: body})

    def _branches(self, eqn: Any, operands: list[Atom]) -> Sequence[Atom]:
        """Writes a `cond`. A result that is moved in any branch gets one layout in all of them."""
        trials = [Arranger() for _ in eqn.params["branches"]]
        branches = tuple(map(Arranger.rewrite, trials, eqn.params["branches"]))
        by_shape = {x.aval.shape: i for i, x in enumerate(operands, -len(operands)) if is_array(x)}
        ranks = map(set, zip(*(trial.result_ranks for trial in trials), strict=True))
        indices = [i for i, own in enumerate(ranks, -len(eqn.outvars)) if own not in _AGREEING]
        if anchors := {i: by_shape.get(eqn.outvars[i].aval.shape) for i in indices}:
            branches = tuple(Arranger(eqn, anchors).rewrite(b) for b in eqn.params["branches"])
        return self.copy(eqn, operands, branches=branches)

    def _dynamic(self, eqn: Any, operands: list[Atom]) -> list[Atom]:
        shape, reads = operands[0].aval.shape, eqn.primitive.name == "dynamic_slice"
        count = 1 if reads else 2
        arrays, starts = operands[:count], operands[count:]
        sizes = eqn.params["slice_sizes"] if reads else arrays[1].aval.shape
        known: list[Any] = []
        for start, size, length in zip(starts, sizes, shape, strict=True):
            value = self._constants.value(start) if size < length and math.prod(sizes) else 0
            known.append(None if value is None else min(max(int(value), 0), length - size))
        if None not in known and reads:
            return self.move(eqn, arrays, lambda x: x[window(known, sizes)])
        if None not in known:
            return self.move(eqn, arrays, functools.partial(with_window, known))
        if reads:
            function = functools.partial(dynamic.dynamic_slice, known, sizes)
        else:
            function = functools.partial(dynamic.dynamic_update, known)
        return self.expand(eqn, function, operands)


def _among(values: Sequence[Atom], others: Sequence[Atom]) -> bool:
    return {*map(id, values)} <= {*map(id, others)}
