"""A mask that marks a few places need not be built, nor the array that it chooses from passed over.

Programs make such masks with ``arange(n) == i``. JAX makes one in the derivative of every ``x.at[i].set(v)``
whose indices may repeat, and a ``scan`` then saves it whole for each trip.
"""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.core import JaxprEqn

from jax_clusterjit._compat import Atom
from jax_clusterjit._ir import Context, Replacement
from jax_clusterjit._ir.context import is_plain_array
from jax_clusterjit._ir.retracing import bind
from jax_clusterjit._passes.scatter import cost, dataflow, stacks
from jax_clusterjit._passes.scatter.judge import Judge
from jax_clusterjit._passes.scatter.update import Update, dtype_of, shape_of, size_of


class _Places(NamedTuple):
    """Where a mask is ``value``: at a ``number`` of positions along ``axes``, and all along the others."""

    value: bool
    axes: list[int]
    number: int
    operands: list[Atom]
    # From the operands, the positions along each of the axes. One that is -1 marks nothing.
    positions: Callable[..., list[Array]]
    # The elements of the array that is filled to make the mask, if any is.
    filled: int = 0


def select_to_update(eqn: JaxprEqn, context: Context, judge: Judge) -> Replacement | None:
    """``where(marks, new, old)`` is ``old.at[places].set(new[places])``."""
    if eqn.primitive.name != "select_n" or not is_plain_array(eqn.outvars[0].aval):
        return None
    mask, *cases = eqn.invars
    if dtype_of(mask) != np.bool_ or not cost.marks.is_large(mask) or not (places := _places(mask, context)):
        return None
    old, new = cases if places.value else cases[::-1]
    shape = shape_of(old)
    is_in_place = judge.may_overwrite(old, eqn, context)
    estimate = cost.marks.updating(eqn, places.axes, places.number, places.filled, is_in_place, context)
    if not judge.accepts_routine("select_to_update", eqn, estimate, context):
        return None

    def compute(old: Array, new: Array, *operands: Array) -> Array:
        positions = dict(zip(places.axes, places.positions(*operands), strict=True))
        index = tuple(positions.get(axis, slice(None)) for axis in range(len(shape)))
        values = new.at[index].get(mode="clip", wrap_negative_indices=False)
        return old.at[index].set(values, mode="drop", wrap_negative_indices=False)

    return Replacement(compute, [old, new, *places.operands])


def _places(mask: Atom, context: Context) -> _Places | None:
    source, own_axes = dataflow.unbroadcast(mask, context)
    if not (found := stacks.origin(source, context)):
        return None
    places = _compared(found.atom, found.context) or _written(found.atom, found.context)
    axes = {own: axis for axis, own in own_axes.items()}
    operands = [found.name_here(atom) for atom in places.operands] if places else [None]
    if not places or not all(operands) or not axes.keys() >= {*places.axes}:
        return None
    return places._replace(axes=[axes[own] for own in places.axes], operands=list(filter(None, operands)))


def _compared(mask: Atom, context: Context) -> _Places | None:
    """``arange(n) == i``, where each lane may have an ``i`` of its own."""
    eqn = context.producer(mask)
    if not eqn or eqn.primitive.name not in ("eq", "ne") or dtype_of(eqn.invars[0]).kind not in "iu":
        return None
    sides = [dataflow.unbroadcast(atom, context) for atom in eqn.invars]
    for (ramp, along), (index, lanes) in (sides, sides[::-1]):
        counts = context.constant(ramp) if len(along) == 1 and along.keys().isdisjoint(lanes) else None
        if counts is not None and np.array_equal(counts.ravel(), np.arange(counts.size)):
            axes = [*sorted(lanes, key=lanes.__getitem__), *along]
            positions = functools.partial(_lane_positions, counts.size)
            return _Places(eqn.primitive.name == "eq", axes, size_of(index), [index], positions)
    return None


def _lane_positions(length: int, index: Array) -> list[Array]:
    index = jnp.squeeze(index)
    position = jnp.where((index >= 0) & (index <= length - 1), index.astype(np.int32), -1)
    return [*jnp.indices(index.shape, np.int32), position]


def _written(mask: Atom, context: Context) -> _Places | None:
    """``zeros.at[i].set(True)``, or a comparison with zero of ``zeros.at[i].set(nonzero)``."""
    eqn, value = context.producer(mask), True
    if eqn and eqn.primitive.name in ("eq", "ne") and dataflow.uniform_value(eqn.invars[1], context) == 0:
        if shape_of(eqn.invars[0]) != shape_of(mask):
            return None
        mask, value = eqn.invars[0], eqn.primitive.name == "ne"
    update = Update.of(context.producer(mask))
    if not (update and update.is_set and _writes_whole_slices(update) and update.dtype.kind in "biu"):
        return None
    written = context.constant(dataflow.strip(update.values, dataflow.RESHAPES, context))
    if written is None or not written.all() or dataflow.uniform_value(update.operand, context) != 0:
        return None
    positions = functools.partial(_update_positions, update)
    axes = [*update.indexed_axes, *update.lanes]
    return _Places(value, axes, update.count, [*update.index_atoms], positions, size_of(mask))


def _update_positions(update: Update, indices: Array) -> list[Array]:
    corners, written = update.corners(indices)
    return [jnp.where(written, corner, -1) for corner in corners.values()]


def _writes_whole_slices(update: Update) -> bool:
    """Whether each window is one position along the indexed axes, and all of every other."""
    sizes = enumerate(update.shape)
    whole = tuple(1 if axis in (*update.indexed_axes, *update.lanes) else size for axis, size in sizes)
    is_plain = is_plain_array(update.operand.aval) and 0 < size_of(update.operand) < 2**31
    return update.is_scatter and is_plain and bool(update.indexed_axes) and update.window == whole


def read_back(eqn: JaxprEqn, context: Context, judge: Judge) -> Replacement | None:
    """``zeros.at[i].set(v)[i]`` gives each index the last of the values that have it."""
    if eqn.primitive.name != "gather" or not (update := Update.of(context.producer(eqn.invars[0]))):
        return None
    if not (_writes_whole_slices(update) and size_of(update.values) and (update.is_set or update.turns == 1)):
        return None
    read = Update.undoing(eqn)
    if (
        eqn.invars[1] is not update.index_atoms[0]
        or read.dnums != update.dnums
        or read.window != update.window
    ):
        return None
    if dataflow.uniform_value(update.operand, context) is None or not context.is_used_once(update.result):
        return None
    extent = size_of(update.operand) // math.prod(update.window)
    by_pairs, estimate = cost.marks.reading_back(update, extent)
    if not judge.accepts("read_back", [update], estimate, context):
        return None

    def compute(zeros: Array, values: Array, indices: Array) -> Array:
        rows, written = update.rows(indices)
        numbers = jnp.where(written, lax.iota(np.int32, update.count), -1)
        if update.turns == 1:
            last = numbers
        elif by_pairs:
            last = jnp.where(rows[:, None] == rows, numbers, -1).max(1)
        else:
            last = jnp.full(extent, -1, np.int32).at[rows].max(numbers)[rows]
        if eqn.params["mode"] == lax.GatherScatterMode.FILL_OR_DROP:
            last = jnp.where(read.rows(indices)[1], last, -1)
        order = [*update.batch_axes, *update.window_axes.values()]
        windows = lax.transpose(values, order)
        lasts = jnp.take(windows.reshape(update.count, -1), last, 0, mode="clip").reshape(windows.shape)
        is_written = lax.broadcast_in_dim((last >= 0).reshape(update.batch), values.shape, update.batch_axes)
        (old,) = bind(eqn, zeros, indices)
        return lax.select(
            is_written, update.combine(old, lax.transpose(lasts, np.argsort(order).tolist())), old
        )

    return Replacement(compute, update.operands)
