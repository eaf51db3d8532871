"""Common-subexpression elimination."""

from collections.abc import Hashable

import numpy as np
from jax.extend.core import ClosedJaxpr, DropVar, JaxprEqn, Literal, Var

from jax_clusterjit._compat import Atom
from jax_clusterjit._ir import Context, Replacement, contains, rewrite
from jax_clusterjit._ir.bodies import bodies
from jax_clusterjit._ir.fingerprint import fingerprint

# JAX records no effect for it, yet each run differs.
UNREPEATABLE = frozenset({"rng_uniform"})


def eliminate_common_subexpressions(jaxpr: ClosedJaxpr) -> ClosedJaxpr:
    """An equation without effects that repeats an earlier one takes that one's results."""
    earlier: dict[Hashable, list[JaxprEqn]] = {}
    originals: dict[tuple[Context, Var], Var] = {}

    def identify(atom: Atom, context: Context) -> Hashable:
        if isinstance(atom, Literal):
            return atom.aval, np.asarray(atom.val).tobytes()
        return originals.get((context, atom), atom)

    def reuse(eqn: JaxprEqn, context: Context) -> Replacement | None:
        if eqn.effects or eqn.primitive.name in UNREPEATABLE:
            return None
        operands = [identify(atom, context) for atom in eqn.invars]
        alike = earlier.setdefault(
            (context, eqn.primitive, *operands, *(var.aval for var in eqn.outvars)), []
        )
        for first in alike:
            if _is_repeat(eqn, first):
                originals.update(zip(((context, var) for var in eqn.outvars), first.outvars, strict=True))
                return Replacement.by(*first.outvars)
        # Slices of one array are many and differ, so only the latest are compared.
        alike[:] = [eqn, *alike[:15]]
        return None

    return rewrite(jaxpr, reuse)


def _is_repeat(eqn: JaxprEqn, first: JaxprEqn) -> bool:
    if any(isinstance(var, DropVar) for var in first.outvars):
        return False
    if callees := bodies(eqn):
        if any(contains(callee.jaxpr, UNREPEATABLE) for callee in callees):
            return False
    elif eqn.params != first.params:
        return False
    return not eqn.params or fingerprint(eqn.params) == fingerprint(first.params)  # It tells 0.0 from -0.0.
