"""A scan of wide elements, and its transposed derivative, as sweeps up and down a tree.

A level's elements lie in chunks of `radix`. Going up, each chunk's total becomes an element of the
level above. Going down, the prefix that ends a chunk is known, and the others follow from the one
that ends the chunk before. With a radix of 2 that is JAX's own bracketing, for any combine.

One array holds all levels. Element j of the level with stride s has position (j + 1) s - 1, and
its prefix is stored there. A chunk's running total is stored one element early, which no higher
level uses, and which this level overwrites only on the way down. With a radix of 2:

    position          0     1       2     3
    up, stride 1      ab            cd
    up, stride 2            abcd
    down, stride 4                        abcd
    down, stride 2          ab
    down, stride 1    a             abc

The transpose retraces those steps, and pulls a cotangent back through each combine. So it needs no
Jacobian, and its errors are those of the tree's own derivative.
"""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from grout._ir.batch_sums import unrolling
from grout._ir.loop_inliner import LoopInliner
from grout._ir.node import Node, convert, variable, where
from grout._ir.program import Program, Value
from grout._ir.reader import Relation, batch_axes_of
from grout._ir.unrolling.rules import DimLabels
from grout._loops.array_loop import (
    ALWAYS,
    CHUNK,
    ROW,
    STEP,
    ZERO,
    Access,
    ArrayLoop,
    Carry,
    Layout,
    captured_constants,
)
from grout._loops.from_control_flow import stray_axes
from grout._loops.placement import pieces_of
from grout._loops.tree import Leaves
from grout._loops.wide_scan import Indices, Scan, picked, replaced

# A narrower element wastes most of each sector that a sweep reads.
MIN_ELEMENT_BYTES = 48


class Level(NamedTuple):
    """The symbols of one launch."""

    chunks: Any
    elements: Any
    stride: Any
    stride_below: Any


_SYMBOLS = Level(*(variable(name, ROW) for name in Level._fields))
_IS_ABOVE = convert(_SYMBOLS.stride > 1, ROW)


class Sweep(NamedTuple):
    """One loop, which is launched for each of the levels in turn."""

    loop: ArrayLoop
    captured: Sequence[Any]
    """The constants that it reads, after the scan's own."""
    levels: Sequence[Level]


class _Rows(NamedTuple):
    """An access, for each of some leaves. Its arrays count roles, each with an array for a leaf."""

    access: Access
    leaves: Indices


@dataclasses.dataclass(frozen=True)
class Tree:
    """The leaves have role 0, and the running totals role 1. A sweep writes its last role."""

    scan: Scan
    radix: int
    keeps_totals: bool
    """Whether all running totals are stored, and the prefixes apart. The transpose needs them."""

    @property
    def _every(self) -> Indices:
        return tuple(range(len(self.scan.leaves)))

    def _levels(self, *, goes_down: bool) -> list[Level]:
        strides = (self.radix**k for k in range(self.scan.length.bit_length()))
        counts = {s: self.scan.length // s for s in strides if s <= self.scan.length}
        levels = [
            Level(n // self.radix + goes_down, n, s, s // self.radix) for s, n in counts.items()
        ]
        return levels[::-1] if goes_down else levels[:-1]

    def _row(self, j: Node, earlier: Node = ZERO) -> Node:
        position = (j + 1) * _SYMBOLS.stride - 1 - earlier
        return position.like(self.scan.length - 1) - position if self.scan.reverse else position

    def _element(self, j: Node) -> _Rows:
        """Above the lowest level, an element is a total of the level below."""
        return _Rows(Access((0, 1), self._row(j, _SYMBOLS.stride_below), _IS_ABOVE), self._every)

    def _at(self, role: int, j: Node, leaves: Indices, happens: Node = ALWAYS) -> _Rows:
        return _Rows(Access((role,), self._row(j), happens=happens), leaves)

    def up(self) -> Sweep:
        every, first = self._every, CHUNK * self.radix

        def step(consts: Leaves, _: Leaves, carry: Leaves, x: Leaves) -> tuple[Leaves, Leaves]:
            return (new := self.scan.combine(consts, carry, x)), new

        return self._sweep(
            _Functions(list, step),
            self._levels(goes_down=False),
            roles=[every, every],
            once=self._element(first),
            streams=[self._element(first + STEP + 1)],
            row=self._at(1, first + STEP, every) if self.keeps_totals else None,
            last=None if self.keeps_totals else self._at(1, first + (self.radix - 2), every),
        )

    def down(self) -> Sweep:
        every, before, role = self._every, CHUNK * self.radix - 1, 1 + self.keeps_totals
        j = before + STEP + 1

        def step(consts: Leaves, flags: Leaves, carry: Leaves, x: Leaves) -> tuple[Leaves, Leaves]:
            return (new := _where(flags[0], x, self.scan.combine(consts, carry, x))), new

        return self._sweep(
            _Functions(list, step),
            self._levels(goes_down=True),
            roles=[every] * (role + 1),
            flags=[j.equals(0)],
            once=self._at(role, before, every),
            streams=[self._element(j)],
            row=self._at(role, j, every, j < _SYMBOLS.elements),
        )

    def down_transposed(self, active: Indices) -> Sweep:
        """Role 2 has the prefixes. The `active` ones have cotangents, which role 3 gives."""
        every, before = self._every, CHUNK * self.radix - 1
        j = before + (self.radix - 1) - STEP
        is_real = j < _SYMBOLS.elements
        found = lambda j: _Rows(Access((3, 4), self._row(j), _IS_ABOVE), active)

        def step(consts: Leaves, flags: Leaves, carry: Leaves, *rows: Leaves) -> tuple[Any, Any]:
            (is_first, is_real), (left, right, own) = flags, rows
            total = _sum(carry, own)
            of_left, of_right = self._pulled_back(active, consts, left, right, total)
            return _where(is_real, of_left, _zeros(carry)), _where(is_first, total, of_right)

        return self._sweep(
            _Functions(_zeros, step, _sum),
            self._levels(goes_down=True)[::-1],
            roles=[every, every, every, active, active],
            flags=[j.equals(0), is_real],
            once=found(before),
            streams=[self._at(2, j - 1, every), self._element(j), found(j)],
            row=self._at(4, j, active, is_real),
            last=self._at(4, before, active, before > -1),
        )

    def up_transposed(self, active: Indices) -> Sweep:
        """It adds to the cotangents in role 2, which `down_transposed` wrote."""
        every, first = self._every, CHUNK * self.radix
        j = first + (self.radix - 1) - STEP
        start, is_second = self._element(first).access, STEP.equals(self.radix - 2)
        total_before = start._replace(
            row=where(is_second, start.row, self._row(j - 2)),
            which=where(is_second, start.which, ZERO + 1),
        )

        def step(consts: Leaves, flags: Leaves, carry: Leaves, *rows: Leaves) -> tuple[Any, Any]:
            # The chunk's last element has no cotangent yet. In its place is that of the total.
            (is_last,), (left, right, own) = flags, rows
            total = _where(is_last, own, carry)
            of_left, of_right = self._pulled_back(active, consts, left, right, total)
            return of_left, _where(is_last, of_right, _sum(of_right, own))

        return self._sweep(
            _Functions(_zeros, step, _sum),
            self._levels(goes_down=False)[::-1],
            roles=[every, every, active],
            flags=[STEP.equals(0)],
            once=self._at(2, first, active),
            streams=[_Rows(total_before, every), self._element(j), self._at(2, j, active)],
            row=self._at(2, j, active),
            last=self._at(2, first, active),
        )

    def _pulled_back(
        self, active: Indices, consts: Leaves, left: Leaves, right: Leaves, cotangents: Leaves
    ) -> tuple[Leaves, Leaves]:
        def of_active(*sides: Leaves) -> Leaves:
            whole = replaced(left, active, sides[0]), replaced(right, active, sides[1])
            return picked(self.scan.combine(consts, *whole), active)

        return jax.vjp(of_active, picked(left, active), picked(right, active))[1](cotangents)

    def _sweep(
        self,
        functions: "_Functions",
        levels: Sequence[Level],
        *,
        roles: Sequence[Indices],
        flags: Sequence[Node] = (),
        once: _Rows,
        streams: Sequence[_Rows],
        row: _Rows | None,
        last: _Rows | None = None,
    ) -> Sweep:
        """A chunk reads `once` before its steps, and writes `last` after them."""
        is_one_step, carried = self.radix == 2, once.leaves
        written = [x for x in (row, last) if x]

        def body(consts: Leaves, flags: Leaves, old: Leaves, once: Leaves, streams: Any) -> Any:
            start = functions.start(once)
            new, result = functions.step(consts, flags, start if is_one_step else old, *streams)
            end = [functions.end(new if is_one_step else old, once)] if last else []
            return [] if is_one_step else [start, new], [result] * bool(row) + end

        slices = lambda rows: [picked(self.scan.slices, x.leaves) for x in rows]
        booleans = [jax.ShapeDtypeStruct((), bool)] * len(flags)
        args = list(self.scan.consts), booleans, *slices([once, once]), slices(streams)
        closed, results = jax.make_jaxpr(body, return_shape=True)(*args)
        inliner = LoopInliner()
        inliner.check_size(closed)
        inputs = [inliner.value(aval) for aval in closed.in_avals]
        program = inliner.program(inputs, inliner.inline(closed, inputs))
        consts, scalars, old, read_once, read = jax.tree.structure(args).unflatten(inputs)
        carry, rows = jax.tree.structure(results).unflatten(program.outputs)

        alike: list[list[Value]] = [[] for _ in self.scan.leaves]
        ports = [x.leaves for x in (once, *streams, *written)] + [carried] * (1 + len(carry))
        for leaves, values in zip(ports, (read_once, *read, *rows, old, *carry), strict=True):
            for k, value in zip(leaves, values, strict=True):
                alike[k].append(value)
        batch = _batch_axes(program, alike)
        captured = captured_constants(program)
        held = [*consts, *captured]
        layouts = [Layout.of(x.shape, pieces_of(x, batch), x.dtype) for x in held]
        numbers: dict[tuple[int, int], int] = {}
        for role, leaves in enumerate(roles):
            for k in leaves:
                pieces = pieces_of(alike[k][0], batch, self.scan.axis, self.scan.length)
                numbers[role, k] = len(layouts)
                layouts.append(
                    Layout.of(self.scan.leaves[k].shape, pieces, self.scan.leaves[k].dtype)
                )

        def accesses(ports: Sequence[_Rows], values: Any) -> list[tuple[Value, Access]]:
            return [
                (value, x.access._replace(arrays=tuple(numbers[r, k] for r in x.access.arrays)))
                for x, row in zip(ports, values, strict=True)
                for k, value in zip(x.leaves, row, strict=True)
            ]

        # With one step there is no carry, and every row can be copied ahead.
        first, writes = dict(accesses([once], [read_once])), accesses(written, rows)
        count = len(writes) if is_one_step else len(carried) * bool(row)
        loop = ArrayLoop(
            program,
            batch,
            layouts,
            carries=list(map(Carry, carry[0], old, carry[1])) if carry else [],
            streams=dict(accesses(streams, read)) | (first if is_one_step else {}),
            fixed={x: Access((k,)) for k, x in enumerate(held)} | ({} if is_one_step else first),
            scalars=dict(zip(scalars, flags, strict=True)),
            writes=writes[:count],
            last_writes=writes[count:],
            steps=self.radix - 1,
            symbols=tuple(_SYMBOLS),
        )
        return Sweep(loop, list(captured.values()), levels)


class _Functions(NamedTuple):
    """From the row that is read once to the carry, one step, and from both to a last row."""

    start: Callable[..., Leaves]
    step: Callable[..., tuple[Leaves, Leaves]]
    end: Callable[[Leaves, Leaves], Leaves] = lambda carry, _: carry


def _batch_axes(program: Program, alike: Sequence[Sequence[Value]]) -> Any:
    relations: list[Relation] = [
        ("the combine", values, DimLabels([range(x.ndim) for x in values])) for values in alike
    ]
    while True:
        batch = batch_axes_of(program, relations)
        if not (stray := stray_axes(batch, [x[0] for x in alike], math.inf)):
            return batch
        relations += map(unrolling, stray)


def _where(flag: jax.Array, xs: Leaves, ys: Leaves) -> Leaves:
    return [jax.lax.select(flag, x, y) for x, y in zip(xs, ys, strict=True)]


def _sum(xs: Leaves, ys: Leaves) -> Leaves:
    return list(map(jax.lax.add, xs, ys))


def _zeros(xs: Leaves) -> Leaves:
    return list(map(jnp.zeros_like, xs))
