"""Puts a lane's work in order, with its barriers, and gives each buffer a place."""

import collections
import dataclasses
import itertools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from grout._backends.gpu.groups.buffers import Buffer, Piece, View, place_of
from grout._ir import graph
from grout._ir.graph import Nodes
from grout._ir.node import Node
from grout._loops.array_loop import Access

BARRIER = "barrier"
_ACCUMULATIONS = ("add", "sub", "max", "min")


class Fetch(NamedTuple):
    """What one instruction loads."""

    view: View
    offset: int
    width: int


class Write(NamedTuple):
    buffer: Buffer
    access: Access


@dataclasses.dataclass(frozen=True)
class Schedule:
    """It starts after a barrier. Nodes, pieces and products are instructions too."""

    instructions: Sequence[Any]
    results: Nodes
    offsets: Mapping[Buffer, int]
    """Of the buffers outside the ring, in bytes."""
    registers: int
    """The most scalars that are live at once."""

    @property
    def shared_bytes(self) -> int:
        return max((offset + buffer.room for buffer, offset in self.offsets.items()), default=0)

    @property
    def sources(self) -> list[Buffer]:
        """Returns the buffers that it reads, and does not fill."""
        read = (buffer for x in self.instructions for buffer in _buffers_read(x))
        return [buffer for buffer in dict.fromkeys(read) if buffer.source]


def fetch_of(node: Node) -> Fetch | None:
    if (place := place_of(node)) is None:
        return None
    width = place.view.buffer.width(place.view.stride)
    return Fetch(place.view, place.offset - place.offset % width, width)


def schedule(
    results: Nodes,
    writes: Sequence[tuple[Buffer, Access]],
    buffers: Sequence[Buffer],
    *,
    has_ring: bool = True,
) -> Schedule:
    """Without a ring, the rows that are copied in are placed like other buffers."""
    roots = [*results, *itertools.starmap(Write, writes)]
    live = set(graph.ordered(roots, _needs))
    # Exchanges keep the program's order. Between them, a value is computed when it is first needed.
    order = graph.ordered([*(x for x in buffers if x in live), *roots], _needs)
    order = [x for x in _with_early_sums(order, results) if not isinstance(x, Buffer) or x.product]
    instructions: list[Any] = []
    lives: dict[Buffer, list[int]] = {}
    unfenced: set[Buffer] = set()
    barriers = 0
    for item in order:
        if not unfenced.isdisjoint(read := _buffers_read(item)):
            instructions.append(BARRIER)
            barriers, unfenced = barriers + 1, set()
        instructions.append(item)
        filled = _buffers_filled(item)
        unfenced.update(filled)
        for buffer in (*read, *filled):
            if not buffer.source or not (has_ring or buffer.is_global):
                lives.setdefault(buffer, [0 if buffer.source else barriers, 0])[1] = barriers
    return Schedule(instructions, results, _allocate(lives), _most_live(instructions, results))


def _needs(item: Any) -> Iterable[Any]:
    if isinstance(item, Node):
        return [fetch] if (fetch := fetch_of(item)) else item.args
    if isinstance(item, Buffer):
        return (*item.pieces, *_buffers_read(item))
    if isinstance(item, Fetch):
        return (*item.view.after, item.view.buffer)
    return item.values if isinstance(item, Piece) else [item.buffer]


def _buffers_filled(item: Any) -> Sequence[Buffer]:
    if isinstance(item, Piece):
        return [item.view.buffer]
    return [item] if isinstance(item, Buffer) else ()


def _buffers_read(item: Any) -> Sequence[Buffer]:
    if isinstance(item, Buffer):
        return item.product[1:] if item.product else ()
    if isinstance(item, Node):
        return [item.detail] if isinstance(item.detail, Buffer) else ()
    if isinstance(item, Fetch):
        return [item.view.buffer]
    return [item.buffer] if isinstance(item, Write) else ()


def _with_early_sums(order: Sequence[Any], results: Nodes) -> list[Any]:
    """Adds each term to its sum as soon as it is loaded. A product then holds only its sums."""
    users: dict[Any, list[Any]] = collections.defaultdict(list)
    for item in order:
        for needed in () if isinstance(item, Fetch) else _needs(item):
            users[needed].append(item)
    for node in results:
        users[node].append(None)
    done = dict.fromkeys(x for x in order if isinstance(x, Node) and not _needs(x))

    def is_ready(x: Node) -> bool:
        is_term = bool(x.args) and x.op != "load" and all(arg in done for arg in x.args)
        return len(users[x]) == 1 and (x in done or is_term)

    def add_up(term: Any) -> None:
        while isinstance(term, Node) and isinstance(total := users[term][0], Node):
            if total.op not in _ACCUMULATIONS or not all(map(is_ready, total.args)):
                return
            done.update(dict.fromkeys((*total.args, term := total)))

    for item in order:
        done[item] = None
        if isinstance(item, Fetch):
            done.update(dict.fromkeys(users[item]))
            for term in (term for loaded in users[item] for term in users[loaded]):
                add_up(term)
    return list(done)


def _allocate(lives: Mapping[Buffer, Sequence[int]]) -> dict[Buffer, int]:
    """Two buffers share a place if a barrier lies between their lives."""
    offsets: dict[Buffer, int] = {}
    taken: list[Buffer] = []
    for buffer, (first, _) in sorted(lives.items(), key=lambda life: life[1][0]):
        taken = sorted((x for x in taken if lives[x][1] >= first), key=offsets.__getitem__)
        offset = 0
        for other in taken:
            if offset + buffer.room > offsets[other]:
                offset = offsets[other] + other.room
        offsets[buffer] = offset
        taken.append(buffer)
    return offsets


def _most_live(instructions: Sequence[Any], results: Nodes) -> int:
    live, most = set(results), 0
    for item in reversed(instructions):
        if isinstance(item, Node) and (item.args or place_of(item)):
            live.discard(item)
        used = item.args if isinstance(item, Node) else getattr(item, "values", ())
        live.update(x for x in used if x.op != "constant")
        most = max(most, len(live))
    return most
