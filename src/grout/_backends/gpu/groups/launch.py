"""Calls the kernel of a loop that groups run."""

from collections.abc import Sequence

import jax

from grout._backends.gpu import card
from grout._backends.gpu.groups import thread
from grout._backends.gpu.groups.plan import GroupPlan
from grout._backends.gpu.kernel import MAX_BLOCKS, Kernel, call_kernel
from grout._backends.gpu.tiling import ceil_div
from grout._loops.task import Arrays


def run(
    plan: GroupPlan,
    arrays: Arrays,
    launches: Sequence[Sequence[int]],
    begun: Arrays = (),
    *,
    is_for_export: bool,
) -> list[jax.Array]:
    """Launches the kernel once for each list of symbols. Returns the arrays that it writes.

    Those follow `arrays` among the loop's layouts. Each launch sees what the earlier ones wrote,
    and the first sees them as `begun`, if that is given.
    """
    loop, layouts = plan.loop, plan.loop.layouts[len(arrays) :]
    operands = [x.placement.apply(array) for x, array in zip(loop.layouts, arrays, strict=False)]
    chunks = max(symbols[0] if symbols else 1 for symbols in launches)
    blocks = ceil_div(chunks * loop.sequences, plan.groups)
    # A kernel's blocks are fixed. If it serves several launches, few take the chunks in turns.
    is_reused = len(launches) > 1
    blocks = min(blocks, plan.resident_blocks(card.current()) if is_reused else MAX_BLOCKS)
    known = () if is_reused else tuple(launches[0])
    # Every launch takes as many operands, so that XLA compiles the kernel once.
    spare = len(layouts) * (is_reused or bool(begun))
    count = len(operands) + spare
    slots = (*range(len(operands)), *range(count, count + len(layouts)))
    code = thread.Launch(plan, slots, blocks, known)
    kernel = Kernel("grout_groups", thread.emit, code, blocks, plan.threads, plan.shared_bytes)
    fresh = [jax.ShapeDtypeStruct(x.placement.placed, x.dtype) for x in layouts]
    results: Arrays = [x.placement.apply(array) for x, array in zip(layouts, begun, strict=False)]
    for symbols in launches:
        outputs = range(len(operands), count) if results else fresh
        inputs = [*operands, *(results or operands[:1] * spare)]
        results = call_kernel(kernel, () if known else symbols, inputs, outputs, is_for_export)
    return [x.placement.undo(result) for x, result in zip(layouts, results, strict=True)]
