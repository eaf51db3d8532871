"""Questions about a jaxpr or an equation that need no context."""

from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn

from jax_clusterjit import _compat
from jax_clusterjit._ir.bodies import bodies


def contains(jaxpr: ClosedJaxpr, names: frozenset[str]) -> bool:
    """Whether ``jaxpr`` runs, at any depth, a primitive with one of these names."""
    return not _primitive_names(jaxpr.jaxpr).isdisjoint(names)


def runs(eqn: JaxprEqn, names: frozenset[str]) -> bool:
    """Whether ``eqn`` is, or `contains` in a body, a primitive with one of these names."""
    return eqn.primitive.name in names or any(contains(body.jaxpr, names) for body in bodies(eqn))


@_compat.weakref_lru_cache
def _primitive_names(jaxpr: Jaxpr) -> frozenset[str]:
    names = {eqn.primitive.name for eqn in jaxpr.eqns}
    return frozenset(
        names.union(*(_primitive_names(b.jaxpr.jaxpr) for eqn in jaxpr.eqns for b in bodies(eqn)))
    )


def source_line(eqn: JaxprEqn) -> str:
    """The line of the user's code that made ``eqn``, as ``"file:line"``."""
    frame = _compat.user_frame(eqn)
    return f"{frame.file_name}:{frame.start_line}" if frame else "unknown:0"
