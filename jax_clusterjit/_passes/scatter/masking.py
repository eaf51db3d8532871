"""A choice between an updated array and the old one becomes a choice of what to write."""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.extend.core import JaxprEqn, jaxpr_as_fun

from jax_clusterjit._compat import Atom
from jax_clusterjit._ir import Context, Replacement
from jax_clusterjit._ir.bodies import bodies
from jax_clusterjit._ir.context import is_plain_array
from jax_clusterjit._ir.retracing import select_lanes, while_operands
from jax_clusterjit._passes.scatter import dataflow
from jax_clusterjit._passes.scatter.judge import Judge
from jax_clusterjit._passes.scatter.update import ANY_INDICES, Update

# The value that leaves an integer as it is. No float has one, since XLA's arithmetic flushes subnormals.
_NEUTRAL = {"scatter-add": 0, "scatter-sub": 0, "scatter-mul": 1}
_MAX_DEPTH = 64


class _Guard(NamedTuple):
    """Holds where ``which``, broadcast along all but ``axes``, equals ``case``."""

    which: Atom
    axes: dict[int, int]
    case: int
    cases: int

    def mask(self, which: Array) -> tuple[Array, dict[int, int]]:
        """A select takes the nearest case for a number that is out of range."""
        nearest = which if which.dtype == bool else jnp.clip(which, 0, self.cases - 1)
        return nearest == self.case, self.axes


_Guarded = tuple[Update, list[_Guard]]


def expose_lane_selects(eqn: JaxprEqn, context: Context, judge: Judge) -> Replacement | None:
    """A batched ``while`` runs while any lane does, and keeps the old carry of the other lanes.

    JAX adds those selects at lowering. Written out, they are open to `mask_update`.
    """
    if eqn.primitive.name != "while" or eqn.params["cond_jaxpr"].effects:
        return None
    has_lanes = eqn.params["cond_jaxpr"].out_avals[0].shape
    inside = Context(eqn.params["body_jaxpr"], context, eqn)
    buffers = filter(
        None, (updates_between(old, new, inside) for old, new in dataflow.carries(eqn) if has_lanes)
    )
    if not any(
        judge.would_accept(updates[0].operands, judge.model.masking(updates), inside, keeps_shardings=True)
        for updates in buffers
    ):
        return None
    return masked_while(eqn)


def masked_while(
    eqn: JaxprEqn, steps: int = 1, hold: Callable[..., Sequence[Array]] = lambda *xs: xs
) -> Replacement:
    """A ``while`` of so many steps to a trip. Each keeps the old carry wherever the loop has ended."""
    cond, body = bodies(eqn)

    def loop(*operands: Array) -> list[Array]:
        cond_consts, body_consts, first = while_operands(eqn, operands)

        def live(carry: Sequence[Array]) -> Array:
            return jaxpr_as_fun(cond.jaxpr)(*cond_consts, *carry)[0]

        def trip(carry: list[Array]) -> list[Array]:
            for _ in range(steps):
                news = jaxpr_as_fun(body.jaxpr)(*body_consts, *carry)
                carry = list(hold(*map(functools.partial(select_lanes, live(carry)), news, carry)))
            return carry

        return lax.while_loop(lambda carry: live(carry).any(), trip, first)

    return Replacement(loop, eqn.invars)


def mask_update(eqn: JaxprEqn, context: Context, judge: Judge) -> Replacement | None:
    """``where(p, x.at[i].set(v), x)`` is ``x.at[where(p, i, out_of_bounds)].set(v)``."""
    if eqn.primitive.name != "select_n":
        return None
    base, chain = _peel(eqn.outvars[0], context)
    if not chain:
        return _undo_update(eqn, context, judge)
    updates = [update for update, _ in chain]
    # A scatter that only gets other indices is split over devices as it was, if they index no split axis.
    same = all(_masks_whole_windows(update, guard.axes) for update, guards in chain for guard in guards)
    if same and judge.is_partitioned(context) and (sharding := judge.sharding(base, context)):
        same = not any(sharding[axis] for update in updates for axis in update.indexed_axes)
    if not judge.accepts(
        "mask_the_update", updates, judge.model.masking(updates), context, keeps_shardings=same
    ):
        return None
    atoms = [atom for update, guards in chain for atom in (*update.operands[1:], *(g.which for g in guards))]

    def compute(array: Array, *operands: Array) -> Array:
        remaining = iter(operands)
        for update, guards in chain:
            values, *index_arrays = (next(remaining) for _ in update.operands[1:])
            masks = [guard.mask(next(remaining)) for guard in guards]
            array = _apply_masked(update, masks, array, values, index_arrays)
        return array

    return Replacement(compute, [base, *atoms])


def _undo_update(eqn: JaxprEqn, context: Context, judge: Judge) -> Replacement | None:
    """Where the updated array has other readers, the old values are written back after them."""
    if len(eqn.invars) != 3:
        return None
    for case, (old, new) in enumerate([eqn.invars[1:], eqn.invars[:0:-1]]):
        guard = _Guard(*dataflow.unbroadcast(eqn.invars[0], context), case, cases=2)
        updates = updates_between(old, new, context)
        if updates and all(_masks_whole_windows(update, guard.axes) or not guard.axes for update in updates):
            chain = {id(eqn), *(id(update.eqn) for update in updates)}
            copies = sum(_outlives(array, chain, context) for array in (old, *(u.result for u in updates)))
            if not judge.accepts(
                "undo_the_update", updates, judge.model.undoing(updates, copies, context), context
            ):
                return None
            indices = [atom for update in updates for atom in update.index_atoms]
            return Replacement(functools.partial(_restore, updates, guard), [old, new, guard.which, *indices])
    return None


def _outlives(array: Atom, chain: set[int], context: Context) -> bool:
    """Whether something outside ``chain`` needs all of ``array``, so that it cannot be overwritten."""
    readers = (eqn for eqn in context.consumers(array) if id(eqn) not in chain)
    return context.is_output(array) or not all(dataflow.is_small_reader(eqn, array) for eqn in readers)


def _restore(
    updates: list[Update], guard: _Guard, old: Array, new: Array, which: Array, *indices: Array
) -> Array:
    remaining = iter(indices)
    for update in updates:
        own, (mask, axes) = [next(remaining) for _ in update.index_atoms], guard.mask(which)
        saved = update.read(old, *own)
        if _masks_whole_windows(update, axes):
            new = lax.scatter(
                new, _masked_indices(update, [(mask, axes)], own), saved, update.dnums, mode="drop"
            )
        else:
            new = update.overwrite(new, jnp.where(mask.reshape(()), saved, update.read(new, *own)), *own)
    return new


def updates_between(old: Atom, new: Atom, context: Context) -> list[Update]:
    """The updates that make ``new`` of ``old``, if nothing else does."""
    updates: list[Update] = []
    while new is not old:
        if (
            len(updates) > _MAX_DEPTH
            or not is_plain_array(new.aval)
            or not (update := Update.of(context.producer(new)))
        ):
            return []
        updates.append(update)
        new = update.operand
    return updates


def _peel(atom: Atom, context: Context, depth: int = 0) -> tuple[Atom, list[_Guarded]]:
    """An earlier array, and the updates that make ``atom`` of it, whose results nothing else sees."""
    eqn = context.producer(atom)
    if (
        not eqn
        or not is_plain_array(atom.aval)
        or depth > _MAX_DEPTH
        or (depth and not context.is_used_once(atom))
    ):
        return atom, []
    if update := Update.of(eqn):
        base, before = _peel(update.operand, context, depth + 1)
        return base, [*before, (update, [])]
    if eqn.primitive.name != "select_n":
        return atom, []
    which, axes = dataflow.unbroadcast(eqn.invars[0], context)
    bases, chains = zip(*(_peel(case, context, depth + 1) for case in eqn.invars[1:]), strict=True)
    # The cases exclude each other, so their updates can be made one after another.
    chain = [
        (u, [*guards, _Guard(which, axes, case, len(chains))])
        for case, c in enumerate(chains)
        for u, guards in c
    ]
    if all(base is bases[0] for base in bases) and all(_can_mask(update, guards) for update, guards in chain):
        return bases[0], chain
    return atom, []


def _can_mask(update: Update, guards: list[_Guard]) -> bool:
    """The mask must be known for each value without looking at its index."""
    if all(_masks_whole_windows(update, guard.axes) for guard in guards):
        return True
    axes = {axis for guard in guards for axis in guard.axes}
    is_aligned = all(axis in update.lanes or update.window[axis] == update.shape[axis] for axis in axes)
    has_neutral = update.eqn.primitive.name in _NEUTRAL and update.dtype.kind in "iu"
    return is_aligned and (update.is_set or update.turns == 1 or has_neutral)


def _masks_whole_windows(update: Update, axes: dict[int, int]) -> bool:
    return update.is_scatter and bool(update.indexed_axes) and axes.keys() <= update.lanes.keys()


def _apply_masked(
    update: Update,
    masks: list[tuple[Array, dict[int, int]]],
    array: Array,
    values: Array,
    index_arrays: list[Array],
) -> Array:
    if all(_masks_whole_windows(update, axes) for _, axes in masks):
        return update.apply(array, values, _masked_indices(update, masks, index_arrays), **ANY_INDICES)
    own_axes = update.window_axes | {axis: update.batch_axes[lane] for axis, lane in update.lanes.items()}
    mask = _align(masks, own_axes, values.shape)
    if update.is_set or update.turns == 1:
        old = update.read(array, *index_arrays)
        return update.overwrite(array, jnp.where(mask, update.combine(old, values), old), *index_arrays)
    return update.apply(array, jnp.where(mask, values, _NEUTRAL[update.eqn.primitive.name]), *index_arrays)


def _masked_indices(
    update: Update, masks: list[tuple[Array, dict[int, int]]], index_arrays: list[Array]
) -> Array:
    """The update's indices, out of bounds wherever it must not write."""
    starts, written = update.starts(index_arrays)
    written &= _align(masks, update.lanes, update.batch)
    return jnp.stack([jnp.where(written, start, -1) for start in starts.values()], -1)


def _align(
    masks: list[tuple[Array, dict[int, int]]], own_axes: dict[int, int], shape: Sequence[int]
) -> Array:
    """All ``masks`` at once, in ``shape``, whose axes ``own_axes`` gives for those of the operand."""
    aligned = []
    for mask, axes in masks:
        order = sorted(axes, key=lambda axis: own_axes[axis])
        mask = jnp.moveaxis(mask, [axes[axis] for axis in order], range(len(order)))
        mask = mask.reshape(mask.shape[: len(order)])
        aligned.append(lax.broadcast_in_dim(mask, shape, [own_axes[axis] for axis in order]))
    return functools.reduce(jnp.logical_and, aligned)
