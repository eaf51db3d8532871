"""Whether indices that are not known until the program runs are sure to be equal."""

import numpy as np
from jax.extend.core import JaxprEqn

from jax_clusterjit._compat import Atom
from jax_clusterjit._ir import Context
from jax_clusterjit._passes.scatter import dataflow
from jax_clusterjit._passes.scatter.update import Update, shape_of

_MAX_DEPTH = 6


def scalars(update: Update, context: Context) -> dict[int, Atom]:
    """Where an update of one window starts along each indexed axis, if those are values of their own."""
    parts = update.index_atoms
    if update.is_scatter and (eqn := context.producer(parts[0])) and eqn.primitive.name == "concatenate":
        parts = eqn.invars
    if update.count > 1 or len(parts) != len(update.indexed_axes):
        return {}
    pairs = zip(update.indexed_axes, parts, strict=True)
    return {axis: dataflow.strip(part, dataflow.RESHAPES, context) for axis, part in pairs}


def reads_own_window(read: JaxprEqn, update: Update, context: Context) -> bool:
    """Whether ``read`` takes from the operand of ``update`` the one window that it writes."""
    name, starts = read.primitive.name, scalars(update, context)
    if name not in ("slice", "dynamic_slice") or read.invars[0] is not update.operand:
        return False
    if shape_of(read.outvars[0]) != update.window or not starts.keys() >= {*update.moving_axes}:
        return False
    if name == "slice":
        return all(
            context.constant(starts[axis]) == read.params["start_indices"][axis]
            for axis in update.moving_axes
        )
    return all(_are_equal(read.invars[1 + axis], starts[axis], context) for axis in update.moving_axes)


def _are_equal(first: Atom, second: Atom, context: Context, depth: int = 0) -> bool:
    """JAX wraps a negative index anew for each use."""
    if first is second:
        return True
    values = [context.constant(atom) for atom in (first, second)]
    if values[0] is not None and values[1] is not None:
        return values[0].dtype.kind in "biu" and np.array_equal(values[0], values[1])
    one, other = context.producer(first), context.producer(second)
    if not (one and other and depth < _MAX_DEPTH and one.primitive is other.primitive):
        return False
    if one.primitive.name not in dataflow.FUSIBLE or first.aval != second.aval or one.params != other.params:
        return False
    pairs = zip(one.invars, other.invars, strict=False)
    return len(one.invars) == len(other.invars) and all(
        _are_equal(a, b, context, depth + 1) for a, b in pairs
    )
