"""Which elements an update or a read touches, when its indices are constants."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Sequence

import numpy as np
from jax import Array, lax
from jax.extend.core import JaxprEqn

from jax_clusterjit._compat import Atom
from jax_clusterjit._ir import Context
from jax_clusterjit._ir.context import MAX_FOLDED_ELEMENTS
from jax_clusterjit._passes.scatter.update import Update, has_static_shape, shape_of, size_of

_MAX_ROUNDS = 8

Box = tuple[range, ...]
"""A slice with a positive step for each axis."""


@dataclasses.dataclass(frozen=True, eq=False)
class Write:
    """An update at known places.

    Without ``points``, it fills ``box``, and ``arrange`` gives its values the shape of the box.
    With them, it writes along ``point_axes`` only at those flat positions, of which -1 means
    nowhere. ``arrange`` then leaves one leading axis for the points in place of those axes.
    """

    update: Update
    box: Box
    arrange: Callable[[Array], Array]
    point_axes: tuple[int, ...] = ()
    points: np.ndarray | None = None
    # The most values that it combines into one element.
    rounds: int = 1
    # Whether ``arrange`` only reshapes.
    is_in_order: bool = False


def sizes(box: Box) -> tuple[int, ...]:
    return tuple(map(len, box))


def volume(box: Box) -> int:
    return math.prod(sizes(box))


def partial_axes(box: Box, shape: Sequence[int]) -> list[int]:
    """The axes along which ``box`` is less than the whole array."""
    return [axis for axis, (span, size) in enumerate(zip(box, shape, strict=True)) if len(span) < size]


def hull(first: Box, second: Box) -> Box:
    """A box around both."""
    return tuple(
        range(min(a[0], b[0]), max(a[-1], b[-1]) + 1, math.gcd(a.step, b.step, a[0] - b[0]))
        for a, b in zip(first, second, strict=True)
    )


def overlap(first: range, second: range) -> range:
    low, high = max(first.start, second.start), min(first.stop, second.stop)
    step = math.lcm(first.step, second.step)
    start = next((n for n in range(low, high)[:step] if n in first and n in second), high)
    return range(start, high, step)


def cut(array: Array, box: Box) -> Array:
    return lax.slice(array, [r[0] for r in box], [r[-1] + 1 for r in box], [r.step for r in box])


def are_disjoint(first: Box, second: Box) -> bool:
    """Whether two boxes certainly share no element."""
    return any(
        a[-1] < b[0] or b[-1] < a[0] or (a[0] - b[0]) % math.gcd(a.step, b.step)
        for a, b in zip(first, second, strict=True)
    )


def relative_to(outer: Box, inner: Box) -> Box | None:
    """``inner`` as a part of ``outer``, if it is one."""
    part = []
    for big, small in zip(outer, inner, strict=True):
        if not (small[0] in big and small[-1] in big and (len(small) == 1 or small.step % big.step == 0)):
            return None
        step = small.step // big.step if len(small) > 1 else 1
        part.append(range(big.index(small[0]), big.index(small[-1]) + 1, step))
    return tuple(part)


def box_read(eqn: JaxprEqn) -> Box | None:
    """The box that a ``slice`` reads."""
    if eqn.primitive.name != "slice" or not has_static_shape(eqn.outvars[0]) or not size_of(eqn.outvars[0]):
        return None
    starts, limits = eqn.params["start_indices"], eqn.params["limit_indices"]
    if not has_static_shape(eqn.invars[0]) or not all(isinstance(i, int | np.integer) for i in starts):
        return None
    spans = map(range, starts, limits, eqn.params["strides"] or [1] * len(starts))
    return tuple(span if len(span) > 1 else range(span[0], span[0] + 1) for span in spans)


def locate(update: Update, context: Context) -> Write | None:
    """``update`` as a `Write`, if its indices are constants and treat no element more than a few times."""
    return context.remember((locate, update.eqn), lambda: _locate(update, context))


def _locate(update: Update, context: Context) -> Write | None:
    if not size_of(update.values) or not size_of(update.operand):
        return None
    columns = _index_columns(update, context)
    if columns is None:
        return None
    starts, fits = {}, np.array(True)
    for axis, column in zip(update.indexed_axes, columns, strict=True):
        last = min(update.shape[axis] - update.window[axis], np.iinfo(column.dtype).max)
        start = np.clip(column, 0, last)
        starts[axis] = _compact(start.astype(np.int64))
        if not update.clips and (start != column).any():
            fits = fits & (start == column)
    for axis, lane in update.lanes.items():
        starts[axis] = np.indices(update.batch, sparse=True)[lane]
    if any(start.size > 1 and update.window[axis] > 1 for axis, start in starts.items()):
        return None
    firsts = [int(starts[axis].min()) if axis in starts else 0 for axis in range(len(update.shape))]
    box = tuple(range(first, first + size) for first, size in zip(firsts, update.window, strict=True))
    varying = {axis: start for axis, start in sorted(starts.items()) if start.size > 1}
    as_box = _as_box(update, box, varying) if fits.all() else None
    return as_box or _as_points(update, box, varying, fits)


def _as_box(update: Update, box: Box, varying: dict[int, np.ndarray]) -> Write | None:
    """Each axis of the batch must step evenly along an axis of its own in the operand."""
    spans, sources, reverse = list(box), {}, []
    for axis, start in varying.items():
        steps = np.diff(start.ravel())
        if start.size != max(start.shape) or (steps != steps[0]).any():
            return None
        spans[axis] = range(start.min(), start.max() + 1, abs(steps[0]))
        sources[axis] = start.shape.index(start.size)
        reverse += [axis] * bool(steps[0] < 0)
    if sorted(sources.values()) != [axis for axis, size in enumerate(update.batch) if size > 1]:
        return None
    own_axes = {**update.window_axes, **{axis: update.batch_axes[source] for axis, source in sources.items()}}
    order = [own_axes[axis] for axis in sorted(own_axes)]

    def arrange(values: Array) -> Array:
        values = lax.transpose(values, order + [axis for axis in range(values.ndim) if axis not in order])
        values = values.reshape(sizes(tuple(spans)))
        return lax.rev(values, reverse) if reverse else values

    long_axes = [axis for axis in order if shape_of(update.values)[axis] > 1]
    return Write(update, tuple(spans), arrange, is_in_order=long_axes == sorted(long_axes) and not reverse)


def _as_points(update: Update, box: Box, varying: dict[int, np.ndarray], fits: np.ndarray) -> Write | None:
    extents = [update.shape[axis] for axis in varying]
    if not varying or max(math.prod(extents), update.count) > MAX_FOLDED_ELEMENTS:
        return None
    flat = np.where(fits, np.ravel_multi_index(tuple(varying.values()), extents), -1)
    points = np.broadcast_to(flat, update.batch).ravel()
    # Of several values for one element, a set keeps the last. Any other combiner needs them all.
    rounds = 1 if update.is_set else int(np.bincount(points + 1)[1:].max(initial=1))
    if rounds > _MAX_ROUNDS:
        return None
    box = tuple(range(update.shape[axis]) if axis in varying else span for axis, span in enumerate(box))
    shape = (update.count, *(len(span) for axis, span in enumerate(box) if axis not in varying))
    return Write(
        update, box, lambda values: update.windows(values).reshape(shape), tuple(varying), points, rounds
    )


def _index_columns(update: Update, context: Context) -> list[np.ndarray] | None:
    """Each component of the index vectors, as an array that broadcasts to the batch."""
    if not update.is_scatter:
        if not all(map(context.is_constant, update.index_atoms)):
            return None
        return [np.asarray(context.constant(atom)) for atom in update.index_atoms]
    # The index array of a strided slice is a concatenation of broadcasts, too large to build.
    indices = update.index_atoms[0]
    eqn = context.producer(indices)
    is_joined = eqn and eqn.primitive.name == "concatenate" and eqn.params["dimension"] == len(update.batch)
    columns = []
    for part in eqn.invars if eqn and is_joined else [indices]:
        if (value := _unbroadcast_constant(part, context)) is None:
            return None
        value = np.broadcast_to(value, (*value.shape[:-1], shape_of(part)[-1]))
        columns += list(np.moveaxis(value, -1, 0))
    return columns


def _unbroadcast_constant(atom: Atom, context: Context) -> np.ndarray | None:
    """A constant of the same rank as ``atom`` that broadcasts to it."""
    eqn = context.producer(atom)
    if not eqn or eqn.primitive.name != "broadcast_in_dim":
        return context.constant(atom)
    axes = list(eqn.params["broadcast_dimensions"])
    if axes != sorted(axes) or (value := _unbroadcast_constant(eqn.invars[0], context)) is None:
        return context.constant(atom)
    return np.expand_dims(value, [axis for axis in range(len(shape_of(atom))) if axis not in axes])


def _compact(array: np.ndarray) -> np.ndarray:
    """``array`` cut to length one along each axis along which it does not vary."""
    array = np.asarray(array)
    for axis in range(array.ndim):
        first = array.take([0], axis)
        array = first if (array == first).all() else array
    return array
