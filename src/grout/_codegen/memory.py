"""The kernel's memory instructions. Addresses are integers: 64 bits if global, 32 if shared."""

from collections.abc import Sequence

import numpy as np
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import arith, llvm, vector

from grout._codegen.control import as_predicate
from grout._codegen.integers import Condition, Index, Int, as_value, integer_type
from grout._codegen.ptx import operand_list, ptx
from grout._codegen.scalars import enclosing_module, ir_type

GLOBAL, SHARED = 1, 3  # NVPTX's address spaces.
_NO_VECTORIZER = "no_vectorizer"


def forbid_vectorizing() -> None:
    """Leaves the kernel's vectors as they are written. LLVM's search for more is slow.

    A launch cannot be given the attribute that stops it, but inherits it from what it inlines.
    """
    attributes = 'always_inline, passthrough = ["noimplicitfloat"]'
    text = f"llvm.func internal @{_NO_VECTORIZER}() attributes {{{attributes}}} {{ llvm.return }}"
    enclosing_module().regions[0].blocks[0].append(ir.Operation.parse(text))
    # A call that may be inlined must have a location.
    llvm.call(None, [], [], [], callee=_NO_VECTORIZER, loc=ir.Location.file("grout", 1, 1))


def _pointer(address: Index, space: int) -> ir.Value:
    return llvm.inttoptr(
        llvm.PointerType.get(space), as_value(address, 64 if space == GLOBAL else 32)
    )


def _stored_type(dtype: np.dtype) -> ir.Type:
    return integer_type(8) if dtype.kind == "b" else ir_type(dtype)


def load(space: int, address: Index, dtype: np.dtype, count: int = 1) -> list[ir.Value]:
    """Loads `count` scalars in one instruction, for which the address must be aligned."""
    kind, pointer, size = _stored_type(dtype), _pointer(address, space), count * dtype.itemsize
    if count == 1:
        values = [llvm.load(kind, pointer, alignment=size)]
    else:
        packed = llvm.load(ir.VectorType.get([count], kind), pointer, alignment=size)
        if _NO_VECTORIZER in ir.SymbolTable(enclosing_module()):
            packed = llvm.freeze(packed)  # LLVM would split the load, and not join it again.
        values = [vector.extract(packed, [], [i]) for i in range(count)]
    if dtype.kind == "b":
        return [arith.cmpi(arith.CmpIPredicate.ne, x, arith.constant(kind, 0)) for x in values]
    return values


def store(space: int, address: Index, dtype: np.dtype, values: Sequence[ir.Value]) -> None:
    kind, count = _stored_type(dtype), len(values)
    values = [arith.extui(kind, x) for x in values] if dtype.kind == "b" else values
    packed = (
        values[0] if count == 1 else vector.from_elements(ir.VectorType.get([count], kind), values)
    )
    llvm.store(packed, _pointer(address, space), alignment=count * dtype.itemsize)


def start_copy(shared: Index, source: Index, size: int, condition: Condition) -> None:
    """Starts to copy 4, 8 or 16 bytes into shared memory, without passing through a register."""
    cache = "cg" if size == 16 else "ca"  # Only 16-byte copies may bypass L1.
    text = f"@$2 cp.async.{cache}.shared.global [$0], [$1], {size};"
    ptx(text, as_value(shared, 32), as_value(source, 64), as_predicate(condition))


def prefetch(source: Index, condition: Condition) -> None:
    ptx("@$1 prefetch.global.L2 [$0];", as_value(source, 64), as_predicate(condition))


def recomputed(x: Index) -> Index:
    """Returns `x`, and stops LLVM from keeping what follows from it in registers over a loop."""
    if isinstance(x, int):
        return x
    return Int(ptx("mov.b64 $0, $1;", as_value(x, 64), results=[64])[0])


def await_copies(still_pending: int) -> None:
    """Closes a batch of this thread's copies, and waits for all but the latest batches."""
    ptx(f"cp.async.commit_group; cp.async.wait_group {still_pending};")


def load_narrow(source: Index, size: int, condition: Condition) -> ir.Value:
    """Loads 1 or 2 bytes, which `start_copy` cannot. The value is undefined unless `condition`."""
    args = as_value(source, 64), as_predicate(condition)
    [value] = ptx(f"@$2 ld.global.u{8 * size} $0, [$1];", *args, results=[16])
    return as_value(Int(value), 8 * size)


def copy_out(target: Index, shared: Index, size: int, condition: Condition) -> None:
    """Copies 1 to 16 bytes from shared memory."""
    if size <= 2:
        words = [as_value(Int(load(SHARED, shared, np.dtype(f"i{size}"))[0]), 16)]
        suffix = f"b{8 * size}"
    else:
        words = load(SHARED, shared, np.dtype(np.int32), size // 4)
        suffix = "b32" if size == 4 else f"v{size // 4}.b32"
    text = f"@$0 st.global.{suffix} [$1], {operand_list(2, len(words))};"
    ptx(text, as_predicate(condition), as_value(target, 64), *words)


def take_ticket(counter: Index) -> ir.Value:
    text = "atom.relaxed.gpu.global.add.u32 $0, [$1], 1;"
    return ptx(text, as_value(counter, 64), results=[32])[0]


def post(address: Index, message: ir.Value) -> None:
    """Writes 64 bits that other blocks see whole or not at all."""
    ptx("st.relaxed.gpu.global.b64 [$0], $1;", as_value(address, 64), message)


def poll(address: Index) -> ir.Value:
    text = "ld.relaxed.gpu.global.b64 $0, [$1];"
    return ptx(text, as_value(address, 64), results=[64])[0]
