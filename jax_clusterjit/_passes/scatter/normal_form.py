"""Simplifications that XLA would make too, made early because they hide updates from the rules."""

import functools
import itertools
from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.core import JaxprEqn

from jax_clusterjit._compat import Atom
from jax_clusterjit._ir import Context, Replacement
from jax_clusterjit._passes.scatter import cost, regions
from jax_clusterjit._passes.scatter.judge import Judge
from jax_clusterjit._passes.scatter.update import UPDATES, Update, has_static_shape, shape_of


def normalize(eqn: JaxprEqn, context: Context) -> Replacement | None:
    if eqn.primitive.name in ("dynamic_slice", "gather"):
        return _read_to_slice(eqn, context)
    if eqn.primitive.name == "split" and has_static_shape(eqn.invars[0]):
        return Replacement(functools.partial(_slices, eqn.params["sizes"], eqn.params["axis"]), eqn.invars)
    if _is_identity(eqn):
        return Replacement.by(eqn.invars[0])
    # ``vmap`` transposes what one ``scan`` stacks, and transposes it back for the next.
    if eqn.primitive.name == "transpose" and (inner := context.producer(eqn.invars[0])):
        undoes = np.array_equal(inner.params.get("permutation", ()), np.argsort(eqn.params["permutation"]))
        return Replacement.by(inner.invars[0]) if inner.primitive is eqn.primitive and undoes else None
    # XLA aborts if it finds one of these under a ``rev``, as it may once a neighbour is rewritten.
    if (update := Update.of(eqn)) and update.is_scatter and not (update.indexed_axes or update.batch):
        return _whole_write(update)
    # A batched ``cond`` selects between each operand and its ``stop_gradient``.
    if eqn.primitive.name == "select_n" and len({id(_origin(case, context)) for case in eqn.invars[1:]}) == 1:
        return Replacement.by(eqn.invars[1])
    return None


def gather_to_slice(eqn: JaxprEqn, context: Context, judge: Judge) -> Replacement | None:
    """The gradient of a write to a strided slice gathers that slice, element by element."""
    if eqn.primitive.name != "gather" or not all(map(has_static_shape, eqn.invars)):
        return None
    if not cost.stencils.grids(eqn.invars[0]) or (back := Update.undoing(eqn)).count < 2:
        return None
    if judge.is_partitioned(context) or not ((read := regions.locate(back, context)) and read.is_in_order):
        return None
    return Replacement(lambda x: regions.cut(x, read.box).reshape(shape_of(back.values)), [back.operand])


def _slices(sizes: Sequence[int], axis: int, array: Array) -> list[Array]:
    ends = itertools.pairwise(itertools.accumulate(sizes, initial=0))
    return [lax.slice_in_dim(array, start, stop, axis=axis) for start, stop in ends]


def _whole_write(update: Update) -> Replacement | None:
    if update.window != update.shape:
        return None
    return Replacement(lambda old, new: update.combine(old, new.reshape(old.shape)), update.operands[:2])


def _is_identity(eqn: JaxprEqn) -> bool:
    if eqn.primitive.name == "convert_element_type":
        old, new = (atom.aval for atom in (*eqn.invars, *eqn.outvars))
        return eqn.params["sharding"] is None and old.dtype == new.dtype  # pyright: ignore[reportAttributeAccessIssue]
    return eqn.primitive.name in ("stop_gradient", "copy")


def _origin(atom: Atom, context: Context) -> Atom:
    while (eqn := context.producer(atom)) and _is_identity(eqn):
        atom = eqn.invars[0]
    return atom


def _read_to_slice(eqn: JaxprEqn, context: Context) -> Replacement | None:
    """A read of one constant window is a ``slice``. That matters if it is large, or beside an update."""
    array, *index_atoms = eqn.invars
    neighbours = [context.producer(array), *context.consumers(array)[-2:]]
    is_beside_update = any(other and other.primitive.name in UPDATES for other in neighbours)
    if not (is_beside_update or cost.stencils.grids(eqn.outvars[0])):
        return None
    if not all(map(has_static_shape, (array, *eqn.outvars))) or not all(
        map(context.is_constant, index_atoms)
    ):
        return None
    shape, window = shape_of(array), eqn.params["slice_sizes"]
    axes = range(len(shape))
    if eqn.primitive.name == "gather":
        axes = eqn.params["dimension_numbers"].start_index_map
        if len(shape_of(index_atoms[0])) != 1:
            return None
    given = [int(start) for atom in index_atoms for start in np.ravel(context.constant(atom))]  # pyright: ignore
    starts = [dict(zip(axes, given, strict=True)).get(axis, 0) for axis in range(len(shape))]
    limits = [start + extent for start, extent in zip(starts, window, strict=True)]
    if min(starts, default=0) < 0 or any(limit > size for limit, size in zip(limits, shape, strict=True)):
        return None

    def compute(array: Array) -> Array:
        return jnp.reshape(lax.slice(array, starts, limits), shape_of(eqn.outvars[0]))

    return Replacement(compute, [array])
