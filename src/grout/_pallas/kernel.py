"""A kernel on its way through a list of passes."""

import dataclasses
import logging
from collections.abc import Iterable
from typing import Any

from grout._pallas.target import KernelTarget
from grout._patching import usage

log = logging.getLogger("grout.passes")


@dataclasses.dataclass(frozen=True)
class Kernel:
    """A pass takes this, and returns the next jaxpr: the same object, if it changes nothing."""

    jaxpr: Any
    target: KernelTarget
    is_rewritten: bool = False
    """Whether an earlier pass has changed the jaxpr, or JAX has refused it as it was."""


def run_passes(passes: Iterable[Any], kernel: Kernel) -> Any:
    """Returns the jaxpr after every pass. The logger `grout.passes` shows each step."""
    for step in passes:
        if (jaxpr := step(kernel)) is not kernel.jaxpr:
            log.debug("After %s:\n%s", step.func.__name__, jaxpr)
            usage.note(step.fix)
            kernel = Kernel(jaxpr, kernel.target, is_rewritten=True)
    return kernel.jaxpr
