"""Dead-code elimination."""

from collections.abc import Sequence

from jax.extend.core import ClosedJaxpr, Var

from jax_clusterjit import _compat
from jax_clusterjit._compat import Atom
from jax_clusterjit._ir.context import variables


def eliminate_dead_code(closed: ClosedJaxpr) -> ClosedJaxpr:
    """Drops the equations and constants of this one jaxpr that no output or effect needs."""
    live = needed_for(closed, closed.jaxpr.outvars)
    eqns = [eqn for eqn in closed.eqns if eqn.effects or not live.isdisjoint(eqn.outvars)]
    if len(eqns) == len(closed.eqns):
        return closed
    consts = {var: value for var, value in _compat.consts_of(closed).items() if var in live}
    return _compat.edit(closed, consts=consts, eqns=eqns)


def needed_for(closed: ClosedJaxpr, outputs: Sequence[Atom]) -> set[Var]:
    """The variables that these outputs, or any effect, depend on."""
    needed = set(variables(outputs))
    for eqn in reversed(closed.eqns):
        if eqn.effects or not needed.isdisjoint(eqn.outvars):
            needed.update(variables(eqn.invars))
    return needed
