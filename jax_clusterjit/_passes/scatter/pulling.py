"""A sum over a fixed graph, mesh or sparse matrix needs no scatter: each row fetches its own terms."""

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.core import JaxprEqn

from jax_clusterjit._compat import Atom
from jax_clusterjit._ir import Context, Replacement
from jax_clusterjit._passes.scatter import cost, dataflow
from jax_clusterjit._passes.scatter.fence import fence, hidden
from jax_clusterjit._passes.scatter.judge import Judge
from jax_clusterjit._passes.scatter.rows import RowExpression
from jax_clusterjit._passes.scatter.update import VECTORISED, Update, shape_of, size_of

_TABLE_WIDTH = 4  # A wider constant is likely to be a broadcast, and is left as one.


def pull_values(update: Update, context: Context, judge: Judge) -> Replacement | None:
    """With constant ``i`` and ``j``, ``x.at[i].add(f(y[j]))`` is ``x + f(y[j0]) + f(y[j1]) + ...``.

    ``j0`` is the ``j`` of the first term of each row, and so on. Other constants are reordered like it.
    """

    def is_table(atom: Atom) -> bool:
        return context.is_constant(atom) and size_of(atom) <= _TABLE_WIDTH * update.count

    if not (_combines_most_rows(update) and is_table(update.index_atoms[0])):
        return None
    values = RowExpression.behind(update.values, context, is_table)
    if not values or not any(
        eqn.primitive.name == "gather" and is_table(eqn.invars[1]) for eqn in values.eqns
    ):
        return None
    # XLA multiplies by the reciprocal of a constant, but might divide by the same rows in another order.
    if any(
        eqn.primitive.name == "div" and dataflow.is_float_table(eqn.invars[1], context) for eqn in values.eqns
    ):
        return None
    terms, counts = _by_row(update, np.ravel(np.asarray(context.constant(update.index_atoms[0]), np.int64)))
    looked_up = sum(is_cut and not is_table(atom) for atom, is_cut in values.inputs)
    estimate = cost.updates.pulling(update, values.eqns, looked_up, int(counts.max()), context)
    if not terms.size or not judge.accepts("pull_values", [update], estimate, context):
        return None
    tables = [context.constant(atom) if is_cut and is_table(atom) else None for atom, is_cut in values.inputs]
    unchecked = RowExpression([_unchecked(eqn, context) for eqn in values.eqns])
    is_filled = not context.depends_on_inputs(update.operand)
    live = int(np.argmax([context.depends_on_inputs(atom) for atom, _ in values.inputs]))

    def compute(array: Array, *operands: Array) -> Array:
        start = hidden(array, operands[live]) if is_filled else array
        return _pull(update, unchecked, tables, terms, counts, start, *operands)

    return Replacement(compute, [update.operand, *(atom for atom, _ in values.inputs)])


def _combines_most_rows(update: Update) -> bool:
    is_by_rows = update.batch_axes == [0] and list(update.indexed_axes) == [0] and not update.lanes
    if not is_by_rows or update.is_set or update.dtype not in VECTORISED:
        return False
    return update.window == (1, *update.shape[1:]) and 0 < update.shape[0] <= 2 * update.count


def _by_row(update: Update, targets: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The numbers of the terms that land, in the order of their rows, and how many each row has."""
    targets = targets.clip(0, update.shape[0] - 1) if update.clips else targets
    terms = np.flatnonzero((targets >= 0) & (targets < update.shape[0])).astype(np.int32)
    return terms[np.argsort(targets[terms], kind="stable")], np.bincount(
        targets[terms], minlength=update.shape[0]
    )


def _unchecked(eqn: JaxprEqn, context: Context) -> JaxprEqn:
    """A gather needs no mask if its constant indices are in bounds."""
    if eqn.primitive.name != "gather" or (indices := context.constant(eqn.invars[1])) is None:
        return eqn
    lasts = np.subtract(shape_of(eqn.invars[0]), eqn.params["slice_sizes"])
    if (indices < 0).any() or (indices > lasts[list(eqn.params["dimension_numbers"].start_index_map)]).any():
        return eqn
    return eqn.replace(params={**eqn.params, "mode": lax.GatherScatterMode.CLIP, "fill_value": None})


def _pull(
    update: Update,
    values: RowExpression,
    tables: list[np.ndarray | None],
    terms: np.ndarray,
    counts: np.ndarray,
    array: Array,
    *operands: Array,
) -> Array:
    """A row that has run out of terms computes another's, and drops it."""
    sources = [
        fence(operand) if table is None else table for operand, table in zip(operands, tables, strict=True)
    ]
    firsts, limits = np.cumsum(counts) - counts, counts.astype(np.int32).reshape(-1, *[1] * (array.ndim - 1))
    for turn in range(counts.max()):
        rows = terms.take(firsts + turn, mode="clip")
        parts = [
            _take(x, rows) if is_cut else x for x, (_, is_cut) in zip(sources, values.inputs, strict=True)
        ]
        new = update.combine(array, values(parts, len(array)).reshape(array.shape))
        array = new if turn < counts.min() else jnp.where(jnp.greater(limits, turn), new, array)
    return fence(array)


def _take(source: Array | np.ndarray, rows: np.ndarray) -> Array:
    if isinstance(source, np.ndarray):
        return jnp.asarray(source[rows])
    return source.at[rows].get(mode="promise_in_bounds", wrap_negative_indices=False)
