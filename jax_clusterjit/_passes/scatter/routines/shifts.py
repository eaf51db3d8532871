"""A sliding window as a few shifted slices of the whole array, which XLA fuses and LLVM vectorises."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import numpy as np
from jax import Array, lax

from jax_clusterjit import _compat
from jax_clusterjit._passes.scatter.fence import fence, hidden

Total = TypeVar("Total")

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


def filled(shape: Sequence[int], value: Any, like: Sequence[Array]) -> Array:
    """A start for a loop. Under ``shard_map`` it varies as the arrays ``like`` do."""
    return _compat.vary_together(lax.broadcast(hidden(value, like[0]), shape), *like)[0]


def fold(step: Callable[..., Total], start: Total, *columns: Any) -> Total:
    """``step(total, *row)`` for each row of ``columns`` in turn."""
    total, _ = lax.scan(lambda old, row: (step(old, *row), None), start, columns, unroll=_SHIFTS_IN_A_PASS)
    return total
