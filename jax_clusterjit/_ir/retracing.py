"""Traces a jaxpr again, for the changes that the driver cannot make: those of types or of a loop's carry."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
from jax import lax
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


def body_operands(eqn: JaxprEqn, operands: Sequence[Any]) -> Sequence[Any]:
    """What the body of a call or a linear solve takes, when it runs in place of ``eqn``."""
    if eqn.primitive.name == "custom_linear_solve":
        _, _, consts, _, sides = split(operands, *eqn.params["const_lengths"])
        return [*consts, *sides]
    is_recomputed = eqn.params.get("differentiated") and eqn.params["prevent_cse"]
    return lax.optimization_barrier(operands) if is_recomputed else operands


def while_operands(eqn: JaxprEqn, operands: Sequence[Any]) -> list[list[Any]]:
    """The constants of the condition, those of the body, and the carry."""
    return split(operands, eqn.params["cond_nconsts"], eqn.params["body_nconsts"])


def select_lanes(running: Any, new: Any, old: Any, axis: int = 0) -> Any:
    """A carry of a ``while`` in which each lane has a predicate of its own. The lanes start at ``axis``."""
    running = _compat.assume_invariant(running)  # As in JAX's own loop, the carry keeps its type.
    lanes = range(axis, axis + running.ndim)
    return lax.select(lax.broadcast_in_dim(running, jnp.shape(old), lanes), new, old)


def split(values: Sequence[Any], *sizes: int) -> list[list[Any]]:
    """Runs of these sizes, and then the rest."""
    ends = list(itertools.accumulate(sizes))
    return [list(values[start:end]) for start, end in zip([0, *ends], [*ends, None], strict=True)]
