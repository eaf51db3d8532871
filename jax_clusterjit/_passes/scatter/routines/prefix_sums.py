"""A running sum is computed in blocks by a fused loop, which LLVM vectorises.

XLA has the same tree, but adds up a window for each element, term by term and with a test of its bounds.
"""

import functools

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.core import JaxprEqn

from jax_clusterjit._ir import Context, Replacement
from jax_clusterjit._passes.scatter import cost
from jax_clusterjit._passes.scatter.fence import fence
from jax_clusterjit._passes.scatter.judge import Judge
from jax_clusterjit._passes.scatter.update import VECTORISED, dtype_of, shape_of


def cumsum_in_blocks(eqn: JaxprEqn, context: Context, judge: Judge) -> Replacement | None:
    """Each result is the total of the blocks before its own, plus the terms of that block up to itself."""
    (operand,), axis = eqn.invars, eqn.params["axis"]
    length = shape_of(operand)[axis]
    if length == 1 or dtype_of(operand) not in VECTORISED or not context.depends_on_inputs(operand):
        return None
    if not judge.accepts_routine("cumsum_in_blocks", eqn, cost.prefix_sums.in_blocks(eqn, context), context):
        return None
    block = cost.prefix_sums.block_length(length)
    return Replacement(functools.partial(_in_blocks, axis, eqn.params["reverse"], block), eqn.invars)


def _in_blocks(axis: int, reverse: bool, block: int, array: Array) -> Array:
    length, zero = array.shape[axis], np.zeros((), array.dtype)

    def pad(array: Array, low: int, high: int) -> Array:
        widths = [(low, high, 0) if number == axis else (0, 0, 0) for number in range(array.ndim)]
        return fence(lax.pad(array, zero, widths))

    padded = pad(array, 0, -length % block)
    blocks = padded.reshape(*array.shape[:axis], -1, block, *array.shape[axis + 1 :])
    terms = [lax.slice_in_dim(blocks, place, place + 1, axis=axis + 1) for place in range(block)]
    places = lax.broadcasted_iota(np.int32, blocks.shape, axis + 1)
    reaches = lax.le if reverse else lax.ge
    sums = functools.reduce(
        lax.add, [jnp.where(reaches(places, np.int32(place)), term, zero) for place, term in enumerate(terms)]
    )
    if length > block:
        totals = lax.cumsum(functools.reduce(lax.add, terms), axis, reverse)
        sums += pad(totals, -1, 1) if reverse else pad(totals, 1, -1)
    else:  # XLA starts from 0.0, so no sum is -0.0. It would fold an addition of that.
        sums = jnp.where(sums == 0, zero, sums)
    return lax.slice_in_dim(fence(sums).reshape(padded.shape), 0, length, axis=axis)
