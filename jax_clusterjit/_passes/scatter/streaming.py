"""A scatter of very many computed windows computes and writes them a few at a time.

XLA holds all the values of a scatter in memory first, as it does the messages of a graph network.
"""

from typing import Any

from jax import Array, lax

from jax_clusterjit._ir import Context, Replacement
from jax_clusterjit._passes.scatter import cost
from jax_clusterjit._passes.scatter.fence import fence
from jax_clusterjit._passes.scatter.judge import Judge
from jax_clusterjit._passes.scatter.rows import RowExpression
from jax_clusterjit._passes.scatter.update import Update


def stream_values(update: Update, context: Context, judge: Judge) -> Replacement | None:
    """``x.at[i].add(f(rows))`` is that scatter of each run of ``rows`` in turn, if ``f`` keeps them apart."""
    if update.count < 2 or update.batch_axes[0] != 0 or update.lanes:
        return None
    rows = cost.updates.streamed_rows(update)
    runs, rest = divmod(update.batch[0], rows)
    if runs < 2 or not (values := RowExpression.behind(update.values, context)):
        return None
    estimate = cost.updates.streaming(update, values.eqns, [atom for atom, is_cut in values.inputs if is_cut])
    if not judge.accepts("stream_values", [update], estimate, context):
        return None

    def compute(array: Array, indices: Array, *operands: Array) -> Array:
        def write(array: Array, start: Any, count: int) -> Array:
            def cut(whole: Array) -> Array:
                # Held, since a gather that slices its own indices is not vectorised.
                return fence(lax.dynamic_slice_in_dim(whole, start, count, allow_negative_indices=False))

            pairs = zip(operands, values.inputs, strict=True)
            parts = [cut(whole) if is_cut else whole for whole, (_, is_cut) in pairs]
            return update.apply(array, values(parts, count), cut(indices))

        array = lax.fori_loop(0, runs, lambda run, array: write(array, run * rows, rows), array)
        return write(array, runs * rows, rest) if rest else array

    return Replacement(compute, [update.operand, *update.index_atoms, *(atom for atom, _ in values.inputs)])
