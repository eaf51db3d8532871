"""Sums, products and sorts along short axes stay in XLA's own loops.

XLA hands them to a library that is made for long rows. Between the updates of a simulation, a sum over
three components or nine directions then takes longer than all the rest.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.core import JaxprEqn

from jax_clusterjit import _compat
from jax_clusterjit._ir import Context, Replacement
from jax_clusterjit._ir.context import is_plain_array
from jax_clusterjit._passes.scatter import cost
from jax_clusterjit._passes.scatter.judge import Judge
from jax_clusterjit._passes.scatter.update import VECTORISED, dtype_of, shape_of, size_of

SUBJECTS = frozenset({"dot_general", "reduce_sum", "sort"})
_COMPONENTS = 8


def is_subject(eqn: JaxprEqn) -> bool:
    """Whether ``eqn`` sums the few components of many vectors, which is reason enough to run the passes."""
    if eqn.primitive.name != "reduce_sum" or not _has_plain_floats(eqn):
        return False
    shape, size = shape_of(eqn.invars[0]), size_of(eqn.invars[0])
    is_short = len(shape) - 1 in eqn.params["axes"] and 1 < size // size_of(eqn.outvars[0]) <= _COMPONENTS
    return is_short and size >= cost.libraries.LIBRARY_ELEMENTS


def fuse_short_axes(eqn: JaxprEqn, context: Context, judge: Judge) -> Replacement | None:
    """A sum is a ``reduce``, a product is a sum of products, and a sort counts what goes before each key."""
    name = eqn.primitive.name
    if name == "reduce_sum" and _has_plain_floats(eqn):
        estimate = cost.libraries.reduction(eqn, context)
        compute = functools.partial(_sum, eqn.params["axes"])
    elif name == "dot_general" and is_plain_product(eqn):
        estimate, compute = cost.libraries.product(eqn), functools.partial(sum_of_products, eqn)
    elif name == "sort" and is_short_sort(eqn):
        estimate, compute = cost.libraries.sort(eqn), functools.partial(sort_by_counting, eqn)
    else:
        return None
    if not (
        context.depends_on_inputs(eqn.outvars[0])
        and judge.accepts_routine("fuse_short_axes", eqn, estimate, context)
    ):
        return None
    return Replacement(compute, eqn.invars)


def is_plain_product(dot: JaxprEqn) -> bool:
    """Whether ``dot`` is of floats of one width, and names no algorithm."""
    return _has_plain_floats(dot) and isinstance(dot.params["precision"], tuple | None)


def sum_of_products(dot: JaxprEqn, *operands: Array) -> Array:
    """A matrix product on arrays with the axes (batch, rows, terms, columns)."""
    contracted, batch = dot.params["dimension_numbers"]
    matrices = []
    for array, summed, shared in zip(operands, contracted, batch, strict=True):
        free = [axis for axis in range(array.ndim) if axis not in (*summed, *shared)]
        groups = (shared, summed, free) if matrices else (shared, free, summed)
        sizes = [math.prod(array.shape[axis] for axis in axes) for axes in groups]
        matrices.append(lax.transpose(array, [axis for axes in groups for axis in axes]).reshape(sizes))
    terms = matrices[0][..., None] * matrices[1][:, None]
    return _sum([2], terms).reshape(shape_of(dot.outvars[0]))


def is_plain_sort(sort: JaxprEqn) -> bool:
    """Whether the operands are arrays of the usual numbers.

    In a ``shard_map``, JAX 0.10 lets a payload stay typed as equal on all devices when its keys differ.
    """
    avals: list[Any] = [atom.aval for atom in sort.invars]
    return all(
        is_plain_array(aval) and aval.size and aval.dtype in VECTORISED and aval.mat == avals[0].mat
        for aval in avals
    )


def is_short_sort(sort: JaxprEqn) -> bool:
    """Whether ``sort`` has one right result, and may compare all pairs."""
    length = shape_of(sort.invars[0])[sort.params["dimension"]]
    return is_plain_sort(sort) and sort.params["is_stable"] and length <= cost.libraries.FUSED_TERMS


def sort_by_counting(sort: JaxprEqn, *operands: Array) -> list[Array]:
    """An element goes to the place that is the number of those before it. NaN is the largest key."""
    axis = sort.params["dimension"]
    arrays = [jnp.moveaxis(array, axis, -1) for array in operands]
    places = lax.iota(np.int32, arrays[0].shape[-1])
    is_before = places < places[:, None]
    for keys in reversed(arrays[: sort.params["num_keys"]]):
        own, other = keys[..., None], keys[..., None, :]
        is_less = (other < own) | (jnp.isnan(own) & ~jnp.isnan(other))
        is_before = is_less | (is_before & ((other == own) | jnp.isnan(own)))
    targets = is_before.sum(-1, dtype=np.int32)
    sources = jnp.where(targets[..., None, :] == places[:, None], places, 0).sum(-1, dtype=np.int32)
    return [jnp.moveaxis(jnp.take_along_axis(array, sources, -1, mode="clip"), -1, axis) for array in arrays]


def _sum(axes: Sequence[int], array: Array) -> Array:
    """Spelled so that XLA does not offer it to the library."""
    array, start = _compat.vary_together(array, np.zeros((), array.dtype))
    return lax.reduce(array, start, lambda total, term: lax.sub(total, lax.neg(term)), axes)


def _has_plain_floats(eqn: JaxprEqn) -> bool:
    atoms = (*eqn.invars, *eqn.outvars)
    if not all(is_plain_array(atom.aval) and size_of(atom) for atom in atoms):
        return False
    return {dtype_of(atom).name for atom in atoms} in ({"float32"}, {"float64"})
