"""Learns whether JAX can emit something, without touching the kernel."""

from collections.abc import Callable
from typing import Any

from jaxlib.mlir import ir

from grout._codegen.scalars import enclosing_module
from grout._jax.mosaic import is_refusal


def is_refused(emit: Callable[[], object], near: Any = None) -> bool:
    """Runs `emit` in a throwaway module, for the same GPU as the operation `near`, or as here."""
    near = enclosing_module(near)
    with ir.Location.unknown():
        module = ir.Module.create()
        for name in near.attributes:
            module.operation.attributes[name] = near.attributes[name]
        try:
            with ir.InsertionPoint(module.body):
                emit()
        except Exception as error:
            if not is_refusal(error):
                raise
            return True
        finally:  # The kernel's values must not keep users here until the module is collected.
            for operation in reversed(list(module.body.operations)):
                operation.erase()
    return False
