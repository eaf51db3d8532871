"""XLA's scatter expander: a scatter becomes ``dynamic_update_slice``s."""

import functools

import jax.numpy as jnp
from jax import Array, lax

from jax_clusterjit import _compat
from jax_clusterjit._ir import Replacement
from jax_clusterjit._passes.scatter.update import Update, size_of


def expand(update: Update) -> Replacement:
    """A scatter writes its windows one after another, and skips any that does not fit."""
    return Replacement(functools.partial(_write_windows, update), update.operands)


def _write_windows(update: Update, operand: Array, values: Array, indices: Array) -> Array:
    if size_of(update.values) == 0 or size_of(update.operand) == 0:
        return operand
    operand, values, indices = _compat.vary_together(operand, values, indices)
    starts, written = update.corners(indices)
    # A slice clips its start itself. XLA reads a window in place only if it sees the same index twice.
    if update.count == 1 and indices.dtype in (jnp.int32, jnp.int64):
        starts |= {axis: indices[..., number] for number, axis in enumerate(update.indexed_axes)}
    dtype = jnp.result_type(jnp.int32, *starts.values())

    def write(array: Array, step: tuple[Array, dict[int, Array], Array]) -> tuple[Array, None]:
        window, start, is_written = step
        corner = [jnp.asarray(start.get(axis, 0), dtype) for axis in range(array.ndim)]
        old = lax.dynamic_slice(array, corner, window.shape, allow_negative_indices=False)
        new = update.combine(old, window)
        new = new if update.clips else lax.select(is_written, new, old)
        return lax.dynamic_update_slice(array, new, corner, allow_negative_indices=False), None

    steps = () if update.count == 1 else (update.count,)
    windows = update.windows(values).reshape(steps + update.window)
    schedule = (
        windows,
        {axis: start.reshape(steps) for axis, start in starts.items()},
        written.reshape(steps),
    )
    return (lax.scan(write, operand, schedule) if steps else write(operand, schedule))[0]
