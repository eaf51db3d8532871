"""Constant indices that XLA would compute anew on each call, as it does those of ``jnp.tril_indices``."""

import functools

import jax.numpy as jnp
from jax.extend.core import JaxprEqn

from jax_clusterjit._ir import Context, Replacement
from jax_clusterjit._passes.scatter import cost
from jax_clusterjit._passes.scatter.judge import Judge, Plan
from jax_clusterjit._passes.scatter.update import SCATTERS, size_of

_COSTLY = SCATTERS | {"cumsum"}
_MAX_GROWTH = 4  # Past this, a broadcast is cheaper than its result.


def plan_folds(context: Context, judge: Judge) -> Plan:
    """XLA folds nothing that starts from an ``iota``. A constant that took a scatter is worth keeping."""
    work: dict[int, int] = {}  # For each such equation, the most elements of a costly one behind it.
    folded: list[JaxprEqn] = []
    for eqn in context.jaxpr.eqns:
        if len(eqn.outvars) != 1 or not context.is_constant(eqn.outvars[0]):
            continue
        sizes = list(map(size_of, eqn.invars))
        behind = [work.get(id(context.producer(atom)), 0) for atom in eqn.invars]
        elements = max([0, *behind, *sizes[-1:] * (eqn.primitive.name in _COSTLY)])
        if elements and size_of(eqn.outvars[0]) <= _MAX_GROWTH * max(sizes):
            work[id(eqn)] = elements
            folded.append(eqn)
    plan: Plan = {}
    for eqn in folded:
        result, estimate = eqn.outvars[0], cost.updates.folding(work[id(eqn)])
        is_last = context.is_output(result) or not all(
            id(reader) in work for reader in context.consumers(result)
        )
        if is_last and judge.accepts_routine("fold_indices", eqn, estimate, context):
            plan[result] = Replacement(functools.partial(jnp.asarray, context.constant(result)), [])
    return plan
