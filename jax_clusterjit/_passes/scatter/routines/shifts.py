"""A sliding window as a few shifted slices of the whole array, which XLA fuses and LLVM vectorises."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from jax import Array, lax

from jax_clusterjit import _compat
from jax_clusterjit._passes.scatter.fence import fence, fence_p

_SHIFTS_IN_A_PASS = 16  # LLVM runs out of registers for more.


def padded(array: Array, filler: float, padding: Sequence[tuple[int, int, int]]) -> Array:
    """Held in memory, since a pad would put a branch in the loop."""
    array, value = _compat.vary_together(array, np.array(filler, array.dtype))
    return fence(lax.pad(array, value, padding))


def offsets(sizes: Sequence[int], steps: Sequence[int]) -> np.ndarray:
    """The positions in a window, one in each row, in the order of memory."""
    return np.indices(sizes, np.int32).reshape(len(sizes), -1).T * np.array(steps, np.int32)


def shifted(array: Array, offset: Array, sizes: Sequence[int], steps: Sequence[int]) -> Array:
    """The elements of ``array`` at ``offset + steps * index``, for each index within ``sizes``."""
    extents = [(size - 1) * step + 1 for size, step in zip(sizes, steps, strict=True)]
    starts = [
        offset[axis] if extent < array.shape[axis] else np.int32(0) for axis, extent in enumerate(extents)
    ]
    box = lax.dynamic_slice(array, starts, extents, allow_negative_indices=False)
    return lax.slice(box, [0] * array.ndim, extents, steps)


def fold(
    step: Callable[..., Any],
    shape: Sequence[int],
    start: Sequence[Any],
    rows: Sequence[Any],
    like: Sequence[Array],
) -> tuple[Array, ...]:
    """``step(*totals, *row)`` for each row in turn, from arrays that are filled with ``start``.

    Under ``shard_map`` the totals vary as the arrays ``like`` do.
    """
    # XLA would drop an addition to 0.0, which turns -0.0 into 0.0. It folds a fence of constants alone.
    *scalars, _ = fence_p.bind(*start, like[0])
    totals = _compat.vary_together(*(lax.broadcast(scalar, shape) for scalar in scalars), *like)[: len(start)]
    return lax.scan(lambda old, row: (step(*old, *row), None), tuple(totals), rows, unroll=_SHIFTS_IN_A_PASS)[
        0
    ]
