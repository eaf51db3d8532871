"""Estimates for XLA's running sums, against fused loops over blocks."""

import math

from jax.extend.core import JaxprEqn

from jax_clusterjit._ir import Context
from jax_clusterjit._passes.scatter.cost.machine import Estimate, trips
from jax_clusterjit._passes.scatter.update import shape_of, size_of

_WINDOW = 16  # XLA splits a longer axis into blocks of this length.
_WORTH_COMPILING = 5000.0  # What a call must save.


def block_length(length: int) -> int:
    """A divisor if there is one, since padding takes two more passes."""
    return next((block for block in range(_WINDOW, 4, -1) if length % block == 0), min(length, _WINDOW))


def in_blocks(eqn: JaxprEqn, context: Context) -> Estimate:
    shape, axis, size = shape_of(eqn.invars[0]), eqn.params["axis"], size_of(eqn.invars[0])
    fixed = 500 + _WORTH_COMPILING / max(trips(context), 1)
    if shape[axis] > _WINDOW:
        return Estimate(5.0 * size, fixed + 2.0 * size)
    # XLA vectorises a lone window unless it lies along the innermost axis.
    is_innermost = math.prod(shape[axis + 1 :]) == 1
    return Estimate(0.3 * shape[axis] * size * is_innermost, fixed + 0.8 * size)
