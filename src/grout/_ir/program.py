"""A body as one flat list of array operations."""

import dataclasses
from collections.abc import Hashable, Mapping, Sequence
from typing import Any


@dataclasses.dataclass(eq=False)
class Value:
    shape: tuple[Any, ...]
    dtype: Any

    @property
    def ndim(self) -> int:
        return len(self.shape)


@dataclasses.dataclass
class Op:
    name: str
    inputs: Sequence[Value]
    outputs: Sequence[Value]
    params: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    is_deferred: bool = False
    """Whether its sums over batch axes are left until after the loop: see `batch_sums`."""
    masks: Mapping[int, Sequence[Hashable]] = dataclasses.field(default_factory=dict)
    """Each of these inputs counts only in the first sequence along these batch axes."""

    @property
    def values(self) -> tuple[Value, ...]:
        return (*self.inputs, *self.outputs)

    @property
    def dtype(self) -> Any:
        return self.outputs[0].dtype


@dataclasses.dataclass
class Program:
    inputs: list[Value]
    outputs: list[Value] = dataclasses.field(default_factory=list)
    ops: list[Op] = dataclasses.field(default_factory=list)
    constants: dict[Value, Any] = dataclasses.field(default_factory=dict)
    """Literals, and the arrays and tracers that the body closes over."""

    def pruned(self, inputs: list[Value], outputs: list[Value]) -> "Program":
        """Returns the operations and the constants that these outputs need."""
        live, kept = set(outputs), []
        for op in reversed(self.ops):
            if live.intersection(op.outputs):
                live.update(op.inputs)
                kept.append(op)
        constants = {value: held for value, held in self.constants.items() if value in live}
        return Program(inputs, outputs, kept[::-1], constants)
