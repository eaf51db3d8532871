"""A stencil on an array that is split over devices trades halos, where XLA would gather the whole array.

XLA infers shardings from the operations. So that it infers the same ones, the rule joins only arrays
that are already split alike.
"""

import functools
import math
from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.core import JaxprEqn

from jax_clusterjit._compat import Atom, Sharding
from jax_clusterjit._ir import Context, Replacement
from jax_clusterjit._passes.scatter import collectives, cost, dataflow, forms, regions
from jax_clusterjit._passes.scatter.fence import fenced
from jax_clusterjit._passes.scatter.judge import Judge
from jax_clusterjit._passes.scatter.update import Update, has_static_shape, shape_of, size_of

Offsets = tuple[int, ...]
_Shifted = tuple[int, Offsets]  # The identity of an array, and where the operand's first element lies in it.

_MAX_HALO = 16  # Both sides together.
_MAX_EQUATIONS = 256


def shift_and_select(update: Update, context: Context, judge: Judge) -> Replacement | None:
    """``x.at[box].set(f(y[other]))`` is ``where(in_box, f(shift(y)), x)``, if ``f`` is elementwise."""
    write = regions.locate(update, context) if update.count == 1 and judge.is_partitioned(context) else None
    if write is None or shape_of(update.values) != regions.sizes(write.box):
        return None
    axes, stencil = regions.partial_axes(write.box, update.shape), _stencil(update, context)
    if not axes or not stencil:
        return None
    sources, eqns = stencil
    sharding = judge.sharding(update.operand, context)
    others = [atom for atom in sources.values() if atom is not update.operand and size_of(atom) > 1]
    # If the operand is whole on each device, XLA might split the shifts, which needed no exchange.
    if not (sharding and any(sharding)) or any(judge.sharding(atom, context) != sharding for atom in others):
        return None
    split_axes = [axis for axis in axes if sharding[axis]]
    terms = _terms(update.values, tuple(-span[0] for span in write.box), sources, context)
    shifts = [key for key, (eqn, _) in terms.items() if eqn is None and size_of(sources[key[0]]) > 1]
    exchanges = _exchanges(shifts, update.shape, sharding)
    if exchanges > collectives.least_for(update, eqns, sharding, context) or not judge.splits_one_way(
        sharding, size_of(update.operand)
    ):
        judge.decline(update.eqn, "shift_and_select could add a collective")
        return None
    estimate = cost.updates.shifting(update, bool(split_axes), context)
    if not judge.accepts("shift_and_select", [update], estimate, context, keeps_shardings=True):
        return None

    def compute(array: Array, *arrays: Array) -> Array:
        stored, lifted = dict(zip(sources, arrays, strict=True)), {}
        for (key, offsets), (eqn, operands) in terms.items():
            lifted[key, offsets] = (
                eqn.primitive.bind(*map(lifted.get, operands), **eqn.params)
                if eqn
                else _shift(stored[key], offsets, update.shape, split_axes)
            )
        *_, values = lifted.values()
        masks = [forms.in_span(array.shape, axis, write.box[axis]) for axis in axes]
        return jnp.where(functools.reduce(jnp.logical_and, masks), update.combine(array, values), array)

    replacement = Replacement(compute, [update.operand, *sources.values()])
    return fenced(replacement) if judge.should_hold(update.result, context) else replacement


def _stencil(update: Update, context: Context) -> tuple[dict[int, Atom], list[JaxprEqn]] | None:
    """The scalars and whole arrays behind the values, by what they stand for, and the steps between."""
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
    is_private = readers <= {*eqns, id(update.eqn)} and not any(map(context.is_output, inner))
    return (sources, list(eqns.values())) if is_private else None


def _terms(
    values: Atom, origin: Offsets, sources: dict[int, Atom], context: Context
) -> dict[_Shifted, tuple[JaxprEqn | None, list[_Shifted]]]:
    """The sources and elementwise steps at each shift that is needed, each after its operands."""
    terms = {}

    def visit(atom: Atom, offsets: Offsets) -> _Shifted:
        eqn = None if id(atom) in sources else context.producer(atom)
        if eqn and (box := regions.box_read(eqn)):
            return visit(eqn.invars[0], tuple(n + span[0] for n, span in zip(offsets, box, strict=True)))
        if (key := (id(atom), offsets)) not in terms:
            terms[key] = eqn, [visit(operand, offsets) for operand in (eqn.invars if eqn else ())]
        return key

    visit(values, origin)
    return terms


def _exchanges(shifts: Sequence[_Shifted], shape: Sequence[int], sharding: Sharding) -> float:
    """How many collectives `_shift` takes for all of these."""
    moves = set()
    for key, offsets in shifts:
        across = [n if sharding[axis] else 0 for axis, n in enumerate(offsets)]
        if any(abs(n) * collectives.devices_along(sharding, a) > shape[a] for a, n in enumerate(across)):
            return math.inf  # It reaches past the next device.
        moves.update((key, *across[: axis + 1]) for axis, n in enumerate(across) if n)
    return len(moves)


def _commutes_with_shifts(eqn: JaxprEqn, update: Update) -> bool:
    shape = shape_of(eqn.outvars[0])
    if len(shape) != len(update.shape) or np.abs(np.subtract(update.shape, shape)).max() > _MAX_HALO:
        return False
    if box := regions.box_read(eqn):
        return all(span.step == 1 for span in box) and all(
            np.less_equal(shape_of(eqn.invars[0]), update.shape)
        )
    return eqn.primitive.name in dataflow.ELEMENTWISE and all(shape_of(a) in (shape, ()) for a in eqn.invars)


def _shift(source: Array, offsets: Offsets, shape: tuple[int, ...], split_axes: Sequence[int]) -> Array:
    """``source`` from ``offsets`` on, in the operand's shape."""
    if source.size == 1:
        return jnp.broadcast_to(source.reshape(()), shape)
    # Across devices first, so that the diagonal neighbours share one exchange.
    for axes in (*([axis] for axis in split_axes), {*range(source.ndim)} - {*split_axes}):
        moves = [n if axis in axes else 0 for axis, n in enumerate(offsets)]
        if any(moves):
            # Not one pad by ``(-n, n)``: XLA drops it if the result alone is split.
            padding, starts = [(max(0, -n), max(0, n), 0) for n in moves], [max(0, n) for n in moves]
            wide = lax.pad(source, np.zeros((), source.dtype), padding)
            source = lax.slice(wide, starts, np.add(starts, shape).tolist())
    return source
