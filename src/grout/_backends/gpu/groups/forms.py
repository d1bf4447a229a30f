"""The ways in which a group can divide an operation between its lanes, and what each costs.

A value is cut along one dimension, or else every lane has all of it. An operation can be divided
along any index that it treats alike, and its rule for unrolling then takes that for a batch axis.

    a @ b, by the rows of a      lane i holds rows i, i + lanes, ... of a, and reads all of b

Costs are one thread's instructions.
"""

import math
from collections.abc import Hashable, Iterator, Sequence
from typing import NamedTuple

from grout._backends.gpu.groups import products
from grout._backends.gpu.groups.buffers import squeezed
from grout._ir.batch_axes import BatchAxes
from grout._ir.program import Op, Value
from grout._ir.unrolling import tables
from grout._ir.unrolling.rules import UNROLLINGS, DimLabels
from grout._machine.device import VECTOR_BYTES
from grout._rewrite.traits import is_pointwise


class Form(NamedTuple):
    dim: int
    lanes: int
    """How many lanes hold different parts. Any further ones repeat their work."""

    def part(self, shape: Sequence[int]) -> tuple[int, ...]:
        """Returns the shape of what one lane holds."""
        return tuple(n // self.lanes if d == self.dim else n for d, n in enumerate(shape))


WHOLE, IN_MEMORY = Form(-1, 1), Form(-2, 1)


class Option(NamedTuple):
    inputs: tuple[Form, ...]
    outputs: tuple[Form, ...]
    cost: float


FACTORIZATIONS = {"lu": -1, "cholesky": -2}
"""Along which dimension of the matrix the lanes share the work."""
# A barrier, and the wait for the first load after it.
BARRIER = 12
# A register that is moved costs nothing, but takes room.
_MOVE = 0.1
_SINGLE = (
    *("add", "add_any", "sub", "mul", "neg", "abs", "max", "min", "select_n", "square"),
    *("eq", "ne", "lt", "le", "gt", "ge", "and", "or", "not", "xor", "is_finite", "integer_pow"),
    *("convert_element_type", "shift_left", "shift_right_logical", "batch_iota"),
)
_FREE = ("stop_gradient", "copy", "bitcast_convert_type")
_FUNCTION, _HASH = 10, 100


def along(shape: Sequence[int], dim: int, size: int) -> Form:
    """Returns the form with the most lanes that a group of this size has for the dimension."""
    lanes = _most_lanes(shape[dim], size)
    return Form(dim % len(shape), lanes) if lanes > 1 else WHOLE


def _most_lanes(extent: int, size: int) -> int:
    return max((n for n in range(1, min(extent, size) + 1) if extent % n == 0), default=1)


def forms_of(value: Value, batch: BatchAxes, size: int) -> list[Form]:
    shape = batch.element(value)
    cuts = (along(shape, d, size) for d, axis in enumerate(batch.axes[value]) if axis is None)
    return list(dict.fromkeys([*cuts, WHOLE]))


def access_cost(value: Value, batch: BatchAxes, form: Form) -> float:
    """Returns the cost of moving a lane's part to or from shared memory."""
    if form == IN_MEMORY:
        return 0
    shape = batch.element(value)
    run = math.prod(shape[form.dim + 1 :]) if form != WHOLE else VECTOR_BYTES
    width = math.gcd(run, VECTOR_BYTES // value.dtype.itemsize)
    # A multiprocessor does four times as much arithmetic as it does loads.
    return math.prod(form.part(shape)) * (2 / width if form == WHOLE else 1 + 1 / width)


def options_of(op: Op, batch: BatchAxes, size: int, *, has_known_indices: bool) -> list[Option]:
    count, options = len(op.inputs), []
    for forms in (*_divisions(op, batch, size), [WHOLE] * len(op.values)):
        if has_known_indices and set(forms[1 : 2 if "scatter" in op.name else count]) != {WHOLE}:
            continue
        parts = [form.part(batch.element(x)) for x, form in zip(op.values, forms, strict=True)]
        cost = _MOVE if has_known_indices else _cost(op, parts[:count], parts[count:])
        options.append(Option(tuple(forms[:count]), tuple(forms[count:]), cost))
    shapes = [batch.element(x) for x in op.values]
    if product := products.product_of(op, shapes, size):
        options.append(Option((IN_MEMORY,) * 2, (IN_MEMORY,), product.cost))
    if _is_squeeze(op, batch):
        options.append(Option((IN_MEMORY,), (IN_MEMORY,), _MOVE))
    if op.name in FACTORIZATIONS and math.prod(shapes[0]) == (n := shapes[0][-1]) ** 2:
        form = along(shapes[0], FACTORIZATIONS[op.name], size)
        if form != WHOLE and shapes[0][-2] == n:
            each = 7 + 5 * n / form.lanes if op.name == "lu" else 1 + n / form.lanes
            cost = n * (n * each / 2 + BARRIER + _FUNCTION)
            options.append(Option((form,), (form, *[WHOLE] * (len(op.outputs) - 1)), cost))
    return options


def _is_squeeze(op: Op, batch: BatchAxes) -> bool:
    """Whether it only adds axes of size 1 to a matrix, or takes some away."""
    if op.name not in ("squeeze", "reshape", "broadcast_in_dim") or op.masks:
        return False
    before, after = (squeezed(batch.element(x)) for x in op.values)
    order = list(op.params.get("broadcast_dimensions") or op.params.get("dimensions") or ())
    return order == sorted(order) and before == after and len(before) == 2


def _divisions(op: Op, batch: BatchAxes, size: int) -> Iterator[list[Form]]:
    """Yields the forms of the inputs and the outputs, for each index that can be divided."""
    dims: DimLabels = UNROLLINGS[op.name].labels(op)
    places: dict[Hashable, dict[int, int]] = {}
    for k, (value, labels) in enumerate(zip(op.values, dims.rows, strict=True)):
        for d, label in enumerate(labels):
            if label is not None and value.shape[d] != 1:
                places.setdefault(label, {})[k] = d
    for label, found in places.items():
        is_in_outputs = found.keys() >= set(range(len(op.inputs), len(op.values)))
        if not is_in_outputs or any(batch.axes[op.values[k]][d] for k, d in found.items()):
            continue
        extents = (op.values[k].shape[d] for k, d in found.items())
        lanes = _most_lanes(math.gcd(*extents, *dims.cuts.get(label, ())), size)
        if lanes > 1:
            yield [Form(found[k], lanes) if k in found else WHOLE for k in range(len(op.values))]


def _cost(op: Op, inputs: Sequence[Sequence[int]], outputs: Sequence[Sequence[int]]) -> float:
    name, count = op.name, sum(map(math.prod, outputs))
    if name == "dot_general":
        return count * math.prod(inputs[0][d] for d in op.params["dimension_numbers"][0][0])
    if name in ("lu", "qr", "cholesky", "triangular_solve"):
        n = inputs[0][-1]
        return n * (count * {"lu": 1.4, "qr": 2, "cholesky": 0.2}.get(name, 0.5) + _FUNCTION)
    if name in ("sort", "top_k", "lu_pivots_to_permutation"):
        return 2 * count * max(inputs[0], default=1)
    if name in tables.INDEXING:
        window = count if name in ("gather", "dynamic_slice") else math.prod(inputs[-1])
        return max(window, 1) * min(max(inputs[0], default=1), tables.MAX_UNROLLED_SCALARS)
    if name.startswith(("reduce_", "arg", "cum")):
        return math.prod(inputs[0])
    if name in _SINGLE or name == "threefry2x32":
        return count * (1 if name in _SINGLE else _HASH)
    return count * (_FUNCTION if is_pointwise(name) and name not in _FREE else _MOVE)
