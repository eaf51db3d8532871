"""Sums and extremes over a sliding window, and the gradient of an extreme, for all windows at once."""

import math
from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.core import JaxprEqn

from jax_clusterjit._ir import Context, Replacement
from jax_clusterjit._passes.scatter import cost
from jax_clusterjit._passes.scatter.fence import fence
from jax_clusterjit._passes.scatter.geometry import slides
from jax_clusterjit._passes.scatter.judge import Judge
from jax_clusterjit._passes.scatter.routines import shifts
from jax_clusterjit._passes.scatter.update import dtype_of, shape_of

# For each, how it combines two elements, and the one that changes nothing.
REDUCTIONS = {
    "reduce_window_sum": (lax.add, 0.0),
    "reduce_window_max": (lax.max, -np.inf),
    "reduce_window_min": (lax.min, np.inf),
}
_FLOATS = ("float32", "float64")


def window_to_shifts(eqn: JaxprEqn, context: Context, judge: Judge) -> Replacement | None:
    """A reduction over each window is the same reduction over the array's shifts."""
    if dtype_of(eqn.outvars[0]).name not in _FLOATS:
        return None
    # The library that takes tiles has its own way to choose between 0.0 and -0.0.
    if eqn.primitive.name != "reduce_window_sum" and all(s.is_tiling for s in slides(eqn, eqn.outvars[0])):
        return None
    if not judge.accepts_routine("window_to_shifts", eqn, cost.windows.reduction(eqn, context), context):
        return None
    params, shape, (combine, neutral) = eqn.params, shape_of(eqn.outvars[0]), REDUCTIONS[eqn.primitive.name]
    sides = zip(params["padding"], params["base_dilation"], strict=True)
    padding = [(low, high, dilation - 1) for (low, high), dilation in sides]
    offsets = shifts.offsets(params["window_dimensions"], params["window_dilation"])
    is_held = judge.should_hold(eqn.outvars[0], context)

    def compute(array: Array) -> Array:
        array = shifts.padded(array, neutral, padding)

        def step(total: Array, offset: Array) -> Array:
            return combine(total, shifts.shifted(array, offset, shape, params["window_strides"]))

        total = shifts.fold(step, shifts.filled(shape, array.dtype.type(neutral), [array]), offsets)
        return fence(total) if is_held else total

    return Replacement(compute, eqn.invars)


def select_the_winners(eqn: JaxprEqn, context: Context, judge: Judge) -> Replacement | None:
    if any(dtype_of(atom).name not in _FLOATS for atom in eqn.invars):
        return None
    if not judge.accepts_routine("select_the_winners", eqn, cost.windows.winners(eqn), context):
        return None
    return without_scatter(eqn)


def without_scatter(eqn: JaxprEqn) -> Replacement:
    """Instead of each window scattering to its winner, each element asks the windows that it lies in."""
    sizes, strides = eqn.params["window_dimensions"], eqn.params["window_strides"]

    def compute(values: Array, array: Array) -> Array:
        won = _collect(values, _winners(eqn, array), sizes, strides)
        extents = zip(eqn.params["padding"], array.shape, won.shape, strict=True)
        return shifts.padded(won, 0, [(-low, low + size - extent, 0) for (low, _), size, extent in extents])

    return Replacement(compute, eqn.invars)


def _winners(eqn: JaxprEqn, array: Array) -> Array:
    """For each window, the number of the element that wins it."""
    shape, keeps = shape_of(eqn.invars[0]), eqn.params["select_prim"]
    # Some narrow floats have no infinity, and some no NaN.
    largest = np.inf if np.isinf(array.dtype.type(np.inf)) else float(jnp.finfo(array.dtype).max)
    array = array.astype(np.float32) if array.dtype.itemsize < 2 else array
    padding = [(low, high, 0) for low, high in eqn.params["padding"]]
    array = shifts.padded(array, -largest if keeps is lax.ge_p else largest, padding)

    def step(lead: tuple[Array, Array], offset: Array, number: Array) -> tuple[Array, Array]:
        (best, winner), rival = lead, shifts.shifted(array, offset, shape, eqn.params["window_strides"])
        is_kept = keeps.bind(best, rival)
        return jnp.where(is_kept, best, rival), jnp.where(is_kept, winner, number)

    offsets = shifts.offsets(eqn.params["window_dimensions"], [1] * array.ndim)
    # Anything replaces a NaN.
    start = (
        shifts.filled(shape, array.dtype.type(np.nan), [array]),
        shifts.filled(shape, np.int32(0), [array]),
    )
    _, winners = shifts.fold(step, start, offsets, np.arange(len(offsets), dtype=np.int32))
    return winners


def _collect(values: Array, winners: Array, sizes: Sequence[int], strides: Sequence[int]) -> Array:
    """What each element of the padded array has won. Each axis is cut into blocks of one stride."""
    ones, reach = [1] * len(sizes), [-(-size // stride) for size, stride in zip(sizes, strides, strict=True)]
    blocks = [size + n - 1 for size, n in zip(values.shape, reach, strict=True)]
    padding = [(n - 1, n - 1, 0) for n in reach]
    values, winners = shifts.padded(values, 0, padding), shifts.padded(winners, -1, padding)
    # The numbers that a block's elements have in each of the windows that reach it.
    numbers = np.full(np.multiply(reach, strides), -2, np.int32)
    numbers[tuple(map(slice, sizes))] = np.arange(math.prod(sizes)).reshape(sizes)
    back = shifts.offsets(reach, ones)
    tables = [numbers[tuple(map(slice, start, start + strides))] for start in back * strides]

    def step(total: Array, offset: Array, table: Array) -> Array:
        value, winner = (
            shifts.shifted(array, offset, blocks, ones).reshape(_interleave(blocks, ones))
            for array in (values, winners)
        )
        return total + jnp.where(winner == table.reshape(_interleave(ones, strides)), value, 0)

    zeros = shifts.filled(_interleave(blocks, strides), values.dtype.type(0), [values, winners])
    total = shifts.fold(step, zeros, back[-1] - back, np.stack(tables))
    return fence(total).reshape(np.multiply(blocks, strides).tolist())


def _interleave(first: Sequence[int], second: Sequence[int]) -> list[int]:
    return [size for pair in zip(first, second, strict=True) for size in pair]
