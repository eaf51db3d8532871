"""Traces a jaxpr again, for the changes that the driver cannot make: those of types or of a loop's carry."""

from collections.abc import Callable, Sequence
from typing import Any

from jax.extend.core import ClosedJaxpr, JaxprEqn, Literal

from jax_clusterjit import _compat


def retrace(
    closed: ClosedJaxpr, args: Sequence[Any], apply: Callable[[JaxprEqn, list[Any]], Sequence[Any]]
) -> list[Any]:
    """The outputs of ``closed``, with ``apply(eqn, operands)`` in the place and scopes of each equation."""
    jaxpr = closed.jaxpr
    values = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*closed.consts, *args], strict=True))

    def read(atoms: Sequence[Any]) -> list[Any]:
        return [atom.val if isinstance(atom, Literal) else values[atom] for atom in atoms]

    for eqn in jaxpr.eqns:
        with _compat.in_place_of(eqn):
            values.update(zip(eqn.outvars, apply(eqn, read(eqn.invars)), strict=True))
    return read(jaxpr.outvars)


def bind(eqn: JaxprEqn, *args: Any) -> list[Any]:
    """The outputs of ``eqn`` as it is."""
    results = eqn.primitive.bind(*args, **eqn.primitive.get_bind_params(eqn.params))
    return list(results) if eqn.primitive.multiple_results else [results]
