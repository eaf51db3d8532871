"""Reads and writes at computed positions. What is out of bounds is judged by the real sizes."""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_clusterjit._passes.padding.evaluator import Op, is_dynamic, rule

_Mode = lax.GatherScatterMode


@rule("dynamic_slice")
def _dynamic_slice(op: Op, x: Any, *starts: Any) -> Any:
    window = op.params["slice_sizes"]
    return op.bind(_with_room(op, x, window, range(x.ndim)), *_clamped(op, starts, window))


@rule("dynamic_update_slice")
def _dynamic_update_slice(op: Op, x: Any, update: Any, *starts: Any) -> Any:
    window = op.shapes[1]
    roomy, firsts = _with_room(op, x, window, range(x.ndim)), _clamped(op, starts, window)
    if (is_real := op.is_real(update.shape, window, _partial_axes(op, window))) is not None:
        update = lax.select(is_real, update, lax.dynamic_slice(roomy, firsts, update.shape))
    return _cropped(op.bind(roomy, update, *firsts), x)


@rule("gather")
def _gather(op: Op, x: Any, indices: Any) -> Any:
    window, mode = op.params["slice_sizes"], op.params["mode"]
    axes = op.params["dimension_numbers"].start_index_map
    op.require(mode != _Mode.ONE_HOT, "its mode has no rule for padded arrays")
    if any(is_dynamic(op.shapes[0][axis]) or is_dynamic(window[axis]) for axis in axes):
        indices, nearest = _nearest(op, indices, window, axes)
        indices = jnp.where(indices == nearest, indices, -1) if mode == _Mode.FILL_OR_DROP else nearest
    return op.bind(_with_room(op, x, window, axes), indices, indices_are_sorted=False, unique_indices=False)


@rule("scatter", "scatter-add", "scatter-sub", "scatter-mul", "scatter-min", "scatter-max")
def _scatter(op: Op, x: Any, indices: Any, updates: Any) -> Any:
    """Updates that are padding, or that miss the real array, are sent to -1 and dropped."""
    numbers, (_, indices_shape, updates_shape) = op.params["dimension_numbers"], op.shapes
    name, axes = op.eqn.primitive.name, numbers.scatter_dims_to_operand_dims
    absent = (*numbers.inserted_window_dims, *numbers.operand_batching_dims)
    update_axes = dict(
        zip((a for a in range(x.ndim) if a not in absent), numbers.update_window_dims, strict=True)
    )
    window = [updates_shape[update_axes[axis]] if axis in update_axes else 1 for axis in range(x.ndim)]
    rows = [axis for axis in range(indices.ndim - 1) if axis not in numbers.scatter_indices_batching_dims]
    is_real = op.is_real(indices.shape, indices_shape, rows)
    op.require(bool(axes) or is_real is None, "it has no index by which to drop the padding")
    partial = _partial_axes(op, window)
    is_single = all(indices_shape[axis] == 1 for axis in range(indices.ndim - 1))
    starts = _fixed_starts(op, window, axes) if is_single else None
    if starts and name == "scatter":
        if (
            is_new := op.is_real(updates.shape, updates_shape, [update_axes[a] for a in partial])
        ) is not None:
            old = lax.slice(x, starts, np.add(starts, op.capacity(window)).tolist())
            updates = lax.select(is_new, updates, old.reshape(updates.shape))
    elif partial and (not is_single or (starts and name == "scatter-add")):
        op.require(name == "scatter-add", "it writes several windows of dynamic size")
        nothing = -np.zeros((), x.dtype) if jnp.issubdtype(x.dtype, jnp.inexact) else 0
        updates = op.mask(updates, updates_shape, [update_axes[axis] for axis in partial], nothing)
    if starts and (not partial or name in ("scatter", "scatter-add")):
        return op.bind(x, indices, updates)  # In this form the scatter rules know it.

    indices, nearest = _nearest(op, indices, window, axes)
    indices = nearest if op.params["mode"] == _Mode.CLIP else jnp.where(indices == nearest, indices, -1)
    if is_real is not None:
        indices = jnp.where(is_real, indices, -1)
    promises = {"indices_are_sorted": False, "unique_indices": False, "mode": _Mode.FILL_OR_DROP}
    result = _cropped(op.bind(_with_room(op, x, window, axes), indices, updates, **promises), x)
    for axis in partial if is_single else ():
        start = indices.ravel()[axes.index(axis)] if axis in axes else 0
        is_written = lax.broadcasted_iota(indices.dtype, x.shape, axis) < start + op.size(window[axis])
        result = lax.select(is_written, result, x)
    return result


def _fixed_starts(op: Op, window: Sequence[Any], axes: Sequence[int]) -> list[int] | None:
    """Where the one window of a scatter starts, if that is a constant and the window fits at every size."""
    if (index := op.context.constant(op.eqn.invars[1])) is None:
        return None
    given = dict(zip(axes, index.ravel().tolist(), strict=True))
    starts = [given.get(axis, 0) for axis in range(len(window))]
    slacks = [size - width for size, width in zip(op.shapes[0], window, strict=True)]
    fits = not any(map(is_dynamic, slacks)) and all(0 <= a <= b for a, b in zip(starts, slacks, strict=True))
    return starts if fits else None


def _partial_axes(op: Op, window: Sequence[Any]) -> list[int]:
    """The axes along which the padding of a window can cover real elements of the first operand."""
    return [axis for axis, size in enumerate(window) if is_dynamic(size) and size != op.shapes[0][axis]]


def _with_room(op: Op, x: Any, window: Sequence[Any], indexed: Sequence[int]) -> Any:
    """``x``, long enough that a padded window fits wherever the real one does."""
    for axis in set(_partial_axes(op, window)).intersection(indexed):
        x = lax.concatenate([x, lax.slice_in_dim(x, 0, op.capacity(window[axis]), axis=axis)], axis)
    return x


def _cropped(result: Any, x: Any) -> Any:
    return lax.slice(result, (0,) * x.ndim, x.shape)


def _last_starts(op: Op, window: Sequence[Any], axes: Sequence[int]) -> list[Any]:
    return [op.size(op.shapes[0][axis] - window[axis]) for axis in axes]


def _clamped(op: Op, starts: Sequence[Any], window: Sequence[Any]) -> list[Any]:
    lasts = _last_starts(op, window, range(len(starts)))
    return [jnp.clip(_signed(start), 0, last) for start, last in zip(starts, lasts, strict=True)]


def _nearest(op: Op, indices: Any, window: Sequence[Any], axes: Sequence[int]) -> tuple[Any, Any]:
    """``indices`` in a dtype that holds every position and -1, and the nearest ones that are in bounds."""
    indices = _signed(indices)
    lasts = jnp.array(_last_starts(op, window, axes), indices.dtype)
    return indices, jnp.clip(indices, 0, lax.expand_dims(lasts, range(indices.ndim - 1)))


def _signed(indices: Any) -> Any:
    indices = jnp.asarray(indices)
    wide = np.dtype(np.int64 if indices.dtype.itemsize == 8 else np.int32)
    if indices.dtype.kind == "u" and indices.dtype.itemsize == wide.itemsize:
        indices = jnp.minimum(indices, np.array(np.iinfo(wide).max, indices.dtype))
    return indices.astype(wide)
