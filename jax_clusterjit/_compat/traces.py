"""The transformations that are under way in this thread."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from jax.extend.core import JaxprEqn

from jax_clusterjit._compat.private import core, pe, source_info_util

is_eager = core.trace_state_clean


def transformations() -> tuple[type, ...]:
    """The kinds of the traces that an operation passes through, until it is run or recorded."""
    trace, kinds = core.trace_ctx.trace, ()
    while trace is not None and trace is not core.eval_trace:
        kinds += (type(trace),)
        trace = None if isinstance(trace, pe.DynamicJaxprTrace) else getattr(trace, "parent_trace", None)
    return kinds


def is_recording() -> bool:
    """Whether operations go into a jaxpr for later, and are not just transformed on their way to run."""
    return any(issubclass(kind, pe.DynamicJaxprTrace | pe.JaxprTrace) for kind in transformations())


def is_foreign_trace() -> bool:
    """Whether a transformation from outside JAX's core, such as ``jet``, is under way."""
    modules = [kind.__module__ for kind in transformations() if not issubclass(kind, core.EvalTrace)]
    return not all(module.startswith("jax._src.") for module in modules)


def eagerly(function: Callable[..., Any], *args: Any) -> Any:
    """``function(*args)``, outside whatever transformation is under way."""
    with core.eval_context():
        return function(*args)


def limit_equations(limit: int) -> None:
    """Makes the jaxpr that is being traced raise ``OverflowError`` when it has this many equations."""

    class Bounded(list[Any]):
        def append(self, equation: Any) -> None:
            if len(self) >= limit:
                raise OverflowError
            super().append(equation)

    frame = core.trace_state_strong_ref.value.frame
    frame.tracing_eqns = Bounded(frame.tracing_eqns)


class Observer(core.EvalTrace):
    """Within `watching`, JAX runs eagerly and tells ``observe`` of each primitive, operands and results."""

    def __init__(self, observe: Callable[[JaxprEqn, Sequence[Any], Sequence[Any]], None]) -> None:
        super().__init__()
        self._observe = observe

    def watching(self) -> Any:
        return core.set_current_trace(self)

    def process_primitive(self, primitive: Any, args: Any, params: Any, /) -> Any:
        with core.set_current_trace(core.eval_trace):
            avals = list(map(core.typeof, args))
            result = primitive.bind_with_trace(core.eval_trace, args, avals, dict(params))
            results = result if primitive.multiple_results else [result]
            invars, outvars = ([core.Var(core.typeof(x)) for x in xs] for xs in (args, results))
            eqn = core.new_jaxpr_eqn(
                invars, outvars, primitive, params, core.no_effects, source_info_util.current()
            )
            self._observe(eqn, args, results)
        return result
