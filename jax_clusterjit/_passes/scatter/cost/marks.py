"""Estimates for passes over a whole array, against touching the few places that a mask marks."""

import math
from collections.abc import Sequence

from jax.extend.core import JaxprEqn

from jax_clusterjit._compat import Atom
from jax_clusterjit._ir import Context
from jax_clusterjit._passes.scatter import dataflow
from jax_clusterjit._passes.scatter.cost.machine import (
    ARITHMETIC,
    SCATTERED,
    STREAM,
    Estimate,
    fence_time,
    in_place,
)
from jax_clusterjit._passes.scatter.update import Update, bytes_in, dtype_of, shape_of, size_of

_MIN_ELEMENTS = 256


def is_large(mask: Atom) -> bool:
    return _MIN_ELEMENTS <= size_of(mask) < 2**31


def updating(
    select: JaxprEqn, axes: Sequence[int], count: int, filled: int, is_in_place: bool, context: Context
) -> Estimate:
    """A select that fuses into a pass over the array costs little, and an update would split that pass."""
    result = select.outvars[0]
    stream = STREAM * bytes_in(result)
    is_alone = not dataflow.is_fused_away(select, context)
    before = stream * (0.2 + is_alone) + 8 * STREAM * filled
    run = math.prod(shape_of(result)[max(axes) + 1 :])
    runs = count * math.prod(
        size for axis, size in enumerate(shape_of(result)[: max(axes)]) if axis not in axes
    )
    writing = runs * (2 * SCATTERED + 3 * STREAM * run * dtype_of(result).itemsize)
    fences = 4 * min(fence_time(context), 120.0)  # For the indices, the new values and the old ones.
    return Estimate(before, fences + writing + stream * (not is_in_place) * (2 - is_alone))


def reading_back(update: Update, extent: int) -> tuple[bool, Estimate]:
    """Whether to compare all pairs of indices, or else to scatter their numbers into a vector."""
    by_pairs = 10 * ARITHMETIC * update.count**2 * (update.turns > 1)
    by_vector = 2 * STREAM * extent + 3 * SCATTERED * update.count
    before = STREAM / 2 * bytes_in(update.operand) + in_place(update)
    return by_pairs < by_vector, Estimate(before, 100 + min(by_pairs, by_vector))
