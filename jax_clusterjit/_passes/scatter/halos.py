"""A stencil on an array that is split over devices trades halos, where XLA would gather the whole array.

XLA infers shardings from the operations. So that it infers the same ones, the rule joins only arrays
that are already split alike.
"""

import functools
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.core import JaxprEqn

from jax_clusterjit._compat import Atom
from jax_clusterjit._ir import Context, Replacement
from jax_clusterjit._passes.scatter import cost, dataflow, forms, regions
from jax_clusterjit._passes.scatter.fence import fenced
from jax_clusterjit._passes.scatter.judge import Judge
from jax_clusterjit._passes.scatter.update import Update, has_static_shape, shape_of, size_of

_MAX_HALO = 16  # Both sides together.
_MAX_EQUATIONS = 256


def shift_and_select(update: Update, context: Context, judge: Judge) -> Replacement | None:
    """``x.at[box].set(f(y[other]))`` is ``where(in_box, f(shift(y)), x)``, if ``f`` is elementwise."""
    write = regions.locate(update, context) if update.count == 1 and judge.is_partitioned(context) else None
    if write is None or shape_of(update.values) != regions.sizes(write.box):
        return None
    if not (axes := regions.partial_axes(write.box, update.shape)) or not (
        sources := _sources(update, context)
    ):
        return None
    sharding = judge.sharding(update.operand, context)
    others = [atom for atom in sources.values() if atom is not update.operand and size_of(atom) > 1]
    # If the operand is whole on each device, XLA might split the shifts, which needed no exchange.
    if not (sharding and any(sharding)) or any(judge.sharding(atom, context) != sharding for atom in others):
        return None
    split_axes = [axis for axis in axes if sharding[axis]]
    estimate = cost.updates.shifting(update, bool(split_axes), context)
    if not judge.accepts("shift_and_select", [update], estimate, context, keeps_shardings=True):
        return None

    def compute(array: Array, *arrays: Array) -> Array:
        given, known = dict(zip(sources, arrays, strict=True)), {}

        def lifted(atom: Atom, offsets: tuple[int, ...]) -> Array:
            """``atom`` from ``offsets`` on, in the operand's shape."""
            key, eqn = (id(atom), offsets), context.producer(atom)
            if key not in known:
                known[key] = (
                    _shifted(given[id(atom)], offsets, split_axes, array)
                    if id(atom) in given
                    else apply(eqn, offsets)
                )
            return known[key]

        def apply(eqn: Any, offsets: tuple[int, ...]) -> Array:
            if box := regions.box_read(eqn):
                return lifted(eqn.invars[0], tuple(n + span[0] for n, span in zip(offsets, box, strict=True)))
            return eqn.primitive.bind(*(lifted(atom, offsets) for atom in eqn.invars), **eqn.params)

        values = lifted(update.values, tuple(-span[0] for span in write.box))
        masks = [forms.in_span(array.shape, axis, write.box[axis]) for axis in axes]
        return jnp.where(functools.reduce(jnp.logical_and, masks), update.combine(array, values), array)

    replacement = Replacement(compute, [update.operand, *sources.values()])
    return fenced(replacement) if judge.should_hold(update.result, context) else replacement


def _sources(update: Update, context: Context) -> dict[int, Atom] | None:
    """The scalars and whole arrays that the values are made of, by the identity of what they stand for."""
    sources: dict[int, Atom] = {}
    eqns: dict[int, JaxprEqn] = {}
    pending = [update.values]
    while pending:
        atom = pending.pop()
        scalar, eqn = dataflow.strip(atom, dataflow.RESHAPES, context), context.producer(atom)
        if not has_static_shape(scalar) or not has_static_shape(atom) or len(eqns) > _MAX_EQUATIONS:
            return None
        if size_of(scalar) == 1 or shape_of(atom) == update.shape:
            sources[id(atom)] = scalar if size_of(scalar) == 1 else atom
        elif not (eqn and _commutes_with_shifts(eqn, update)):
            return None
        elif id(eqn) not in eqns:
            eqns[id(eqn)] = eqn
            pending += eqn.invars
    # A slice that has another use would still trade its own halo.
    inner = [eqn.outvars[0] for eqn in eqns.values()]
    readers = {id(reader) for var in inner for reader in context.consumers(var)}
    return sources if readers <= {*eqns, id(update.eqn)} and not any(map(context.is_output, inner)) else None


def _commutes_with_shifts(eqn: JaxprEqn, update: Update) -> bool:
    shape = shape_of(eqn.outvars[0])
    if len(shape) != len(update.shape) or np.abs(np.subtract(update.shape, shape)).max() > _MAX_HALO:
        return False
    if box := regions.box_read(eqn):
        return all(span.step == 1 for span in box) and all(
            np.less_equal(shape_of(eqn.invars[0]), update.shape)
        )
    return eqn.primitive.name in dataflow.ELEMENTWISE and all(shape_of(a) in (shape, ()) for a in eqn.invars)


def _shifted(source: Array, offsets: Sequence[int], split_axes: Sequence[int], like: Array) -> Array:
    if source.size == 1:
        return jnp.broadcast_to(source.reshape(()), like.shape)
    # Across devices first, so that the diagonal neighbours share one exchange.
    for axes in (*([axis] for axis in split_axes), {*range(source.ndim)} - {*split_axes}):
        moves = [n if axis in axes else 0 for axis, n in enumerate(offsets)]
        if any(moves):
            # Not one pad by ``(-n, n)``: XLA drops a pad that keeps its shape if it splits only the result.
            wide = lax.pad(source, np.zeros((), source.dtype), [(max(0, -n), max(0, n), 0) for n in moves])
            starts = [max(0, n) for n in moves]
            source = lax.slice(wide, starts, np.add(starts, like.shape).tolist())
    return source
