"""Three ways to build the result of a chain of writes as one expression that XLA can fuse."""

import functools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jax_clusterjit._ir import Context, Replacement
from jax_clusterjit._ir.context import MAX_FOLDED_ELEMENTS
from jax_clusterjit._passes.scatter import dataflow, regions
from jax_clusterjit._passes.scatter.regions import Box, Write
from jax_clusterjit._passes.scatter.update import shape_of, size_of


def as_selects(writes: Sequence[Write], pad_masks: bool, on_cpu: bool) -> Replacement:
    """``x.at[box].set(v)`` is ``where(in_box, spread(v), x)``."""
    is_covered = covers(writes)

    def compute(array: Array, *all_values: Array) -> Array:
        for write, values in zip(writes, all_values, strict=True):
            # What the first write leaves of a covered array, the others overwrite.
            is_backdrop = is_covered and write is writes[0]
            for table in _tables(write):
                mask, spread = _spread(write, table, write.arrange(values), pad_masks, on_cpu)
                new = write.update.combine(array, spread)
                array = new if mask is None or is_backdrop else jnp.where(mask, new, array)
        return array

    return Replacement(compute, [writes[0].update.operand, *(write.update.values for write in writes)])


def as_concatenation(writes: Sequence[Write]) -> Replacement | None:
    """Disjoint slabs along one axis, and what is left of the operand between them, are its parts."""
    axes = changed_axes(writes)
    if len(axes) != 1 or any(write.points is not None or write.box[axes[0]].step > 1 for write in writes):
        return None
    axis, shape = axes[0], writes[0].update.shape
    slabs = sorted(writes, key=lambda write: write.box[axis].start)
    ends = [0, *(write.box[axis].stop for write in slabs)]
    if any(write.box[axis].start < end for write, end in zip(slabs, ends, strict=False)):
        return None

    def compute(array: Array, *all_values: Array) -> Array:
        parts = []
        for write, values, end in zip(slabs, all_values, ends, strict=False):
            parts.append(lax.slice_in_dim(array, end, write.box[axis].start, axis=axis))
            parts.append(write.update.combine(regions.cut(array, write.box), write.arrange(values)))
        parts.append(lax.slice_in_dim(array, ends[-1], shape[axis], axis=axis))
        return lax.concatenate([part for part in parts if part.size], axis)

    return Replacement(compute, [writes[0].update.operand, *(write.update.values for write in slabs)])


def as_gather(writes: Sequence[Write], context: Context) -> Replacement | None:
    """Many small sets are one gather from a pool of their values, by a constant table."""
    axes, shape = changed_axes(writes), writes[0].update.shape
    extents = [shape[axis] for axis in axes]
    are_boxes_set = all(write.points is None and write.update.is_set for write in writes)
    if not axes or math.prod(extents) > MAX_FOLDED_ELEMENTS or not are_boxes_set:
        return None
    others = [size for axis, size in enumerate(shape) if axis not in axes]
    table = np.full(extents, -1, np.int32)
    offsets: dict[Any, int] = {}
    parts, pool_size = [], 0
    replaced = {id(write.update.result) for write in writes}
    for write in writes:
        # Values that are elements of one array are gathered from it, not cut out one by one.
        element = _element_of(write, others, context)
        if element is None or id(element[0]) in replaced:
            element = write.update.values, None, None
        source, source_axes, places = element
        key = (id(source), source_axes or id(write))
        if key not in offsets:
            offsets[key], pool_size = pool_size, pool_size + size_of(source) // math.prod(others)
            parts.append((source, source_axes or tuple(axes), None if source_axes else write.arrange))
        spans = [write.box[axis] for axis in axes]
        if places is None:
            places = np.arange(math.prod(map(len, spans))).reshape([len(span) for span in spans])
        table[tuple(slice(span.start, span.stop, span.step) for span in spans)] = offsets[key] + places

    def compute(array: Array, *sources: Array) -> Array:
        pool = []
        for source, (_, own_axes, arrange) in zip(sources, parts, strict=True):
            source = arrange(source) if arrange else source
            pool.append(jnp.moveaxis(source, own_axes, range(len(own_axes))).reshape(-1, *others))
        mask, values = _look_up(jnp.concatenate(pool), table, axes)
        return values if mask is None else jnp.where(mask, values, array)

    return Replacement(compute, [writes[0].update.operand, *(source for source, _, _ in parts)])


def changed_axes(writes: Sequence[Write]) -> list[int]:
    """The axes along which some write leaves elements out."""
    shape = writes[0].update.shape
    return sorted({axis for w in writes for axis in (*regions.partial_axes(w.box, shape), *w.point_axes)})


def covers(writes: Sequence[Write]) -> bool:
    """Whether ``writes`` overwrite every element, and so make their operand dead."""
    shape, axes = writes[0].update.shape, changed_axes(writes)
    if not all(write.update.is_set and write.points is None for write in writes):
        return False
    if sum(size_of(write.update.values) for write in writes) < math.prod(shape):
        return False
    if math.prod(shape[axis] for axis in axes) > 16 * MAX_FOLDED_ELEMENTS:
        return False
    written = np.zeros([shape[axis] for axis in axes], bool)
    for write in writes:
        written[tuple(slice(write.box[a].start, write.box[a].stop, write.box[a].step) for a in axes)] = True
    return bool(written.all())


def _element_of(write: Write, others: list[int], context: Context) -> tuple[Any, tuple[int, ...], int] | None:
    """The array of which ``write`` copies one element (in each lane), its indexed axes, and the place."""
    values = write.update.values
    element = values
    while (eqn := context.producer(element)) and dataflow.keeps_order(eqn):
        element = eqn.invars[0]
    box = eqn and regions.box_read(eqn)
    if (
        not (eqn and box)
        or write.update.count > 1
        or not size_of(element) == size_of(values) == math.prod(others)
    ):
        return None
    source = eqn.invars[0]
    axes = regions.partial_axes(box, shape_of(source))
    rest = [size for axis, size in enumerate(shape_of(source)) if axis not in axes]
    if not axes or rest != others or size_of(source) > 64 * size_of(write.update.operand):
        return None
    place = np.ravel_multi_index([box[axis][0] for axis in axes], [shape_of(source)[axis] for axis in axes])
    return source, tuple(axes), int(place)


def _tables(write: Write) -> Iterator[np.ndarray | None]:
    """For each round of a write at points, which of its values each element takes, or -1."""
    if write.points is None:
        yield None
        return
    extents = [write.update.shape[axis] for axis in write.point_axes]
    pending = np.arange(len(write.points), dtype=np.int32)[:: 1 if write.update.is_set else -1]
    for _ in range(write.rounds):
        table = np.full(math.prod(extents) + 1, -1, np.int32)  # The extra slot takes the dropped points.
        table[write.points[pending]] = pending  # The last of several stays.
        pending = pending[table[write.points[pending]] != pending]
        yield table[:-1].reshape(extents)


def _spread(
    write: Write, table: np.ndarray | None, values: Array, pad_masks: bool, on_cpu: bool
) -> tuple[Array | None, Array]:
    """Where ``write`` lands, and its values at those places in an array of the operand's shape."""
    shape, masks, stretch = write.update.shape, [], _stretch if on_cpu else _pad
    if table is not None:
        mask, values = (_look_up_merged if on_cpu else _look_up)(values, table, write.point_axes)
        masks += [] if mask is None else [mask]
    axes = regions.partial_axes(write.box, shape)
    if (
        0 < len(axes) < 3
        and pad_masks
        and all(len(write.box[a]) > 1 and write.box[a].step == 1 for a in axes)
    ):
        masks.append(stretch(jnp.ones(values.shape, bool), write.box, shape))
    else:
        masks += [in_span(shape, axis, write.box[axis]) for axis in axes]
    return functools.reduce(jnp.logical_and, masks) if masks else None, stretch(values, write.box, shape)


def _look_up(pool: Array, table: np.ndarray, axes: Sequence[int]) -> tuple[Array | None, Array]:
    """``pool[table]`` with the table's axes at ``axes``, and where the table is not -1."""
    others = [axis for axis in range(pool.ndim - 1 + len(axes)) if axis not in axes]
    position = sum(axis < axes[0] for axis in others)
    pool = jnp.moveaxis(pool, 0, position)
    dnums = lax.GatherDimensionNumbers(tuple(others), (position,), (position,))
    window = [1 if axis == position else size for axis, size in enumerate(pool.shape)]
    values = lax.gather(pool, table[..., None], dnums, window, mode="clip")
    return (None if table.min() >= 0 else jnp.expand_dims(table >= 0, others)), values


def _look_up_merged(pool: Array, table: np.ndarray, axes: Sequence[int]) -> tuple[Array | None, Array]:
    """`_look_up` with one leading axis. With more, XLA on a CPU gathers in another layout, and copies."""
    if (lanes := axes[0]) < 2:
        return _look_up(pool, table, axes)
    merged = lax.collapse(pool, 1, lanes + 1)
    mask, values = _look_up(merged, table, [axis - lanes + 1 for axis in axes])
    return mask, values.reshape(*pool.shape[1 : lanes + 1], *values.shape[1:])


def in_span(shape: Sequence[int], axis: int, span: range) -> Array:
    return is_within(lax.broadcasted_iota(jnp.int32, shape, axis), span, shape[axis])


def is_within(index: Array, span: range, size: int) -> Array:
    """Whether an ``index`` below ``size`` is in ``span``, which leaves some out."""
    first, last, step = map(np.int32, (span[0], span[-1], span.step))
    if len(span) == 1:
        return lax.eq(index, first)
    tests = [lax.ge(index, first)] * (span[0] >= span.step)
    tests += [lax.le(index, last)] * (span[-1] + span.step < size)
    if step > 1:
        tests.append(lax.eq(lax.rem(index, step), first % step))
    return functools.reduce(lax.bitwise_and, tests)


def _stretch(values: Array, box: Box, shape: Sequence[int]) -> Array:
    """Broadcasts where it can, since a pad costs a branch for each element, and an interior pad more."""
    padding = []
    for axis, (span, size) in enumerate(zip(box, shape, strict=True)):
        if len(span) > 1 and span.step > 1:
            values = jnp.repeat(values, span.step, axis)
        low = span[0] - span[0] % span.step
        padding.append((0, 0, 0) if len(span) == 1 else (low, size - low - values.shape[axis], 0))
    if any(low or high for low, high, _ in padding):
        values = lax.pad(values, np.zeros((), values.dtype), padding)
    return jnp.broadcast_to(values, shape)


def _pad(values: Array, box: Box, shape: Sequence[int]) -> Array:
    """XLA's GPU back end fuses what it pads, but holds in memory what it broadcasts."""
    if values.size == 1:
        return jnp.broadcast_to(values, shape)
    padding = [(span[0], size - 1 - span[-1], span.step - 1) for span, size in zip(box, shape, strict=True)]
    return lax.pad(values, np.zeros((), values.dtype), padding)
