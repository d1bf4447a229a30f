"""One scalar operation.

Nodes are interned, so equal expressions are the same object. That removes common subexpressions,
and lets two traces of one combine share a compiled program.
"""

import threading
import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np

BOOL = np.dtype(bool)
COMPARISONS = frozenset({"eq", "ne", "lt", "le", "gt", "ge"})


class Node:
    """`op` is the name of a function in `jax.lax`, or one of these:

    variable  `detail` is its name.
    constant  `detail` holds its bytes.
    load      The scalar at the flat index `args[1]` of the table that `args[0]` stands for.
    while     A result of a nested loop: see `subloops`.
    custom    The value of `args[0]`, with the derivative that `detail` gives for `args[1:]`.
    """

    __slots__ = ("__weakref__", "args", "detail", "dtype", "op")
    op: str
    args: tuple["Node", ...]
    dtype: np.dtype
    detail: Any

    @property
    def value(self) -> Any:
        """A constant's value, or None."""
        return np.frombuffer(self.detail, self.dtype)[0] if self.op == "constant" else None

    def __repr__(self) -> str:
        label = {"variable": self.detail, "constant": self.value}.get(self.op, self.op)
        return f"<{label}: {self.dtype}>"

    def like(self, other: "Node | complex") -> "Node":
        return other if isinstance(other, Node) else constant(other, self.dtype)

    def __add__(self, other: "Node | complex") -> "Node":
        return apply("add", self, self.like(other))

    def __sub__(self, other: "Node | complex") -> "Node":
        return apply("sub", self, self.like(other))

    def __mul__(self, other: "Node | complex") -> "Node":
        return apply("mul", self, self.like(other))

    def __truediv__(self, other: "Node | complex") -> "Node":
        return apply("div", self, self.like(other))

    def __neg__(self) -> "Node":
        return apply("neg", self)

    def __and__(self, other: "Node | int") -> "Node":
        return apply("bitwise_and", self, self.like(other))

    def __or__(self, other: "Node | int") -> "Node":
        return apply("bitwise_or", self, self.like(other))

    def __lshift__(self, other: "Node | int") -> "Node":
        return apply("shift_left", self, self.like(other))

    def __rshift__(self, other: "Node | int") -> "Node":
        return apply("shift_right_logical", self, self.like(other))

    def __invert__(self) -> "Node":
        return apply("bitwise_not", self)

    def __lt__(self, other: "Node | complex") -> "Node":
        return apply("lt", self, self.like(other))

    def __gt__(self, other: "Node | complex") -> "Node":
        return apply("gt", self, self.like(other))

    def equals(self, other: "Node | complex") -> "Node":
        return apply("eq", self, self.like(other))


_interned: weakref.WeakValueDictionary[Hashable, Node] = weakref.WeakValueDictionary()
_lock = threading.Lock()


def _intern(op: str, args: tuple[Node, ...], dtype: np.dtype, detail: Hashable) -> Node:
    key = (op, tuple(map(id, args)), dtype, detail)  # The node keeps its arguments alive.
    with _lock:
        if (node := _interned.get(key)) is None:
            _interned[key] = node = Node()
            node.op, node.args, node.dtype, node.detail = op, args, dtype, detail
    return node


def variable(name: Hashable, dtype: Any) -> Node:
    return _intern("variable", (), np.dtype(dtype), name)


def constant(value: Any, dtype: Any) -> Node:
    with np.errstate(all="ignore"):
        return _intern("constant", (), np.dtype(dtype), np.asarray(value).astype(dtype).tobytes())


def convert(x: Node, dtype: Any) -> Node:
    return apply("convert_element_type", x, dtype=dtype)


def bitcast(x: Node, dtype: Any) -> Node:
    return x if x.dtype == dtype else apply("bitcast_convert_type", x, dtype=dtype)


def where(condition: Node, if_true: Node, if_false: Node) -> Node:
    return apply("select_n", condition, if_false, if_true)


def is_float(dtype: Any) -> bool:
    return jnp.issubdtype(dtype, jnp.floating)


def is_complex(dtype: Any) -> bool:
    return np.dtype(dtype).kind == "c"


def is_inexact(dtype: Any) -> bool:
    return is_float(dtype) or is_complex(dtype)


def is_log1p_of_fraction(node: Node) -> bool:
    """Whether it is log1p(exp(-abs(x))), as in `logaddexp` and `softplus`."""
    for op in ("log1p", "exp", "neg", "abs"):
        if node.op != op:
            return False
        node = node.args[0]
        while node.op == "convert_element_type" and all(
            is_float(x.dtype) for x in (node, *node.args)
        ):
            node = node.args[0]
    return True


def polynomial(x: Node, coefficients: Sequence[Node | float]) -> Node:
    """The constant term is first."""
    total = x.like(coefficients[-1])
    for coefficient in coefficients[-2::-1]:
        total = total * x + coefficient
    return total


def part_dtype(dtype: np.dtype) -> np.dtype:
    """Returns the dtype of a complex number's parts, or a real dtype as it is."""
    return np.finfo(dtype).dtype if is_complex(dtype) else dtype


def apply(op: str, *args: Node, dtype: Any = None, detail: Hashable = None) -> Node:
    dtype = _result_dtype(op, args) if dtype is None else np.dtype(dtype)
    return _simplified(op, args, dtype) or _intern(op, args, dtype, detail)


def _result_dtype(op: str, args: tuple[Node, ...]) -> np.dtype:
    if op in COMPARISONS or op == "is_finite":
        return BOOL
    if op in ("real", "imag", "abs"):
        return part_dtype(args[0].dtype)
    if op == "complex":
        return np.result_type(args[0].dtype, np.complex64)
    return args[-1 if op == "select_n" else 0].dtype


# Folding these turns masks and indices built from `iota` into constants.
_EXACT: dict[str, Callable[..., Any]] = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "neg": np.negative,
    "max": np.maximum,
    "min": np.minimum,
    "bitwise_and": np.bitwise_and,
    "bitwise_or": np.bitwise_or,
    "bitwise_not": np.invert,
    "eq": np.equal,
    "ne": np.not_equal,
    "lt": np.less,
    "le": np.less_equal,
    "gt": np.greater,
    "ge": np.greater_equal,
}


def _simplified(op: str, args: tuple[Node, ...], dtype: np.dtype) -> Node | None:
    """Returns a simpler node, if one is known to be equal down to the sign of a zero."""
    first = args[0]
    if op == "select_n":
        if first.op == "constant":
            return args[1 + min(max(int(first.value), 0), len(args) - 2)]
        return args[1] if len(set(args[1:])) == 1 else None
    if op == "convert_element_type":
        if first.dtype == dtype:
            return first
        exact = first.dtype.kind in "biu" or (is_float(first.dtype) and is_inexact(dtype))
        return constant(first.value, dtype) if first.op == "constant" and exact else None
    if op in ("real", "imag") and first.op == "complex":
        return first.args[op == "imag"]
    if first.op != "constant" and args[-1].op != "constant":
        return None
    if op in _EXACT and all(a.op == "constant" and a.dtype.kind in "biu" for a in args):
        with np.errstate(all="ignore"):
            return constant(_EXACT[op](*(a.value for a in args)), dtype)
    if op == "mul" and not is_complex(dtype):
        return next((a for a, b in (args, args[::-1]) if b.value == 1), None)
    if op in ("bitwise_and", "bitwise_or") and dtype == BOOL:
        for a, b in (args, args[::-1]):
            if b.op == "constant":
                return a if bool(b.value) == (op == "bitwise_and") else b
    return None
