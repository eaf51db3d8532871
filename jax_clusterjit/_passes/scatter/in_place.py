"""An update that reads what it overwrites gets indices that XLA cannot see through.

XLA writes only the window if a ``dynamic_slice`` reads it at the same indices. It makes a ``slice`` of one
with constant indices, and then loops over the whole array with a branch for each element.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
from jax import Array, lax
from jax.extend.core import JaxprEqn, Var, jaxpr_as_fun

from jax_clusterjit import _compat
from jax_clusterjit._ir import Context, Replacement
from jax_clusterjit._passes.scatter import cost, dataflow, regions
from jax_clusterjit._passes.scatter.fence import fenced
from jax_clusterjit._passes.scatter.judge import Judge
from jax_clusterjit._passes.scatter.update import Update


def write_in_place(update: Update, context: Context, judge: Judge) -> Replacement | None:
    """``x.at[box].set(f(x[box]))`` reads and writes ``box`` at the same run-time indices."""
    write = regions.locate(update, context) if update.count == 1 else None
    if write is None or dataflow.uniform_value(update.operand, context) is not None:
        return None
    work = dataflow.expression(update.values, update.operand, context)
    reads = [eqn.outvars[0] for eqn in work.self_reads if regions.box_read(eqn) == write.box]
    reads_window = bool(reads) or not update.is_set
    if not (reads_window or update.is_scatter):  # A scatter reads its window in case it is out of bounds.
        return None
    # XLA fuses one update into its reader well enough, but not several.
    is_first = not Update.of(context.producer(update.operand))
    if is_first and dataflow.has_one_reader(update.result, dataflow.FUSIBLE | dataflow.REDUCTIONS, context):
        return None
    if not judge.accepts(
        "write_in_place", [update], cost.updates.opaque_indices(update, reads_window), context
    ):
        return None
    eqns = _computed_from(reads, work.eqns, context)
    inner = {*reads, *(var for eqn in eqns for var in eqn.outvars)}
    needed = [update.values, *(atom for eqn in eqns for atom in eqn.invars)]
    others = list(dict.fromkeys(atom for atom in needed if isinstance(atom, Var) and atom not in inner))
    new_values = _compat.build_jaxpr(context.jaxpr, {}, [*reads, *others], eqns, [update.values])

    def compute(array: Array, *operands: Any) -> Array:
        index = np.int32 if max(array.shape) < 2**31 else np.int64
        starts = lax.optimization_barrier([index(span.start) for span in write.box])
        old = lax.dynamic_slice(array, starts, regions.sizes(write.box), allow_negative_indices=False)
        (values,) = jaxpr_as_fun(new_values)(*[old] * len(reads), *operands)
        new = update.combine(old, write.arrange(values))
        return lax.dynamic_update_slice(array, new, starts, allow_negative_indices=False)

    replacement = Replacement(compute, [update.operand, *others])
    return fenced(replacement) if judge.should_hold(update.result, context) else replacement


def _computed_from(sources: Sequence[Var], eqns: Sequence[JaxprEqn], context: Context) -> list[JaxprEqn]:
    """Those of ``eqns`` that depend on ``sources`` through the others, in order."""
    reached, found = set(sources), []
    for eqn in sorted(eqns, key=context.position):
        if any(isinstance(atom, Var) and atom in reached for atom in eqn.invars):
            reached.update(eqn.outvars)
            found.append(eqn)
    return found
