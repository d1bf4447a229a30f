"""The kernel's two outer loops.

In both, a tile is read once and written once. Between the two, each thread summarises its run, the
block scans those summaries, and each thread finishes its run from the carry that enters it.
"""

from typing import Any

from jaxlib.mlir.dialects import gpu

from grout._scan.kernel import memory, scalars
from grout._scan.kernel.block import ThreadBlock
from grout._scan.kernel.builder import (
    Index,
    Int,
    Values,
    as_value,
    equal,
    loop,
    loop_while,
    select,
    updated_if,
    when,
)
from grout._scan.kernel.exchange import scan_groups
from grout._scan.kernel.lookback import draw_ticket, look_back
from grout._scan.kernel.runs import Run, Sequences
from grout._scan.kernel.staging import load_tile, prefetch_tile, store_tile


def _entering(run: Run, carry: Values, is_first_tile: Any, groups_before: Values) -> list[Any]:
    """The carry that enters a thread's run, from the one that enters the tile."""
    after = select(
        is_first_tile, groups_before[: len(carry)], run.sequences.merge(carry, groups_before)
    )
    return select(equal(run.block.group, 0), carry, after)


def walking(block: ThreadBlock, block_index: Index, blocks: int) -> None:
    """Each block takes whole sequences, and loads ahead of the tile that it works on."""
    sweep, tiling = block.plan.sweep, block.plan.tiling
    ahead = tiling.stages - 1

    def walk(sequence_tile: Index, _: Values) -> Values:
        sequences = Sequences(block, block.corner(sequence_tile, 0))

        def scan_tile(time_tile: Index, carry: Values) -> Values:
            corner, stage = block.corner(sequence_tile, time_tile), _stage(time_tile, tiling.stages)
            run = Run(sequences, corner, time_tile, stage)
            if tiling.groups == 1 or not sweep.carry:
                carry = run.finish(carry)
            else:
                prefix, is_first = (
                    scan_groups(sequences, run.summary(), tiling.groups),
                    equal(time_tile, 0),
                )
                run.finish(_entering(run, carry, is_first, prefix(block.group - 1)))
                total = prefix(tiling.groups - 1)
                carry = select(is_first, total[: len(carry)], sequences.merge(carry, total))
            gpu.barrier()
            store_tile(block, corner, stage)
            return carry

        def advance(time_tile: Index, carry: Values) -> Values:
            gpu.barrier()  # The stage to be filled has been stored.
            coming = time_tile + ahead
            with when(coming < block.time_tiles):
                load_tile(block, block.corner(sequence_tile, coming), _stage(coming, tiling.stages))
            memory.await_copies(ahead)
            gpu.barrier()
            return updated_if(
                ahead == 0 or time_tile >= 0, carry, lambda: scan_tile(time_tile, carry)
            )

        loop(-ahead, block.time_tiles, advance, [scalars.zero(x.dtype) for x in sweep.carry])
        return []

    if block.sequence_tiles == blocks:
        walk(block_index, [])
    else:
        loop(block_index, block.sequence_tiles, walk, step=blocks)


def _stage(time_tile: Index, stages: int) -> Index:
    return 0 if stages == 1 else Int(as_value(time_tile, 32)) % stages


def looking_back(block: ThreadBlock, board: Index, block_index: Index, blocks: int) -> None:
    """Each block takes single tiles, earliest first, until none is left."""
    tiling, tiles = block.plan.tiling, block.sequence_tiles * block.time_tiles

    def scan_tile(ticket: Index) -> None:
        time_tile, sequence_tile = ticket // block.sequence_tiles, ticket % block.sequence_tiles
        corner = block.corner(sequence_tile, time_tile)
        load_tile(block, corner, 0)
        if tiling.foresight:
            later = ticket + tiling.foresight
            with when(later < tiles):
                place = later % block.sequence_tiles, later // block.sequence_tiles
                prefetch_tile(block, block.corner(*place))
        run = Run(Sequences(block, corner), corner, time_tile, 0)
        memory.await_copies(0)
        gpu.barrier()
        prefix = scan_groups(run.sequences, run.summary(), tiling.groups)
        groups_before, total = prefix(block.group - 1), prefix(tiling.groups - 1)
        tiles_before = look_back(run.sequences, board, sequence_tile, time_tile, total)
        carry = tiles_before[: len(run.sweep.carry)]
        run.finish(_entering(run, carry, equal(time_tile, 0), groups_before))
        gpu.barrier()
        store_tile(block, corner, 0)

    def take_tile(_: Values) -> Values:
        ticket = draw_ticket(block, board)
        scan_tile(ticket)
        return [ticket + blocks < tiles]

    if tiles == blocks:
        scan_tile(draw_ticket(block, board))
    else:
        # Each block draws once, and all but the last `blocks` tickets lead to one more draw. So
        # exactly as many are drawn as there are tiles, and no block waits for a blank.
        loop_while(lambda more: (more[0], more), take_tile, [block_index < tiles])
