"""The card that kernels are planned for, and what float64 costs on it."""

from collections.abc import Iterable

import numpy as np

from grout._ir import graph, subloops
from grout._ir.node import Node
from grout._ir.program import Program
from grout._jax import devices
from grout._machine.device import H100, WARP_THREADS, Gpu, gpu_of

# A card with slow float64 has two units for it in each multiprocessor, which all warps share.
_SLOW_FLOAT64_UNITS = 2
SLOW_FLOAT64_CYCLES = WARP_THREADS // _SLOW_FLOAT64_UNITS
"""How long one warp's instruction holds them."""
# An H100 moves about this much for each multiprocessor, in a cycle.
_BYTES_PER_CYCLE = 12.5
_BYTES_PER_NANOSECOND = 3000
# A thread does about this many operations in the time that XLA takes to launch a kernel.
_OPERATIONS_PER_LAUNCH = 1000
_LAUNCHED_ALONE = ("dot_general", "lu", "cholesky", "triangular_solve", "qr", "sort", "while_end")

_FLOAT64 = np.dtype(np.float64), np.dtype(np.complex128)
# These only move or mask bits.
_FREE = (
    *("select_n", "neg", "abs", "bitcast_convert_type", "load", "store", "while", "custom"),
    *("stop_gradient", "real", "imag", "complex", "conj"),
)
_SINGLE = (
    *("add", "sub", "mul", "fma", "max", "min", "floor", "ceil", "round", "sign", "is_finite"),
    *("eq", "ne", "lt", "le", "gt", "ge", "convert_element_type"),
)
_INSTRUCTIONS = dict.fromkeys(_FREE, 0) | dict.fromkeys(_SINGLE, 1) | {"div": 8, "sqrt": 8}
_LIBRARY_FUNCTION = 25


def current() -> Gpu:
    """Returns the record of this process's GPU, or an H100's if it has none that runs kernels.

    A record bears on speed alone. A kernel that was planned for one card runs on all the others.
    """
    device = devices.local_gpu()
    if device is None or devices.why_no_kernels(device):
        return H100
    return gpu_of(devices.capability(device), device.core_count)


def slow_instructions(nodes: Iterable[Node], gpu: Gpu) -> int:
    """Counts the nodes' float64 instructions, or gives 0 on a card where those are fast."""
    if gpu.has_fast_float64:
        return 0
    is_wide = lambda node: any(x.dtype in _FLOAT64 for x in (node, *node.args))
    count = lambda node: (
        _INSTRUCTIONS.get(node.op, _LIBRARY_FUNCTION) * (1 + (node.dtype.kind == "c"))
    )
    return sum(count(node) for node in nodes if node.args and is_wide(node))


def float64_in_bytes(roots: Iterable[Node], gpu: Gpu) -> float:
    """Returns the bytes that the card could move in the time of one thread's slow float64."""
    cycles = slow_instructions(graph.ordered(roots), gpu) / _SLOW_FLOAT64_UNITS
    return cycles * _BYTES_PER_CYCLE * gpu.bandwidth * H100.multiprocessors / gpu.multiprocessors


def lone_operations(roots: Iterable[Node], gpu: Gpu) -> int:
    """Counts the operations as a lone warp's time goes, in which slow float64 counts many times."""
    nodes = graph.ordered(roots)
    return subloops.size(nodes) + SLOW_FLOAT64_CYCLES * slow_instructions(nodes, gpu)


def xla_launches(program: Program) -> int:
    """Returns about how many kernels XLA makes of the program, besides an elementwise one."""
    return sum(op.name in _LAUNCHED_ALONE or "reduce" in op.name for op in program.ops)


def xla_step_operations(program: Program) -> int:
    """Returns how many operations a thread does in the time that XLA's loop takes for a step."""
    return (3 + xla_launches(program)) * _OPERATIONS_PER_LAUNCH


def nanoseconds_to_move(size: float, gpu: Gpu) -> float:
    return size / (_BYTES_PER_NANOSECOND * gpu.bandwidth)
