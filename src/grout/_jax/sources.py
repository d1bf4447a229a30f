"""Where an equation comes from, and which equation JAX is lowering.

An equation's traceback reaches only to the nearest `jit` or loop around it. JAX hands that very
object to all that it traces while it lowers the equation, so its identity can mark the equation.
"""

import contextlib
import dataclasses
import os
from collections.abc import Iterator
from typing import Any

from jax._src import core, source_info_util
from jax._src.interpreters import mlir

from grout._patching import Attribute, Patch, Replacement, calling

Source = Any
"""An equation's `source_info`: a `traceback`, and a stack of names."""
here = source_info_util.current

_GROUT = os.path.dirname(os.path.dirname(__file__)) + os.sep
_LINE = "_grout_line"


def frames(source: Source) -> list[Any]:
    """Returns every frame, the innermost first. JAX's own filter would drop libraries' frames."""
    codes, offsets = source.traceback.raw_frames() if source.traceback else ((), ())
    return list(map(source_info_util.raw_frame_to_frame, codes, offsets))


def user_frame(source: Source) -> Any | None:
    """Returns the innermost frame that is neither JAX's nor grout's."""
    outside_jax = source_info_util.user_frames(source.traceback)
    return next((x for x in outside_jax if not x.file_name.startswith(_GROUT)), None)


def on_behalf_of(eqn: Any) -> contextlib.AbstractContextManager[Any]:
    """What is traced within this context gets the equation's traceback."""
    return source_info_util.user_context(eqn.source_info.traceback)


def blame(error: Exception, eqn: Any) -> None:
    """Records the user's line on an error. The innermost equation that has one keeps the blame."""
    if not hasattr(error, _LINE) and (frame := user_frame(eqn.source_info)):
        setattr(error, _LINE, f"{frame.file_name}:{frame.start_line}")


@contextlib.contextmanager
def naming_the_line() -> Iterator[None]:
    """Adds to a refusal's message the line that `blame` has recorded."""
    try:
        yield
    except NotImplementedError as error:
        if line := getattr(error, _LINE, None):
            error.args = (f"{error}\nThe kernel does this at {line}.",)
        raise


def scopes(source: Source) -> list[str]:
    return [x.name for x in source.name_stack.stack if isinstance(x, source_info_util.Scope)]


def is_transposed(source: Source) -> bool:
    return source_info_util.Transform("transpose") in source.name_stack.stack


def is_staging() -> bool:
    """Whether operations now go into a jaxpr. Otherwise they run at once."""
    return core.unsafe_am_i_under_a_jit()


class _OwnSource(source_info_util.SourceInfo):
    __slots__ = ("owner",)


def give_own_traceback(eqn: Any) -> None:
    """Swaps the traceback, which a derivative's equations share, for an equal one."""
    source = eqn.source_info
    if getattr(source, "owner", None) != id(eqn):
        empty = source_info_util.Traceback()
        own = _OwnSource((source.traceback or empty) + empty, source.name_stack)
        own.owner = id(eqn)
        eqn.source_info = own


def lowered_bodies(eqn: Any) -> Iterator[Any]:
    """Yields the open jaxprs inside the equation that XLA will run."""
    if eqn.primitive.name == "custom_linear_solve":  # The others serve its derivatives.
        yield from core.jaxprs_in_params({"solve": eqn.params["jaxprs"].solve})
    elif eqn.primitive.name not in ("pallas_call", "mpmd_map", "core_map"):
        yield from core.jaxprs_in_params(eqn.params)


def around_program(replacement: Replacement) -> Patch:
    """Wraps the lowering of each program, which takes a name, a jaxpr and keywords."""
    return Attribute(mlir, "lower_jaxpr_to_module", calling(replacement))


def will_run_elsewhere(platform: str, options: dict[str, Any]) -> bool:
    """Whether these keywords lower a program for this process, on another platform than that."""
    return not options["lowering_parameters"].for_export and platform not in options["platforms"]


def options_for(platform: str, options: dict[str, Any]) -> dict[str, Any]:
    """Returns the keywords that lower the same program for `platform`, never to be compiled."""
    backend = options["backend"]
    if backend is not None and platform != "tpu":  # Pallas asks a TPU's back end for its version.
        backend = _StandIn(backend, platform)
    is_donated = [False] * len(options["donated_args"])  # JAX would warn of each donation again.
    return options | {"platforms": (platform,), "backend": backend, "donated_args": is_donated}


@dataclasses.dataclass(frozen=True)
class _StandIn:
    """JAX lowers a callback only if it has a back end of that platform, which it hardly uses."""

    backend: Any
    platform: str

    def __getattr__(self, name: str) -> Any:
        return getattr(self.backend, name)
