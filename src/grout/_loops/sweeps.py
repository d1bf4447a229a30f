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


class Sweep(NamedTuple):
    """The symbols of one launch."""

    chunks: Any
    elements: Any
    stride: Any
    stride_below: Any
    goes_down: Any
    keeps_totals: Any
    """Whether every running total is stored, and not only each chunk's last."""


_SYMBOLS = Sweep(*(variable(name, ROW) for name in Sweep._fields))
_GOES_DOWN, _IS_LOWEST = _SYMBOLS.goes_down.equals(1), _SYMBOLS.stride.equals(1)


class _Rows(NamedTuple):
    """An access, for each of some leaves. Its arrays count roles, each with an array for a leaf."""

    access: Access
    leaves: Indices


@dataclasses.dataclass(frozen=True)
class Tree:
    scan: Scan
    radix: int

    def _levels(self) -> list[tuple[int, int, int]]:
        strides = (self.radix**k for k in range(self.scan.length.bit_length()))
        return [
            (self.scan.length // s, s, s // self.radix) for s in strides if s <= self.scan.length
        ]

    def up(self, *, keeps_totals: bool = False) -> list[Sweep]:
        levels = self._levels()[:-1]
        return [Sweep(x[0] // self.radix, *x, 0, int(keeps_totals)) for x in levels]

    def down(self) -> list[Sweep]:
        return [Sweep(x[0] // self.radix + 1, *x, 1, 0) for x in reversed(self._levels())]

    def _row(self, j: Node, earlier: Node = ZERO) -> Node:
        position = (j + 1) * _SYMBOLS.stride - 1 - earlier
        return position.like(self.scan.length - 1) - position if self.scan.reverse else position

    def _element(self, j: Node, totals: int) -> Access:
        """The lowest level's elements have role 0. The others' are totals of the level below."""
        return Access((0, totals), self._row(j, _SYMBOLS.stride_below), convert(~_IS_LOWEST, ROW))

    def forward(self) -> tuple[ArrayLoop, list[Any]]:
        """Returns a loop from the leaves to their prefixes, and the constants that it reads."""
        every, before = tuple(range(len(self.scan.leaves))), CHUNK * self.radix - _SYMBOLS.goes_down
        j, start = before + STEP + 1, self._element(before, 1)
        start = start._replace(
            row=where(_GOES_DOWN, self._row(before), start.row),
            which=where(_GOES_DOWN, ZERO + 1, start.which),
        )
        is_stored = _SYMBOLS.keeps_totals.equals(1) | STEP.equals(self.radix - 2)
        written = Access(
            (1,),
            self._row(j - 1 + _SYMBOLS.goes_down),
            happens=where(_GOES_DOWN, j < _SYMBOLS.elements, is_stored),
        )

        def step(consts: Leaves, flags: Leaves, carry: Leaves, x: Leaves) -> tuple[Leaves, Leaves]:
            new = _where(flags[0], x, self.scan.combine(consts, carry, x))
            return new, new

        return self._loop(
            _Functions(list, step, None),
            flags=[j.equals(0)],
            once=_Rows(start, every),
            streams=[_Rows(self._element(j, 1), every)],
            written=[_Rows(written, every)],
            roles=[every, every],
        )

    def backward(self, active: Indices) -> tuple[ArrayLoop, list[Any]]:
        """Its roles are the leaves, the prefixes, the running totals, and two with cotangents.

        Only the `active` leaves have those: the prefixes' are given, and the leaves' are written.
        """
        every, before = tuple(range(len(self.scan.leaves))), CHUNK * self.radix - _SYMBOLS.goes_down
        j = before + (self.radix - 1) - STEP
        is_real, is_given = j < _SYMBOLS.elements, _GOES_DOWN & _IS_LOWEST
        first, is_second = self._element(j - 1, 2), STEP.equals(self.radix - 2)
        going_up = where(is_second, first.row, self._row(j - 2))
        earlier = Access(
            (0, 2, 1),
            where(_GOES_DOWN, self._row(j - 1), going_up),
            where(_GOES_DOWN, ZERO + 2, where(is_second, first.which, ZERO + 1)),
        )
        found = lambda j: _Rows(Access((4, 3), self._row(j), convert(is_given, ROW)), active)

        def step(consts: Leaves, flags: Leaves, carry: Leaves, *rows: Leaves) -> tuple[Any, Any]:
            (is_first, is_real, has_share), (left, right, own) = flags, rows

            def of_active(*sides: Leaves) -> Leaves:
                whole = replaced(left, active, sides[0]), replaced(right, active, sides[1])
                return picked(self.scan.combine(consts, *whole), active)

            total = _where(has_share, carry, _sum(carry, own))
            pull_back = jax.vjp(of_active, picked(left, active), picked(right, active))[1]
            of_left, of_right = pull_back(total)
            of_right = _where(is_first, total, _where(has_share, _sum(of_right, own), of_right))
            return _where(is_real, of_left, _zeros(carry)), of_right

        # Going up, an element has a share from the way down, but for a chunk's last. In its place
        # is the cotangent of the chunk's total.
        return self._loop(
            _Functions(_zeros, step, _sum),
            flags=[j.equals(0), is_real, ~_GOES_DOWN & (STEP > 0)],
            once=found(before),
            streams=[_Rows(earlier, every), _Rows(self._element(j, 2), every), found(j)],
            written=[
                _Rows(Access((4,), self._row(j), happens=is_real), active),
                _Rows(Access((4,), self._row(before), happens=before > -1), active),
            ],
            roles=[every, every, every, active, active],
        )

    def _loop(
        self,
        functions: "_Functions",
        flags: Sequence[Node],
        once: _Rows,
        streams: Sequence[_Rows],
        written: Sequence[_Rows],
        roles: Sequence[Indices],
    ) -> tuple[ArrayLoop, list[Any]]:
        """The last role is the one that is written."""
        is_one_step, carried = self.radix == 2, once.leaves

        def body(consts: Leaves, flags: Leaves, old: Leaves, once: Leaves, streams: Any) -> Any:
            start = functions.start(once)
            new, row = functions.step(consts, flags, start if is_one_step else old, *streams)
            last = [functions.end(new if is_one_step else old, once)] if functions.end else []
            return [] if is_one_step else [start, new], [row, *last]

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
        count = len(writes) if is_one_step else len(carried)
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
        return loop, list(captured.values())


class _Functions(NamedTuple):
    """From the row that is read once to the carry, one step, and from both to a last row."""

    start: Callable[..., Leaves]
    step: Callable[..., tuple[Leaves, Leaves]]
    end: Callable[..., Leaves] | None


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
