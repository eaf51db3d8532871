"""Rules for one scatter whose indices are not known until it runs."""

import math
from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jax_clusterjit import _compat
from jax_clusterjit._ir import Context, Replacement
from jax_clusterjit._passes.scatter import cost, dataflow, expansion
from jax_clusterjit._passes.scatter.fence import fenced
from jax_clusterjit._passes.scatter.judge import Judge
from jax_clusterjit._passes.scatter.update import ANY_INDICES, UPDATES, Update

_EXTREMES = {"scatter-max": lax.max, "scatter-min": lax.min}


def compare_with_iota(update: Update, context: Context, judge: Judge) -> Replacement | None:
    """``x.at[i].set(v)`` is ``where(iota == i, v, x)``, once for each index of a lane."""
    if update.count < 2 or any(update.window[axis] > 1 for axis in update.moving_axes):
        return None
    estimate = judge.model.one_hot(update, judge.needs_copy(update, context), context)
    if not judge.accepts("compare_with_iota", [update], estimate, context):
        return None

    def compute(array: Array, values: Array, indices: Array) -> Array:
        starts, written = update.starts([indices])
        for turn, window in enumerate(update.by_turn(update.windows(values))):
            lands = update.by_turn(written)[turn]
            for axis in update.moving_axes:
                start = update.by_turn(starts[axis])[turn] if axis in starts else 0
                lands &= lax.broadcasted_iota(jnp.int32, array.shape, axis) == start
            array = jnp.where(lands, update.combine(array, jnp.broadcast_to(window, array.shape)), array)
        return array

    replacement = Replacement(compute, update.operands)
    # A compare against constants is so cheap that each reader may as well repeat it.
    is_cheap = dataflow.uniform_value(update.operand, context) is not None
    is_held = not is_cheap and judge.should_hold(update.result, context)
    return fenced(replacement) if is_held else replacement


def scatter_to_slice(update: Update, context: Context, judge: Judge) -> Replacement | None:
    """A scatter of one window is a ``dynamic_update_slice``, with no kernels to check its bounds."""
    if not update.is_scatter or update.count > 1 or _may_join_a_sum(update, context):
        return None
    if all(map(context.is_constant, update.index_atoms)) or cost.trips(context) == 1:
        return None
    if not judge.accepts("scatter_to_slice", [update], cost.updates.one_window(update), context):
        return None
    return expansion.expand(update)


def flatten_indices(update: Update, context: Context, judge: Judge) -> Replacement | None:
    """``x.at[i, j]`` is ``x.ravel().at[i * n + j]``, where both are in bounds."""
    axes = sorted({*update.indexed_axes, *update.lanes})
    rank = len(axes)
    if update.count < 2 or rank < 2 or axes[-1] >= rank or math.prod(update.window[:rank]) > 1:
        return None
    rows, rest = math.prod(update.shape[:rank]), update.shape[rank:]
    if rows >= 2**31 or context.is_constant(update.index_atoms[0]) or _may_join_a_sum(update, context):
        return None
    if not judge.accepts("flatten_indices", [update], cost.updates.flat_indices(update), context):
        return None
    dnums = lax.ScatterDimensionNumbers(tuple(range(1, 1 + len(rest))), (0,), (0,))

    def compute(array: Array, values: Array, indices: Array) -> Array:
        flat, written = update.rows(indices)
        flat = jnp.where(written, flat, -1).reshape(-1, 1)
        values = update.windows(values).reshape(-1, *update.window[rank:])
        result = update.apply(
            array.reshape(rows, *rest), values, flat, dimension_numbers=dnums, **ANY_INDICES
        )
        return result.reshape(update.shape)

    return Replacement(compute, update.operands)


def compare_bits(update: Update, context: Context, judge: Judge) -> Replacement | None:
    """A scatter of maxima or minima compares floats as integers, for which LLVM has vector instructions."""
    if update.eqn.primitive.name not in _EXTREMES or update.dtype != np.float32:
        return None
    if not judge.accepts("compare_bits", [update], cost.updates.comparing_bits(update), context):
        return None
    extreme = _EXTREMES[update.eqn.primitive.name]

    def ranks(bits: Array) -> Array:
        """In the order of the floats. This is its own inverse."""
        return bits ^ ((bits >> 31) & np.int32(2**31 - 1))

    def combine(old: Array, new: Array) -> list[Array]:
        bits = ranks(extreme(ranks(old.view(np.int32)), ranks(new.view(np.int32))))
        # XLA flushes a subnormal, whose exponent is zero.
        bits &= jnp.where(bits & np.int32(0x7F800000), np.int32(-1), np.int32(-(2**31)))
        return [
            jnp.where(jnp.isnan(old) | jnp.isnan(new), np.float32(np.nan).view(np.int32), bits).view(
                np.float32
            )
        ]

    def compute(*operands: Array) -> Array:
        scalars = [var.aval for var in update.eqn.params["update_jaxpr"].invars]
        return update.apply(*operands, update_jaxpr=_compat.trace_to_jaxpr(combine, scalars).jaxpr)

    return Replacement(compute, update.operands)


def _may_join_a_sum(update: Update, context: Context) -> bool:
    """XLA scatters into whatever an update of zeros is added to, but only if it sees the scatter."""
    readers = context.consumers(dataflow.last_updated(update.result, context))
    is_added = any(eqn.primitive.name in ("add", "add_any") for eqn in readers)
    return is_added and dataflow.uniform_value(dataflow.strip(update.operand, UPDATES, context), context) == 0


def index_major(update: Update, context: Context, judge: Judge) -> Replacement | None:
    """A scatter of strided windows is the transpose of a scatter of contiguous ones."""
    if not update.is_scatter or list(update.batch_axes) == list(range(len(update.batch))):
        return None
    if not judge.accepts("index_major", [update], cost.updates.index_major(update), context):
        return None
    order = [axis for axis in range(len(update.shape)) if axis not in update.window_axes]
    order += update.window_axes

    def moved(axes: Sequence[int]) -> tuple[int, ...]:
        return tuple(order.index(axis) for axis in axes)

    dnums = update.dnums._replace(
        update_window_dims=tuple(range(len(update.batch), len(update.batch) + len(update.window_axes))),
        inserted_window_dims=moved(update.dnums.inserted_window_dims),
        scatter_dims_to_operand_dims=moved(update.dnums.scatter_dims_to_operand_dims),
        operand_batching_dims=moved(update.dnums.operand_batching_dims),
    )

    def compute(array: Array, values: Array, indices: Array) -> Array:
        values = lax.transpose(values, [*update.batch_axes, *update.window_axes.values()])
        result = update.apply(lax.transpose(array, order), values, indices, dimension_numbers=dnums)
        return lax.transpose(result, np.argsort(order).tolist())

    return Replacement(compute, update.operands)
