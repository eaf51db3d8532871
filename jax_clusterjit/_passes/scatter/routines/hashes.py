"""Random bits in one pass.

On a CPU, JAX lowers its hash function as a loop over the rounds, and each trip copies whole arrays.
"""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.core import JaxprEqn, Primitive

from jax_clusterjit import _compat
from jax_clusterjit._ir import Context, Replacement
from jax_clusterjit._passes.scatter import cost
from jax_clusterjit._passes.scatter.fence import fence
from jax_clusterjit._passes.scatter.judge import Judge
from jax_clusterjit._passes.scatter.update import dtype_of, shape_of, size_of

# A primitive, so that its hundred operations are traced and lowered once for each shape.
rounds_p = Primitive("threefry_rounds")
rounds_p.multiple_results = True
rounds_p.def_abstract_eval(lambda word, *_: (word, word))
_compat.lower_as_unrolled_threefry(rounds_p)

_MAX_COUNT = 1 << 31  # From twice this, a counter has a second word.
_SHORT_ROW = 16


def unroll_hash(eqn: JaxprEqn, context: Context, judge: Judge) -> Replacement | None:
    """A draw, or a new key, is the hash of a key and a counter: its position, or what is folded in."""
    result, count = eqn.outvars[0], math.prod(eqn.params.get("shape", ()))
    if not _compat.uses_default_generator(eqn) or count >= _MAX_COUNT:
        return None
    if not judge.accepts_routine("unroll_hash", eqn, cost.libraries.hashing(eqn), context):
        return None
    shape, lanes = shape_of(result), size_of(result) // count
    lane_axis, count_axis = (2, 1) if count < min(lanes, _SHORT_ROW) else (1, 2)
    is_key = eqn.primitive.name != "random_bits"
    grid = [2 if is_key else 1, *((lanes, cost.even_length(count)) if lane_axis == 1 else (count, lanes))]

    def spread(array: Array) -> Array:
        each = jnp.broadcast_to(array, shape[: array.ndim if "shape" in eqn.params else None])
        return lax.broadcast_in_dim(each.ravel(), grid, [lane_axis])

    def compute(keys: Array, data: Array | None = None) -> Array | list[Array]:
        key = [spread(lax.index_in_dim(jax.random.key_data(keys), half, -1, False)) for half in (0, 1)]
        counter = lax.broadcasted_iota(np.uint32, grid, count_axis) if data is None else spread(data)
        words = _compat.vary_together(*key, jnp.zeros(grid, np.uint32), counter.astype(np.uint32))
        high, low = rounds_p.bind(*words)
        joined = _join(high, low, None if is_key else dtype_of(result))
        hashed = fence(joined).transpose(lane_axis, count_axis, 0)[:, :count]
        if is_key:
            return jax.random.wrap_key_data(hashed.reshape(*shape, 2), impl="threefry2x32")
        return [hashed.reshape(shape)] if eqn.primitive.multiple_results else hashed.reshape(shape)

    return Replacement(compute, eqn.invars)


def _join(high: Array, low: Array, dtype: np.dtype | None) -> Array:
    """Bits of ``dtype``, or else a key. A kernel has one result, so each half of a key is hashed anew."""
    if dtype is None:
        return jnp.where(lax.broadcasted_iota(np.int32, high.shape, 0) == 0, high, low)
    if dtype.itemsize == 8:
        return high.astype(dtype) << dtype.type(32) | low.astype(dtype)
    return (high ^ low).astype(dtype)
