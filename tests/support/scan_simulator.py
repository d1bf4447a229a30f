"""Runs the scan kernel's MLIR on the CPU, a block at a time, with its threads in step.

It fails on what a GPU would let pass or hide: an access out of bounds or misaligned, two threads
meeting in shared memory without a barrier, a divergent barrier, a wait for a tile that never posts.
"""

import re

import ml_dtypes
import numpy as np
import scipy.special
from jax.interpreters import mlir
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import func

from grout._backends.gpu.kernel import emit_kernel

FLOATS = {"f16": np.float16, "bf16": ml_dtypes.bfloat16, "f32": np.float32, "f64": np.float64}
ARRAY_SHIFT = 40  # An address is its array's number, then an offset.
NOBODY, SEVERAL = -1, -2


def dtype_of(kind):
    name = re.sub(r"vector<\d+x(\w+)>", r"\1", str(kind))
    if name in FLOATS or name == "i1":
        return np.dtype(FLOATS.get(name, bool))
    return np.dtype(f"int{name[1:]}" if re.fullmatch(r"i\d+", name) else np.int64)


def unsigned(x):
    return x if x.dtype == bool else x.view(f"u{x.dtype.itemsize}")


def on_unsigned(function):
    return lambda *args: function(*map(unsigned, args))


def truncated_division(a, b):
    return (a - np.fmod(a, b)) // b


POINTWISE = {
    **dict.fromkeys(["addi", "addf"], np.add),
    **dict.fromkeys(["subi", "subf"], np.subtract),
    **dict.fromkeys(["muli", "mulf"], np.multiply),
    **dict.fromkeys(["maxsi", "maximum"], np.maximum),
    **dict.fromkeys(["minsi", "minimum"], np.minimum),
    **dict.fromkeys(
        ["extsi", "trunci", "extf", "truncf", "sitofp", "fptosi", "fptoui"], np.asarray
    ),
    **dict.fromkeys(["index_cast", "inttoptr", "ptrtoint"], np.asarray),
    **dict.fromkeys(["extui", "uitofp"], unsigned),
    "divf": np.divide,
    "negf": np.negative,
    "divsi": truncated_division,
    "remsi": np.fmod,
    "divui": on_unsigned(np.floor_divide),
    "remui": on_unsigned(np.remainder),
    "maxui": on_unsigned(np.maximum),
    "minui": on_unsigned(np.minimum),
    "andi": np.bitwise_and,
    "ori": np.bitwise_or,
    "xori": np.bitwise_xor,
    "shli": np.left_shift,
    "shrsi": np.right_shift,
    "shrui": on_unsigned(np.right_shift),
    "ctlz": on_unsigned(lambda x: 8 * x.dtype.itemsize - np.frexp(x.astype(float))[1]),
    "ctpop": on_unsigned(np.bitwise_count),
    "select": np.where,
    "from_elements": lambda *args: np.stack(args, -1),
}
ORDERS = [np.less, np.less_equal, np.greater, np.greater_equal]
INTEGER_TESTS = [np.equal, np.not_equal, *ORDERS, *map(on_unsigned, ORDERS)]
FLOAT_TESTS = {
    1: np.equal,
    2: np.greater,
    3: np.greater_equal,
    4: np.less,
    5: np.less_equal,
    13: np.not_equal,
}


def libdevice(symbol, dtype):
    name = symbol.removeprefix("__nv_")[: -1 if dtype == np.float32 else None]
    return (
        {"rsqrt": lambda x: 1 / np.sqrt(x), "lgamma": scipy.special.gammaln}.get(name)
        or getattr(np, name, None)
        or getattr(scipy.special, name)
    )


class Instruction:
    def __init__(self, op):
        self.name = op.name.rsplit(".", 1)[1]
        self.operands, self.results = [hash(v) for v in op.operands], [hash(v) for v in op.results]
        self.dtype = dtype_of(op.results[0].type) if self.results else None
        self.attributes = {name: op.attributes[name] for name in op.attributes}
        self.blocks = [Block(block) for region in op.regions for block in region.blocks]
        self.function = POINTWISE.get(self.name)
        if self.name in ("cmpi", "cmpf"):
            self.function = (INTEGER_TESTS if self.name == "cmpi" else FLOAT_TESTS)[
                self["predicate"]
            ]
        elif self.name == "call" and self.results:
            self.function = libdevice(self["callee"], self.dtype)

    def __getitem__(self, name):
        return self.attributes[name].value


class Block:
    def __init__(self, block):
        self.arguments = [hash(v) for v in block.arguments]
        self.instructions = [Instruction(op.operation) for op in block.operations]


class ThreadBlock:
    def __init__(self, kernel, arrays, index):
        self.arrays, self.index, self.values = arrays, index, {}
        self.threads, size = np.arange(kernel.threads), kernel.shared_bytes
        self.shared = np.full(size, 0xFF, np.uint8)  # As floats, NaN.
        self.writer, self.reader = np.full((2, size), NOBODY)
        self.batches, self.is_in_flight = [[]], np.zeros(size, bool)

    def run(self, block, arguments, mask):
        """Returns the operands of the block's terminator."""
        self.values.update(zip(block.arguments, arguments, strict=True))
        for op in block.instructions[:-1]:
            args = [self.values[v] for v in op.operands]
            if op.function:
                results = [op.function(*args).astype(op.dtype, copy=False)]
            else:
                results = getattr(self, f"do_{op.name}")(op, mask, *args)
            self.values.update(zip(op.results, results, strict=True))
        return [self.values[v] for v in block.instructions[-1].operands]

    def do_constant(self, op, mask):
        return [np.full(mask.shape, op["value"]).astype(op.dtype)]

    def do_thread_id(self, op, mask):
        return [self.threads]

    def do_block_id(self, op, mask):
        return [np.full(mask.shape, self.index)]

    def do_bitcast(self, op, mask, x):
        return [np.ascontiguousarray(x).view(op.dtype)]

    def do_call(self, op, mask):
        assert op["callee"] == "no_vectorizer"
        return []

    def do_freeze(self, op, mask, x):
        return [x]

    def do_extract(self, op, mask, x):
        return [x[:, op.attributes["static_position"][0]]]

    def do_extractvalue(self, op, mask, x):
        return [x[:, op.attributes["position"][0]]]

    def do_if(self, op, mask, condition):
        masks = zip(op.blocks, [mask & condition, mask & ~condition], strict=False)
        taken = [self.run(block, [], part) for block, part in masks if part.any()]
        return blend(condition, taken[0], taken[-1]) if op.results else []

    def do_for(self, op, mask, index, stop, step, *state):
        while (mask := mask & (index < stop)).any():
            state, index = (
                blend(mask, self.run(op.blocks[0], [index, *state], mask), state),
                index + step,
            )
        return state

    def do_while(self, op, mask, *state):
        results = None
        for _ in range(10_000):
            goes_on, *passed = self.run(op.blocks[0], state, mask)
            results = blend(mask, passed, results or passed)
            if not (mask := mask & goes_on).any():
                return results
            state = self.run(op.blocks[1], passed, mask)
        raise AssertionError("a thread waits for something that no earlier tile posts")

    def do_barrier(self, op, mask):
        assert mask.all(), "only some threads reach a barrier"
        self.writer[:] = self.reader[:] = NOBODY
        return []

    def do_sync(self, op, mask, _members, word, lane, _last):
        """A shuffle."""
        assert mask.all(), "only some threads reach a shuffle"
        lane = lane ^ self.threads if "bfly" in str(op.attributes["kind"]) else lane
        return [word[self.threads // 32 * 32 + lane % 32]]

    def do_load(self, op, mask, address):
        return [
            self.read(address, op["alignment"], mask)
            .view(op.dtype)
            .reshape(mask.size, *[-1] * (op["alignment"] > op.dtype.itemsize))
        ]

    def do_store(self, op, mask, value, address):
        self.write(address, np.ascontiguousarray(value).reshape(mask.size, -1).view(np.uint8), mask)
        return []

    def do_inline_asm(self, op, mask, *args):
        text = op["asm_string"]
        if guard := re.match(r"@\$(\d)", text):
            args = list(args)
            mask = mask & args.pop(int(guard[1]) - op["constraints"].count("="))
        if "wait_group" in text:
            self.batches.append([])
            while len(self.batches) > int(re.search(r"wait_group (\d+)", text)[1]) + 1:
                for target, data, part in self.batches.pop(0):
                    self.is_in_flight[places(target, data.shape[1], part)] = False
                    self.write(target, data, part)
        elif "cp.async" in text:
            data = self.read(args[1], int(re.search(r"(\d+);", text)[1]), mask)
            self.write(args[0], data, mask)
            self.is_in_flight[places(args[0], data.shape[1], mask)] = True
            self.batches[-1].append((args[0], data, mask))
        elif text.startswith(("div", "sqrt")):
            function = np.divide if text.startswith("div") else np.sqrt
            return [function(*(x.view(np.float32) for x in args)).view(np.int32)]
        elif text.startswith("cvt.rna.tf32"):
            return [(args[0] + 0x1000) & -0x2000]
        elif text.startswith("mma.sync.aligned.m16n8k8.row.col.f32.tf32"):
            assert mask.all(), "only some threads reach a product"
            return [np.stack(tensor_core_product(np.stack(args).view(np.float32)), -1)]
        elif text.startswith("mov"):
            return [args[0]]
        elif "prefetch" in text:
            self.read(args[0], 1, mask)
        elif text.startswith("atom"):
            old = self.read(args[0], 4, mask).view(np.int32)
            self.write(args[0], (old + 1).view(np.uint8), mask)
            return [old[:, 0]]
        else:
            size = int(re.search(r"\.[bu](\d+) ", text)[1]) // 8
            if "ld." in text:
                return [self.read(args[0], size, mask).view(f"u{size}")[:, 0].astype(op.dtype)]
            self.write(args[0], np.stack(args[1:], -1).astype(f"i{size}").view(np.uint8), mask)
        return [None] * len(op.results)

    def memory(self, address, size, mask):
        (number,) = set((address[mask].astype(np.int64) >> ARRAY_SHIFT).tolist())
        memory, at = self.arrays[number - 1] if number else self.shared, places(address, size, mask)
        assert number >= 0 and at.max() < memory.size, "an access is out of bounds"
        assert not (at[:, 0] % size).any(), "an access is misaligned"
        if memory is self.shared:
            assert not self.is_in_flight[at].any(), "a copy to this place has not been waited for"
            assert self.is_own(self.writer, at, mask), "a write is not fenced by a barrier"
        return memory, at

    def is_own(self, users, at, mask):
        return ((users[at] == NOBODY) | (users[at] == self.threads[mask, None])).all()

    def read(self, address, size, mask):
        data = np.zeros((mask.size, size), np.uint8)
        if mask.any():
            memory, at = self.memory(address, size, mask)
            data[mask] = memory[at]
            if memory is self.shared:
                own = np.broadcast_to(self.threads[mask, None], at.shape)
                before, self.reader[at] = self.reader[at], own
                self.reader[
                    at[(self.reader[at] != own) | ((before != NOBODY) & (before != own))]
                ] = SEVERAL
        return data

    def write(self, address, data, mask):
        if mask.any():
            memory, at = self.memory(address, data.shape[1], mask)
            is_alone = len(set(at[:, 0].tolist())) == len(at)
            assert is_alone or memory is self.shared, "two threads write one place"
            if memory is self.shared:
                assert self.is_own(self.reader, at, mask), "a read is not fenced by a barrier"
                self.writer[at] = self.threads[mask, None]
            memory[at] = data[mask]
            assert is_alone or (memory[at] == data[mask]).all(), (
                "two threads write different values"
            )


def tensor_core_product(registers):
    """A register of lane 4 r + c is in row r and column c of a block, as the PTX ISA draws it."""
    blocks = registers.reshape(len(registers), -1, 8, 4).astype(float)
    a, b = np.block([[blocks[0], blocks[2]], [blocks[1], blocks[3]]]), np.block(list(blocks[4:6]))
    product = (a @ b.mT).reshape(-1, 2, 8, 4, 2).transpose(1, 4, 0, 2, 3).reshape(4, -1)
    return list((product + registers[6:]).astype(np.float32).view(np.int32))


def places(address, size, mask):
    return (address[mask].astype(np.int64) % (1 << ARRAY_SHIFT))[:, None] + np.arange(size)


def blend(mask, new, old):
    return [np.where(mask, a, b) for a, b in zip(new, old, strict=True)]


def simulate(kernel, signature, operands, results, aliases):
    """Returns the arrays that the kernel would."""
    outputs = [np.full(x.size * x.dtype.itemsize, 0xFF, np.uint8) for x in results]
    arrays = [np.array(x).reshape(-1).view(np.uint8) for x in operands]
    for source, target in aliases.items():
        outputs[target] = arrays[source]
    arrays += outputs
    with mlir.make_ir_context(), ir.Location.unknown(), np.errstate(all="ignore"):
        module, pointer = ir.Module.create(), ir.Type.parse("!llvm.ptr")
        with ir.InsertionPoint(module.body):
            body = func.FuncOp("kernel", ([pointer] * (len(arrays) + 1), [])).add_entry_block()
        with ir.InsertionPoint(body):
            emit_kernel(kernel, signature, list(body.arguments)[1:], body.arguments[0])
            func.return_([])
        program, everyone = Block(body), np.ones(kernel.threads, bool)
        addresses = [np.full(everyone.shape, k << ARRAY_SHIFT) for k in range(len(arrays) + 1)]
        for index in range(kernel.blocks):
            ThreadBlock(kernel, arrays, index).run(program, addresses, everyone)
    return [
        x.view(like.dtype).reshape(like.shape) for x, like in zip(outputs, results, strict=True)
    ]
